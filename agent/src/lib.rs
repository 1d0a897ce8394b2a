//! The agent: watches one node's GPUs, and runs what the controller orders there.

mod attempt;
mod control;
mod gpu;
mod host;
mod runtime;
mod supervisor;
pub mod survey;

pub use attempt::file_op::{FILE_OP_COMMAND, run_file_op};
pub use attempt::git::commit_of;
pub use control::ledger;
pub use control::link::pause_before_dialling;
pub use gpu::{Backend, Mask, PowerControl, occupancy, restore_settings};
pub use host::sys::{RESOURCES, detach, limit_malloc_arenas};
pub use runtime::docker::{CONTAINER_COMMAND, run_container_command};
pub use runtime::pod::{PodConfig, connect_to_kubernetes};
pub use supervisor::fence;
pub use supervisor::in_pod::{POD_COMMAND, supervise_in_pod};
pub use supervisor::{OWN_BINARY, RESTORE_COMMAND, SUPERVISE_COMMAND, supervise};

use anyhow::{Context, Result, bail};
use berth_proto::Dialer;
use control::{link, outputs, shipping, state};
use host::{directory, limits, locks};
use runtime::pod;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

pub struct Config {
    pub name: String,
    pub data_dir: PathBuf,
    pub labels: BTreeMap<String, String>,
    pub backend: Backend,
    /// The indexes to offer. If there are none, `mask` chooses.
    pub gpus: Vec<u32>,
    pub mask: Mask,
    pub busy_threshold_mib: u64,
    pub ignored_processes: Vec<String>,
    pub settle: Duration,
    pub power_control: PowerControl,
    pub max_jobs: u64,
    pub log_cap_bytes: u64,
    /// A larger output directory stays on the node alone.
    pub output_cap_bytes: u64,
    /// How long output directories are kept, in place of what the controller says.
    pub retain: Option<Duration>,
    /// All agents on one machine must use the same.
    pub lock_dir: PathBuf,
    /// With it, every task runs as a Pod.
    pub pods: Option<PodConfig>,
    pub standing: Standing,
}

/// Whose the agent is, which says how it behaves beside others on its machine.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// It makes known that its GPUs belong to a cluster that people log in to.
    Shared,
    /// One person's, who has asked for it.
    Own,
    /// One person's, which came up by itself. It doesn't start on a shared cluster's GPUs.
    OnDemand,
}

/// What all of the agent's tasks share.
struct Node {
    config: Arc<Config>,
    directory: directory::Directory,
    gpus: Arc<gpu::Gpus>,
    state: state::AgentState,
    supervisors: supervisor::Launcher,
    pods: Option<pod::Pods>,
    enforcer: limits::Enforcer,
    snapshots: attempt::snapshot::Cache,
    /// The keys of the purges that are under way, since each is ordered again until it is answered.
    purging: std::sync::Mutex<BTreeSet<String>>,
    shipping: shipping::Shipping,
    /// The controller's `--retain`.
    retain: watch::Sender<Option<Duration>>,
}

pub struct Agent {
    node: Arc<Node>,
    connected: watch::Sender<bool>,
}

impl Agent {
    /// Takes the data directory and looks at the GPUs.
    pub async fn open(config: Config) -> Result<Agent> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        if config.name.is_empty() || config.name.len() > 253 || !config.name.chars().all(is_plain) {
            bail!("`{}` can't be a node's name: give --name letters, digits, `-`, `_` and `.`", config.name);
        }
        locks::Locks::open(&config.lock_dir)
            .with_context(|| format!("can't use {} as --lock-dir", config.lock_dir.display()))?;
        let config = Arc::new(config);
        let directory = directory::Directory::open(&config.data_dir)?;
        let state = control::state::AgentState::default();
        state.lock().ledger = ledger::Ledger::new(directory.reports()?, supervisor::time_since_boot());
        let gpus = gpu::Gpus::open(config.clone(), state.news.clone()).await?;
        if config.standing == Standing::OnDemand && gpus.are_any_a_shared_clusters() {
            bail!(
                "this machine's GPUs belong to a shared cluster: get its address and a token from its admin, and run \
 `ctl login HOST:PORT`. `ctl up` starts a cluster of your own all the same"
            );
        }
        let pods = match config.pods.clone() {
            Some(_) if gpus.vendor() == gpu::Vendor::Amd && gpus.count() > 0 => {
                bail!("a Pod can't be given chosen AMD or Hygon GPUs: run this node's agent under systemd")
            }
            Some(wanted) => Some(pod::Pods::open(wanted, &config.name, &directory, state.news.clone()).await?),
            None => None,
        };
        let node = Arc::new(Node {
            config,
            directory,
            gpus,
            state,
            retain: Default::default(),
            enforcer: if pods.is_some() { Default::default() } else { limits::Enforcer::find() },
            pods,
            snapshots: Default::default(),
            purging: Default::default(),
            supervisors: Default::default(),
            shipping: Default::default(),
        });
        attempt::resume(&node)?;
        outputs::resume(&node)?;
        node.gpus.look_at_all().await;
        if node.pods.is_none() {
            node.supervisors.tend();
        }
        Ok(Agent { node, connected: watch::Sender::new(false) })
    }

    pub fn connected(&self) -> watch::Receiver<bool> {
        self.connected.subscribe()
    }

    /// Runs until the controller turns this agent away for good. Jobs outlive it either way.
    pub async fn run(self, dialer: Dialer, token_file: Option<PathBuf>) -> Result<()> {
        tokio::spawn(self.node.gpus.clone().watch());
        tokio::spawn(outputs::prune_forever(self.node.clone()));
        tokio::spawn(attempt::snapshot::forget_unused(self.node.clone()));
        tokio::spawn(pod::keep_up(self.node.clone()));
        link::stay_connected(&self.node, dialer, token_file.as_deref(), &self.connected).await
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Nothing here leaves its data half changed, so a panic elsewhere is no reason to stop.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
