//! Nodes and their GPUs, as clients see them.

use super::{Node, Nodes, is_key_of};
use crate::leader::Live;
use crate::leader::activity::GpuActivity;
use berth_model::text::{short_list, shortened, show_mebibytes};
use berth_model::{GpuInfo, Inventory, JobId, JobRecord, NodeName, Target, WARMUP_POINT};
use berth_proto::v1;
use berth_proto::v1::node::gpu::State;
use berth_proto::v1::node_status::{Condition, condition::Kind};
use std::time::Duration;

/// Thousands of GPUs are in one message.
const NAME_BYTES: usize = 60;

pub struct Holder<'a> {
    pub job: &'a JobRecord,
    pub target: Target,
    pub share_mib: Option<u64>,
    /// A server that waits for its next point has no attempt, and so none of this.
    pub attempts_age: Option<Duration>,
}

pub struct Occupants<'a> {
    pub holders: Vec<Holder<'a>>,
    pub reserved_for: Option<JobId>,
}

impl Nodes {
    /// `occupants` gives what has the GPU with that index.
    pub fn describe<'a>(&self, name: &NodeName, live: &Live, occupants: impl Fn(u32) -> Occupants<'a>) -> v1::Node {
        let readings = &live.heartbeat(name).readings;
        let node = &self.by_name[name];
        let reachable = node.session.is_some();
        let gpu = |(position, gpu): (usize, &GpuInfo)| {
            let Occupants { holders, reserved_for } = occupants(gpu.index);
            let condition = if reachable { node.conditions.get(position) } else { None };
            let (state, reason) = match (state_of(name, node, gpu, condition, in_words(&holders, gpu)), reserved_for) {
                ((State::Free, _), Some(job)) => (State::Reserved, format!("kept for job {job}")),
                (found, _) => found,
            };
            let activity = live.activity(name, gpu.index, GpuActivity::clone).filter(|_| reachable).unwrap_or_default();
            let first = holders.first();
            let reading = readings.iter().find(|reading| reachable && reading.index == gpu.index).copied();

            let shared_mib = holders.iter().filter_map(|holder| holder.share_mib).sum();
            v1::node::Gpu {
                state: state.into(),
                reason,
                reading,
                holder: first.map(|holder| holder.target.into()),
                shared_mib,
                holder_name: first.map(|holder| shortened(&holder.job.name, NAME_BYTES)).unwrap_or_default(),
                holder_user: first.map(|holder| shortened(&holder.job.submitter, NAME_BYTES)).unwrap_or_default(),
                idle_ms: first.and_then(|holder| Some(activity.idle_for?.min(holder.attempts_age?).as_millis() as u64)),
                recent_use: Vec::from(activity.recent_use).into(),
            }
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
    let given = |is_its: &dyn Fn(&str) -> bool| {
        node.record.drain_reasons.iter().find(|(key, reason)| is_its(key) && !reason.is_empty()).map(|it| it.1)
    };
    let why_drained = given(&|key| is_key_of(key, gpu)).or_else(|| given(&str::is_empty));
    let because = why_drained.map(|why| format!("{why}; ")).unwrap_or_default();
    match (holder, condition.map(|condition| (condition.kind(), condition.reason.clone()))) {
        (Some(holder), Some((Kind::Unhealthy, why))) => (State::Unhealthy, format!("{why}; held by {holder}")),
        (None, Some((Kind::Unhealthy, why))) => (State::Unhealthy, why),
        (Some(holder), _) if let Some(why) = why_drained => {
            (State::Allocated, format!("{holder}, then drained: {why}"))
        }
        (Some(holder), _) if node.is_drained(gpu) => (State::Allocated, format!("{holder}, then drained")),
        (Some(holder), Some((_, why))) if !why.is_empty() => (State::Allocated, format!("{holder}; {why}")),
        (Some(holder), _) => (State::Allocated, holder),
        _ if node.is_drained(gpu) => {
            (State::Drained, format!("{because}until `ctl undrain {name} --gpu {}`", gpu.index))
        }
        _ if node.record.is_draining => (State::Drained, format!("{because}until `ctl undrain {name}`")),
        (None, None) => (State::Unknown, "the node is unreachable".to_owned()),
        (None, Some((Kind::Free, _))) if let Some(obstacle) = &node.obstacle => {
            (State::Unhealthy, format!("the node {obstacle}"))
        }
        (None, Some((Kind::Free, why))) => (State::Free, why),
        (None, Some((Kind::Busy, why))) => (State::Busy, why),
        (None, Some((Kind::Unknown, why))) => (State::Unknown, why),
    }
}
