//! Nodes and their GPUs, as clients see them.

use super::{Node, Nodes};
use berth_model::{GpuInfo, Inventory, NodeName, Target, WARMUP_POINT};
use berth_proto::v1::node::gpu::State;
use berth_proto::v1::node_status::{Condition, condition::Kind};
use berth_proto::v1::{self, GpuReading};

impl Nodes {
    /// `holder` gives what has the GPU with that index.
    pub fn describe(
        &self,
        name: &NodeName,
        readings: &[GpuReading],
        holder: impl Fn(u32) -> Option<Target>,
    ) -> v1::Node {
        let node = &self.by_name[name];
        let reachable = node.session.is_some();
        let gpu = |(position, gpu): (usize, &GpuInfo)| {
            let holder = holder(gpu.index);
            let condition = if reachable { node.conditions.get(position) } else { None };
            let (state, reason) = state_of(name, node, gpu, condition, holder);
            let reading = readings.iter().find(|reading| reachable && reading.index == gpu.index).copied();
            v1::node::Gpu { state: state.into(), reason, reading, holder: holder.map(Into::into) }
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

/// Gives the state with its reason.
fn state_of(
    name: &str,
    node: &Node,
    gpu: &GpuInfo,
    condition: Option<&Condition>,
    holder: Option<Target>,
) -> (State, String) {
    let holder = holder.map(|holder| match holder.point {
        Some(WARMUP_POINT) => format!("job {} (warm-up)", holder.job),
        _ => format!("job {holder}"),
    });
    match (holder, condition.map(|condition| (condition.kind(), condition.reason.clone()))) {
        (Some(holder), Some((Kind::Unhealthy, why))) => (State::Unhealthy, format!("{why}; held by {holder}")),
        (None, Some((Kind::Unhealthy, why))) => (State::Unhealthy, why),
        (Some(holder), _) if node.is_drained(gpu) => (State::Allocated, format!("{holder}, then drained")),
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
