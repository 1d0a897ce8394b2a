//! The calls that `nvml-wrapper` lacks, or gets wrong on some cards and drivers.
//!
//! Each passes a live handle, and room that is valid for the call and as large as the call is told.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper_sys::bindings as raw;
use std::mem::zeroed;

#[derive(Clone, Copy)]
pub enum ProcessList {
    Compute,
    Graphics,
    Mps,
}

/// It uses version 2 of the calls, since drivers 535.43 to 535.86 give version 3 longer records than its header says.
pub fn processes(device: &Device<'_>, list: ProcessList) -> Result<Vec<ProcessInfo>, NvmlError> {
    const ROOM: u32 = 1024;
    let library = device.nvml().lib();
    let call = nvml_sym(match list {
        ProcessList::Compute => library.nvmlDeviceGetComputeRunningProcesses_v2.as_ref(),
        ProcessList::Graphics => library.nvmlDeviceGetGraphicsRunningProcesses_v2.as_ref(),
        ProcessList::Mps => library.nvmlDeviceGetMPSComputeRunningProcesses_v2.as_ref(),
    })?;
    let mut count = ROOM;
    // SAFETY: see the module's comment. All zeros are a valid record.
    let mut records = vec![unsafe { zeroed::<raw::nvmlProcessInfo_v2_t>() }; ROOM as usize];
    // SAFETY: see the module's comment.
    nvml_try(unsafe { call(device.handle(), &mut count, records.as_mut_ptr()) })?;
    Ok(records.into_iter().take(count as usize).map(ProcessInfo::from).collect())
}

/// Some cards have over 250.
pub fn graphics_clocks_mhz(device: &Device<'_>, memory_clock_mhz: u32) -> Result<Vec<u32>, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetSupportedGraphicsClocks.as_ref())?;
    let mut clocks = vec![0; 1024];
    let mut count = clocks.len() as u32;
    // SAFETY: see the module's comment.
    nvml_try(unsafe { call(device.handle(), memory_clock_mhz, &mut count, clocks.as_mut_ptr()) })?;
    clocks.truncate(count as usize);
    Ok(clocks)
}

/// Gives the bytes that there are and those in use, as drivers before 510 tell them.
pub fn memory_v1(device: &Device<'_>) -> Result<(u64, u64), NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    let mut memory = raw::nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: see the module's comment.
    nvml_try(unsafe { call(device.handle(), &mut memory) })?;
    Ok((memory.total, memory.used))
}

/// Whether it is behind an NVSwitch, and Fabric Manager hasn't joined it to the others.
pub fn lacks_its_fabric(device: &Device<'_>) -> Result<bool, NvmlError> {
    let library = device.nvml().lib();
    // SAFETY: see the module's comment. All zeros are a valid value of either structure.
    let (state, status) = unsafe {
        if let Ok(call) = &library.nvmlDeviceGetGpuFabricInfoV {
            let version = size_of::<raw::nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;
            // The bindings' structure is that of a later version, which begins as version 2 does.
            let mut fabric = raw::nvmlGpuFabricInfoV_t { version, ..zeroed() };
            nvml_try(call(device.handle(), &mut fabric))?;
            (fabric.state, fabric.status)
        } else {
            let mut fabric: raw::nvmlGpuFabricInfo_t = zeroed();
            nvml_try(nvml_sym(library.nvmlDeviceGetGpuFabricInfo.as_ref())?(device.handle(), &mut fabric))?;
            (fabric.state, fabric.status)
        }
    };
    Ok(match u32::from(state) {
        raw::NVML_GPU_FABRIC_STATE_NOT_SUPPORTED => false,
        raw::NVML_GPU_FABRIC_STATE_COMPLETED => nvml_try(status).is_err(),
        _ => true,
    })
}

/// It replaces the plain call from CUDA 14 on.
pub fn temperature_c(device: &Device<'_>) -> Result<u32, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetTemperatureV.as_ref())?;
    let version = size_of::<raw::nvmlTemperature_t>() as u32 | 1 << 24;
    let mut reading = raw::nvmlTemperature_t { version, sensorType: 0, temperature: 0 };
    // SAFETY: see the module's comment.
    nvml_try(unsafe { call(device.handle(), &mut reading) })?;
    Ok(reading.temperature.max(0) as u32)
}

/// It replaces the throttle reasons from CUDA 14 on, and has the same bits.
pub fn clock_event_reasons(device: &Device<'_>) -> Result<u64, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetCurrentClocksEventReasons.as_ref())?;
    let mut reasons = 0;
    // SAFETY: see the module's comment.
    nvml_try(unsafe { call(device.handle(), &mut reasons) })?;
    Ok(reasons)
}
