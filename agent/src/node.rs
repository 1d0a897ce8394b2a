//! The parts of the agent that its allocations share.

use crate::config::{Config, Isolation};
use crate::control::shipping::Shipping;
use crate::control::snapshots::Snapshots;
use crate::control::state::AgentState;
use crate::gpu::Gpus;
use crate::host::directory::Directory;
use crate::runtime::Runtimes;
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

pub struct Node {
    pub config: Config,
    pub directory: Directory,
    pub gpus: Arc<Gpus>,
    pub runtimes: Runtimes,
    pub state: AgentState,
    pub shipping: Arc<Shipping>,
    pub snapshots: Snapshots,
    /// It has the keys of the purges that are under way, since each is ordered again until it is answered.
    pub purging: Mutex<BTreeSet<String>>,
    /// The controller's `--retain`.
    pub retain: watch::Sender<Option<Duration>>,
    /// The `HOST:PORT` of the controller that it was last connected to.
    pub controller: Mutex<String>,
}

impl Node {
    /// Whether a device filter keeps a user's job to its GPUs, or else the admin's.
    pub fn isolates(&self, is_a_users: bool) -> bool {
        let is_wanted =
            self.config.isolation == Isolation::All || (self.config.isolation == Isolation::Users && is_a_users);
        is_wanted && self.runtimes.enforcer.has_device_filter() && self.gpus.can_be_filtered()
    }
}
