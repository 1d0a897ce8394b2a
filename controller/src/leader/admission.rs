//! Refuses an agent that would make two nodes of one, or one of two.

use super::Leader;
use berth_proto::v1;
use prost::Message;
use std::time::Duration;
use tonic::Status;

/// After an election, a node's own agent gets this long to come back before another may take its name.
const FIRST_REFUSAL: Duration = Duration::from_secs(5);
const MAX_INVENTORY_BYTES: usize = 256 << 10;

impl Leader {
    /// ABORTED means that the obstacle may be only a connection whose end hasn't been noticed yet.
    pub(crate) fn admit(&self, hello: &v1::Hello, session: u64) -> Result<(), Status> {
        let name = hello.name.as_str();
        if let Some(node) = self.nodes.get(name) {
            let is_same_directory = node.record.instance == hello.instance;
            let is_same_process = node.process == hello.process && node.record.boot_id == hello.boot_id;
            if session < node.last_session {
                return Err(Status::unavailable("a later connection has overtaken this one"));
            } else if node.session.is_some() && !is_same_directory {
                return Err(Status::already_exists(format!(
                    "another agent is connected as `{name}`: give this one another --name"
                )));
            } else if node.session.is_some() && !is_same_process {
                return Err(Status::aborted(format!(
                    "an agent with a copy of this data directory is connected as `{name}`: give this one another --name and a new --data-dir"
                )));
            } else if !is_same_directory
                && self.now.since_election < FIRST_REFUSAL
                && !self.scheduler.holdings(name).is_empty()
            {
                return Err(Status::aborted(format!("another agent has work under the name `{name}`")));
            }
        }
        let inventory = hello.status.as_ref().and_then(|status| status.inventory.as_ref());
        inventory.map_or(Ok(()), |inventory| self.check_inventory(name, &hello.boot_id, inventory))
    }

    pub(super) fn check_inventory(&self, name: &str, boot_id: &str, offered: &v1::Inventory) -> Result<(), Status> {
        if offered.encoded_len() > MAX_INVENTORY_BYTES {
            return Err(Status::permission_denied(
                "the node's labels and GPUs take more than the limit of 256 KiB: give it fewer labels",
            ));
        }
        self.check_gpus_are_its_own(name, boot_id, offered)
    }

    /// Only on one machine, since some GPUs are known by nothing but their PCI address.
    fn check_gpus_are_its_own(&self, name: &str, boot_id: &str, offered: &v1::Inventory) -> Result<(), Status> {
        let neighbours = self.nodes.iter().filter(|(other, node)| &***other != name && node.record.boot_id == boot_id);
        for (other, node) in neighbours.filter(|_| !offered.simulated) {
            let is_offered =
                |gpu: &&v1::GpuInfo| !gpu.uuid.is_empty() && offered.gpus.iter().any(|own| own.uuid == gpu.uuid);
            let Some(gpu) = node.gpus().iter().find(is_offered) else { continue };
            let way_out = if node.session.is_some() {
                "give each agent its own GPUs with --gpus".to_owned()
            } else if !self.scheduler.holdings(other).is_empty() {
                format!("it has work there, so start its agent again, or run `ctl nodes remove {other}`")
            } else {
                continue;
            };
            return Err(Status::already_exists(format!(
                "GPU {} already belongs to node {other}: {way_out}",
                gpu.index
            )));
        }
        Ok(())
    }
}
