//! NVIDIA GPUs, through NVML, which is loaded at run time.

use super::device::*;
use berth_proto::v1::{GpuInfo, Link, Range};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, P2pCapabilitiesIndex, P2pStatus, TemperatureSensor, TopologyLevel};
use nvml_wrapper::enums::device::{GpuLockedClocksSetting, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use std::path::Path;
use std::sync::Arc;

/// The bit in `CapEff` that changing a GPU's settings needs.
const CAP_SYS_ADMIN: u64 = 1 << 21;

struct NvmlDevice {
    nvml: Arc<Nvml>,
    index: u32,
    uuid: String,
}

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
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let capabilities =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    rustix::process::geteuid().is_root() && capabilities.is_some_and(|bits| bits & CAP_SYS_ADMIN != 0)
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
    let (mut problem, controllable) = (None, may_change_settings());
    let gpus = (0..count).map(|index| {
        let info = describe(&nvml, index, count).unwrap_or_else(|cause| {
            problem = Some(format!("GPU {index}: {cause}"));
            GpuInfo { index, model: "unknown".to_owned(), ..Default::default() }
        });
        let device = Arc::new(NvmlDevice { nvml: nvml.clone(), index, uuid: info.uuid.clone() });
        Found { info: GpuInfo { controllable, ..info }, ordinal: index, device }
    });
    let gpus = gpus.collect();
    Ok(Discovery { vendor: Vendor::Nvidia, driver: nvml.sys_driver_version().unwrap_or_default(), gpus, problem })
}

fn describe(nvml: &Nvml, index: u32, count: u32) -> DriverResult<GpuInfo> {
    let device = nvml.device_by_index(index).map_err(explain)?;
    let link = |other: u32| {
        let other = nvml.device_by_index(other).ok().filter(|_| other != index)?;
        // Unlike a link's far end, this is right behind an NVSwitch too.
        if matches!(device.p2p_status(&other, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok)) {
            return Some(Link::Fast);
        }
        Some(match device.topology_common_ancestor(other).ok()? {
            TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple => Link::Switch,
            TopologyLevel::HostBridge | TopologyLevel::Node => Link::Numa,
            TopologyLevel::System => Link::System,
        })
    };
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
        memory_total_mib: supported(device.memory_info())?.map(|memory| memory.total >> 20),
        power_range_mw: power_range.map(|range| Range { least: range.min_limit, most: range.max_limit }),
        clock_range_mhz: device
            .max_clock_info(Clock::Graphics)
            .ok()
            .map(|most| Range { least: least_clock().unwrap_or(1), most }),
        controllable: false,
        links: (0..count).map(|other| link(other).unwrap_or(Link::System).into()).collect(),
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

fn power_of(device: &nvml_wrapper::Device<'_>) -> Power {
    Power {
        watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        joules: device.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1e3),
    }
}

impl Device for NvmlDevice {
    fn read(&self) -> DriverResult<Reading> {
        let device = self.handle()?;
        let process = |process: nvml_wrapper::struct_wrappers::device::ProcessInfo| GpuProcess {
            pid: process.pid,
            memory_mib: if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory { Some(bytes >> 20) } else { None },
        };
        let thermal = ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
        Ok(Reading {
            memory_used_mib: supported(device.memory_info())?.map(|memory| memory.used >> 20),
            processes: supported(device.running_compute_processes())?
                .unwrap_or_default()
                .into_iter()
                .map(process)
                .collect(),
            utilization_pct: device.utilization_rates().ok().map(|rates| rates.gpu),
            enforced_limit_mw: device.enforced_power_limit().or_else(|_| device.power_management_limit()).ok(),
            temperature_c: device.temperature(TemperatureSensor::Gpu).ok(),
            clock_mhz: device.clock_info(Clock::SM).ok(),
            too_hot: device.current_throttle_reasons().is_ok_and(|reasons| reasons.intersects(thermal)),
            // Last, so that it is nearest to the time that the caller notes.
            power: power_of(&device),
        })
    }

    fn power(&self) -> Power {
        self.handle().map(|device| power_of(&device)).unwrap_or_default()
    }

    fn power_limit_mw(&self) -> DriverResult<Option<u32>> {
        supported(self.handle()?.power_management_limit())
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
