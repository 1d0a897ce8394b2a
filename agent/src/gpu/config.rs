//! Which GPUs the agent offers, and on what terms.

use super::{Backend, Mask, PowerControl};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub struct GpuConfig {
    /// The node's name, which the advice about a faulty GPU mentions.
    pub name: String,
    pub backend: Backend,
    /// The indexes to offer. If there are none, `mask` chooses.
    pub gpus: Vec<u32>,
    pub mask: Mask,
    pub busy_threshold_mib: u64,
    pub ignored_processes: Vec<String>,
    pub settle: Duration,
    /// Whether shares are placed beside strangers too.
    pub shares_busy_gpus: bool,
    pub power_control: PowerControl,
    pub standing: Standing,
    pub labels: BTreeMap<String, String>,
    pub max_jobs: u64,
    /// All agents on one machine must use the same.
    pub lock_dir: PathBuf,
    pub data_dir: PathBuf,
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
