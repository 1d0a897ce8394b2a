//! Nodes and their GPUs, as clients see them.

use super::{Node, Nodes};
use berth_model::text::{short_list, show_mebibytes};
use berth_model::{GpuInfo, Inventory, NodeName, Target, WARMUP_POINT};
use berth_proto::v1::node::gpu::State;
use berth_proto::v1::node_status::{Condition, condition::Kind};
use berth_proto::v1::{self, GpuReading};

pub struct Holder {
    pub target: Target,
    pub share_mib: Option<u64>,
}

impl Nodes {
    /// `holders` gives what has the GPU with that index.
    pub fn describe(&self, name: &NodeName, readings: &[GpuReading], holders: impl Fn(u32) -> Vec<Holder>) -> v1::Node {
        let node = &self.by_name[name];
        let reachable = node.session.is_some();
        let gpu = |(position, gpu): (usize, &GpuInfo)| {
            let holders = holders(gpu.index);
            let condition = if reachable { node.conditions.get(position) } else { None };
            let (state, reason) = state_of(name, node, gpu, condition, in_words(&holders, gpu));
            let reading = readings.iter().find(|reading| reachable && reading.index == gpu.index).copied();
            let holder = holders.first().map(|holder| holder.target.into());
            let shared_mib = holders.iter().filter_map(|holder| holder.share_mib).sum();
            v1::node::Gpu { state: state.into(), reason, reading, holder, shared_mib }
        };
        v1::Node {
            name: name.to_string(),
            reachable,
            inventory: node.record.inventory.as_deref().map(|inventory| Inventory::clone(inventory).into()),
            gpus: node.gpus().iter().enumerate().map(gpu).collect(),
            draining: node.record.is_draining,
            obstacle: if reachable { node.obstacle.clone().unwrap_or_default() } else { String::new() },
        }
    }
}

fn in_words(holders: &[Holder], gpu: &GpuInfo) -> Option<String> {
    let name = |Holder { target, .. }: &Holder| match target.point {
        Some(WARMUP_POINT) => format!("{} (warm-up)", target.job),
        _ => target.to_string(),
    };
    let jobs = format!("job{} {}", if holders.len() > 1 { "s" } else { "" }, short_list(holders.iter().map(name)));
    if holders.first()?.share_mib.is_none() {
        return Some(jobs);
    }
    let shared = show_mebibytes(holders.iter().filter_map(|holder| holder.share_mib).sum());
    Some(format!("{shared} of {} shared: {jobs}", show_mebibytes(gpu.shareable_mib.unwrap_or(0))))
}

/// Gives the state with its reason.
fn state_of(
    name: &str,
    node: &Node,
    gpu: &GpuInfo,
    condition: Option<&Condition>,
    holder: Option<String>,
) -> (State, String) {
    match (holder, condition.map(|condition| (condition.kind(), condition.reason.clone()))) {
        (Some(holder), Some((Kind::Unhealthy, why))) => (State::Unhealthy, format!("{why}; held by {holder}")),
        (None, Some((Kind::Unhealthy, why))) => (State::Unhealthy, why),
        (Some(holder), _) if node.is_drained(gpu) => (State::Allocated, format!("{holder}, then drained")),
        (Some(holder), Some((_, why))) if !why.is_empty() => (State::Allocated, format!("{holder}; {why}")),
        (Some(holder), _) => (State::Allocated, holder),
        _ if node.is_drained(gpu) => (State::Drained, format!("until `ctl undrain {name} --gpu {}`", gpu.index)),
        _ if node.record.is_draining => (State::Drained, format!("until `ctl undrain {name}`")),
        (None, None) => (State::Unknown, "the node is unreachable".to_owned()),
        (None, Some((Kind::Free, _))) if let Some(obstacle) = &node.obstacle => {
            (State::Unhealthy, format!("the node {obstacle}"))
        }
        (None, Some((Kind::Free, why))) => (State::Free, why),
        (None, Some((Kind::Busy, why))) => (State::Busy, why),
        (None, Some((Kind::Unknown, why))) => (State::Unknown, why),
    }
}
