//! What the agent needs of a GPU driver. Every call may block or hang.

use super::{nvml, simulated, sysfs};
use berth_proto::v1::GpuInfo;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::Arc;

/// An error is a short phrase for a person.
pub type DriverResult<T> = Result<T, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Backend {
    /// NVIDIA's if its library is there, or else AMD's or Hygon's, or else no GPUs. Never simulated ones.
    Detect,
    Nvml(PathBuf),
    Sysfs(PathBuf),
    Simulated(u32),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
    Simulated,
}

#[derive(Default)]
pub struct Discovery {
    pub vendor: Vendor,
    pub driver: String,
    pub gpus: Vec<Found>,
    /// Why it must be tried again.
    pub problem: Option<String>,
}

pub struct Found {
    pub info: GpuInfo,
    /// Its number in the visibility variables, which on AMD isn't its index.
    pub ordinal: u32,
    pub near_cpus: Vec<usize>,
    /// What a container needs in order to use it, where no runtime sees to that.
    pub device_files: Vec<PathBuf>,
    pub sensor: Sensor,
    pub device: Arc<dyn Device>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuProcess {
    pub pid: u32,
    pub memory_mib: Option<u64>,
}

/// What a GPU's reading of power covers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sensor {
    /// It is the mean over this many seconds.
    pub averages_over_s: f64,
    /// The index of a GPU on the same card. The lower of the two reads for both.
    pub shared_with: Option<u32>,
}

/// What is cheap enough to read several times a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub watts: Option<f64>,
    pub memory_used_mib: Option<u64>,
}

/// Whatever the device doesn't support is `None`, never 0.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub memory_used_mib: Option<u64>,
    pub processes: Vec<GpuProcess>,
    pub utilization_pct: Option<u32>,
    pub watts: Option<f64>,
    pub enforced_limit_mw: Option<u32>,
    pub temperature_c: Option<u32>,
    pub clock_mhz: Option<u32>,
    pub too_hot: bool,
}

#[derive(Default)]
pub struct Health {
    /// Why it can't be used, for as long as that lasts.
    pub out_of_service: Option<String>,
    /// The last hardware Xid, after a number that is higher for each event.
    pub last_xid: Option<(u64, u64)>,
    /// Since the driver was loaded, or the GPU reset.
    pub uncorrected_errors: Option<u64>,
}

pub trait Device: Send + Sync {
    fn health(&self) -> Health;
    /// All but the processes.
    fn gauges(&self) -> DriverResult<Reading>;
    /// NVIDIA's driver answers this under a lock on all GPUs, which holds up their jobs.
    fn processes(&self) -> DriverResult<Vec<GpuProcess>>;
    /// Fails if it can't tell whether the GPU is in use.
    fn read(&self) -> DriverResult<Reading> {
        let processes = self.processes()?;
        Ok(Reading { processes, ..self.gauges()? })
    }
    fn sample(&self) -> DriverResult<Sample>;
    /// A counter that starts anywhere. On some GPUs each read costs it about 10 ms of energy, for all who read it.
    fn energy_j(&self) -> Option<f64> {
        None
    }
    /// The limit that was set, which may not be the one enforced.
    fn power_limit_mw(&self) -> DriverResult<Option<u32>>;
    /// The card's own.
    fn default_power_limit_mw(&self) -> DriverResult<Option<u32>>;
    fn set_power_limit_mw(&self, limit: u32) -> DriverResult<()>;
    fn lock_clock_mhz(&self, clock: Option<u32>) -> DriverResult<()>;
}

impl Backend {
    /// An error means a wrong flag. What may pass is a `problem`.
    pub(crate) fn discover(&self) -> DriverResult<Discovery> {
        match self {
            Backend::Nvml(library) => nvml::discover(library),
            Backend::Sysfs(root) if !root.is_dir() => Err(format!("--sysfs-root {} isn't a directory", root.display())),
            Backend::Sysfs(root) => Ok(sysfs::discover(root)),
            Backend::Simulated(count) => Ok(simulated::discover(*count)),
            Backend::Detect => match (nvml::discover("libnvidia-ml.so.1".as_ref()), sysfs::discover("/sys".as_ref())) {
                (Ok(nvidia), amd) if !nvidia.gpus.is_empty() || amd.gpus.is_empty() => Ok(nvidia),
                (_, amd) => Ok(amd),
            },
        }
    }
}
