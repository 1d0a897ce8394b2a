//! A node's record.

use super::{Damaged, Record};
use crate::store::v1::{self as store, node_record as part};
use berth_model::{AllocationId, Enforced, GpuInfo, Inventory, Link, NodeRecord};
use bytes::Bytes;
use prost::Message;
use std::ops::RangeInclusive;

fn store_inventory(inventory: &Inventory) -> part::Inventory {
    let link = |link: &Link| match link {
        Link::Fast => part::Link::Fast,
        Link::Switch => part::Link::Switch,
        Link::Numa => part::Link::Numa,
        Link::System => part::Link::System,
    };
    let range = |range: &RangeInclusive<u32>| part::Range { least: *range.start(), most: *range.end() };
    let gpu = |gpu: &GpuInfo| part::Gpu {
        index: gpu.index,
        uuid: gpu.uuid.clone(),
        model: gpu.model.clone(),
        memory_mib: gpu.memory_mib,
        shareable_mib: gpu.shareable_mib,
        power_range_mw: gpu.power_range_mw.as_ref().map(range),
        clock_range_mhz: gpu.clock_range_mhz.as_ref().map(range),
        controllable: gpu.controllable,
        links: gpu.links.iter().map(|to| link(to).into()).collect(),
    };
    part::Inventory {
        labels: inventory.labels.clone(),
        millicpus: inventory.millicpus,
        memory_mib: inventory.memory_mib,
        max_jobs: inventory.max_jobs,
        gpus: inventory.gpus.iter().map(gpu).collect(),
        driver: inventory.driver.clone(),
        is_simulated: inventory.is_simulated,
        problem: inventory.problem.clone(),
        enforced: inventory.enforced.iter().map(|what| what.word().to_owned()).collect(),
    }
}

fn read_inventory(stored: part::Inventory) -> Inventory {
    let link = |link| match link {
        part::Link::Fast => Link::Fast,
        part::Link::Switch => Link::Switch,
        part::Link::Numa => Link::Numa,
        part::Link::System => Link::System,
    };
    let gpu = |gpu: part::Gpu| GpuInfo {
        links: gpu.links().map(link).collect(),
        index: gpu.index,
        uuid: gpu.uuid,
        model: gpu.model,
        memory_mib: gpu.memory_mib,
        shareable_mib: gpu.shareable_mib,
        power_range_mw: gpu.power_range_mw.map(|range| range.least..=range.most),
        clock_range_mhz: gpu.clock_range_mhz.map(|range| range.least..=range.most),
        controllable: gpu.controllable,
    };
    Inventory {
        labels: stored.labels,
        millicpus: stored.millicpus,
        memory_mib: stored.memory_mib,
        max_jobs: stored.max_jobs,
        gpus: stored.gpus.into_iter().map(gpu).collect(),
        driver: stored.driver,
        is_simulated: stored.is_simulated,
        problem: stored.problem,
        enforced: stored.enforced.iter().filter_map(|word| Enforced::from_word(word)).collect(),
    }
}

impl Record for NodeRecord {
    fn to_bytes(&self) -> Vec<u8> {
        let stored = store::NodeRecord {
            instance: self.instance.clone(),
            boot_id: self.boot_id.clone(),
            inventory: self.inventory.as_deref().map(store_inventory),
            is_draining: self.is_draining,
            drained_gpus: self.drained_gpus.clone(),
            is_removed: self.is_removed,
            drain_reasons: self.drain_reasons.clone(),
            is_known_unreachable: self.is_known_unreachable,
            known_unhealthy_gpus: self.known_unhealthy_gpus.clone(),
            abandoned: self.abandoned.iter().map(|id| id.0).collect(),
        };
        stored.encode_to_vec()
    }

    fn from_bytes(bytes: Bytes) -> Result<NodeRecord, Damaged> {
        let stored = store::NodeRecord::decode(bytes)?;
        Ok(NodeRecord {
            instance: stored.instance,
            boot_id: stored.boot_id,
            inventory: stored.inventory.map(|inventory| read_inventory(inventory).into()),
            is_draining: stored.is_draining,
            drained_gpus: stored.drained_gpus,
            is_removed: stored.is_removed,
            drain_reasons: stored.drain_reasons,
            is_known_unreachable: stored.is_known_unreachable,
            known_unhealthy_gpus: stored.known_unhealthy_gpus,
            abandoned: stored.abandoned.into_iter().map(AllocationId).collect(),
        })
    }
}
