//! What an agent offers and how it behaves, as flags of `ctl agent`, `ctl up` and `ctl doctor`.

use crate::output::failure::misuse;
use anyhow::Result;
use berth_agent::{Agent, Backend, Isolation, Mask, PodConfig, PowerControl, Standing};
use berth_host::host_name;
use berth_spec::units;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

// This machine's own cluster stores these, so a field that is added needs a serde default.
#[derive(Args, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeFlags {
    /// The node's name [default: the host name]
    #[arg(long, env = "BERTH_NAME")]
    name: Option<String>,
    /// Where the other nodes of a job reach this one [default: the address from which it reaches the controller]
    #[arg(long, env = "BERTH_ADVERTISE_HOST", value_name = "HOST", value_parser = host)]
    #[serde(default)]
    advertise: Option<String>,
    /// Offer only these GPUs [default: those in CUDA_VISIBLE_DEVICES, or in HIP's or ROCR's]
    #[arg(long, env = "BERTH_GPUS", value_name = "0,1,…", value_delimiter = ',')]
    gpus: Vec<u32>,
    #[arg(skip = Mask::of_this_process())]
    #[serde(default)]
    mask: Mask,
    /// A label that jobs can ask for
    #[arg(long, env = "BERTH_LABEL", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    label: Vec<(String, String)>,
    /// Offer this many simulated GPUs, and no real ones
    #[arg(long, env = "BERTH_SIMULATE_GPUS", value_name = "N", value_parser = clap::value_parser!(u32).range(0..=64))]
    pub simulate_gpus: Option<u32>,
    /// NVIDIA's library [default: libnvidia-ml.so.1, if there is one]
    #[arg(long, env = "BERTH_NVML_LIB", value_name = "PATH")]
    nvml_lib: Option<PathBuf>,
    /// Where to look for AMD and Hygon GPUs [default: /sys]
    #[arg(long, env = "BERTH_SYSFS_ROOT", value_name = "DIR")]
    sysfs_root: Option<PathBuf>,
    /// A GPU with this much memory in use is busy
    #[arg(long, env = "BERTH_BUSY_THRESHOLD", default_value = "1024MiB", value_name = "SIZE", value_parser = at_least_a_mebibyte)]
    busy_threshold: u64,
    /// A process of this name doesn't make a GPU busy
    #[arg(long, env = "BERTH_IGNORE_PROCESS", value_name = "NAME", value_delimiter = ',')]
    ignore_process: Vec<String>,
    /// How long a GPU stays busy after a stranger has left it
    #[arg(long, env = "BERTH_SETTLE", default_value = "3s", value_name = "DURATION", value_parser = duration)]
    settle: Duration,
    /// Place jobs with `gpu_share` beside strangers too, by the memory that is free
    #[arg(long, env = "BERTH_SHARE_BUSY_GPUS")]
    #[serde(default)]
    share_busy_gpus: bool,
    /// Whose jobs can open only their own GPUs. It takes an agent that is root
    #[arg(long, env = "BERTH_ISOLATE_GPUS", default_value = "users", value_name = "WHOSE")]
    #[serde(default)]
    isolate_gpus: Whose,
    /// Whether the agent may set power limits and clocks. `auto` goes by its privileges
    #[arg(long, env = "BERTH_POWER_CONTROL", default_value = "auto")]
    power_control: Permission,
    /// Jobs on this node at once
    #[arg(long, env = "BERTH_MAX_JOBS", default_value = "256", value_name = "N", value_parser = clap::value_parser!(u64).range(1..=2048))]
    max_jobs: u64,
    /// The most that is kept of one log: its head and its tail
    #[arg(long, env = "BERTH_LOG_CAP", default_value = "1GiB", value_name = "SIZE", value_parser = at_least_a_mebibyte)]
    log_cap: u64,
    /// The most that is copied to the controller of one output directory. The largest files stay on the node
    #[arg(long, env = "BERTH_OUTPUT_CAP", default_value = "1GiB", value_name = "SIZE", value_parser = at_least_a_mebibyte)]
    #[serde(default = "default_output_cap")]
    output_cap: u64,
    /// Delete output directories this long after their job has ended, such as 30d, unless they are the only copy [default: as the controller does]
    #[arg(long, env = "BERTH_RETAIN", value_name = "DURATION", value_parser = duration)]
    pub retain: Option<Duration>,
    /// A directory on which all of this machine's agents lock GPUs and ports. Nothing is written there
    #[arg(long, env = "BERTH_LOCK_DIR", default_value = "/dev", value_name = "DIR")]
    lock_dir: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Permission {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Whose {
    All,
    #[default]
    Users,
    None,
}

fn default_output_cap() -> u64 {
    1024
}

fn host(text: &str) -> Result<String, &'static str> {
    let is_a_name =
        !text.is_empty() && text.len() <= 253 && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    match text.parse::<IpAddr>() {
        Ok(address) if address.is_unspecified() => Err("give one address of this node, not one that stands for all"),
        Err(_) if !is_a_name => Err("write an IP address or a host name, with no port"),
        _ => Ok(text.to_owned()),
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write KEY=VALUE")
}

pub fn duration(text: &str) -> Result<Duration, String> {
    units::duration(text).map_err(|wanted| format!("use {wanted}"))
}

fn at_least_a_mebibyte(text: &str) -> Result<u64, String> {
    units::mebibytes(text).map(|mib| mib.max(1)).map_err(|wanted| format!("use {wanted}"))
}

impl NodeFlags {
    /// Makes the paths mean the same from any directory. A library's bare name is left for the loader to find.
    pub fn absolute(mut self) -> Result<NodeFlags> {
        let library = self.nvml_lib.iter_mut().filter(|path| path.components().count() > 1 || path.exists());
        for path in library.chain(&mut self.sysfs_root).chain([&mut self.lock_dir]) {
            *path = std::path::absolute(&*path)?;
        }
        Ok(self)
    }

    /// The variables that choose the GPUs, if no flag does.
    pub fn mask(&self) -> Option<&Mask> {
        Some(&self.mask).filter(|_| self.gpus.is_empty() && self.simulate_gpus.is_none())
    }

    pub fn backend(&self) -> Result<Backend> {
        let flags = self.clone().absolute()?;
        match (flags.simulate_gpus, flags.nvml_lib, flags.sysfs_root) {
            (Some(count), ..) => Ok(Backend::Simulated(count)),
            (_, Some(_), Some(_)) => {
                Err(misuse("an agent has one kind of GPU: give --nvml-lib or --sysfs-root, not both"))
            }
            (_, Some(library), _) => Ok(Backend::Nvml(library)),
            (_, _, Some(root)) => Ok(Backend::Sysfs(root)),
            _ => Ok(Backend::Detect),
        }
    }

    pub fn power_control(&self) -> PowerControl {
        match self.power_control {
            Permission::Auto => PowerControl::Auto,
            Permission::On => PowerControl::On,
            Permission::Off => PowerControl::Off,
        }
    }

    pub async fn open_agent(self, data_dir: PathBuf, pods: Option<PodConfig>, standing: Standing) -> Result<Agent> {
        let backend = self.backend()?;
        let power_control = self.power_control();
        let flags = self.absolute()?;
        Agent::open(berth_agent::Config {
            name: flags.name.unwrap_or_else(host_name),
            advertise: flags.advertise,
            data_dir,
            labels: flags.label.into_iter().collect(),
            backend,
            gpus: flags.gpus,
            mask: flags.mask,
            busy_threshold_mib: flags.busy_threshold,
            ignored_processes: flags.ignore_process,
            settle: flags.settle,
            shares_busy_gpus: flags.share_busy_gpus,
            isolation: match flags.isolate_gpus {
                Whose::All => Isolation::All,
                Whose::Users => Isolation::Users,
                Whose::None => Isolation::None,
            },
            power_control,
            max_jobs: flags.max_jobs,
            log_cap_bytes: flags.log_cap << 20,
            output_cap_bytes: flags.output_cap << 20,
            retain: flags.retain,
            lock_dir: flags.lock_dir,
            pods,
            standing,
        })
        .await
    }
}
