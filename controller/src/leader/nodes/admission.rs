//! Refuses an agent that would make two nodes of one, or one of two.

use super::Nodes;
use crate::error::{Answer, Error};
use berth_proto::v1;
use prost::Message;
use std::time::Duration;

/// After an election, a node's own agent gets this long to come back before another may take its name.
const FIRST_REFUSAL: Duration = Duration::from_secs(5);
const MAX_INVENTORY_BYTES: usize = 256 << 10;

impl Nodes {
    /// `has_work` says whether a node of that name holds any allocation.
    pub fn admit(
        &self,
        hello: &v1::Hello,
        session: u64,
        since_election: Duration,
        has_work: impl Fn(&str) -> bool,
    ) -> Answer<()> {
        let name = hello.name.as_str();
        if let Some(node) = self.by_name.get(name) {
            let is_same_directory = node.record.instance == hello.instance;
            let is_same_process = node.process == hello.process && node.record.boot_id == hello.boot_id;
            if session < node.last_session {
                return Err(Error::Overtaken);
            } else if node.session.is_some() && !is_same_directory {
                return Err(Error::NameTaken(name.to_owned()));
            } else if node.session.is_some() && !is_same_process {
                return Err(Error::DirectoryCopied(name.to_owned()));
            } else if !is_same_directory && since_election < FIRST_REFUSAL && has_work(name) {
                return Err(Error::NameHasWork(name.to_owned()));
            }
        }
        match hello.status.as_ref().and_then(|status| status.inventory.as_ref()) {
            Some(inventory) => self.check_inventory(name, &hello.boot_id, inventory, has_work),
            None => Ok(()),
        }
    }

    /// It is for a node that is connected, whose driver may have come up late.
    pub fn may_offer(&self, name: &str, offered: &v1::Inventory, has_work: impl Fn(&str) -> bool) -> bool {
        let node = self.by_name.get(name);
        node.is_some_and(|node| self.check_inventory(name, &node.record.boot_id, offered, has_work).is_ok())
    }

    /// GPUs are compared only on one machine, since some are known by nothing but their PCI address.
    fn check_inventory(
        &self,
        name: &str,
        boot_id: &str,
        offered: &v1::Inventory,
        has_work: impl Fn(&str) -> bool,
    ) -> Answer<()> {
        if offered.encoded_len() > MAX_INVENTORY_BYTES {
            return Err(Error::InventoryTooLarge);
        } else if offered.simulated {
            return Ok(());
        }
        let is_offered = |uuid: &String| offered.gpus.iter().any(|own| own.uuid == *uuid);
        for (other, node) in &self.by_name {
            if **other != *name
                && node.record.boot_id == boot_id
                && let Some(gpu) = node.gpus().iter().find(|gpu| gpu.uuid.as_ref().is_some_and(is_offered))
            {
                if node.session.is_some() {
                    return Err(Error::GpuTaken { gpu: gpu.index, node: other.clone() });
                } else if has_work(other) {
                    return Err(Error::GpuHasWork { gpu: gpu.index, node: other.clone() });
                }
            }
        }
        Ok(())
    }
}
