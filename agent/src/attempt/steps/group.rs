//! The steps in which a member of a group meets the others, and waits for the controller's cues.

use super::{Attempt, Tried};
use crate::attempt::environment::Roster;
use crate::attempt::machine::Seen;
use crate::control::ledger::Stop;
use crate::failure::Failure;
use crate::host::network::{LOOPBACK, own_host};
use crate::supervisor::Task;
use berth_host::time_since_boot;
use berth_model::Outcome;
use berth_proto::v1::{self, cue::Stage, report};
use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpStream;

/// It leaves time for the first member's agent to restart.
const REACH_TIMEOUT: Duration = Duration::from_secs(20);
const REACH_PAUSE: Duration = Duration::from_millis(250);

/// It accepts nothing, so that closing it leaves no connection on the port.
fn listen(host: &str, port: u16) -> Tried<TcpListener> {
    let anywhere = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
    let is_ipv4 = host.parse::<Ipv4Addr>().is_ok();
    TcpListener::bind(&anywhere[usize::from(is_ipv4)..])
        .map_err(|error| Failure::io("listen for the other members", error))
}

async fn reach(own: &str, first: &v1::Cue) -> Tried {
    let (host, port) = (first.hosts.first().map_or("", String::as_str), first.master_port as u16);
    let mut cause = "no answer".to_owned();
    let keep_trying = async {
        while let Err(error) = TcpStream::connect((host, port)).await {
            cause = error.to_string();
            tokio::time::sleep(REACH_PAUSE).await;
        }
    };
    tokio::time::timeout(REACH_TIMEOUT, keep_trying).await.map_err(|_| {
        let reason = format!(
            "from {own} it can't reach the first member at {host}, port {port} ({cause}): start each agent with \
             `--advertise` and an address at which the other nodes reach it, and open the ports 20000 to 28999 between them"
        );
        Failure::new(Outcome::Refused, reason)
    })
}

impl Attempt<'_> {
    /// Any stop ends the wait, since an allocation that the controller doesn't know gets no more cues.
    async fn await_cue(&self, stage: Stage, if_stopped: fn() -> Failure) -> Tried<v1::Cue> {
        let (mut cues, mut stop) = (self.allocation.cue.clone(), self.allocation.stop.clone());
        let has_come = |cue: &v1::Cue| cue.attempt == self.start.attempt && cue.stage() >= stage;
        tokio::select! {
            biased;
            _ = stop.wait_for(|stop| *stop != Stop::No) => Err(if_stopped()),
            cue = cues.wait_for(has_come) => cue.map(|cue| cue.clone()).map_err(|_| if_stopped()),
        }
    }

    pub(super) async fn await_cue_beside_server(&self, stage: Stage, if_stopped: fn() -> Failure) -> Tried<Seen> {
        let server_exited = async {
            self.allocation.server.as_ref()?.command_exited().await;
            Some(())
        };
        tokio::select! {
            biased;
            Some(()) = server_exited => {}
            cue = self.await_cue(stage, if_stopped) => return cue.map(|_| Seen::Done),
        }
        self.server_ended().await
    }

    pub(super) async fn await_servers(&self) -> Tried<Seen> {
        self.await_cue_beside_server(Stage::Run, Failure::declined).await
    }

    async fn own_host(&self, membership: &v1::Membership) -> String {
        let controller = self.node.controller.lock().clone();
        match &self.node.config.advertise {
            _ if !membership.is_across_nodes => LOOPBACK.to_owned(),
            Some(host) => host.clone(),
            None => tokio::task::spawn_blocking(move || own_host(&controller)).await.unwrap_or_default(),
        }
    }

    /// Tells the controller that this member can start. It returns only to fail, and the first listens until it is dropped.
    async fn meet(&self, membership: &v1::Membership, is_new: bool) -> Tried<Infallible> {
        let env = self.env()?;
        let host = self.own_host(membership).await;
        let checks_network = is_new && membership.is_across_nodes;
        let _listener =
            (checks_network && membership.position == 0).then(|| listen(&host, env.master_port())).transpose()?;
        if checks_network && membership.position > 0 {
            reach(&host, &self.await_cue(Stage::Reach, Failure::declined).await?).await?;
        }
        let fixed_port = if self.work.server.is_some() { self.probe()?.local_port() } else { None };
        self.node.state.send(report::Kind::Prepared(v1::Prepared {
            attempt: self.start.attempt,
            host,
            master_port: env.master_port().into(),
            port: fixed_port.or(env.port()).unwrap_or_default().into(),
        }));
        std::future::pending().await
    }

    pub(super) async fn gather(&mut self, is_new: bool) -> Tried {
        let membership = self.start.membership.clone().unwrap_or_default();
        if is_new {
            let task =
                if self.work.server.is_some() { self.prepare_server().await } else { self.prepare_run(None).await };
            self.staged = Some(task?);
        }
        let met = tokio::select! {
            biased;
            cue = self.await_cue(Stage::Met, Failure::declined) => cue?,
            Err(failure) = self.meet(&membership, is_new) => return Err(failure),
        };
        let env = Arc::new(self.env()?.with_roster(Roster::of(self.start, Some(&met)).await)?);
        self.env = Some(env.clone());
        self.users = Some(self.allocation.sessions.open(env, self.allocation.lease.clone()));
        self.await_cue(Stage::Start, Failure::declined).await.map(drop)
    }

    pub(super) fn note_timing(&mut self) {
        if self.start.membership.is_some() {
            let exits = [self.server_directory(), self.run_directory()].map(|task| Task::recorded_exit(&task));
            let ended_at = exits.into_iter().flatten().map(|exit| exit.ended_at).min().unwrap_or_else(time_since_boot);
            let boot_id = self.allocation.resources.as_ref().map(|it| it.record.boot_id.clone()).unwrap_or_default();
            let timing = std::mem::take(&mut self.timing);
            self.report.timing = Some(v1::Timing { boot_id, ended_at_ms: ended_at.as_millis() as u64, ..timing });
        }
    }
}
