//! The world that an attempt's processes see: their account, variables, directories and limits.

mod roster;
mod tasks;

pub use roster::Roster;
pub use tasks::Runnable;

use super::resources::NodeResources;
use crate::failure::Failure;
use crate::gpu::{Gpu, Vendor, View};
use crate::host::account::Account;
use crate::host::masking::Masker;
use crate::host::processes::MARKER;
use crate::node::Node;
use crate::supervisor::TOKENS;
use crate::supervisor::fence::Fence;
use berth_model::JobId;
use berth_model::Outcome;
use berth_model::text::joined;
use berth_proto::v1::{self};
use berth_spec::{MAX_POINT_BYTES, Template, claim, is_set_by_berth};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// All that a job with `inherit_env: false` gets of the agent's environment.
const BASIC_VARIABLES: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ"];
const MPS_PIPES: &str = "CUDA_MPS_PIPE_DIRECTORY";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
type Variables = BTreeMap<OsString, OsString>;

#[derive(Clone)]
pub struct TaskEnv {
    node: Arc<Node>,
    pub start: v1::Start,
    work: v1::Work,
    inherited: v1::Environment,
    limits: v1::Limits,
    /// `None` for the agent's own.
    pub account: Option<Account>,
    /// Those of a process outside a container, without and with what Berth and the job set.
    base: Variables,
    variables: Variables,
    roster: Roster,
    gpus: Vec<Arc<Gpu>>,
    gpu_uuids: Vec<String>,
    ports: Vec<u16>,
    pub marker: String,
    pub is_filtered: bool,
    locks: Vec<i64>,
    cgroups: Vec<PathBuf>,
    /// The submitter's, or its synced copy.
    directory: PathBuf,
    pub workdir: PathBuf,
    pub output_dir: PathBuf,
    pub scratch: PathBuf,
}

fn os(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).to_owned()
}

fn expand(variables: &Variables, template: &str, quote: fn(&str) -> String) -> Result<String, String> {
    let value = |name: &str| {
        Some(quote(&variables.get(OsStr::new(name)).map(|value| value.to_string_lossy()).unwrap_or_default()))
    };
    Template::parse(template)?.expand(&value)
}

impl TaskEnv {
    pub fn new(
        node: &Arc<Node>,
        start: &v1::Start,
        resources: &NodeResources,
        account: Option<Account>,
        roster: Roster,
    ) -> Result<TaskEnv, Failure> {
        let work = start.work.clone().unwrap_or_default();
        let inherited = start.environment.clone().unwrap_or_default();
        let limits = start.limits.unwrap_or_default();
        let scratch = resources.record.scratch.clone();
        let marker = node.directory.marker(start.allocation_id());
        let is_filtered = resources.record.is_filtered;
        // A restarted agent may have another place for them, and the filter is in the old one.
        let mut cgroups = node.runtimes.enforcer.cgroups(&marker, &limits, is_filtered);
        if resources.record.cgroups.iter().any(|cgroup| cgroup.exists()) {
            cgroups = resources.record.cgroups.iter().cloned().collect();
        }
        let directory = if start.snapshot.is_none() {
            Path::new("/").join(os(&inherited.directory))
        } else {
            crate::files::workdir::within(&scratch)
        };
        let mut env = TaskEnv {
            node: node.clone(),
            start: v1::Start { environment: None, ..start.clone() },
            account,
            base: Variables::new(),
            variables: Variables::new(),
            roster,
            gpus: resources.gpus(node),
            gpu_uuids: resources.record.gpu_uuids.clone(),
            ports: resources.record.ports.clone(),
            marker,
            is_filtered,
            locks: resources.lock_offsets(node),
            cgroups: cgroups.into_iter().collect(),
            workdir: directory.join(&work.workdir).components().collect(),
            output_dir: node.directory.output(JobId(start.job), start.point, start.attempt_id()),
            directory,
            scratch,
            work,
            inherited,
            limits,
        };
        let mut basic: Variables =
            BASIC_VARIABLES.into_iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?))).collect();
        if let Some(Account { name, home, shell, .. }) = &env.account {
            let own = [
                ("PATH", DEFAULT_PATH.as_ref()),
                ("HOME", home.as_os_str()),
                ("USER", name.as_ref()),
                ("LOGNAME", name.as_ref()),
                ("SHELL", shell.as_os_str()),
            ];
            basic.extend(own.map(|(name, value): (_, &OsStr)| (name.into(), value.into())));
        }
        env.base = if env.work.inherit_env { env.inherited_variables().collect() } else { basic };
        env.completed()
    }

    fn completed(mut self) -> Result<TaskEnv, Failure> {
        self.variables = self.complete(self.base.clone(), false)?;
        Ok(self)
    }

    pub fn with_roster(&self, roster: Roster) -> Result<TaskEnv, Failure> {
        TaskEnv { roster, ..self.clone() }.completed()
    }

    /// A server may have an `env` of its own, which a run beside it doesn't get.
    pub fn of_server(self: Arc<Self>) -> Result<Arc<TaskEnv>, Failure> {
        let Some(server) = self.work.server.as_ref().filter(|server| !server.env.is_empty()) else { return Ok(self) };
        let mut own = TaskEnv::clone(&self);
        own.work.env.extend(server.env.iter().cloned());
        own.completed().map(Arc::new)
    }

    fn inherited_variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.inherited.variables.iter().map(|variable| (os(&variable.name), os(&variable.value)))
    }

    /// `ROCR_VISIBLE_DEVICES` stays unset, since HIP would count within it.
    fn visibility(&self, in_container: bool, uses_mps: bool) -> Vec<(&'static str, String)> {
        let view = if in_container {
            View::Container
        } else if self.is_filtered {
            View::Filtered
        } else {
            View::All
        };
        let ordinals = self.node.gpus.visible_devices(&self.gpus, view, uses_mps);
        let mut variables =
            vec![("CUDA_VISIBLE_DEVICES", ordinals.clone()), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned())];
        // Images say `all` here, which NVIDIA's runtime would obey.
        variables.extend(in_container.then(|| ("NVIDIA_VISIBLE_DEVICES", "void".to_owned())));
        variables.push(match self.node.gpus.vendor() {
            Vendor::Nvidia if !self.gpus.is_empty() => ("NVIDIA_VISIBLE_DEVICES", self.gpu_uuids.join(",")),
            _ => ("HIP_VISIBLE_DEVICES", ordinals),
        });
        if self.node.gpus.is_simulated() && !self.gpus.is_empty() {
            variables.push(("BERTH_GPU_SIMULATED", "1".to_owned()));
        }
        if let Some(mib) = self.start.gpu_share_mib {
            let card_mib = self.gpus.iter().find_map(|gpu| gpu.info.memory_total_mib).unwrap_or(mib);
            // Rounded down, so that a program which takes just this much stays within.
            let fraction = (mib * 10_000 / card_mib.max(1)) as f64 / 1e4;
            variables.extend([("BERTH_GPU_SHARE_MIB", mib.to_string()), ("BERTH_GPU_SHARE", fraction.to_string())]);
        }
        variables
    }

    fn complete(&self, mut variables: Variables, in_container: bool) -> Result<Variables, Failure> {
        let start = &self.start;
        // A job that submits jobs mustn't pass on its own ports, GPUs or token.
        variables.retain(|name, _| !name.to_str().is_some_and(|name| is_set_by_berth(name) || TOKENS.contains(&name)));
        variables.extend(self.inherited.secrets.iter().map(|secret| (os(&secret.name), os(&secret.value))));
        variables.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        variables.entry("PYTHONUNBUFFERED".into()).or_insert_with(|| "1".into());
        variables.extend(self.work.params.iter().map(|param| (param.name.clone().into(), param.value.clone().into())));

        let facts = [
            ("BERTH_JOB_ID", start.job.to_string()),
            ("BERTH_POINT", start.point.to_string()),
            ("BERTH_ATTEMPT", start.attempt_number.to_string()),
            ("BERTH_REPEAT", start.round.to_string()),
            ("BERTH_NODE", self.node.config.name.clone()),
            ("BERTH_GPU_IDS", joined(&start.gpu_ids, " ")),
            ("BERTH_GPU_COUNT", start.gpu_ids.len().to_string()),
            ("BERTH_GPU_UUIDS", self.gpu_uuids.join(",")),
            (MARKER, self.marker.clone()),
        ];
        let uses_mps =
            variables.contains_key(OsStr::new(MPS_PIPES)) || self.work.env.iter().any(|it| it.name == MPS_PIPES);
        variables.extend(
            facts
                .into_iter()
                .chain(self.visibility(in_container, uses_mps))
                .map(|(name, value)| (name.into(), value.into())),
        );
        let scratch = self.own_scratch();
        let checkpoint = self.checkpoint_dir();
        let paths = [
            ("BERTH_OUTPUT_DIR", &self.output_dir),
            ("BERTH_CHECKPOINT_DIR", &checkpoint),
            ("BERTH_SCRATCH", &scratch),
            ("PWD", &self.workdir),
        ];
        variables.extend(paths.map(|(name, path)| (name.into(), path.into())));
        let port_names = ["MASTER_PORT".to_owned(), "BERTH_PORT".to_owned()]
            .into_iter()
            .chain((2..).map(|n| format!("BERTH_PORT_{n}")));
        variables.extend(port_names.zip(&self.ports).map(|(name, port)| (name.into(), port.to_string().into())));
        self.add_roster(&mut variables);

        let mut room = MAX_POINT_BYTES;
        for v1::Pair { name, value } in self.work.env.iter().filter(|entry| !is_set_by_berth(&entry.name)) {
            let value = expand(&variables, value, str::to_owned).and_then(|value| {
                let too_much = "the entries expand past the limit of 1 MiB: keep long text in a file";
                room = room.checked_sub(value.len()).ok_or(too_much)?;
                Ok(value)
            });
            let value = value.map_err(|cause| Failure::new(Outcome::Failed, format!("in `env`, `{name}`: {cause}")))?;
            variables.insert(name.into(), value.into());
        }
        // NVIDIA's runtime obeys its variables as root, and some of them hand out devices.
        if in_container && self.account.is_some() {
            let is_harmless = |name: &OsString| {
                let name = name.to_str().unwrap_or_default();
                name.starts_with("NVIDIA_REQUIRE_")
                    || matches!(
                        name,
                        "NVIDIA_VISIBLE_DEVICES" | "NVIDIA_DRIVER_CAPABILITIES" | "NVIDIA_DISABLE_REQUIRE"
                    )
            };
            for (name, value) in &mut variables {
                if name.as_bytes().starts_with(b"NVIDIA_") && !is_harmless(name) {
                    value.clear();
                }
            }
        }
        Ok(variables)
    }

    /// The part of the scratch directory that is the job's to use as such.
    fn own_scratch(&self) -> PathBuf {
        if self.start.snapshot.is_none() {
            self.scratch.clone()
        } else {
            crate::files::workdir::scratch_within(&self.scratch)
        }
    }

    pub fn checkpoint_dir(&self) -> PathBuf {
        crate::files::checkpoint::beside(&self.output_dir)
    }

    pub fn gpus(&self) -> &[Arc<Gpu>] {
        &self.gpus
    }

    pub fn port(&self) -> Option<u16> {
        self.ports.get(1).copied()
    }

    pub fn master_port(&self) -> u16 {
        self.ports.first().copied().unwrap_or_default()
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.ports.contains(&port)
    }

    /// A pattern that counts from the working directory, as it is seen from outside any container.
    pub fn pattern_on_the_node(&self, glob: &str) -> String {
        let mount = |v1::Mount { host, container, read_only }| berth_spec::Mount { host, container, read_only };
        let mounts: Vec<_> = self.work.mounts.iter().cloned().map(mount).collect();
        claim::pattern_on_the_node(glob, &self.workdir, &self.directory, &mounts).to_string_lossy().into_owned()
    }

    pub fn cgroups(&self) -> &[PathBuf] {
        &self.cgroups
    }

    pub fn expand(&self, template: &str) -> Result<String, String> {
        self.expand_with(template, str::to_owned)
    }

    /// `quote` is applied to each value. A name that isn't set is empty.
    pub fn expand_with(&self, template: &str, quote: fn(&str) -> String) -> Result<String, String> {
        expand(&self.variables, template, quote)
    }

    /// For text that didn't pass through the log, such as a path that was built from `env`.
    pub fn mask(&self, text: String) -> String {
        Masker::of(&self.inherited).mask(&text)
    }

    pub fn fence(&self, lease: Duration) -> Option<Fence> {
        let period = self.limits.requeue_after_ms.map(Duration::from_millis)?;
        Some(Fence::new(lease, period, Duration::from_millis(self.limits.stop_grace_ms)))
    }

    /// For a job with `cpus`, those near its GPUs if they are enough. Empty for any.
    fn cpus(&self) -> Vec<usize> {
        let Ok(allowed) = rustix::thread::sched_getaffinity(None) else { return Vec::new() };
        let near = self
            .gpus
            .iter()
            .flat_map(|gpu| &gpu.near_cpus)
            .filter(|cpu| **cpu < rustix::thread::CpuSet::MAX_CPU && allowed.is_set(**cpu));
        let near: BTreeSet<usize> = near.copied().collect();
        if (1..=near.len() * 1000).contains(&(self.limits.millicpus as usize)) {
            near.into_iter().collect()
        } else {
            Vec::new()
        }
    }
}
