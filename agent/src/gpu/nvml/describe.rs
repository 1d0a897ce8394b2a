//! What stays the same about a GPU. This runs in the driver's process.

use super::device::{is_in_mig_mode, memory};
use super::{explain, is_wsl};
use crate::gpu::device::DriverResult;
use berth_host::sys;
use berth_proto::v1::Link;
use nvml_wrapper::enum_wrappers::device::{Clock, ComputeMode, P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Description {
    pub uuid: String,
    pub model: String,
    pub memory_mib: Option<u64>,
    pub shareable_mib: Option<u64>,
    pub power_range_mw: Option<(u32, u32)>,
    pub clock_range_mhz: Option<(u32, u32)>,
    pub near_cpus: Vec<usize>,
    pub minor: Option<u32>,
    /// As sysfs spells it.
    pub pci_address: Option<String>,
    /// Whether its power is a mean over the last second.
    pub averages_power: bool,
    pub is_in_mig_mode: bool,
}

pub fn describe(nvml: &Nvml, index: u32) -> DriverResult<Description> {
    let device = nvml.device_by_index(index).map_err(explain)?;
    let is_in_mig_mode = is_in_mig_mode(&device);
    // In MIG mode, reading the memory needs privileges.
    let memory = memory(&device).or_else(|cause| if is_in_mig_mode { Ok(None) } else { Err(cause) })?;
    // WSL2 doesn't say what each process holds, so no share could be kept to.
    let can_be_shared = !is_wsl() && !matches!(device.compute_mode(), Ok(ComputeMode::ExclusiveProcess));
    let capability = device.cuda_compute_capability();
    let pci = device.pci_info().ok();
    Ok(Description {
        uuid: device.uuid().map_err(explain)?,
        model: match device.name() {
            // Driver 555 under WSL2 gives bytes that are no text.
            Err(NvmlError::Utf8Error(_)) => "NVIDIA GPU".to_owned(),
            name => name.map_err(explain)?,
        },
        memory_mib: memory.map(|memory| memory.total_mib),
        shareable_mib: memory.filter(|_| can_be_shared).map(|it| it.total_mib.saturating_sub(it.reserved_mib)),
        power_range_mw: device.power_management_limit_constraints().ok().map(|it| (it.min_limit, it.max_limit)),
        clock_range_mhz: device.max_clock_info(Clock::Graphics).ok().map(|most| (least_clock(&device), most)),
        near_cpus: near_cpus(&device),
        minor: device.minor_number().ok(),
        pci_address: pci.map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)),
        // From Ampere on, except on the A100's chip.
        averages_power: !capability.is_ok_and(|capability| (capability.major, capability.minor) <= (8, 0)),
        is_in_mig_mode,
    })
}

fn least_clock(device: &Device<'_>) -> u32 {
    let of_memory = device.supported_memory_clocks().unwrap_or_default().into_iter();
    of_memory.filter_map(|memory| sys::nvml::graphics_clocks_mhz(device, memory).ok()).flatten().min().unwrap_or(1)
}

fn near_cpus(device: &Device<'_>) -> Vec<usize> {
    const BITS: usize = std::ffi::c_ulong::BITS as usize;
    let words = device.cpu_affinity(1024 / BITS).unwrap_or_default();
    (0..words.len() * BITS).filter(|cpu| words[cpu / BITS] >> (cpu % BITS) & 1 == 1).collect()
}

/// Gives the link from each GPU to each, and asks only about those that have answered.
pub fn links(nvml: &Nvml, has_answered: &[bool]) -> Vec<Vec<i32>> {
    let all = || (0..).zip(has_answered);
    let from = |(index, has_answered): (u32, &bool)| {
        let to = |(other, too): (u32, &bool)| {
            let can_ask = other != index && *has_answered && *too;
            can_ask.then(|| link(nvml, index, other)).flatten().unwrap_or(Link::System).into()
        };
        all().map(to).collect()
    };
    all().map(from).collect()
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
