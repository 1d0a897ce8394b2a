//! Nodes and their GPUs, as clients see them.

use super::Leader;
use super::nodes::NodeEntry;
use berth_proto::v1::node::gpu::State as GpuState;
use berth_proto::v1::{self, node_status::condition::Kind};
use berth_scheduler::{NodeName, PointId};
use berth_spec::WARMUP_POINT;

fn describe_holder(holder: v1::Target) -> String {
    match holder.point {
        Some(WARMUP_POINT) => format!("job {} (warm-up)", holder.job),
        _ => format!("job {holder}"),
    }
}

impl Leader {
    pub(crate) fn is_simulated(&self, node: &str) -> bool {
        let inventory = self.nodes.get(node).and_then(|node| node.record.inventory.as_ref());
        inventory.is_some_and(|inventory| inventory.simulated)
    }

    /// `None` for a node that isn't in the cluster.
    pub(crate) fn is_reachable(&self, node: &str) -> Option<bool> {
        self.nodes.get(node).filter(|node| !node.record.removed).map(|node| node.session.is_some())
    }

    pub(crate) fn list_nodes(&self) -> Vec<v1::Node> {
        let present = self.nodes.iter().filter(|(_, node)| !node.record.removed);
        present.map(|(name, node)| self.describe_node(name, node)).collect()
    }

    fn holder(&self, PointId { job, point }: PointId) -> v1::Target {
        v1::Target { job: job.0, point: (point == WARMUP_POINT || self.jobs[&job].record.is_sweep).then_some(point) }
    }

    pub(super) fn describe_node(&self, name: &NodeName, node: &NodeEntry) -> v1::Node {
        let (holdings, heartbeat) = (self.scheduler.holdings(name), self.live.heartbeat(name));
        let reachable = node.session.is_some();
        let gpu = |(position, gpu): (usize, &v1::GpuInfo)| {
            let holder = holdings.iter().find(|held| held.node_gpus.is_some() || held.gpus.contains(&gpu.index));
            let holder = holder.map(|held| self.holder(held.point));
            let condition = node.conditions.get(position).filter(|_| reachable);
            let (state, reason) = match (
                holder.map(describe_holder),
                condition.map(|condition| (condition.kind(), condition.reason.clone())),
            ) {
                (Some(holder), Some((Kind::Unhealthy, why))) => {
                    (GpuState::Unhealthy, format!("{why}; held by {holder}"))
                }
                (None, Some((Kind::Unhealthy, why))) => (GpuState::Unhealthy, why),
                (Some(holder), _) if node.is_drained(gpu) => (GpuState::Allocated, format!("{holder}, then drained")),
                (Some(holder), _) => (GpuState::Allocated, holder),
                _ if node.is_drained(gpu) => {
                    (GpuState::Drained, format!("until `ctl undrain {name} --gpu {}`", gpu.index))
                }
                _ if node.record.draining => (GpuState::Drained, format!("until `ctl undrain {name}`")),
                (None, None) => (GpuState::Unknown, "the node is unreachable".to_owned()),
                (None, Some((Kind::Free, _))) if !node.obstacle.is_empty() => {
                    (GpuState::Unhealthy, format!("the node {}", node.obstacle))
                }
                (None, Some((Kind::Free, why))) => (GpuState::Free, why),
                (None, Some((Kind::Busy, why))) => (GpuState::Busy, why),
                (None, Some((Kind::Unknown, why))) => (GpuState::Unknown, why),
            };
            let reading = heartbeat.readings.iter().find(|reading| reachable && reading.index == gpu.index).copied();
            v1::node::Gpu { state: state.into(), reason, reading, holder }
        };
        v1::Node {
            name: name.to_string(),
            reachable,
            inventory: node.record.inventory.clone(),
            gpus: node.gpus().iter().enumerate().map(gpu).collect(),
            draining: node.record.draining,
            obstacle: if reachable { node.obstacle.clone() } else { String::new() },
        }
    }
}
