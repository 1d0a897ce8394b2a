//! An allocation's life: its attempts one after another, then its release.

use super::attempt::Attempt;
use super::holding::Holding;
use crate::directory::replace;
use crate::gpu::Owner;
use crate::ledger::Stop;
use crate::shipping::{self, Keep};
use crate::supervisor::{Exit, Task};
use crate::{Node, lock};
use berth_proto::v1::{self, LogId, attempt_ended::Outcome, report};
use prost::Message;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};

/// Keeps a disagreement between controller and agent about a GPU from spinning both.
const PAUSE_BEFORE_DECLINING: Duration = Duration::from_millis(20);

pub struct Allocation {
    pub node: Arc<Node>,
    pub id: u64,
    pub holding: Option<Holding>,
    pub server: Option<Task>,
    pub owner: Owner,
    pub stop: watch::Receiver<Stop>,
    /// The tasks that must stay on disk for now, since a restarted agent would otherwise run them again.
    run_kept: Option<Keep>,
    server_kept: Option<Keep>,
}

impl Allocation {
    pub fn new(node: Arc<Node>, id: u64, holding: Option<Holding>, stop: watch::Receiver<Stop>) -> Allocation {
        let owner =
            Owner { marker: format!("{}-{id}", &node.directory.instance[..8]), supervisors: Default::default() };
        Allocation { node, id, holding, server: None, owner, stop, run_kept: None, server_kept: None }
    }

    pub fn attach_server(&mut self) {
        let log = LogId::server(self.id);
        if self.server.is_none()
            && let Some(task) = Task::attach(&self.node.directory.task(log))
        {
            *lock(&self.owner.supervisors) = vec![task.supervisor];
            self.server_kept = Some(shipping::ship(&self.node, log, task.clone()));
            self.server = Some(task);
        }
    }

    pub fn attach_run(&mut self, attempt: u64) -> Option<Task> {
        let log = LogId::run(attempt);
        let task = Task::attach(&self.node.directory.task(log))?;
        *lock(&self.owner.supervisors) = self.server.iter().chain([&task]).map(|task| task.supervisor).collect();
        self.run_kept = Some(shipping::ship(&self.node, log, task.clone()));
        Some(task)
    }

    pub async fn serve(mut self, mut orders: mpsc::UnboundedReceiver<v1::Start>) {
        // What an earlier agent left running, until an order takes it up.
        let mut inherited = self.holding.as_ref().map(|holding| holding.record.attempt);
        loop {
            let start = tokio::select! {
                biased;
                Some(start) = orders.recv() => start,
                _ = self.stop.wait_for(|stop| *stop != Stop::No) => break,
            };
            if let Some(earlier) = inherited.take().filter(|earlier| *earlier != start.attempt) {
                self.see_out(earlier).await;
            }
            let mut report = self.run_attempt(start).await;
            if !report.keeps_server {
                report.warnings.extend(self.release().await);
            }
            if report.outcome() == Outcome::Declined {
                tokio::time::sleep(PAUSE_BEFORE_DECLINING).await;
            }
            if let Err(error) = replace(&self.node.directory.report(report.attempt), &report.encode_to_vec()) {
                tracing::warn!("can't store the result of attempt {}: {error}", report.attempt);
            }
            if !report.keeps_server {
                return self.close(report::Kind::AttemptEnded(report));
            }
            self.node.ledger.send(report::Kind::AttemptEnded(report));
            self.run_kept = None;
        }
        if let Some(earlier) = inherited {
            self.see_out(earlier).await;
        }
        self.release().await;
        let released = report::Kind::Released(self.id);
        self.close(released);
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
        let report = Attempt::new(self, start).run().await;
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
    async fn see_out(&mut self, attempt: u64) {
        let reset = self.node.directory.reset_task(attempt);
        for task in Task::attach(&reset).into_iter().chain(self.attach_run(attempt)) {
            self.see_through(&task).await;
        }
        let _ = std::fs::remove_dir_all(reset);
    }

    /// Stops the server and gives everything back. Gives the warnings.
    async fn release(&mut self) -> Vec<String> {
        self.attach_server();
        // A reset is still there only if an earlier agent left it.
        let reset = self.holding.as_ref().map(|holding| self.node.directory.reset_task(holding.record.attempt));
        for task in reset.iter().filter_map(|reset| Task::attach(reset)).chain(self.server.clone()) {
            task.stop();
            task.exit().await;
        }
        reset.map(std::fs::remove_dir_all);
        let warnings = self.node.gpus.restore_settings(&self.node.directory.settings(self.id)).await;
        if let Some(holding) = self.holding.take() {
            holding.release(&self.node, self.id).await;
        }
        warnings
    }

    fn close(self, last: report::Kind) {
        // An attempt must be known at every moment, or a new connection would have it started again.
        self.node.ledger.send(last);
        let _ = std::fs::remove_file(self.node.directory.allocation(self.id));
        if self.node.ledger.lock().allocations.remove(&self.id).is_some_and(|handle| *handle.stop.borrow() == Stop::Now)
        {
            self.node.ledger.send(report::Kind::Released(self.id));
        }
    }
}

pub async fn cancelled(mut stop: watch::Receiver<Stop>) {
    if stop.wait_for(|stop| *stop == Stop::Now).await.is_err() {
        std::future::pending::<()>().await;
    }
}
