//! An allocation's life: its attempts one after another, then its release.

use super::resources::NodeResources;
use super::steps::Attempt;
use crate::control::ledger::Stop;
use crate::control::outputs;
use crate::control::shipping::{self, TaskDirGuard};
use crate::control::state::Handle;
use crate::gpu::ProcessOwner;
use crate::host::directory::replace;
use crate::host::masking::Masker;
use crate::supervisor::{Exit, Task};
use crate::{Node, lock};
use berth_proto::v1::{self, LogId, attempt_ended::Outcome, report};
use prost::Message;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tracing::Instrument;

/// Keeps a disagreement between controller and agent about a GPU from spinning both.
const PAUSE_BEFORE_DECLINING: Duration = Duration::from_millis(20);

pub struct Allocation {
    pub node: Arc<Node>,
    pub id: u64,
    pub resources: Option<NodeResources>,
    pub server: Option<Task>,
    pub owner: ProcessOwner,
    pub stop: watch::Receiver<Stop>,
    pub lease: watch::Receiver<Duration>,
    pub timeout: watch::Receiver<(u64, Option<Duration>)>,
    /// The tasks that must stay on disk for now, since a restarted agent would otherwise run them again.
    run_kept: Option<TaskDirGuard>,
    server_kept: Option<TaskDirGuard>,
}

impl Allocation {
    pub fn new(node: Arc<Node>, id: u64, resources: Option<NodeResources>, handle: &Handle) -> Allocation {
        let (stop, lease, timeout) = (handle.stop.subscribe(), handle.lease.subscribe(), handle.timeout.subscribe());
        let owner =
            ProcessOwner { marker: format!("{}-{id}", &node.directory.instance[..8]), supervisors: Default::default() };
        Allocation { node, id, resources, server: None, owner, stop, lease, timeout, run_kept: None, server_kept: None }
    }

    /// Keeps the task's lease fresh, and says so on its GPUs while its processes can't be killed.
    pub fn attach(&self, directory: &Path) -> Option<Task> {
        let task = Task::attach(directory, Some(self.lease.clone()))?;
        let (gpus, id, watched) = (self.node.gpus.clone(), self.id, task.clone());
        tokio::spawn(async move {
            if watched.gets_stuck().await {
                gpus.set_stuck(id, true);
                watched.exit().await;
                gpus.set_stuck(id, false);
            }
        });
        Some(task)
    }

    pub fn attach_server(&mut self) {
        let log = LogId::server(self.id);
        if self.server.is_none()
            && let Some(task) = self.attach(&self.node.directory.task(log))
        {
            *lock(&self.owner.supervisors) = vec![task.supervisor];
            self.server_kept = Some(shipping::ship(&self.node, log, task.clone()));
            self.server = Some(task);
        }
    }

    pub fn attach_run(&mut self, attempt: u64) -> Option<Task> {
        let log = LogId::run(attempt);
        let task = self.attach(&self.node.directory.task(log))?;
        *lock(&self.owner.supervisors) = self.server.iter().chain([&task]).map(|task| task.supervisor).collect();
        self.run_kept = Some(shipping::ship(&self.node, log, task.clone()));
        Some(task)
    }

    pub async fn serve(mut self, mut orders: mpsc::UnboundedReceiver<v1::Start>) {
        // What an earlier agent left running, until an order takes it up.
        let mut inherited = self.resources.as_ref().map(|resources| resources.record.attempt);
        loop {
            let start = tokio::select! {
                biased;
                Some(start) = orders.recv() => start,
                _ = self.stop.wait_for(|stop| *stop != Stop::No) => break,
            };
            if let Some(earlier) = inherited.take().filter(|earlier| *earlier != start.attempt) {
                self.await_earlier_attempt(earlier).await;
            }
            let mut masker = start.environment.as_ref().map_or(Masker::new(Vec::new()), Masker::of);
            let mut report = self.run_attempt(start).await;
            if let Some(resources) = self.resources.as_ref().filter(|_| report.keeps_server) {
                // The last try, at the release, is the one that says so.
                report.keeps_server = resources.keep_changes(&self.node, false).await.is_none();
            }
            if !report.keeps_server {
                self.release(&mut report).await;
            }
            outputs::submit(&self.node, &mut report).await;
            finish(&mut report, &mut masker);
            if report.outcome() == Outcome::Declined {
                if !report.reason.is_empty() {
                    self.node.directory.note_full(&report.reason);
                }
                tokio::time::sleep(PAUSE_BEFORE_DECLINING).await;
            }
            let (attempt, keeps_server) = (report.attempt, report.keeps_server);
            let stored = replace(&self.node.directory.report(attempt), &report.encode_to_vec());
            self.node.state.send(report::Kind::AttemptEnded(report));
            if let Err(error) = stored {
                // Until the controller has the report, the task's own files must keep it from being run again.
                tracing::warn!("can't store the result of attempt {attempt}: {error}");
                self.node.state.acknowledged(attempt).await;
            }
            if !keeps_server {
                return self.close();
            }
            self.run_kept = None;
        }
        if let Some(earlier) = inherited {
            self.await_earlier_attempt(earlier).await;
        }
        // What a server writes as it stops goes with its last attempt.
        let last = self
            .resources
            .as_ref()
            .and_then(|resources| Some((resources.record.attempt, resources.record.output_dir.clone()?)));
        let modified = |directory: &Path| directory.metadata().and_then(|found| found.modified()).ok();
        let before = last.as_ref().and_then(|(_, directory)| modified(directory));
        let mut unreported = v1::AttemptEnded::default();
        self.release(&mut unreported).await;
        if let Some((attempt, directory)) = last
            && (modified(&directory) != before || !unreported.outputs_left_out.is_empty())
        {
            outputs::ship(&self.node, attempt, directory, None);
        }
        self.close();
    }

    /// Stopping a server can take its whole grace, so a draft of the report covers a restart meanwhile.
    async fn run_attempt(&mut self, start: v1::Start) -> v1::AttemptEnded {
        let draft = self.node.directory.task(LogId::run(start.attempt)).join("report.pb");
        if let Some(report) = std::fs::read(&draft).ok().and_then(|bytes| v1::AttemptEnded::decode(&*bytes).ok())
            && report.attempt == start.attempt
        {
            self.attach_run(start.attempt);
            return report;
        }
        let span =
            tracing::info_span!("attempt", job = start.job, point = start.point, trace_id = tracing::field::Empty);
        let span = berth_proto::trace::under(&start.traceparent, span);
        let report = Attempt::new(self, start).run().instrument(span).await;
        if self.server.is_some() && !report.keeps_server {
            let _ = replace(&draft, &report.encode_to_vec());
        }
        report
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

    /// Waits for an attempt that the controller doesn't ask about, and reports nothing.
    async fn await_earlier_attempt(&mut self, attempt: u64) {
        let reset = self.node.directory.reset_task(attempt);
        for task in self.attach(&reset).into_iter().chain(self.attach_run(attempt)) {
            self.see_through(&task).await;
        }
        let _ = std::fs::remove_dir_all(reset);
        super::sessions::close_sessions(&self.node, attempt).await;
    }

    /// Stops the server and gives everything back. What goes wrong is added to the report.
    async fn release(&mut self, report: &mut v1::AttemptEnded) {
        self.attach_server();
        // A reset is still there only if an earlier agent left it.
        let reset = self.resources.as_ref().map(|resources| self.node.directory.reset_task(resources.record.attempt));
        for task in reset.iter().filter_map(|reset| self.attach(reset)).chain(self.server.clone()) {
            task.stop();
            task.exit().await;
        }
        reset.map(std::fs::remove_dir_all);
        report.warnings.extend(self.restore_settings().await);
        if let Some(resources) = self.resources.take() {
            let left_behind = resources.keep_changes(&self.node, true).await;
            resources.release(&self.node, self.id, left_behind.is_some()).await;
            report.outputs_left_out.extend(left_behind);
        }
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

/// Whatever made its text, a report has no secret and a bounded size.
fn finish(report: &mut v1::AttemptEnded, masker: &mut Masker) {
    if masker.has_secrets() {
        for text in report.warnings.iter_mut().chain(&mut report.outputs_left_out).chain([&mut report.reason]) {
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
