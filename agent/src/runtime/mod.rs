//! Where a task runs: as a process, in a Docker container, or in a Pod.
//!
//! A runtime makes a task's [`Launch`], and explains what only it can see. From the launch on every task is alike: it has
//! a supervisor and a directory, through which it is watched, stopped and adopted.

pub(crate) mod docker;
pub(crate) mod pod;
mod process;

use crate::failure::Failure;
use crate::gpu::{Gpus, Vendor};
use crate::host::account::Account;
use crate::host::directory::Directory;
use crate::host::limits::Enforcer;
use crate::supervisor::in_pod::Waiting;
use crate::supervisor::{Launch, Launcher};
use berth_model::{Enforced, JobId, TaskName};
use berth_proto::v1;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::Notify;

/// The script is its `$0`.
const SHELL_IN_AN_IMAGE: [&str; 3] =
    ["sh", "-c", r#"command -v bash >/dev/null && exec bash --norc -eo pipefail -c -- "$0"; exec sh -e -c -- "$0""#];

pub type Variables = Vec<(OsString, OsString)>;

#[tonic::async_trait]
pub trait Runtime: Send + Sync {
    /// Asks whether an attempt may start on this node just now.
    async fn admit(&self, _needs_gpus: bool) -> Result<(), Failure> {
        Ok(())
    }

    /// It may take as long as pulling an image does, and may be dropped at any point.
    async fn prepare(&self, task: TaskSpec<'_>) -> Result<Prepared, Failure>;

    /// Gives a cause from outside that is behind the failure of these tasks, if there is one.
    async fn explain(&self, _server: Option<&Path>, _run: &Path) -> Option<Failure> {
        None
    }

    /// It is asked of a task that has ended. The allocation's own cgroup is looked at apart from this.
    fn ran_out_of_memory(&self, _task: &Path, _has_limit: bool) -> bool {
        false
    }

    /// Gives the limits that it enforces without the node's cgroups.
    fn enforced(&self) -> &[Enforced] {
        &[]
    }

    /// Adds what keeps work from starting in it.
    fn add_to(&self, _status: &mut v1::NodeStatus) {}

    /// It runs for as long as the agent does, or has nothing to do.
    async fn keep_up(&self, _directory: &Directory, _gpus: &Gpus) {}
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mount {
    pub host: PathBuf,
    pub container: PathBuf,
    pub read_only: bool,
    /// It is left out if the node doesn't have it.
    pub is_optional: bool,
}

/// A task, in terms that hold for every runtime.
pub struct TaskSpec<'a> {
    pub name: TaskName,
    pub job: JobId,
    pub point: u32,
    pub command: &'a v1::Command,
    pub image: Option<&'a str>,
    /// This is the task in whose container or Pod it runs, in place of a new one.
    pub beside: Option<PathBuf>,
    /// Whether a user is on the other end of its streams.
    pub has_user: bool,
    /// It has all that doesn't depend on the runtime.
    pub launch: Launch,
    /// Gives all its variables. In an image, it must be passed those that the image sets.
    pub variables: &'a (dyn Fn(Option<Variables>) -> Result<Variables, Failure> + Sync),
    /// It is told why the task hasn't started yet.
    pub say: &'a (dyn Fn(String) + Sync),
    pub account: Option<Account>,
    /// The submitter's directory, or its synced copy.
    pub directory: &'a Path,
    pub workdir: Workdir<'a>,
    /// Its output and scratch directories.
    pub own_directories: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
    pub nvidia_gpus: Vec<String>,
    pub device_files: Vec<PathBuf>,
    pub limits: v1::Limits,
    /// Whether its CPUs and memory are set aside too. One task of an allocation does that for all.
    pub reserves: bool,
    /// It may use any CPU if there are none.
    pub cpus: Vec<usize>,
    pub cgroups: &'a [PathBuf],
    pub inherited: &'a v1::Environment,
}

pub struct Workdir<'a> {
    pub path: &'a Path,
    /// Whether the job names it by an absolute path, which in an image is a place there.
    pub is_absolute: bool,
    /// Whether it is only where the submitter happened to be.
    pub is_incidental: bool,
}

impl TaskSpec<'_> {
    /// A script goes after the words of `shell`, and Berth's own commands after those that start the agent's own binary.
    fn arguments(&self, shell: &[&str], own_binary: &[String]) -> Vec<String> {
        let shell = if self.command.shell { shell } else { &[] };
        let own_binary = if self.command.is_load || self.command.is_steps { own_binary } else { &[] };
        shell
            .iter()
            .map(|word| (*word).to_owned())
            .chain(own_binary.iter().chain(&self.command.words).cloned())
            .collect()
    }
}

pub struct Prepared {
    pub launch: Launch,
    /// The variables that its Pod has, if one has been started for it.
    pub of_pod: Option<Variables>,
    supervisor: Supervisor,
}

enum Supervisor {
    OnNode(Launcher),
    InPod(Waiting),
}

impl Prepared {
    /// Returns once the task's directory exists.
    pub async fn start(&self) -> io::Result<()> {
        match &self.supervisor {
            Supervisor::OnNode(launcher) => launcher.launch(&self.launch).await,
            Supervisor::InPod(waiting) => waiting.hand_over(&self.launch).await,
        }
    }
}

/// The runtimes of one node.
pub struct Runtimes {
    /// It is for tasks that name no image, and speaks for the node as a whole.
    pub default: Arc<dyn Runtime>,
    for_images: Arc<dyn Runtime>,
    pub enforcer: Enforcer,
}

impl Runtimes {
    /// With `pods`, every task runs as a Pod. `news` is signalled when the node's status changes.
    pub async fn open(
        pods: Option<pod::PodConfig>,
        node_name: &str,
        directory: &Directory,
        gpus: &Gpus,
        news: Arc<Notify>,
    ) -> anyhow::Result<Runtimes> {
        let Some(config) = pods else {
            let enforcer = Enforcer::open(directory.short_name());
            let launcher = Launcher::new(enforcer.subtree());
            let default = Arc::new(process::Processes(launcher.clone()));
            return Ok(Runtimes { default, for_images: Arc::new(docker::Containers(launcher)), enforcer });
        };
        if gpus.vendor() == Vendor::Amd && gpus.count() > 0 {
            anyhow::bail!("a Pod can't be given chosen AMD or Hygon GPUs: run this node's agent under systemd")
        }
        let pods = Arc::new(pod::Pods::open(config, node_name, directory, news).await?);
        Ok(Runtimes { default: pods.clone(), for_images: pods, enforcer: Enforcer::default() })
    }

    pub fn for_task(&self, image: Option<&str>) -> &dyn Runtime {
        if image.is_some() { &*self.for_images } else { &*self.default }
    }
}
