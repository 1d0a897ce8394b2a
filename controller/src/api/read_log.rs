//! Streams a log or outputs from what the controller has stored, so that a reader's pace never reaches the job.

use super::JobReader;
use crate::auth::Role;
use crate::grpc::{Rpc, Sink, store_failed};
use crate::storage::logs::{Logs, View, history_name, outputs_name};
use berth_host::unix_time_ms;
use berth_model::text::show_duration;
use berth_model::{Attempt, AttemptId, JobRecord, LogId, Member, State, Target};
use berth_proto::v1;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tonic::Status;

/// How long the end of a log may fail to arrive, after its attempt has ended, before a reader is told.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Outputs, and a log that another controller completes, come with no signal.
const LOOK_AGAIN: Duration = Duration::from_millis(200);

/// What a reader that has stalled keeps in memory is a few of these.
const MESSAGE_BYTES: usize = 64 << 10;
/// Large reads spare calls to the object store. When stalled readers hold them all, the others make small ones.
static LARGE_READS: Semaphore = Semaphore::const_new(8);

enum Length {
    Growing,
    Known(u64),
    /// A server's log is as long as it is once its upload has ended.
    Unknown,
}

impl Sink<v1::LogChunk> {
    async fn note(&self, offset: u64, note: String) -> Rpc<()> {
        self.send(v1::LogChunk { offset, note, ..Default::default() }).await
    }

    async fn send_rest(&self, view: &View, offset: &mut u64) -> Rpc<()> {
        loop {
            let large_read = LARGE_READS.try_acquire();
            let most = if large_read.is_ok() { u64::MAX } else { MESSAGE_BYTES as u64 };
            let mut start = *offset;
            let Some(read) = view.next_up_to(offset, most).await.map_err(store_failed)? else { return Ok(()) };
            for part in read.chunks(MESSAGE_BYTES) {
                // A slice would keep the whole read in memory.
                let data = bytes::Bytes::copy_from_slice(part);
                self.send(v1::LogChunk { offset: start, data, note: String::new(), length: view.length }).await?;
                start += part.len() as u64;
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct LogReader {
    pub jobs: JobReader,
    pub logs: Arc<Logs>,
}

impl LogReader {
    /// Gives the last attempt of the point that `owns` chooses, and the job.
    async fn find_attempt(
        &self,
        role: &Role,
        target: Target,
        owns: impl Fn(&Attempt) -> bool,
    ) -> Rpc<(Option<Attempt>, JobRecord)> {
        let job = self.jobs.own_job(role, target).await?;
        let attempts =
            self.jobs.point_record(job.id.point(target.point.unwrap_or(1))).await?.unwrap_or_default().attempts;
        Ok((attempts.into_iter().rfind(owns), job))
    }

    /// For what an ended attempt left that hasn't arrived. Gives a note if it never will, and fails if it is overdue.
    async fn give_up_on(
        &self,
        what: &str,
        job: &JobRecord,
        (attempt, member): (&Attempt, &Member),
        since: Instant,
        is_patient: bool,
    ) -> Rpc<Option<String>> {
        // A job that is retried or reuses others may have attempts that were pruned before it began.
        let age = Duration::from_millis(unix_time_ms().saturating_sub(attempt.finished_at_ms.unwrap_or(u64::MAX)));
        let is_pruned = |period: &Duration| {
            job.has_expired(*period, unix_time_ms()) || (age > *period && since.elapsed() >= TIMEOUT)
        };
        if let Some(period) = self.jobs.retain.filter(is_pruned) {
            return Ok(Some(format!("{what} isn't kept, since `--retain` is {}", show_duration(period))));
        }
        let node = &member.node;
        let asked = node.clone();
        let problem = self.logs.problem.borrow().clone();
        let late = match (self.jobs.leader.inspect(move |leader| leader.nodes().is_reachable(&asked)).await?, problem) {
            (None, _) => return Ok(Some(format!("{what} is incomplete, since node {node} was removed"))),
            (Some(false), _) | (_, Some(_)) if is_patient => return Ok(None),
            (_, Some(problem)) => problem,
            (Some(false), _) => {
                format!("{what} hasn't all arrived from node {node}: try again once it is back")
            }
            (Some(true), _) => format!("{what} is still on its way from node {node}, or has been deleted"),
        };
        if since.elapsed() < TIMEOUT { Ok(None) } else { Err(Status::data_loss(late)) }
    }

    pub(super) async fn send_log(self, request: v1::ReadLogRequest, role: Role, sink: Sink<v1::LogChunk>) -> Rpc<()> {
        let target = Target::from(request.target.unwrap_or_default());
        let log = LogId::from(request.log.unwrap_or_default());
        let logs = &self.logs;
        let growth = logs.growth(log);
        let mut grown = growth.subscribe();
        let mut changes = self.jobs.leader.live.watch(target.job);
        let mut problems = logs.problem.subscribe();
        problems.mark_changed();
        let mut offset = request.tail_lines.is_none().then_some(request.offset);
        let mut last_news = Instant::now();
        let owns = |attempt: &Attempt| attempt.logs().any(|own| own == log);
        let mut found = self.find_attempt(&role, target, owns).await?;
        loop {
            // An attempt that was declined leaves no record, and no log.
            let (Some(attempt), job) = &found else { return Ok(()) };
            let Some((_, member)) = attempt.logs_by_member().find(|(own, _)| *own == log) else { return Ok(()) };
            let is_running = attempt.is_running();
            let view = if is_running { logs.view_growing(log).await } else { logs.view(log).await };
            let view = view.map_err(store_failed)?;
            let length = match log {
                _ if view.is_complete => Length::Known(view.length),
                LogId::Run(_) if !is_running => Length::Known(member.run_log_bytes()),
                LogId::Server(_) if attempt.state == State::Lost => Length::Known(0),
                // A member that was stopped while it waited for the others has launched no server.
                LogId::Server(_) if !is_running && member.has_no_server_log() => Length::Known(0),
                LogId::Server(_) if job.has_ended() => Length::Unknown,
                _ => Length::Growing,
            };
            let is_whole = matches!(length, Length::Known(length) if view.length >= length);
            let is_growing = matches!(length, Length::Growing);
            if offset.is_none() && (is_whole || is_growing) {
                let start = view.tail_offset(request.tail_lines.unwrap_or_default()).await.map_err(store_failed)?;
                // An empty chunk tells the client where to go on from after a broken connection.
                sink.note(*offset.insert(start), String::new()).await?;
            }
            if let Some(offset) = &mut offset {
                sink.send_rest(&view, offset).await?;
                let problem = Some(problems.borrow_and_update())
                    .filter(|problem| problem.has_changed())
                    .and_then(|problem| problem.clone());
                if let Some(problem) = problem
                    && (is_growing || (request.follow && !is_whole))
                {
                    sink.note(*offset, problem).await?;
                }
            }
            if is_whole || (is_growing && !request.follow) {
                return Ok(());
            } else if !is_growing
                && let Some(note) =
                    self.give_up_on("the log", job, (attempt, member), last_news, request.follow).await?
            {
                return sink.note(offset.unwrap_or_default(), note).await;
            }
            tokio::select! {
                _ = grown.changed() => last_news = Instant::now(),
                _ = changes.recv(), if is_growing => {
                    changes = self.jobs.leader.live.watch(target.job);
                    last_news = Instant::now();
                    found = self.find_attempt(&role, target, owns).await?;
                }
                () = sleep(if is_growing { TIMEOUT } else { LOOK_AGAIN }) => drop(self.jobs.leader.inbox()?),
            }
        }
    }

    pub(super) async fn send_outputs(
        self,
        request: v1::ReadOutputsRequest,
        role: Role,
        sink: Sink<v1::LogChunk>,
    ) -> Rpc<()> {
        let v1::ReadOutputsRequest { target, attempt: id, mut offset, history } = request;
        let id = AttemptId(id);
        let (attempt, job) =
            self.find_attempt(&role, target.unwrap_or_default().into(), |it| it.position_of(id).is_some()).await?;
        let Some(attempt) = attempt else { return Ok(()) };
        let member = &attempt.members[attempt.position_of(id).unwrap_or_default()];
        let what = if history { "the record of its readings" } else { "the output directory" };
        let name = if history { history_name(id) } else { outputs_name(id) };
        let is_expected = if history { member.has_history } else { member.outputs.is_shipped };
        let began = Instant::now();
        loop {
            let view = self.logs.view_archive(name.clone()).await.map_err(store_failed)?;
            if view.is_complete {
                return sink.send_rest(&view, &mut offset).await;
            } else if !is_expected {
                // Its node may have sent some after the attempt was given up, or as its server stopped.
                return Ok(());
            } else if let Some(note) = self.give_up_on(what, &job, (&attempt, member), began, false).await? {
                return sink.note(offset, note).await;
            }
            sleep(LOOK_AGAIN).await;
        }
    }
}
