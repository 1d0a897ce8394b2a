//! NVIDIA GPUs, through NVML, which is loaded at run time.

use super::device::*;
use super::handle::{DEADLINE, no_answer};
use super::nvml_events::{self, LastXid};
use berth_proto::v1::{GpuInfo, Link, Range};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{
    Clock, EccCounter, MemoryError, P2pCapabilitiesIndex, P2pStatus, TemperatureSensor, TopologyLevel,
};
use nvml_wrapper::enums::device::{GpuLockedClocksSetting, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

struct NvmlDevice {
    nvml: Arc<Nvml>,
    index: u32,
    uuid: String,
    xids: OnceLock<Arc<LastXid>>,
}

/// The GPUs that a thread is describing, so that one which hangs costs one thread however often it is looked for.
static BEING_DESCRIBED: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

fn supported<T>(result: Result<T, NvmlError>) -> DriverResult<Option<T>> {
    match result {
        Err(NvmlError::NotSupported) => Ok(None),
        result => result.map(Some).map_err(explain),
    }
}

fn explain(error: NvmlError) -> String {
    match error {
        NvmlError::NoPermission => "NVML: no permission".to_owned(),
        NvmlError::GpuLost => "NVML: the GPU is lost".to_owned(),
        NvmlError::FailedToLoadSymbol(_) => "NVML lacks a function: Berth needs driver 510 or later".to_owned(),
        error => format!("NVML: {error}"),
    }
}

fn may_change_settings() -> bool {
    let capabilities = rustix::thread::capabilities(None);
    rustix::process::geteuid().is_root()
        && capabilities.is_ok_and(|sets| sets.effective.contains(rustix::thread::CapabilitySet::SYS_ADMIN))
}

pub(super) fn discover(library: &Path) -> DriverResult<Discovery> {
    let opened = Nvml::builder()
        .lib_path(library.as_os_str())
        .init()
        .and_then(|nvml| Ok((nvml.device_count()?, Arc::new(nvml))));
    let (count, nvml) = match opened {
        Ok(opened) => opened,
        Err(NvmlError::LibloadingError(error)) => {
            return Err(format!("can't load NVML from {}: {error}", library.display()));
        }
        Err(error) => return Ok(Discovery { problem: Some(explain(error)), ..Default::default() }),
    };
    let mut problem = None;
    let controllable = may_change_settings();
    let described = describe_all(&nvml, count);
    let answers: Vec<bool> = described.iter().map(Result::is_ok).collect();
    let gpus = (0..count).zip(described).map(|(index, described)| {
        let info = described.unwrap_or_else(|cause| {
            problem = Some(format!("GPU {index}: {cause}"));
            GpuInfo { index, model: "unknown".to_owned(), ..Default::default() }
        });
        let can_ask = |other: u32| other != index && answers[index as usize] && answers[other as usize];
        let links = (0..count)
            .map(|other| can_ask(other).then(|| link(&nvml, index, other)).flatten().unwrap_or(Link::System).into());
        let device = Arc::new(NvmlDevice { nvml: nvml.clone(), index, uuid: info.uuid.clone(), xids: OnceLock::new() });
        let near_cpus = answers[index as usize].then(|| near_cpus(&nvml, index)).flatten().unwrap_or_default();
        Found {
            info: GpuInfo { controllable, links: links.collect(), ..info },
            ordinal: index,
            near_cpus,
            device_files: Vec::new(),
            sensor: if answers[index as usize] { sensor(&nvml, index) } else { Sensor::default() },
            device,
        }
    });
    let gpus = gpus.collect();
    Ok(Discovery { vendor: Vendor::Nvidia, driver: nvml.sys_driver_version().unwrap_or_default(), gpus, problem })
}

/// Each on its own thread, so that one which hangs doesn't hide the others.
fn describe_all(nvml: &Arc<Nvml>, count: u32) -> Vec<DriverResult<GpuInfo>> {
    let begin = |index| {
        let (sender, receiver) = mpsc::channel();
        let nvml = nvml.clone();
        if BEING_DESCRIBED.lock().insert(index) {
            let spawned = std::thread::Builder::new().spawn(move || {
                let described = describe(&nvml, index);
                BEING_DESCRIBED.lock().remove(&index);
                sender.send(described).is_ok()
            });
            let _ = spawned.inspect_err(|_| _ = BEING_DESCRIBED.lock().remove(&index));
        }
        receiver
    };
    let (answers, deadline): (Vec<_>, _) = ((0..count).map(begin).collect(), Instant::now() + DEADLINE);
    let wait = |answer: mpsc::Receiver<_>| answer.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    answers.into_iter().map(|answer| wait(answer).unwrap_or_else(|_| Err(no_answer()))).collect()
}

fn link(nvml: &Nvml, index: u32, other: u32) -> Option<Link> {
    let device = nvml.device_by_index(index).ok()?;
    let other = nvml.device_by_index(other).ok()?;
    // Unlike a link's far end, this is right behind an NVSwitch too.
    if matches!(device.p2p_status(&other, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok)) {
        return Some(Link::Fast);
    }
    Some(match device.topology_common_ancestor(other).ok()? {
        TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple => Link::Switch,
        TopologyLevel::HostBridge | TopologyLevel::Node => Link::Numa,
        TopologyLevel::System => Link::System,
    })
}

fn near_cpus(nvml: &Nvml, index: u32) -> Option<Vec<usize>> {
    const BITS: usize = std::ffi::c_ulong::BITS as usize;
    let words = nvml.device_by_index(index).ok()?.cpu_affinity(1024 / BITS).ok()?;
    Some((0..words.len() * BITS).filter(|cpu| words[cpu / BITS] >> (cpu % BITS) & 1 == 1).collect())
}

/// From Ampere on, except on the A100's chip, power is the mean over the last second.
fn sensor(nvml: &Nvml, index: u32) -> Sensor {
    let capability = nvml.device_by_index(index).and_then(|device| device.cuda_compute_capability());
    let is_instant = capability.is_ok_and(|capability| (capability.major, capability.minor) <= (8, 0));
    Sensor { averages_over_s: if is_instant { 0.0 } else { 1.0 }, shared_with: None }
}

fn is_in_mig_mode(device: &nvml_wrapper::Device<'_>) -> bool {
    device.mig_mode().is_ok_and(|mode| mode.current != 0)
}

fn describe(nvml: &Nvml, index: u32) -> DriverResult<GpuInfo> {
    let device = nvml.device_by_index(index).map_err(explain)?;
    // In MIG mode, reading the memory needs privileges.
    let memory =
        supported(device.memory_info()).or_else(|cause| if is_in_mig_mode(&device) { Ok(None) } else { Err(cause) });
    let power_range = device.power_management_limit_constraints().ok();
    let least_clock = || {
        device
            .supported_memory_clocks()
            .ok()?
            .into_iter()
            .filter_map(|memory| device.supported_graphics_clocks(memory).ok())
            .flatten()
            .min()
    };
    Ok(GpuInfo {
        index,
        uuid: device.uuid().map_err(explain)?,
        model: device.name().map_err(explain)?,
        memory_total_mib: memory?.map(|memory| memory.total >> 20),
        power_range_mw: power_range.map(|range| Range { least: range.min_limit, most: range.max_limit }),
        clock_range_mhz: device
            .max_clock_info(Clock::Graphics)
            .ok()
            .map(|most| Range { least: least_clock().unwrap_or(1), most }),
        ..Default::default()
    })
}

impl NvmlDevice {
    /// Checks the UUID, since indexes can shift when a GPU is lost.
    fn handle(&self) -> DriverResult<nvml_wrapper::Device<'_>> {
        let device = self.nvml.device_by_index(self.index).map_err(explain)?;
        if device.uuid().map_err(explain)? == self.uuid {
            Ok(device)
        } else {
            Err("it isn't identified yet".to_owned())
        }
    }
}

fn sample_of(device: &nvml_wrapper::Device<'_>) -> DriverResult<Sample> {
    Ok(Sample {
        memory_used_mib: supported(device.memory_info())?.map(|memory| memory.used >> 20),
        watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
    })
}

impl Device for NvmlDevice {
    fn health(&self) -> Health {
        let last_xid = *self.xids.get_or_init(|| nvml_events::listen(self.nvml.clone(), self.index)).lock();
        let device = self.nvml.device_by_index(self.index);
        let out_of_service = match device.as_ref().map(|device| (device, device.memory_info())) {
            Err(NvmlError::GpuLost) | Ok((_, Err(NvmlError::GpuLost))) => Some(explain(NvmlError::GpuLost)),
            Err(NvmlError::ResetRequired) | Ok((_, Err(NvmlError::ResetRequired))) => {
                Some("NVML: the GPU needs a reset".to_owned())
            }
            Ok((device, _)) if is_in_mig_mode(device) => {
                Some("it is in MIG mode, and Berth uses only whole GPUs".to_owned())
            }
            _ => None,
        };
        let errors = device.and_then(|device| device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile));
        Health { out_of_service, last_xid, uncorrected_errors: errors.ok() }
    }

    fn gauges(&self) -> DriverResult<Reading> {
        let device = self.handle()?;
        let thermal = ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
        let Sample { watts, memory_used_mib } = sample_of(&device)?;
        Ok(Reading {
            memory_used_mib,
            watts,
            processes: Vec::new(),
            utilization_pct: device.utilization_rates().ok().map(|rates| rates.gpu),
            enforced_limit_mw: device.enforced_power_limit().or_else(|_| device.power_management_limit()).ok(),
            temperature_c: device.temperature(TemperatureSensor::Gpu).ok(),
            clock_mhz: device.clock_info(Clock::SM).ok(),
            too_hot: device.current_throttle_reasons().is_ok_and(|reasons| reasons.intersects(thermal)),
        })
    }

    fn processes(&self) -> DriverResult<Vec<GpuProcess>> {
        let process = |process: nvml_wrapper::struct_wrappers::device::ProcessInfo| GpuProcess {
            pid: process.pid,
            memory_mib: if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory { Some(bytes >> 20) } else { None },
        };
        Ok(supported(self.handle()?.running_compute_processes())?
            .unwrap_or_default()
            .into_iter()
            .map(process)
            .collect())
    }

    fn sample(&self) -> DriverResult<Sample> {
        sample_of(&self.handle()?)
    }

    fn energy_j(&self) -> Option<f64> {
        self.handle().ok()?.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1e3)
    }

    fn power_limit_mw(&self) -> DriverResult<Option<u32>> {
        supported(self.handle()?.power_management_limit())
    }

    fn default_power_limit_mw(&self) -> DriverResult<Option<u32>> {
        supported(self.handle()?.power_management_limit_default())
    }

    fn set_power_limit_mw(&self, limit: u32) -> DriverResult<()> {
        self.handle()?.set_power_management_limit(limit).map_err(explain)
    }

    fn lock_clock_mhz(&self, clock: Option<u32>) -> DriverResult<()> {
        let mut device = self.handle()?;
        let result = match clock {
            Some(clock) => device
                .set_gpu_locked_clocks(GpuLockedClocksSetting::Numeric { min_clock_mhz: clock, max_clock_mhz: clock }),
            None => device.reset_gpu_locked_clocks(),
        };
        result.map_err(explain)
    }
}
