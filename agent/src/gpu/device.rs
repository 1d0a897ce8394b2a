//! What the agent needs of a GPU driver. Every call may block or hang.

use berth_proto::v1::GpuInfo;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// An error is a short phrase for a person.
pub type DriverResult<T> = Result<T, String>;

/// A character device's major and minor.
pub type DeviceNumber = (u32, u32);

/// It is for a device's directory in sysfs.
pub fn device_number(directory: &Path) -> Option<DeviceNumber> {
    let text = std::fs::read_to_string(directory.join("dev")).ok()?;
    let (major, minor) = text.trim().split_once(':')?;
    major.parse().ok().zip(minor.parse().ok())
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
    /// Those of all the machine's GPUs, as far as a device filter can keep a job from them.
    pub device_numbers: Vec<DeviceNumber>,
    /// Under WSL2 one device stands for all GPUs, so a container sees them all, as the host numbers them.
    pub has_one_device: bool,
}

pub struct Found {
    pub info: GpuInfo,
    /// Its number in the visibility variables, which on AMD isn't its index.
    pub ordinal: u32,
    pub near_cpus: Vec<usize>,
    /// What a container needs in order to use it, where no runtime sees to that.
    pub device_files: Vec<PathBuf>,
    pub device_numbers: Vec<DeviceNumber>,
    pub sensor: Sensor,
    /// A processor's own, on which most programs crash.
    pub is_built_in: bool,
    /// Why it couldn't be described just now.
    pub failure: Option<String>,
    pub is_in_mig_mode: bool,
    pub device: Arc<dyn Device>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    pub memory_mib: Option<u64>,
    /// Whether it has a graphics context, as a desktop's programs do.
    pub draws: bool,
}

pub const MPS_SERVER: &str = "nvidia-cuda-mps-server";

/// It is `None` if any one's is unknown.
pub fn memory_of(processes: &[GpuProcess]) -> Option<u64> {
    processes.iter().map(|process| process.memory_mib).sum()
}

/// What a GPU's reading of power covers.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sensor {
    /// It is the mean over this many seconds.
    pub averages_over_s: f64,
    /// The index of a GPU on the same card. The lower of the two reads for both.
    pub shared_with: Option<u32>,
}

/// What is cheap enough to read several times a second.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub watts: Option<f64>,
    pub memory_used_mib: Option<u64>,
}

/// Whatever the device doesn't support is `None`, never 0.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub memory_used_mib: Option<u64>,
    pub processes: Vec<GpuProcess>,
    pub utilization_pct: Option<u32>,
    pub watts: Option<f64>,
    pub enforced_limit_mw: Option<u32>,
    pub temperature_c: Option<u32>,
    pub clock_mhz: Option<u32>,
    pub too_hot: bool,
    /// Whether the power supply has asserted the brake, which at least halves the clock.
    pub is_braked: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Health {
    /// Why it can't be used, for as long as that lasts.
    pub out_of_service: Option<String>,
    /// The last hardware Xid, after a number that is higher for each event.
    pub last_xid: Option<(u64, u64)>,
    /// Since the driver was loaded, or the GPU reset.
    pub uncorrected_errors: Option<u64>,
}

/// All that is needed to judge a GPU, and to put its power limit back.
#[derive(Clone, Serialize, Deserialize)]
pub struct Look {
    /// On the clock that counts from boot.
    pub asked_at: Duration,
    pub health: Health,
    pub reading: DriverResult<Reading>,
    /// The energy counter is left alone where power tells as much.
    pub counter: Option<f64>,
    pub power_limit_mw: DriverResult<Option<u32>>,
}

impl Look {
    /// `read` gives the gauges and the processes. The energy counter is left to the caller.
    pub fn of(device: &dyn Device, read: impl FnOnce() -> DriverResult<Reading>) -> Look {
        let asked_at = berth_host::time_since_boot();
        let reading = read();
        Look { asked_at, health: device.health(), reading, counter: None, power_limit_mw: device.power_limit_mw() }
    }

    pub fn failed(asked_at: Duration, cause: &str) -> Look {
        Look {
            asked_at,
            health: Health { out_of_service: Some(cause.to_owned()), ..Health::default() },
            reading: Err(cause.to_owned()),
            counter: None,
            power_limit_mw: Err(cause.to_owned()),
        }
    }
}

pub trait Device: Send + Sync {
    /// It lists the processes. NVIDIA's driver does that under a lock on all GPUs, which holds up their jobs.
    fn look(&self) -> Look;
    fn health(&self) -> Health;
    /// All but the processes.
    fn gauges(&self) -> DriverResult<Reading>;
    /// The energy counter starts anywhere. On some GPUs each read costs it about 10 ms of energy, for all who read it.
    fn counter_and_gauges(&self) -> DriverResult<(Option<f64>, Reading)> {
        Ok((None, self.gauges()?))
    }
    fn sample(&self) -> DriverResult<Sample>;
    /// The limit that was set, which may not be the one enforced.
    fn power_limit_mw(&self) -> DriverResult<Option<u32>>;
    /// The card's own.
    fn default_power_limit_mw(&self) -> DriverResult<Option<u32>>;
    fn set_power_limit_mw(&self, limit: u32) -> DriverResult<()>;
    fn lock_clock_mhz(&self, clock: Option<u32>) -> DriverResult<()>;

    /// Closes the GPU until the next call. It doesn't wait for the driver.
    fn let_go(&self) {}

    /// Whether an upgrade has replaced the library through which it is open.
    fn is_outdated(&self) -> bool {
        false
    }
}
