//! Joins a client's call to one that a node makes when it is asked to: shells, `exec` and forwarded ports.

use super::JobReader;
use crate::agents::{NodeEnd, Tunnels};
use crate::auth::Role;
use crate::grpc::{Rpc, Sink};
use crate::housekeeping::Housekeeping;
use berth_model::text::joined;
use berth_model::{Attempt, Member, Target};
use berth_proto::v1::{self, frame, opening};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tonic::{Status, Streaming};

const DIAL_BACK_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Attachments {
    pub jobs: JobReader,
    pub tunnels: Arc<Tunnels>,
    pub housekeeping: Arc<Housekeeping>,
}

/// Gives the position of the first member with that rank and that server. The error completes "job 1 …".
fn choose_member(attempt: &Attempt, rank: Option<u32>, server: &str) -> Result<usize, String> {
    let ranks = attempt.members.ranks();
    let is_its = |member: &Member| server.is_empty() || member.server.as_deref() == Some(server);
    let mut members = attempt.members.iter().zip(&ranks);
    members.position(|(member, own)| is_its(member) && rank.is_none_or(|rank| rank == *own)).ok_or_else(|| {
        let last = ranks.iter().max().unwrap_or(&0);
        let names = BTreeSet::from_iter(attempt.members.iter().flat_map(|member| &member.server));
        match rank {
            Some(rank) if rank > *last => format!("has no rank {rank}: its last is {last}"),
            _ if names.is_empty() => "has no `servers`: leave out --server".to_owned(),
            Some(rank) if names.iter().any(|name| *name == server) => {
                format!("has no copy of `{server}` on rank {rank}")
            }
            _ => format!("has no server `{server}`: it has {}", joined(names, ", ")),
        }
    })
}

impl Attachments {
    async fn find_running(&self, target: Target, waits: bool) -> Rpc<Attempt> {
        loop {
            let mut changes = self.jobs.leader.live.watch(target.job);
            let has_ended = self.jobs.job_record(target).await?.has_ended();
            let running = self.jobs.running_attempts(target).await?;
            return match &running[..] {
                [(_, attempt)] => Ok(attempt.clone()),
                [] if waits && !has_ended => {
                    let _ = changes.recv().await;
                    continue;
                }
                [] => Err(Status::failed_precondition(format!(
                    "job {target} isn't running: `ctl show {target}` says why"
                ))),
                [(point, _), ..] => Err(Status::failed_precondition(format!(
                    "several points of job {target} are running: name one, such as {target}.{point}"
                ))),
            };
        }
    }

    /// Tries for as long as the job lives: its node may be away, or an attempt may end before it gets that far.
    async fn open_shell(&self, target: Target, opening: v1::Opening) -> Rpc<(NodeEnd, v1::Frame)> {
        loop {
            let attempt = self.find_running(target, true).await?;
            if let Ok(mut node_end) = self.tunnels.dial_back(&self.jobs.leader, &attempt, 0, opening.clone()).await
                && let Ok(Some(first)) = node_end.from_node.message().await
                && matches!(first.kind, Some(frame::Kind::Opened(_)))
            {
                return Ok((node_end, first));
            }
            tokio::time::sleep(DIAL_BACK_PAUSE).await;
        }
    }

    pub(super) async fn attach_client(
        self,
        mut requests: Streaming<v1::AttachRequest>,
        role: Role,
        sink: Sink<v1::Frame>,
    ) -> Rpc<()> {
        let first = requests.message().await?.unwrap_or_default();
        let target = Target::from(first.target.unwrap_or_default());
        let opening = first.opening.unwrap_or_default();
        let job = self.jobs.own_job(&role, target).await?;
        let main = if let Some(opening::Kind::Main(main)) = opening.kind { Some(main) } else { None };
        let shells = &self.housekeeping.shells;
        if main.is_some_and(|main| !job.is_interactive || (!main.again && shells.is_attached(job.id))) {
            return Err(Status::failed_precondition(format!("job {} isn't a shell that waits for its user", job.id)));
        }
        let _attached = main.is_some().then(|| shells.attach(job.id));
        let (mut node_end, opened) = match main {
            Some(_) => self.open_shell(target, opening).await?,
            None => {
                let attempt = self.find_running(target, false).await?;
                let position = choose_member(&attempt, first.rank, &first.server)
                    .map_err(|lack| Status::failed_precondition(format!("job {target} {lack}")))?;
                let mut node_end = self.tunnels.dial_back(&self.jobs.leader, &attempt, position, opening).await?;
                let opened = node_end.from_node.message().await?.unwrap_or_default();
                (node_end, opened)
            }
        };
        let up = async {
            while let Some(request) = requests.message().await? {
                // The node's last words may still be on their way.
                let _ = node_end.to_node.send(request.frame.unwrap_or_default()).await;
            }
            Ok(())
        };
        let down = async {
            let mut next = Some(opened);
            while let Some(frame) = next {
                sink.send(frame).await?;
                next = node_end.from_node.message().await.map_err(|_| Status::aborted("lost the node"))?;
            }
            Ok(())
        };
        tokio::select! {
            result = up => result,
            result = down => result,
        }
    }
}
