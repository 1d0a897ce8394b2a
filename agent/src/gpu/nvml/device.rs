//! One GPU's readings and settings. This runs in the driver's process.

use super::events::{self, LastXid};
use super::{explain, is_wsl, supported};
use crate::gpu::device::*;
use crate::host::processes::Process;
use berth_host::sys::nvml::{self as raw, ProcessList};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, ComputeMode, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::{GpuLockedClocksSetting, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use std::sync::Arc;

/// A desktop holds more than this. Where less is unexplained, the jobs are spared the list of graphics processes.
const UNEXPLAINED_MIB: u64 = 64;

pub struct NvmlDevice {
    nvml: Arc<Nvml>,
    index: u32,
    pub uuid: String,
    /// What NVML calls used has Windows' own use in it under WSL2, and on a GH200 the page cache.
    counts_only_processes: bool,
    last_xid: Arc<LastXid>,
}

#[derive(Clone, Copy)]
pub struct Memory {
    pub total_mib: u64,
    pub reserved_mib: u64,
    used_mib: u64,
}

pub fn memory(device: &nvml_wrapper::Device<'_>) -> DriverResult<Option<Memory>> {
    let bytes = match device.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_)) => raw::memory_v1(device).map(|(total, used)| (total, 0, used)),
        memory => memory.map(|memory| (memory.total, memory.reserved, memory.used)),
    };
    let in_mib = |(total, reserved, used): (u64, u64, u64)| Memory {
        total_mib: total >> 20,
        reserved_mib: reserved.div_ceil(1 << 20),
        used_mib: used >> 20,
    };
    Ok(supported(bytes)?.map(in_mib))
}

pub fn is_in_mig_mode(device: &nvml_wrapper::Device<'_>) -> bool {
    device.mig_mode().is_ok_and(|mode| mode.current != 0)
}

fn why_out_of_service(device: &nvml_wrapper::Device<'_>) -> Option<String> {
    let cause = match device.memory_info() {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => return Some(explain(error)),
        _ if is_in_mig_mode(device) => "it is in MIG mode, and Berth uses only whole GPUs",
        _ if matches!(device.compute_mode(), Ok(ComputeMode::Prohibited)) => {
            "its compute mode is PROHIBITED; `nvidia-smi -c DEFAULT` allows programs again"
        }
        _ if raw::lacks_its_fabric(device).unwrap_or(false) => {
            "it hasn't joined its NVSwitch, so CUDA can't start; see that nvidia-fabricmanager runs"
        }
        _ => return None,
    };
    Some(cause.to_owned())
}

/// Adds each process once, whichever lists have it.
fn add_listed(all: &mut Vec<GpuProcess>, device: &nvml_wrapper::Device<'_>, list: ProcessList) -> DriverResult<()> {
    let draws = matches!(list, ProcessList::Graphics);
    for listed in supported(raw::processes(device, list))?.unwrap_or_default() {
        let memory_mib = if let UsedGpuMemory::Used(bytes) = listed.used_gpu_memory { Some(bytes >> 20) } else { None };
        match all.iter_mut().find(|known| known.pid == listed.pid) {
            Some(known) => known.draws |= draws,
            None => all.push(GpuProcess { pid: listed.pid, memory_mib, draws }),
        }
    }
    Ok(())
}

impl NvmlDevice {
    pub fn open(nvml: Arc<Nvml>, index: u32, uuid: String) -> NvmlDevice {
        let is_a_numa_node = nvml.device_by_index(index).and_then(|device| device.numa_node_id()).is_ok();
        let last_xid = events::listen(nvml.clone(), index);
        NvmlDevice { nvml, index, uuid, counts_only_processes: is_a_numa_node || is_wsl(), last_xid }
    }

    /// Checks the UUID, since indexes can shift when a GPU is lost.
    fn handle(&self) -> DriverResult<nvml_wrapper::Device<'_>> {
        let device = self.nvml.device_by_index(self.index).map_err(explain)?;
        if device.uuid().map_err(explain)? == self.uuid {
            Ok(device)
        } else {
            Err("it isn't identified yet".to_owned())
        }
    }

    fn sample_of(&self, device: &nvml_wrapper::Device<'_>) -> DriverResult<Sample> {
        Ok(Sample {
            memory_used_mib: memory(device)?.filter(|_| !self.counts_only_processes).map(|memory| memory.used_mib),
            watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        })
    }

    fn gauges_of(&self, device: &nvml_wrapper::Device<'_>) -> DriverResult<Reading> {
        let Sample { watts, memory_used_mib } = self.sample_of(device)?;
        let newer_reasons = |_| raw::clock_event_reasons(device).map(ThrottleReasons::from_bits_truncate);
        let reasons = device.current_throttle_reasons().or_else(newer_reasons).unwrap_or(ThrottleReasons::empty());
        Ok(Reading {
            memory_used_mib,
            watts,
            processes: Vec::new(),
            utilization_pct: device.utilization_rates().ok().map(|rates| rates.gpu),
            enforced_limit_mw: device.enforced_power_limit().or_else(|_| device.power_management_limit()).ok(),
            temperature_c: device.temperature(TemperatureSensor::Gpu).or_else(|_| raw::temperature_c(device)).ok(),
            clock_mhz: device.clock_info(Clock::SM).ok(),
            too_hot: reasons.intersects(ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN),
            is_braked: reasons.contains(ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN),
        })
    }

    fn read(&self) -> DriverResult<Reading> {
        let device = self.handle()?;
        let mut processes = Vec::new();
        add_listed(&mut processes, &device, ProcessList::Compute)?;
        let mut reading = self.gauges_of(&device)?;
        if processes.iter().filter_map(|process| Process::find(process.pid)).any(|it| it.is_named(MPS_SERVER)) {
            add_listed(&mut processes, &device, ProcessList::Mps)?;
        }
        let explained = memory_of(&processes).unwrap_or(0);
        if reading.memory_used_mib.is_none_or(|used| used > explained + UNEXPLAINED_MIB) {
            add_listed(&mut processes, &device, ProcessList::Graphics)?;
        }
        if self.counts_only_processes && !is_wsl() {
            reading.memory_used_mib = memory_of(&processes);
        }
        Ok(Reading { processes, ..reading })
    }

    fn energy_j(&self) -> Option<f64> {
        self.handle().ok()?.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1e3)
    }
}

impl Device for NvmlDevice {
    fn health(&self) -> Health {
        let device = self.nvml.device_by_index(self.index);
        let errors = device.iter().flat_map(|it| it.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile));
        let uncorrected_errors = errors.last();
        let out_of_service = match device {
            Ok(device) => why_out_of_service(&device),
            Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Some(explain(error)),
            Err(_) => None,
        };
        Health { out_of_service, last_xid: *self.last_xid.lock(), uncorrected_errors }
    }

    fn gauges(&self) -> DriverResult<Reading> {
        self.gauges_of(&self.handle()?)
    }

    fn look(&self) -> Look {
        let look = Look::of(self, || self.read());
        let needs_counter = look.reading.as_ref().is_ok_and(|reading| reading.watts.is_none());
        Look { counter: if needs_counter { self.energy_j() } else { None }, ..look }
    }

    fn counter_and_gauges(&self) -> DriverResult<(Option<f64>, Reading)> {
        Ok((self.energy_j(), self.gauges()?))
    }

    fn sample(&self) -> DriverResult<Sample> {
        self.sample_of(&self.handle()?)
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
