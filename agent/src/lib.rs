//! The agent: watches one node's GPUs, and runs what the controller orders there.

mod directory;
mod gpu;
mod ledger;
mod link;
mod locks;
mod processes;
mod shipping;
mod supervisor;
mod sys;
mod work;

pub use gpu::{Backend, PowerControl, restore_settings};
pub use supervisor::{RESTORE_COMMAND, SUPERVISE_COMMAND, supervise};
pub use sys::{RESOURCES, detach, limit_malloc_arenas};

use anyhow::{Context, Result, bail};
use berth_proto::Dialer;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

pub struct Config {
    pub name: String,
    pub data_dir: PathBuf,
    pub labels: BTreeMap<String, String>,
    pub backend: Backend,
    /// The indexes to offer; all if empty.
    pub gpus: Vec<u32>,
    pub busy_threshold_mib: u64,
    pub ignored_processes: Vec<String>,
    pub settle: Duration,
    pub power_control: PowerControl,
    pub max_jobs: u64,
    pub log_cap_bytes: u64,
    /// All agents on one machine must use the same.
    pub lock_dir: PathBuf,
}

/// What all of the agent's tasks share.
struct Node {
    config: Arc<Config>,
    directory: directory::Directory,
    gpus: Arc<gpu::Gpus>,
    ledger: ledger::Ledger,
    supervisors: supervisor::Launcher,
    shipping: shipping::Shipping,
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
        let ledger = ledger::Ledger::new(directory.reports()?);
        let gpus = gpu::Gpus::open(config.clone(), ledger.news.clone()).await?;
        let node = Arc::new(Node {
            config,
            directory,
            gpus,
            ledger,
            supervisors: Default::default(),
            shipping: Default::default(),
        });
        work::resume(&node)?;
        node.gpus.look_at_all().await;
        node.supervisors.refill();
        Ok(Agent { node, connected: watch::Sender::new(false) })
    }

    pub fn connected(&self) -> watch::Receiver<bool> {
        self.connected.subscribe()
    }

    /// Runs until the controller turns this agent away for good. Jobs outlive it either way.
    pub async fn run(self, dialer: Dialer) -> Result<()> {
        tokio::spawn(self.node.gpus.clone().watch());
        link::attend_forever(&self.node, dialer, &self.connected).await
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Nothing here leaves its data half changed, so a panic elsewhere is no reason to stop.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
