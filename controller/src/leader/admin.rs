//! What admins ask for: draining and removing nodes.

use super::Leader;
use super::jobs::Answer;
use super::nodes::drain_key;
use berth_proto::v1::{self, attempt_ended::Outcome, order};
use berth_scheduler::{Event, NodeName};
use berth_spec::units::joined;
use tonic::Status;

impl Leader {
    fn find_node(&self, name: &str) -> Answer<NodeName> {
        let known = || self.nodes.iter().filter(|(_, node)| !node.record.removed).map(|(name, _)| name);
        known().find(|known| &***known == name).cloned().ok_or_else(|| {
            let near = berth_spec::suggest(name, known().map(|name| &**name));
            let way_out = near.map_or("`ctl nodes` lists them".to_owned(), |near| format!("did you mean `{near}`?"));
            Status::not_found(format!("there is no node `{name}`: {way_out}"))
        })
    }

    pub(super) fn drain(&mut self, v1::DrainRequest { node, gpu, undo }: v1::DrainRequest) -> Answer<v1::Node> {
        let name = self.find_node(&node)?;
        let node = self.nodes.entry(name.clone()).or_default();
        match gpu {
            None => node.record.draining = !undo,
            Some(index) => {
                let key = node.gpus().iter().find(|gpu| gpu.index == index).map(drain_key).ok_or_else(|| {
                    let indexes = joined(node.gpus().iter().map(|gpu| gpu.index), ", ");
                    Status::not_found(format!("node {name} has no GPU {index}: its GPUs are [{indexes}]"))
                })?;
                node.record.drained_gpus.retain(|drained| *drained != key && *drained != index.to_string());
                node.record.drained_gpus.extend((!undo).then_some(key));
                self.batch.orders.extend(undo.then(|| (name.clone(), order::Kind::ClearFaults(index))));
            }
        }
        self.batch.nodes.insert(name.clone());
        self.tell_scheduler(&name);
        Ok(self.describe_node(&name, &self.nodes[&name]))
    }

    pub(super) async fn remove_node(&mut self, request: v1::RemoveNodeRequest) -> Answer<v1::RemoveNodeResponse> {
        if let Some(earlier) = self.earlier_answer(&request.key).await? {
            return Ok(v1::RemoveNodeResponse { lost_attempts: earlier.points });
        }
        let name = self.find_node(&request.node)?;
        if self.nodes[&name].session.is_some() {
            return Err(Status::failed_precondition(format!(
                "node {name} is connected, and would only join again: `ctl drain {name}`, and stop its agent first"
            )));
        }
        let holdings = self.scheduler.holdings(&name);
        holdings.iter().for_each(|held| self.declare_gone(held, Outcome::Rebooted, format!("node {name} was removed")));
        self.apply(Event::RemoveNode(name.clone()));
        let record = &mut self.nodes.entry(name.clone()).or_default().record;
        record.abandoned.extend(holdings.iter().map(|held| held.allocation.0));
        (record.removed, record.inventory, record.draining, record.drained_gpus) = (true, None, false, Vec::new());
        self.batch.nodes.insert(name);
        let lost_attempts = holdings.iter().filter(|held| held.attempt.is_some()).count() as u32;
        self.note_answer(request.key, 0, lost_attempts);
        Ok(v1::RemoveNodeResponse { lost_attempts })
    }
}
