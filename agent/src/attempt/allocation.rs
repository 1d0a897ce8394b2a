//! Drives an allocation's machine, and carries out the steps that lie between its attempts.

use super::machine::{Machine, Seen, Step};
use super::oversight;
use super::resources::NodeResources;
use super::sessions::Sessions;
use super::steps::Attempt;
use crate::control::ledger::Stop;
use crate::control::shipping::TaskDirGuard;
use crate::control::state::{Handle, Retimed};
use crate::failure::Failure;

use crate::host::directory::replace;
use crate::host::masking::Masker;
use crate::node::Node;
use crate::outputs;
use crate::supervisor::{Exit, Task};
use berth_host::time_since_boot;
use berth_model::{AllocationId, AttemptId, LogId, Outcome};
use berth_proto::v1::{self, report};
use prost::Message;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tracing::Instrument;

/// It keeps a disagreement between controller and agent about a GPU from spinning both.
const PAUSE_BEFORE_DECLINING: Duration = Duration::from_millis(20);

pub struct Allocation {
    pub node: Arc<Node>,
    pub sessions: Sessions,
    pub id: AllocationId,
    pub resources: Option<NodeResources>,
    pub server: Option<Task>,
    pub run: Option<Task>,
    /// When its last run ended, if no `exec` outlasted that.
    pub quiet_since: Option<Duration>,

    pub stop: watch::Receiver<Stop>,
    pub lease: watch::Receiver<Duration>,
    pub retimed: watch::Receiver<Option<Retimed>>,
    pub cue: watch::Receiver<v1::Cue>,
    /// These keep the tasks on disk for now, since a restarted agent would otherwise run them again.
    run_kept: Option<TaskDirGuard>,
    server_kept: Option<TaskDirGuard>,
}

impl Allocation {
    pub fn new(
        node: Arc<Node>,
        sessions: Sessions,
        id: AllocationId,
        resources: Option<NodeResources>,
        handle: &Handle,
    ) -> Allocation {
        Allocation {
            node,
            sessions,
            id,
            resources,
            server: None,
            run: None,
            quiet_since: None,

            stop: handle.stop.subscribe(),
            lease: handle.lease.subscribe(),
            retimed: handle.retimed.subscribe(),
            cue: handle.cue.subscribe(),
            run_kept: None,
            server_kept: None,
        }
    }

    pub async fn serve(mut self, mut orders: mpsc::UnboundedReceiver<v1::Start>) {
        let mut machine = Machine::new(self.resources.as_ref().map(|resources| resources.record.attempt));
        let mut start = v1::Start::default();
        let mut report = v1::AttemptEnded::default();
        loop {
            let seen = match *machine.step() {
                Step::AwaitOrder => tokio::select! {
                    biased;
                    Some(next) = orders.recv() => {
                        start = next;
                        Seen::Ordered((&start).into())
                    }
                    _ = self.stop.wait_for(|stop| *stop != Stop::No) => Seen::Done,
                },
                Step::AwaitEarlier(attempt) => self.await_earlier_attempt(attempt).await,
                Step::Survey => self.survey(start.attempt_id(), &mut report),
                Step::Attempt(_) => {
                    let span = tracing::info_span!(
                        "attempt",
                        job = start.job,
                        point = start.point,
                        rank = start.membership.as_ref().map(|it| it.rank),
                        trace_id = tracing::field::Empty
                    );
                    let span = berth_proto::trace::under(&start.traceparent, span);
                    report = Attempt::new(&mut self, &start).drive(&mut machine).instrument(span).await;
                    continue;
                }
                Step::RestoreSettings => {
                    let unrestored = self.restore_settings().await;
                    let seen = if unrestored.is_empty() { Seen::Done } else { Seen::Failed(Failure::declined()) };
                    report.warnings.extend(unrestored.into_iter().map(Into::into));
                    seen
                }
                Step::SaveDraft => {
                    finish(&mut report, &start);
                    let _ = replace(&self.draft_file(start.attempt_id()), &report.encode_to_vec());
                    Seen::Done
                }
                Step::KeepChanges => match &self.resources {
                    // The last try, at the release, is the one that says what went wrong.
                    Some(resources) if resources.keep_changes(&self.node, false).await.is_some() => {
                        Seen::Failed(Failure::declined())
                    }
                    _ => Seen::Done,
                },
                Step::Release => self.release(&mut report).await,
                Step::Report { keeps_server } => {
                    report.keeps_server = keeps_server;
                    self.report(std::mem::take(&mut report), &start).await
                }
                Step::ReleaseIdle => self.release_idle().await,
                Step::Close => return self.close(),
            };
            machine.advance(seen, *self.stop.borrow());
        }
    }

    /// Keeps the task's lease fresh, and it within its share.
    pub fn attach(&self, directory: &Path) -> Option<Task> {
        let task = Task::attach(directory, Some(self.lease.clone()))?;
        oversight::oversee(&self.node, self.id, &task, self.resources.as_ref().map(|it| it.notices.subscribe()));
        Some(task)
    }

    pub fn attach_server(&mut self) {
        let log = LogId::Server(self.id);
        if self.server.is_none()
            && let Some(task) = self.attach(&self.node.directory.task(log))
        {
            self.server_kept = Some(self.node.shipping.ship(log, task.clone()));
            self.server = Some(task);
        }
    }

    pub fn attach_run(&mut self, attempt: AttemptId) {
        let log = LogId::Run(attempt);
        self.run = self.attach(&self.node.directory.task(log));
        if let Some(task) = &self.run {
            self.run_kept = Some(self.node.shipping.ship(log, task.clone()));
        }
    }

    fn draft_file(&self, attempt: AttemptId) -> PathBuf {
        self.node.directory.task(LogId::Run(attempt)).join("report.pb")
    }

    fn survey(&mut self, attempt: AttemptId, report: &mut v1::AttemptEnded) -> Seen {
        self.attach_server();
        self.attach_run(attempt);
        match std::fs::read(self.draft_file(attempt)).map(|bytes| v1::AttemptEnded::decode(&*bytes)) {
            Ok(Ok(draft)) if draft.attempt == attempt.0 => {
                *report = draft;
                Seen::Draft
            }
            _ => {
                let supports =
                    self.resources.as_ref().is_some_and(|resources| resources.record.supports == Some(attempt));
                Seen::Found {
                    has_server: self.server.is_some(),
                    has_run: self.run.is_some() || (supports && self.server.is_some()),
                }
            }
        }
    }

    /// Waits for all of a task's processes to be gone, and stops them if the allocation is cancelled.
    pub async fn see_through(&self, task: &Task) -> Exit {
        tokio::select! {
            biased;
            () = cancelled(self.stop.clone()) => task.stop(),
            _ = task.exit() => {}
        }
        task.exit().await
    }

    async fn await_earlier_attempt(&mut self, attempt: AttemptId) -> Seen {
        let reset = self.node.directory.reset_task(attempt);
        self.attach_run(attempt);
        for task in self.attach(&reset).iter().chain(&self.run) {
            self.see_through(task).await;
        }
        let _ = std::fs::remove_dir_all(reset);
        self.sessions.close(&self.node, attempt).await;
        Seen::Done
    }

    /// What goes wrong is added to the report.
    async fn release(&mut self, report: &mut v1::AttemptEnded) -> Seen {
        self.attach_server();
        // A reset is still there only if an earlier agent left it.
        let reset = self.resources.as_ref().map(|resources| self.node.directory.reset_task(resources.record.attempt));
        for task in reset.iter().filter_map(|reset| self.attach(reset)).chain(self.server.clone()) {
            task.stop();
            task.exit().await;
        }
        if let Some(reset) = reset {
            let _ = std::fs::remove_dir_all(reset);
        }
        if let Some(resources) = &self.resources {
            let quiet_since = self.quiet_since.filter(|_| self.server.is_none()).unwrap_or_else(time_since_boot);
            self.node.gpus.begin_lull(&resources.record.gpu_uuids, quiet_since);
        }
        report.warnings.extend(self.restore_settings().await.into_iter().map(Into::into));
        if let Some(resources) = self.resources.take() {
            let left_behind = resources.keep_changes(&self.node, true).await;
            resources.release(&self.node, self.id, left_behind.is_some()).await;
            report.outputs_left_out.extend(left_behind);
        }
        Seen::Done
    }

    /// What a server writes as it stops goes with its last attempt.
    async fn release_idle(&mut self) -> Seen {
        let record = self.resources.as_ref().map(|resources| &resources.record);
        let last = record.and_then(|record| Some((record.attempt, record.output_dir.clone()?)));
        let modified = |directory: &Path| directory.metadata().and_then(|found| found.modified()).ok();
        let before = last.as_ref().and_then(|(_, directory)| modified(directory));
        let mut unreported = v1::AttemptEnded::default();
        self.release(&mut unreported).await;
        if let Some((attempt, directory)) = last
            && (modified(&directory) != before || !unreported.outputs_left_out.is_empty())
        {
            outputs::ship(&self.node, attempt, directory, None);
        }
        Seen::Done
    }

    async fn report(&mut self, mut report: v1::AttemptEnded, start: &v1::Start) -> Seen {
        let attempt = start.attempt_id();
        let keeps_server = report.keeps_server;
        outputs::submit(&self.node, &mut report).await;
        finish(&mut report, start);
        if Outcome::from(report.outcome()) == Outcome::Declined {
            if let Some(reason) = &report.reason {
                self.node.directory.note_full(&reason.summary);
            }
            tokio::time::sleep(PAUSE_BEFORE_DECLINING).await;
        }
        let stored = replace(&self.node.directory.report(attempt), &report.encode_to_vec());
        self.node.state.send(report::Kind::AttemptEnded(report));
        if let Err(error) = stored {
            // Until the controller has the report, the task's own files must keep it from being run again.
            tracing::warn!("can't store the result of attempt {attempt}: {error}");
            self.node.state.acknowledged(attempt).await;
        }
        if keeps_server {
            self.run_kept = None;
        }
        Seen::Done
    }

    /// Gives the warnings.
    pub async fn restore_settings(&self) -> Vec<String> {
        let uuids = self.resources.as_ref().map_or(&[][..], |resources| &resources.record.gpu_uuids);
        self.node.gpus.restore_settings(&self.node.directory.settings(self.id), uuids).await
    }

    fn close(self) {
        let _ = std::fs::remove_file(self.node.directory.baseline(self.id));
        let _ = std::fs::remove_file(self.node.directory.allocation(self.id));
        self.node.state.close(self.id);
    }
}

/// Whatever made its text, a report then has no secret and a bounded size.
fn finish(report: &mut v1::AttemptEnded, start: &v1::Start) {
    if let Some(environment) = start.environment.as_ref().filter(|environment| !environment.secrets.is_empty()) {
        let mut masker = Masker::of(environment);
        let of_reason =
            report.reason.iter_mut().flat_map(|reason| reason.detail.iter_mut().chain([&mut reason.summary]));
        let of_warnings = report.warnings.iter_mut().map(|warning| &mut warning.text);
        for text in of_reason.chain(of_warnings).chain(&mut report.outputs_left_out) {
            *text = masker.mask(text);
        }
    }
    report.bound();
}

pub async fn cancelled(mut stop: watch::Receiver<Stop>) {
    if stop.wait_for(|stop| *stop == Stop::Now).await.is_err() {
        std::future::pending::<()>().await;
    }
}
