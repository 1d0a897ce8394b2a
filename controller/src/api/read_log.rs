//! Streams a log or outputs from what the controller has stored, so that a reader's pace never reaches the job.

use super::{Answer, Service, Sink, has_expired, store_failed};
use crate::auth::Role;
use crate::storage::logs::View;
use berth_proto::store::v1::JobRecord;
use berth_proto::v1::{self, State, log_id::Kind};
use berth_spec::units::show_duration;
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
    async fn note(&self, offset: u64, note: String) -> Answer<()> {
        self.send(v1::LogChunk { offset, note, ..Default::default() }).await
    }

    async fn send_rest(&self, view: &View, offset: &mut u64) -> Answer<()> {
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

impl Service {
    /// Gives the last attempt of the point that `owns` chooses, and the job.
    async fn find_attempt(
        &self,
        role: &Role,
        target: v1::Target,
        owns: impl Fn(&v1::Attempt) -> bool,
    ) -> Answer<(Option<v1::Attempt>, JobRecord)> {
        let job = self.own_job(role, target).await?;
        let attempts = self.point_record(job.id, target.point.unwrap_or(1)).await?.unwrap_or_default().attempts;
        Ok((attempts.into_iter().rfind(owns), job))
    }

    /// For what an ended attempt left that hasn't arrived. Gives a note if it never will, and fails if it is overdue.
    async fn give_up_on(
        &self,
        what: &str,
        job: &JobRecord,
        attempt: &v1::Attempt,
        since: Instant,
        is_patient: bool,
    ) -> Answer<Option<String>> {
        // A job that is retried or reuses others may have attempts that were pruned before it began.
        let age = Duration::from_millis(berth_proto::unix_time_ms().saturating_sub(attempt.finished_at_ms));
        let is_pruned = |period: &Duration| has_expired(job, *period) || (age > *period && since.elapsed() >= TIMEOUT);
        if let Some(period) = self.0.retain.filter(is_pruned) {
            return Ok(Some(format!("{what} isn't kept, since `--retain` is {}", show_duration(period))));
        }
        let (node, problem) = (attempt.node.clone(), self.0.logs.problem.borrow().clone());
        let late = match (self.inspect(move |leader| leader.is_reachable(&node)).await?, problem) {
            (None, _) => return Ok(Some(format!("{what} is incomplete, since node {} was removed", attempt.node))),
            (Some(false), _) | (_, Some(_)) if is_patient => return Ok(None),
            (_, Some(problem)) => problem,
            (Some(false), _) => {
                format!("{what} hasn't all arrived from node {}: try again once it is back", attempt.node)
            }
            (Some(true), _) => format!("{what} is still on its way from node {}, or has been deleted", attempt.node),
        };
        if since.elapsed() < TIMEOUT { Ok(None) } else { Err(Status::data_loss(late)) }
    }

    pub(super) async fn send_log(
        self,
        request: v1::ReadLogRequest,
        role: Role,
        sink: Sink<v1::LogChunk>,
    ) -> Answer<()> {
        let (target, log, logs) = (request.target.unwrap_or_default(), request.log.unwrap_or_default(), &self.0.logs);
        let (growth, mut changes) = (logs.growth(log), self.0.live.watch(target.job));
        let (mut grown, mut problems) = (growth.subscribe(), logs.problem.subscribe());
        problems.mark_changed();
        let (mut offset, mut last_news) = (request.tail_lines.is_none().then_some(request.offset), Instant::now());
        let owns =
            |attempt: &v1::Attempt| log.owner == if log.kind() == Kind::Run { attempt.id } else { attempt.allocation };
        let mut found = self.find_attempt(&role, target, owns).await?;
        loop {
            // An attempt that was declined leaves no record, and no log.
            let (Some(attempt), job) = &found else { return Ok(()) };
            let is_running = attempt.state() == State::Running;
            let view = if is_running { logs.view_growing(log).await } else { logs.view(log).await };
            let view = view.map_err(store_failed)?;
            let length = match log.kind() {
                _ if view.is_complete => Length::Known(view.length),
                Kind::Run if !is_running => Length::Known(attempt.log_bytes),
                Kind::Server if attempt.state() == State::Lost => Length::Known(0),
                Kind::Server if job.final_state().has_ended() => Length::Unknown,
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
                if let Some(problem) = problem.filter(|_| is_growing || (request.follow && !is_whole)) {
                    sink.note(*offset, problem).await?;
                }
            }
            if is_whole || (is_growing && !request.follow) {
                return Ok(());
            } else if !is_growing
                && let Some(note) = self.give_up_on("the log", job, attempt, last_news, request.follow).await?
            {
                return sink.note(offset.unwrap_or_default(), note).await;
            }
            tokio::select! {
                _ = grown.changed() => last_news = Instant::now(),
                _ = changes.recv(), if is_growing => {
                    (changes, last_news) = (self.0.live.watch(target.job), Instant::now());
                    found = self.find_attempt(&role, target, owns).await?;
                }
                () = sleep(if is_growing { TIMEOUT } else { LOOK_AGAIN }) => drop(self.leader()?),
            }
        }
    }

    pub(super) async fn send_outputs(
        self,
        request: v1::ReadOutputsRequest,
        role: Role,
        sink: Sink<v1::LogChunk>,
    ) -> Answer<()> {
        let v1::ReadOutputsRequest { target, attempt: id, mut offset } = request;
        let (attempt, job) = self.find_attempt(&role, target.unwrap_or_default(), |attempt| attempt.id == id).await?;
        let Some(attempt) = attempt else { return Ok(()) };
        let began = Instant::now();
        loop {
            let view = self.0.logs.view_archive(crate::storage::logs::outputs_name(id)).await.map_err(store_failed)?;
            if view.is_complete {
                return sink.send_rest(&view, &mut offset).await;
            } else if !attempt.has_outputs {
                // Its node may have sent some after the attempt was given up, or as its server stopped.
                return Ok(());
            } else if let Some(note) = self.give_up_on("the output directory", &job, &attempt, began, false).await? {
                return sink.note(offset, note).await;
            }
            sleep(LOOK_AGAIN).await;
        }
    }
}
