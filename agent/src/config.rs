//! What an agent is started with.

use crate::gpu::{Backend, GpuConfig, Mask, PowerControl, Standing};
use crate::runtime::pod::PodConfig;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// Whose jobs can open only their own GPUs.
#[derive(Clone, Copy, PartialEq)]
pub enum Isolation {
    All,
    Users,
    None,
}

pub struct Config {
    pub name: String,
    /// Where the other members of a group find this node.
    pub advertise: Option<String>,
    pub data_dir: PathBuf,
    pub labels: BTreeMap<String, String>,
    pub backend: Backend,
    /// The indexes to offer. If there are none, `mask` chooses.
    pub gpus: Vec<u32>,
    pub mask: Mask,
    pub busy_threshold_mib: u64,
    pub ignored_processes: Vec<String>,
    pub settle: Duration,
    pub shares_busy_gpus: bool,
    pub isolation: Isolation,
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

impl Config {
    pub(crate) fn of_gpus(&self) -> GpuConfig {
        GpuConfig {
            name: self.name.clone(),
            backend: self.backend.clone(),
            gpus: self.gpus.clone(),
            mask: self.mask.clone(),
            busy_threshold_mib: self.busy_threshold_mib,
            ignored_processes: self.ignored_processes.clone(),
            settle: self.settle,
            shares_busy_gpus: self.shares_busy_gpus,
            power_control: self.power_control,
            standing: self.standing,
            labels: self.labels.clone(),
            max_jobs: self.max_jobs,
            lock_dir: self.lock_dir.clone(),
            data_dir: self.data_dir.clone(),
        }
    }
}
