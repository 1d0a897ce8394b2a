//! The world that an attempt's processes see: variables, directories, limits.

use super::holding::Holding;
use super::verdict::Failure;
use crate::Node;
use crate::gpu::Vendor;
use crate::processes::MARKER;
use crate::supervisor::{Launch, Task};
use berth_proto::v1::{self, attempt_ended::Outcome};
use berth_spec::units::joined;
use berth_spec::{Template, is_set_by_berth};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// All that a job with `inherit_env: false` gets of the agent's environment.
const BASIC_VARIABLES: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ"];
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

type Variables = BTreeMap<OsString, OsString>;

pub struct Setting {
    node: Arc<Node>,
    variables: Variables,
    inherited: v1::Environment,
    limits: v1::Limits,
    locks: Vec<i64>,
    pub workdir: PathBuf,
    pub output_dir: PathBuf,
}

fn os(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).to_owned()
}

/// Integers, since UUIDs crash many versions of vLLM. `ROCR_VISIBLE_DEVICES` stays unset: HIP would count within it.
fn visibility(node: &Node, holding: &Holding) -> Vec<(&'static str, String)> {
    let gpus = holding.gpus(node);
    let ordinals = joined(gpus.iter().map(|gpu| gpu.ordinal), ",");
    let mut variables =
        vec![("CUDA_VISIBLE_DEVICES", ordinals.clone()), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned())];
    variables.push(match node.gpus.vendor() {
        _ if gpus.is_empty() => ("HIP_VISIBLE_DEVICES", ordinals),
        Vendor::Amd => ("HIP_VISIBLE_DEVICES", ordinals),
        Vendor::Nvidia => ("NVIDIA_VISIBLE_DEVICES", holding.record.gpu_uuids.join(",")),
        Vendor::Simulated => ("BERTH_GPU_SIMULATED", "1".to_owned()),
    });
    variables
}

impl Setting {
    pub fn new(node: &Arc<Node>, start: &v1::Start, holding: &Holding, marker: &str) -> Result<Setting, Failure> {
        let (work, inherited) = (start.work.clone().unwrap_or_default(), start.environment.clone().unwrap_or_default());
        let output_dir = node.directory.output(start.job, start.point, start.attempt);
        let workdir: PathBuf = Path::new("/").join(os(&inherited.directory)).join(&work.workdir).components().collect();

        let basic = BASIC_VARIABLES.into_iter().filter(|_| !work.inherit_env);
        let mut variables: Variables = basic.filter_map(|name| Some((name.into(), std::env::var_os(name)?))).collect();
        variables.extend(inherited.variables.iter().map(|variable| (os(&variable.name), os(&variable.value))));
        // A job that submits jobs mustn't pass on its own ports, GPUs or token.
        variables.retain(|name, _| !name.to_str().is_some_and(|name| is_set_by_berth(name) || name == "BERTH_TOKEN"));
        variables.extend(inherited.secrets.iter().map(|secret| (os(&secret.name), os(&secret.value))));
        variables.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        variables.entry("PYTHONUNBUFFERED".into()).or_insert_with(|| "1".into());
        variables.extend(work.params.iter().map(|param| (param.name.clone().into(), param.value.clone().into())));

        let facts = [
            ("BERTH_JOB_ID", start.job.to_string()),
            ("BERTH_POINT", start.point.to_string()),
            ("BERTH_ATTEMPT", start.attempt_number.to_string()),
            ("BERTH_REPEAT", start.round.to_string()),
            ("BERTH_NODE", node.config.name.clone()),
            ("BERTH_GPU_IDS", joined(&start.gpu_ids, " ")),
            ("BERTH_GPU_COUNT", start.gpu_ids.len().to_string()),
            (MARKER, marker.to_owned()),
        ];
        variables.extend(
            facts.into_iter().chain(visibility(node, holding)).map(|(name, value)| (name.into(), value.into())),
        );
        let paths = [("BERTH_OUTPUT_DIR", &output_dir), ("BERTH_SCRATCH", &holding.record.scratch), ("PWD", &workdir)];
        variables.extend(paths.map(|(name, path)| (name.into(), path.into())));
        let port_names = ["MASTER_PORT".to_owned(), "BERTH_PORT".to_owned()]
            .into_iter()
            .chain((2..).map(|n| format!("BERTH_PORT_{n}")));
        variables
            .extend(port_names.zip(&holding.record.ports).map(|(name, port)| (name.into(), port.to_string().into())));

        let (limits, locks) = (start.limits.unwrap_or_default(), holding.lock_offsets(node));
        let mut setting = Setting { node: node.clone(), variables, inherited, limits, locks, workdir, output_dir };
        for v1::Pair { name, value } in work.env.iter().filter(|entry| !is_set_by_berth(&entry.name)) {
            let value = setting
                .expand(value)
                .map_err(|cause| Failure::new(Outcome::Failed, format!("in `env`, `{name}`: {cause}")))?;
            setting.variables.insert(name.into(), value.into());
        }
        Ok(setting)
    }

    pub fn port(&self) -> Option<u16> {
        self.variables.get(OsStr::new("BERTH_PORT"))?.to_str()?.parse().ok()
    }

    pub fn expand(&self, template: &str) -> Result<String, String> {
        self.expand_with(template, str::to_owned)
    }

    /// `quote` is applied to each value. A name that isn't set is empty.
    pub fn expand_with(&self, template: &str, quote: fn(&str) -> String) -> Result<String, String> {
        let value = |name: &str| {
            Some(quote(&self.variables.get(OsStr::new(name)).map(|value| value.to_string_lossy()).unwrap_or_default()))
        };
        Template::parse(template)?.expand(&value)
    }

    /// For text that didn't pass through the log, such as a path that was built from `env`.
    pub fn mask(&self, text: String) -> String {
        let secrets = self.inherited.secrets.iter().filter_map(|secret| str::from_utf8(&secret.value).ok());
        secrets.filter(|secret| !secret.is_empty()).fold(text, |text, secret| text.replace(secret, "***"))
    }

    pub fn launch(&self, command: &v1::Command, directory: PathBuf) -> Launch {
        let bash =
            ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"].into_iter().find(|path| Path::new(path).exists());
        // Without --norc, bash reads ~/.bashrc when the environment says that it comes from ssh.
        let shell = match bash {
            _ if !command.shell => Vec::new(),
            Some(bash) => vec![bash, "--norc", "-eo", "pipefail", "-c", "--"],
            None => vec!["/bin/sh", "-e", "-c", "--"],
        };
        Launch {
            arguments: shell.into_iter().map(str::to_owned).chain(command.words.iter().cloned()).collect(),
            environment: self.variables.clone().into_iter().chain([Task::marker(&directory)]).collect(),
            directory,
            workdir: self.workdir.clone().into(),
            umask: self.inherited.umask,
            limits: self.inherited.limits.iter().map(|limit| (limit.resource.clone(), limit.soft)).collect(),
            secrets: self.inherited.secrets.iter().map(|secret| secret.value.to_vec()).collect(),
            timeout: None,
            stop_signal: self.limits.stop_signal,
            stop_grace: Duration::from_millis(self.limits.stop_grace_ms),
            log_cap_bytes: self.node.config.log_cap_bytes,
            lock_dir: self.node.config.lock_dir.clone(),
            locks: self.locks.clone(),
            settings: None,
            fence: None,
        }
    }
}
