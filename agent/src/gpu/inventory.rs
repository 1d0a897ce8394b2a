//! What the node offers: the discovered GPUs that the flags and variables allow, and its CPUs and memory.

use super::GpuConfig;
use super::device::{DeviceNumber, Discovery, Found, Vendor};
use super::{Gpu, PowerControl};
use crate::host::cgroup;
use berth_model::text::joined;
use berth_proto::v1::Inventory;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Offer {
    pub vendor: Vendor,
    pub inventory: Inventory,
    pub gpus: Vec<Arc<Gpu>>,
    /// Says so if a variable has chosen the GPUs.
    pub narrowed: Option<String>,
    pub device_numbers: BTreeSet<DeviceNumber>,
    pub has_one_device: bool,
    /// Whether the runtime may leave out one of those that aren't offered when it counts them.
    pub has_a_doubtful_gpu: bool,
    /// Why each of the offered ones couldn't be described, by index.
    pub failures: BTreeMap<u32, String>,
}

impl Offer {
    pub fn new(config: &GpuConfig, discovery: Discovery, earlier: &[Arc<Gpu>]) -> Offer {
        let Discovery { vendor, driver, gpus, problem, device_numbers, has_one_device } = discovery;

        let has_a_card = gpus.iter().any(|gpu| !gpu.is_built_in);
        let masked = if config.gpus.is_empty() { config.mask.apply(vendor, &gpus) } else { None };
        let is_chosen = |gpu: &Found| match &masked {
            Some((_, visible)) => visible.contains(&gpu.info.index),
            None if config.gpus.is_empty() => !(gpu.is_built_in && has_a_card),
            None => config.gpus.contains(&gpu.info.index),
        };
        let is_offered: Vec<bool> = gpus.iter().map(is_chosen).collect();
        for gpu in gpus.iter().filter(|gpu| !is_chosen(gpu)) {
            gpu.device.let_go();
        }
        let is_doubtful = |gpu: &Found| gpu.failure.is_some() || gpu.is_in_mig_mode;
        let has_a_doubtful_gpu = gpus.iter().any(|gpu| !is_chosen(gpu) && is_doubtful(gpu));
        let failures =
            gpus.iter().filter(|gpu| is_chosen(gpu)).filter_map(|gpu| Some((gpu.info.index, gpu.failure.clone()?)));
        let failures = BTreeMap::from_iter(failures);
        let problem = problem.or_else(|| failures.iter().next().map(|(index, cause)| format!("GPU {index}: {cause}")));
        let narrowed = masked.as_ref().map(|(variables, visible)| {
            if visible.is_empty() {
                format!("offering no GPU, because of {variables}; --gpus overrides that")
            } else {
                format!("offering only GPU {}, because of {variables}; --gpus overrides that", joined(visible, ","))
            }
        });
        let offered = gpus.into_iter().zip(&is_offered).filter(|(_, is_offered)| **is_offered);
        let gpus: Vec<Arc<Gpu>> = offered
            .map(|(mut found, _)| {
                let mut kept = is_offered.iter();
                found.info.links.retain(|_| kept.next() == Some(&true));
                found.info.controllable = match config.power_control {
                    PowerControl::Auto => found.info.controllable,
                    choice => choice == PowerControl::On,
                };
                let mut gpu = Gpu::new(found, vendor);
                // The meters of running jobs go on listening there.
                if let Some(earlier) = earlier.iter().find(|earlier| earlier.key == gpu.key) {
                    gpu.latest = earlier.latest.clone();
                }
                Arc::new(gpu)
            })
            .collect();
        let system = rustix::system::sysinfo();
        let inventory = Inventory {
            labels: config.labels.clone(),
            millicpus: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64) * 1000,
            memory_mib: (system.totalram * u64::from(system.mem_unit)).min(cgroup::memory_limit()) >> 20,
            max_jobs: config.max_jobs,
            gpus: gpus.iter().map(|gpu| gpu.info.clone()).collect(),
            driver,
            simulated: vendor == Vendor::Simulated,
            enforced: Vec::new(),
            problem: problem.unwrap_or_default(),
        };
        Offer {
            vendor,
            inventory,
            gpus,
            narrowed,
            device_numbers: device_numbers.into_iter().collect(),
            has_one_device,
            has_a_doubtful_gpu,
            failures,
        }
    }
}
