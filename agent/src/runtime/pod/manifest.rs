//! Makes a task's Pod from the admin's template. No variable or command of the job is in it.

use super::entry::{self, Entry};
use crate::host::account::Account;
use crate::runtime::Mount;
use crate::supervisor::in_pod::SOCKET_DIR;
use berth_model::text::joined;
use berth_model::{JobId, TaskName};
use k8s_openapi::api::core::v1::*;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// For the supervisor, after the job's own grace.
const GRACE_MARGIN: Duration = Duration::from_secs(5);
/// NVIDIA's runtime obeys these as root, also where the image sets them, and they hand out devices.
const DEVICE_VARIABLES: [&str; 7] = [
    "NVIDIA_GDRCOPY",
    "NVIDIA_GDS",
    "NVIDIA_IMEX_CHANNELS",
    "NVIDIA_MIG_CONFIG_DEVICES",
    "NVIDIA_MIG_MONITOR_DEVICES",
    "NVIDIA_MOFED",
    "NVIDIA_NVSWITCH",
];

#[derive(Default)]
pub struct Request {
    pub job: JobId,
    pub point: u32,
    pub task: TaskName,
    /// Without one, it has the template's.
    pub image: Option<String>,
    /// `None` for the admin's jobs.
    pub account: Option<Account>,
    pub nvidia_gpus: Vec<String>,
    /// Berth's own, which have the same path on the node, in the agent's Pod and in this one.
    pub directories: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
    pub millicpus: u32,
    pub memory_mib: u64,
    /// Whether those two are set aside too. One Pod of an allocation does that for all.
    pub reserves: bool,
    pub stop_grace: Duration,
}

/// The node, as far as a Pod depends on it.
pub(super) struct Host<'a> {
    pub has_strict_groups: bool,
    pub entry: &'a Entry,
    pub socket: &'a Path,
}

fn text(path: &Path) -> String {
    path.display().to_string()
}

/// The template owns it, so that it goes with the release and not with the agent.
pub(super) fn from_template(template: &PodTemplate, name: &str) -> Pod {
    let PodTemplateSpec { metadata, spec } = template.template.clone().unwrap_or_default();
    let owner_references = template.controller_owner_ref(&()).map(|owner| vec![owner]);
    let metadata = ObjectMeta { name: Some(name.to_owned()), owner_references, ..metadata.unwrap_or_default() };
    Pod { metadata, spec, status: None }
}

/// The kubelet would make a directory where there is nothing.
fn is_missing_on_the_node(path: &Path) -> bool {
    let open =
        |root| rustix::fs::openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
    std::fs::File::open("/proc/1/root")
        .is_ok_and(|root| open(root).is_err_and(|error| error == rustix::io::Errno::NOENT))
}

struct Mounts {
    volumes: Vec<Volume>,
    offered: Vec<VolumeMount>,
    added: Vec<VolumeMount>,
}

impl Mounts {
    fn add_from_node(&mut self, host: &Path, inside: &Path, read_only: bool) {
        let name = format!("berth-{}", self.volumes.len());
        let host_path = Some(HostPathVolumeSource { path: text(host), type_: None });
        self.volumes.push(Volume { name: name.clone(), host_path, ..Default::default() });
        self.added.push(VolumeMount {
            name,
            mount_path: text(inside),
            read_only: Some(read_only),
            ..Default::default()
        });
    }

    /// The kubelet resolves a path as root, past any directory that is closed to a user. So users get only whole volumes.
    fn add(&mut self, Mount { host, container, read_only, .. }: &Mount, is_admins: bool) -> Result<(), String> {
        let within =
            self.offered.iter().filter_map(|offered| Some((offered, host.strip_prefix(&offered.mount_path).ok()?)));
        match within.min_by_key(|(_, rest)| rest.as_os_str().len()) {
            Some((offered, rest)) if is_admins || rest.as_os_str().is_empty() => {
                let below: PathBuf =
                    Path::new(offered.sub_path.as_deref().unwrap_or_default()).join(rest).components().collect();
                self.added.push(VolumeMount {
                    mount_path: text(container),
                    sub_path: Some(text(&below)).filter(|below| !below.is_empty()),
                    read_only: Some(*read_only || offered.read_only == Some(true)),
                    ..offered.clone()
                })
            }
            _ if !is_admins => {
                let offered = joined(self.offered.iter().map(|offered| &offered.mount_path), ", ");
                return Err(format!(
                    "can't mount {}: on Kubernetes, a user can mount only the volumes that the admin has put in `jobs.volumeMounts` ({offered})",
                    host.display()
                ));
            }
            _ if is_missing_on_the_node(host) => {
                return Err(format!("can't mount {}: the node has no such file or directory", host.display()));
            }
            _ => self.add_from_node(host, container, *read_only),
        }
        Ok(())
    }
}

impl Request {
    fn set_variables(&self, container: &mut Container) {
        let variables = container.env.get_or_insert_default();
        let set = |name: &str, value: String| EnvVar { name: name.to_owned(), value: Some(value), value_from: None };
        let is_left_open = |name: &&str| self.account.is_some() && variables.iter().all(|given| given.name != *name);
        let closed: Vec<EnvVar> =
            DEVICE_VARIABLES.into_iter().filter(is_left_open).map(|name| set(name, String::new())).collect();
        variables.retain(|given| given.name != "NVIDIA_VISIBLE_DEVICES");
        let gpus = if self.nvidia_gpus.is_empty() { "void".to_owned() } else { self.nvidia_gpus.join(",") };
        variables.extend(closed.into_iter().chain([set("NVIDIA_VISIBLE_DEVICES", gpus)]));
    }

    fn set_resources(&self, container: &mut Container) {
        let wanted = [("cpu", u64::from(self.millicpus), "m"), ("memory", self.memory_mib, "Mi")];
        for (resource, amount, unit) in wanted.into_iter().filter(|(_, amount, _)| *amount > 0) {
            let ResourceRequirements { limits, requests, .. } = container.resources.get_or_insert_default();
            for (list, amount) in [(limits, amount), (requests, if self.reserves { amount } else { 0 })] {
                list.get_or_insert_default().insert(resource.to_owned(), Quantity(format!("{amount}{unit}")));
            }
        }
    }

    /// The admin's jobs run as root, as on a node. Users' get their ids, and no more.
    fn set_rights(&self, pod: &mut PodSecurityContext, container: &mut SecurityContext) {
        let (uid, gid) = self.account.as_ref().map_or((0, 0), |account| (account.uid, account.gid));
        container.run_as_user = Some(uid.into());
        container.run_as_group = Some(gid.into());
        if let Some(account) = &self.account {
            pod.supplemental_groups.get_or_insert_default().extend(account.groups.iter().copied().map(i64::from));
            container.privileged = Some(false);
            container.allow_privilege_escalation = Some(false);
            container.capabilities = Some(Capabilities { add: None, drop: Some(vec!["ALL".to_owned()]) });
        }
    }

    pub(super) fn fill_in(&self, pod: &mut Pod, host: Host<'_>) -> Result<(), String> {
        let Host { has_strict_groups, entry, socket } = host;
        let labels = [
            ("berth/job", self.job.to_string()),
            ("berth/point", self.point.to_string()),
            ("berth/task", self.task.word().to_owned()),
        ];
        pod.metadata.labels.get_or_insert_default().extend(labels.map(|(name, value)| (name.to_owned(), value)));
        let spec = pod.spec.get_or_insert_default();
        let container = spec.containers.first_mut().ok_or("the Pod template has no container")?;
        let offered = container.volume_mounts.take().unwrap_or_default();
        let mut mounts = Mounts { volumes: spec.volumes.take().unwrap_or_default(), offered, added: Vec::new() };
        self.mounts.iter().try_for_each(|mount| mounts.add(mount, self.account.is_none()))?;
        for directory in self.directories.iter() {
            mounts.add_from_node(directory, directory, false);
        }
        mounts.add_from_node(&entry.directory, entry::PLACE.as_ref(), true);
        mounts.add_from_node(socket, SOCKET_DIR.as_ref(), true);
        let Mounts { volumes, mut offered, added } = mounts;
        offered.retain(|offered| added.iter().all(|added| added.mount_path != offered.mount_path));
        spec.volumes = Some(volumes);
        container.volume_mounts = Some([offered, added].concat());

        container.image = self.image.clone().or(container.image.take());
        container.command = Some(entry.command());
        container.args = None;
        container.termination_message_policy = Some("FallbackToLogsOnError".to_owned());
        self.set_variables(container);
        self.set_resources(container);
        self.set_rights(
            spec.security_context.get_or_insert_default(),
            container.security_context.get_or_insert_default(),
        );
        if has_strict_groups && self.account.is_some() {
            spec.security_context.get_or_insert_default().supplemental_groups_policy = Some("Strict".to_owned());
        }
        spec.restart_policy = Some("Never".to_owned());
        spec.termination_grace_period_seconds = Some((self.stop_grace + GRACE_MARGIN).as_secs() as i64);
        // A server and its clients meet on the node's loopback, and the supervisor must be the first process.
        spec.host_network = Some(true);
        spec.host_pid = None;
        spec.share_process_namespace = None;
        Ok(())
    }
}
