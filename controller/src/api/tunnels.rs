//! Joins a client's call to one that a node makes when it is asked to: shells, `exec` and forwarded ports.

use super::{Answer, Service, Sink, not_leading};
use crate::auth::Role;
use crate::shared_values::SharedValues;
use berth_proto::v1::{self, frame, opening, order};
use berth_scheduler::JobId;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::sync::oneshot;
use tonic::{Status, Streaming};

const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(10);
const DIAL_BACK_PAUSE: Duration = Duration::from_millis(100);

/// The node's call, and what it waits on until the tunnel is over.
type NodeEnd = (Streaming<v1::Frame>, Sink<v1::Frame>, oneshot::Sender<()>);

#[derive(Default)]
pub(crate) struct Tunnels {
    expected: SharedValues<String, Mutex<Option<oneshot::Sender<NodeEnd>>>>,
    /// The interactive jobs that have their client.
    pub attached: SharedValues<u64, ()>,
    /// Those that have had one since housekeeping last looked, however briefly.
    pub visited: Mutex<BTreeSet<u64>>,
}

impl Service {
    async fn find_running(&self, target: v1::Target, waits: bool) -> Answer<v1::Attempt> {
        loop {
            let mut changes = self.0.live.watch(target.job);
            let has_ended = self.job_record(target).await?.final_state().has_ended();
            let mut running = self.inspect(move |leader| leader.running_attempts(JobId(target.job))).await?;
            running.retain(|(point, _)| target.point.is_none_or(|only| only == *point));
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

    async fn dial_back(&self, attempt: v1::Attempt, opening: v1::Opening) -> Answer<NodeEnd> {
        let (tunnel, (expect, arrived)) = (berth_proto::random_id()?, oneshot::channel());
        let _expected = self.0.tunnels.expected.share(tunnel.clone(), || Mutex::new(Some(expect)).into());
        let order = order::Kind::OpenTunnel(v1::OpenTunnel { tunnel, attempt: attempt.id, opening: Some(opening) });
        let node = attempt.node.clone();
        if !self.inspect(move |leader| leader.send_now(&node, order)).await? {
            return Err(Status::failed_precondition(format!("node {} is unreachable", attempt.node)));
        }
        let silent = |_| Status::deadline_exceeded(format!("node {} doesn't answer", attempt.node));
        tokio::time::timeout(DIAL_BACK_TIMEOUT, arrived).await.map_err(silent)?.map_err(|_| not_leading())
    }

    /// Tries for as long as the job lives: its node may be away, or an attempt may end before it gets that far.
    async fn open_shell(&self, target: v1::Target, opening: v1::Opening) -> Answer<(NodeEnd, v1::Frame)> {
        loop {
            let attempt = self.find_running(target, true).await?;
            if let Ok(mut node_end) = self.dial_back(attempt, opening.clone()).await
                && let Ok(Some(first)) = node_end.0.message().await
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
    ) -> Answer<()> {
        let first = requests.message().await?.unwrap_or_default();
        let (target, opening) = (first.target.unwrap_or_default(), first.opening.unwrap_or_default());
        let job = self.own_job(&role, target).await?;
        let main = if let Some(opening::Kind::Main(main)) = opening.kind { Some(main) } else { None };
        let tunnels = &self.0.tunnels;
        if main.is_some_and(|main| !job.is_interactive || (!main.again && tunnels.attached.get(&job.id).is_some())) {
            return Err(Status::failed_precondition(format!("job {} isn't a shell that waits for its user", job.id)));
        }
        let _attached = main.map(|_| {
            tunnels.visited.lock().unwrap_or_else(PoisonError::into_inner).insert(job.id);
            tunnels.attached.share(job.id, Arc::default)
        });
        let ((mut from_node, to_node, _open), opened) = match main {
            Some(_) => self.open_shell(target, opening).await?,
            None => {
                let mut node_end = self.dial_back(self.find_running(target, false).await?, opening).await?;
                let opened = node_end.0.message().await?.unwrap_or_default();
                (node_end, opened)
            }
        };
        let up = async {
            while let Some(request) = requests.message().await? {
                // The node's last words may still be on their way.
                let _ = to_node.send(request.frame.unwrap_or_default()).await;
            }
            Ok(())
        };
        let down = async {
            let mut next = Some(opened);
            while let Some(frame) = next {
                sink.send(frame).await?;
                next = from_node.message().await.map_err(|_| Status::aborted("lost the node"))?;
            }
            Ok(())
        };
        tokio::select! {
            result = up => result,
            result = down => result,
        }
    }

    pub(crate) async fn attach_node(self, mut frames: Streaming<v1::Frame>, sink: Sink<v1::Frame>) -> Answer<()> {
        let expected = match frames.message().await?.and_then(|first| first.kind) {
            Some(frame::Kind::Tunnel(tunnel)) => self.0.tunnels.expected.get(&tunnel),
            _ => None,
        };
        let client = expected.and_then(|client| client.lock().unwrap_or_else(PoisonError::into_inner).take());
        let (open, closed) = oneshot::channel();
        let _ = client.ok_or_else(|| Status::not_found("nobody waits for this tunnel"))?.send((frames, sink, open));
        let _ = closed.await;
        Ok(())
    }
}
