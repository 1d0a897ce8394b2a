//! Nodes and their GPUs on the wire.

use super::present;
use crate::v1::{self, node_status::condition::Kind};
use berth_model::{Condition, Enforced, GpuInfo, Inventory, Link};
use std::ops::RangeInclusive;

impl v1::Node {
    /// JSON and tables spell it so.
    pub fn state(&self) -> &'static str {
        match (self.reachable, self.draining) {
            (false, _) => "unreachable",
            (true, true) => "draining",
            (true, false) => "ready",
        }
    }
}

impl v1::node::gpu::State {
    /// JSON and tables spell it so.
    pub fn word(self) -> String {
        self.as_str_name().trim_start_matches("STATE_").to_lowercase()
    }
}

impl From<v1::node_status::Condition> for Condition {
    fn from(condition: v1::node_status::Condition) -> Condition {
        match condition.kind() {
            Kind::Free => Condition::Free,
            Kind::Busy => Condition::Busy(condition.reason),
            Kind::Unhealthy => Condition::Unhealthy(condition.reason),
            Kind::Unknown => Condition::Unknown(condition.reason),
        }
    }
}

impl From<v1::Inventory> for Inventory {
    fn from(inventory: v1::Inventory) -> Inventory {
        let link = |link| match link {
            v1::Link::Fast => Link::Fast,
            v1::Link::Switch => Link::Switch,
            v1::Link::Numa => Link::Numa,
            v1::Link::System => Link::System,
        };
        let gpu = |gpu: v1::GpuInfo| GpuInfo {
            links: gpu.links().map(link).collect(),
            index: gpu.index,
            uuid: present(gpu.uuid),
            model: gpu.model,
            memory_mib: gpu.memory_total_mib,
            power_range_mw: gpu.power_range_mw.map(|range| range.least..=range.most),
            clock_range_mhz: gpu.clock_range_mhz.map(|range| range.least..=range.most),
            controllable: gpu.controllable,
            shareable_mib: gpu.shareable_mib,
        };
        Inventory {
            labels: inventory.labels,
            millicpus: inventory.millicpus,
            memory_mib: inventory.memory_mib,
            max_jobs: inventory.max_jobs,
            gpus: inventory.gpus.into_iter().map(gpu).collect(),
            driver: inventory.driver,
            is_simulated: inventory.simulated,
            problem: present(inventory.problem),
            enforced: inventory.enforced.iter().filter_map(|word| Enforced::from_word(word)).collect(),
        }
    }
}

impl From<Inventory> for v1::Inventory {
    fn from(inventory: Inventory) -> v1::Inventory {
        let link = |link| match link {
            Link::Fast => v1::Link::Fast,
            Link::Switch => v1::Link::Switch,
            Link::Numa => v1::Link::Numa,
            Link::System => v1::Link::System,
        };
        let range = |range: RangeInclusive<u32>| v1::Range { least: *range.start(), most: *range.end() };
        let gpu = |gpu: GpuInfo| v1::GpuInfo {
            index: gpu.index,
            uuid: gpu.uuid.unwrap_or_default(),
            model: gpu.model,
            memory_total_mib: gpu.memory_mib,
            power_range_mw: gpu.power_range_mw.map(range),
            clock_range_mhz: gpu.clock_range_mhz.map(range),
            controllable: gpu.controllable,
            shareable_mib: gpu.shareable_mib,
            links: gpu.links.into_iter().map(|to| link(to).into()).collect(),
        };
        v1::Inventory {
            labels: inventory.labels,
            millicpus: inventory.millicpus,
            memory_mib: inventory.memory_mib,
            max_jobs: inventory.max_jobs,
            gpus: inventory.gpus.into_iter().map(gpu).collect(),
            driver: inventory.driver,
            simulated: inventory.is_simulated,
            problem: inventory.problem.unwrap_or_default(),
            enforced: inventory.enforced.into_iter().map(|what| what.word().to_owned()).collect(),
        }
    }
}
