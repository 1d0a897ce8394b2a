//! Where the members of a running attempt stand, and how far each may go. It all follows from the attempt's record.
//!
//! No member launches anything before all have an endpoint. That is committed before any is told, so a leader that
//! finds one missing knows that nothing has started.

use berth_model::text::joined;
use berth_model::{Attempt, Endpoint, Member, Outcome};
use berth_proto::v1::{self, cue::Stage};
use berth_spec::{STEPS_ADDRESSES, Spec};

#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub spec: &'a Spec,
    pub attempt: &'a Attempt,
}

fn address(endpoint: &Endpoint) -> String {
    let Endpoint { host, port, .. } = endpoint;
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

impl<'a> Group<'a> {
    fn members(self) -> impl Iterator<Item = &'a Member> + Clone {
        self.attempt.members.iter()
    }

    /// Whether all members are prepared.
    pub fn has_met(self) -> bool {
        self.members().all(|member| member.endpoint.is_some())
    }

    pub fn has_supports(self) -> bool {
        self.members().any(|member| member.is_support)
    }

    pub fn are_servers_ready(self) -> bool {
        let has_server = |member: &&Member| member.is_support || self.spec.has_server();
        self.members().filter(has_server).all(|member| member.server_address().is_some())
    }

    /// Whether the members that still run must be stopped, since another has ended as it has.
    pub fn is_broken(self) -> bool {
        let has_failed = |member: &Member| member.end.as_ref().is_some_and(|end| end.outcome != Outcome::Succeeded);
        let first = self.attempt.members.first();
        // However the first's run ends, its supports finish in good order, and may keep their servers.
        let by_the_first =
            if self.has_supports() { first.end.is_some() && !self.are_servers_ready() } else { has_failed(first) };
        by_the_first || self.members().skip(1).any(has_failed)
    }

    /// There is one for each member.
    pub fn stages(self) -> Vec<Stage> {
        let first = self.attempt.members.first();
        let (has_met, is_broken, are_ready) = (self.has_met(), self.is_broken(), self.are_servers_ready());
        let unready =
            Vec::from_iter(self.members().filter(|it| it.server_address().is_none()).flat_map(|it| &it.server));
        let waits = |member: &Member| {
            let server = self.spec.servers.iter().find(|server| server.name == member.server);
            server.is_some_and(|server| server.after.iter().any(|name| unready.contains(&name)))
        };
        let stage = |(position, member): (usize, &Member)| match () {
            _ if !has_met && position > 0 && first.endpoint.is_some() => Stage::Reach,
            _ if !has_met => Stage::Wait,
            _ if is_broken || waits(member) => Stage::Met,
            _ if member.is_support && first.end.is_some() => Stage::Finish,
            _ if !member.is_support && are_ready => Stage::Run,
            _ => Stage::Start,
        };
        self.members().enumerate().map(stage).collect()
    }

    /// Gives what is the same in the cues of all members.
    pub fn roster(self) -> v1::Cue {
        let first = self.attempt.members.first().endpoint.as_deref();
        let master_port = first.map_or(0, |endpoint| endpoint.master_port);
        if !self.has_met() {
            return v1::Cue {
                hosts: Vec::from_iter(first.map(|it| it.host.clone())),
                master_port,
                ..Default::default()
            };
        }
        let addresses = |name: String, is_its: &dyn Fn(&Member) -> bool| {
            let endpoints =
                self.members().filter(|member| is_its(member)).flat_map(|member| member.endpoint.as_deref());
            v1::Pair { name, value: joined(endpoints.map(address), " ") }
        };
        let of_servers =
            self.spec.servers.iter().filter_map(|server| {
                Some(addresses(server.addresses_variable()?, &|member| member.server == server.name))
            });
        let of_steps = self.spec.slurm.as_ref().map(|_| addresses(STEPS_ADDRESSES.to_owned(), &|_| true));
        let hosts = self.attempt.members.one_on_each_node().flat_map(|member| &member.endpoint);
        v1::Cue {
            hosts: hosts.map(|endpoint| endpoint.host.clone()).collect(),
            master_port,
            variables: of_servers.chain(of_steps).collect(),
            ..Default::default()
        }
    }

    pub fn cue(self, roster: &v1::Cue, position: usize, stage: Stage) -> v1::Cue {
        v1::Cue {
            attempt: self.attempt.id.of_member(position).0,
            allocation: self.attempt.allocation.of_member(position).0,
            stage: stage.into(),
            ..roster.clone()
        }
    }

    /// Whether that member's energy is for the stretch that the first measures, and not for a run of its own.
    pub fn follows_window(self, position: usize) -> bool {
        position > 0 && (self.attempt.members[position].is_support || self.spec.measure.is_some())
    }

    /// Names a member for its user.
    pub fn name_of(self, position: usize) -> String {
        let Member { node, server, .. } = &self.attempt.members[position];
        let Some(name) = server else { return format!("rank {position} on node {node}") };
        let copies = Vec::from_iter((0..).zip(self.members()).filter(|(_, it)| it.server == *server).map(|it| it.0));
        match copies.iter().position(|other| *other == position) {
            Some(copy) if copies.len() > 1 => format!("copy {copy} of `{name}` on node {node}"),
            _ => format!("`{name}` on node {node}"),
        }
    }
}
