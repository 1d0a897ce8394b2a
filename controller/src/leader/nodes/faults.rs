//! Tells the events of each fault once, as it begins and as it ends.

use super::Nodes;
use berth_model::text::shortened;
use berth_model::{Action, Actor, Event, NodeName, Place};
use berth_proto::v1::node_status::condition::Kind;

const WHY_BYTES: usize = 300;

impl Nodes {
    /// A node that was drained is expected to go away.
    pub fn note_faults(&mut self, name: &NodeName, time_ms: u64) {
        let Some(node) = self.by_name.get_mut(name) else { return };
        let place = |gpu| Place { node: name.clone(), gpu };
        let mut actions = Vec::new();
        match (node.session.is_some(), node.record.is_known_unreachable) {
            (false, false) if !node.record.is_draining => {
                actions.push(Action::Faulted(place(None), "unreachable".into()))
            }
            (true, true) => actions.push(Action::Recovered(place(None))),
            _ => {}
        }
        node.record.is_known_unreachable ^= !actions.is_empty();
        let mut unhealthy = node.record.known_unhealthy_gpus.clone();
        for (gpu, condition) in node.gpus().iter().zip(&node.conditions) {
            match (condition.kind(), unhealthy.contains(&gpu.index)) {
                (Kind::Unhealthy, false) => {
                    unhealthy.push(gpu.index);
                    let why = format!("unhealthy: {}", shortened(&condition.reason, WHY_BYTES));
                    actions.push(Action::Faulted(place(Some(gpu.index)), why));
                }
                (Kind::Free | Kind::Busy, true) => {
                    unhealthy.retain(|index| *index != gpu.index);
                    actions.push(Action::Recovered(place(Some(gpu.index))));
                }
                _ => {}
            }
        }
        node.record.known_unhealthy_gpus = unhealthy;
        for action in actions {
            self.changed.entry(name.clone()).or_default().push(Event { time_ms, actor: Actor::Controller, action });
        }
    }
}
