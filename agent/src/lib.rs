//! The agent: watches one node's GPUs, and runs what the controller orders there.

mod attempt;
mod config;
mod control;
mod failure;
mod files;
mod gpu;
mod host;
mod link;
mod node;
mod outputs;
mod runtime;
mod supervisor;
pub mod survey;

pub use attempt::machine;
pub use config::{Config, Isolation};
pub use control::ledger;
pub use failure::Failure;
pub use files::file_op::{FILE_OP_COMMAND, run_file_op};
pub use files::git::commit_of;
pub use gpu::{Backend, DRIVER_COMMAND, Mask, PowerControl, Standing, occupancy, restore_settings, serve_driver};
pub use link::pause_before_dialling;
pub use runtime::docker::run_container_command;
pub use runtime::pod::{PodConfig, connect_to_kubernetes};
pub use supervisor::container::CONTAINER_COMMAND;
pub use supervisor::in_pod::{POD_COMMAND, supervise_in_pod};
pub use supervisor::{End, Exit, RESTORE_COMMAND, SUPERVISE_COMMAND, StopCause, fence, supervise};

use anyhow::{Context, Result, bail};
use attempt::Allocations;
use berth_client::Dialer;
use host::{directory, locks};
use node::Node;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::watch;

pub struct Agent {
    node: Arc<Node>,
    allocations: Allocations,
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

        let directory = directory::Directory::open(&config.data_dir)?;
        let state = control::state::AgentState::default();
        state.lock().ledger = ledger::Ledger::new(directory.reports()?, berth_host::time_since_boot());
        let gpus = gpu::Gpus::open(Arc::new(config.of_gpus()), state.news.clone()).await?;
        if config.standing == Standing::OnDemand && gpus.are_any_a_shared_clusters() {
            bail!(
                "this machine's GPUs belong to a shared cluster: get its address and a token from its admin, and run \
 `ctl login HOST:PORT`. `ctl up` starts a cluster of your own all the same"
            );
        }
        let runtimes =
            runtime::Runtimes::open(config.pods.clone(), &config.name, &directory, &gpus, state.news.clone()).await?;
        if config.isolation == Isolation::All && config.pods.is_none() && !runtimes.enforcer.has_device_filter() {
            bail!("--isolate-gpus all needs a device filter: run the agent as root, with /sys/fs/cgroup writable");
        }
        let node = Arc::new(Node {
            config,
            directory,
            gpus,
            runtimes,
            state,
            shipping: Default::default(),
            snapshots: Default::default(),
            purging: Default::default(),
            retain: Default::default(),
            controller: Default::default(),
        });
        let allocations = Allocations::resume(node.clone())?;
        outputs::resume(&node)?;
        node.gpus.look_at_all().await;
        Ok(Agent { node, allocations, connected: watch::Sender::new(false) })
    }

    pub fn connected(&self) -> watch::Receiver<bool> {
        self.connected.subscribe()
    }

    /// Runs until the controller turns this agent away for good. Jobs outlive it either way.
    pub async fn run(self, dialer: Dialer, token_file: Option<PathBuf>) -> Result<()> {
        tokio::spawn(self.node.gpus.clone().watch());
        tokio::spawn(outputs::prune_forever(self.node.clone()));
        let node = self.node.clone();
        tokio::spawn(async move {
            tokio::join!(node.runtimes.default.keep_up(&node.directory, &node.gpus), node.snapshots.forget_unused())
        });
        let dialer = dialer.without_pings();
        link::stay_connected(&self.node, &self.allocations, dialer, token_file.as_deref(), &self.connected).await
    }
}
