//! What a member is told of the others.

use super::{TaskEnv, Variables};
use crate::host::network::{LOOPBACK, interface_of};
use berth_proto::v1::{self, cue::Stage};

#[derive(Clone)]
pub struct Roster {
    /// By rank.
    hosts: Vec<String>,
    /// The first member's.
    master_port: Option<u32>,
    variables: Vec<v1::Pair>,
    /// The one at which the others find this node.
    interface: Option<String>,
}

impl Roster {
    /// Until a group has met, and outside one, it has only this node.
    pub async fn of(start: &v1::Start, cue: Option<&v1::Cue>) -> Roster {
        let mut roster =
            Roster { hosts: vec![LOOPBACK.to_owned()], master_port: None, variables: Vec::new(), interface: None };
        if let Some(cue) = cue.filter(|cue| cue.stage() >= Stage::Met) {
            roster.hosts = cue.hosts.clone();
            roster.master_port = Some(cue.master_port);
            roster.variables = cue.variables.clone();
        }
        let membership = start.membership.as_ref();
        let is_torch = start.work.as_ref().is_some_and(|work| work.sets_torch_variables);
        if let Some(own) = roster.hosts.get(membership.map_or(0, |it| it.rank as usize)).cloned()
            && (is_torch || membership.is_some_and(|it| it.is_across_nodes))
        {
            roster.interface = tokio::task::spawn_blocking(move || interface_of(&own)).await.ok().flatten();
        }
        roster
    }
}

impl TaskEnv {
    pub(super) fn add_roster(&self, variables: &mut Variables) {
        let Roster { hosts, master_port, variables: of_servers, interface } = &self.roster;
        let membership = self.start.membership.as_ref();
        let rank = membership.map_or(0, |it| it.rank).to_string();
        let count = hosts.len().to_string();
        let mut facts = vec![
            ("BERTH_NODE_RANK", rank.clone()),
            ("BERTH_NODE_COUNT", count.clone()),
            ("BERTH_NODE_ADDRS", hosts.join(" ")),
        ];
        facts.extend(membership.and_then(|it| it.copy).map(|copy| ("BERTH_COPY", copy.to_string())));

        // Each of `servers` keeps its own, for its own ranks.
        let is_a_copy = membership.is_some_and(|it| it.copy.is_some());
        let port = master_port.filter(|_| !is_a_copy).unwrap_or(self.master_port().into()).to_string();
        facts.push(("MASTER_PORT", port.clone()));
        if self.work.sets_torch_variables {
            let first = hosts.first().cloned().unwrap_or_default();
            facts.extend([
                ("MASTER_ADDR", first.clone()),
                ("NODE_RANK", rank.clone()),
                ("PET_MASTER_ADDR", first),
                ("PET_MASTER_PORT", port),
                ("PET_NNODES", count),
                ("PET_NODE_RANK", rank),
                ("PET_NPROC_PER_NODE", self.start.gpu_ids.len().max(1).to_string()),
            ]);
        }
        variables.extend(facts.into_iter().map(|(name, value)| (name.into(), value.into())));
        variables.extend(of_servers.iter().map(|it| (it.name.clone().into(), it.value.clone().into())));
        // Gloo would listen where the host's name leads, which on Debian is loopback.
        if let Some(interface) = interface {
            variables.entry("GLOO_SOCKET_IFNAME".into()).or_insert_with(|| interface.into());
        }
    }
}
