//! What the node offers: the discovered GPUs that the flags and variables allow, and its CPUs and memory.

use super::GpuConfig;
use super::device::{Discovery, Vendor};
use super::{Gpu, PowerControl};
use berth_model::text::joined;
use berth_proto::v1::Inventory;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Offer {
    pub vendor: Vendor,
    pub inventory: Inventory,
    pub gpus: Vec<Arc<Gpu>>,
    /// Says so if a variable has chosen the GPUs.
    pub narrowed: Option<String>,
}

impl Offer {
    pub fn new(config: &GpuConfig, discovery: Discovery) -> Offer {
        let Discovery { vendor, driver, gpus, problem } = discovery;
        let masked = if config.gpus.is_empty() { config.mask.apply(vendor, &gpus) } else { None };
        let is_chosen = |index: &u32| match &masked {
            Some((_, visible)) => visible.contains(index),
            None => config.gpus.is_empty() || config.gpus.contains(index),
        };
        let is_offered: Vec<bool> = gpus.iter().map(|gpu| is_chosen(&gpu.info.index)).collect();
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
                Arc::new(Gpu::new(found, vendor))
            })
            .collect();
        let system = rustix::system::sysinfo();
        let inventory = Inventory {
            labels: config.labels.clone(),
            millicpus: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64) * 1000,
            memory_mib: (system.totalram * u64::from(system.mem_unit)) >> 20,
            max_jobs: config.max_jobs,
            gpus: gpus.iter().map(|gpu| gpu.info.clone()).collect(),
            driver,
            simulated: vendor == Vendor::Simulated,
            enforced: Vec::new(),
            problem: problem.unwrap_or_default(),
        };
        Offer { vendor, inventory, gpus, narrowed }
    }
}
