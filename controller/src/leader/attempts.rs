//! An attempt's record, from its start order to its verdict.

use super::{Leader, Reached};
use crate::{convert, orders};
use anyhow::{Context, Result};
use berth_proto::store::v1::PointRecord;
use berth_proto::v1::{self, State, attempt_ended::Outcome as Reported, order};
use berth_scheduler::{AllocationId, AttemptEnd, AttemptId, Event, JobId, Outcome, Placement, PointId, Reasons};
use berth_spec::WARMUP_POINT;
use berth_spec::units::show_duration;
use prost::Message;

/// Past this size, a point's older attempts give up their details, so that its record fits the store.
const MAX_RECORD_BYTES: usize = crate::store::MAX_VALUE_BYTES / 2;

/// Or a user could keep GPUs through a timeout, a preemption and the admin's cancel.
const LONGEST_USERS_GRACE_MS: u64 = 15 * 60 * 1000;

impl Leader {
    pub(super) fn change_point(&mut self, point: PointId, change: impl FnOnce(&mut PointRecord)) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        change(job.points.entry(point.point).or_default());
        self.batch.touch(point);
    }

    fn change_attempt(&mut self, point: PointId, id: AttemptId, change: impl FnOnce(&mut v1::Attempt)) {
        self.change_point(point, |record| {
            record.attempts.iter_mut().find(|attempt| attempt.id == id.0).map(change);
            if record.encoded_len() > MAX_RECORD_BYTES {
                for older in record.attempts.iter_mut().filter(|attempt| attempt.id != id.0) {
                    (older.metrics, older.warnings) = Default::default();
                    older.reason.truncate(older.reason.floor_char_boundary(100));
                }
            }
        });
    }

    pub(super) fn attempt(&self, point: PointId, id: AttemptId) -> Option<(u32, &v1::Attempt)> {
        let attempts = &self.jobs.get(&point.job)?.points.get(&point.point)?.attempts;
        (1..).zip(attempts).find(|(_, attempt)| attempt.id == id.0)
    }

    pub(crate) fn running_attempts(&self, job: JobId) -> Vec<(u32, v1::Attempt)> {
        let points = self.jobs.get(&job).into_iter().flat_map(|job| &job.points);
        let all = points.flat_map(|(number, record)| record.attempts.iter().map(|attempt| (*number, attempt)));
        let running = all.filter(|(_, attempt)| attempt.state() == State::Running);
        let mut attempts: Vec<_> = running.map(|(number, attempt)| (number, attempt.clone())).collect();
        attempts.sort_by_key(|(point, attempt)| (*point, attempt.id));
        attempts
    }

    /// Why a live job or point isn't getting on.
    pub fn reason(&self, id: JobId, point: Option<u32>, known: &mut Reasons) -> Option<String> {
        let job = self.jobs.get(&id)?;
        let chosen = job.points.iter().filter(|(number, _)| point.is_none_or(|point| point == **number));
        let running: Vec<&v1::Attempt> = chosen
            .flat_map(|(_, record)| &record.attempts)
            .filter(|attempt| attempt.state() == State::Running)
            .collect();
        let is_cut_off =
            |attempt: &&&v1::Attempt| self.nodes.get(attempt.node.as_str()).is_none_or(|node| node.session.is_none());
        let fault = |attempt: &&v1::Attempt| {
            let fault = self.nodes.get(attempt.node.as_str())?.fault_among(&attempt.gpu_ids)?;
            Some(format!("on node {}, {fault}", attempt.node))
        };
        let delay = |attempt: &&v1::Attempt| {
            let heartbeat = self.live.heartbeat(&attempt.node);
            heartbeat
                .attempts
                .iter()
                .find(|it| it.attempt == attempt.id && !it.delay.is_empty())
                .map(|it| it.delay.clone())
        };
        match running.iter().filter(is_cut_off).map(|attempt| &attempt.node).min() {
            Some(node) => Some(match job.plan.spec.requeue_after.map(show_duration) {
                Some(period) => format!("node {node} is unreachable; after {period}, what runs there is run elsewhere"),
                None => format!("node {node} is unreachable; what runs there goes on, and reports when it is back"),
            }),
            None if let Some(fault) = running.iter().filter_map(fault).min() => Some(fault),
            None if let Some(delay) = running.iter().filter_map(delay).min() => Some(delay),
            None if job.record.has_server
                && !running.is_empty()
                && running.iter().all(|attempt| attempt.address.is_empty()) =>
            {
                Some(format!("its server isn't ready yet; `ctl logs {id} --server` shows its output"))
            }
            None => self.scheduler.why_waiting(id, point, known),
        }
    }

    pub(super) fn begin_attempt(&mut self, point: PointId, placement: Placement) -> Result<()> {
        let Placement { attempt: id, allocation, node, gpus } = placement;
        let inventory = self.nodes.get(&node).and_then(|node| node.record.inventory.as_ref());
        let granted = inventory.iter().flat_map(|inventory| &inventory.gpus).filter(|gpu| gpus.contains(&gpu.index));
        let models: std::collections::BTreeSet<&str> = granted.map(|gpu| gpu.model.as_str()).collect();
        let attempt = v1::Attempt {
            id: id.0,
            allocation: allocation.0,
            node: node.to_string(),
            gpu_model: Vec::from_iter(models).join(" + "),
            gpu_ids: gpus,
            state: State::Running.into(),
            started_at_ms: self.now.unix_ms,
            ..Default::default()
        };
        if let Some(job) = self.jobs.get_mut(&point.job).filter(|job| job.record.started_at_ms == 0) {
            job.record.started_at_ms = attempt.started_at_ms;
        }
        self.cluster.next_attempt = self.cluster.next_attempt.max(id.0 + 1);
        self.running.insert(id, point);
        self.batch.begun.insert(id.0);
        self.extend_lease(point.job, allocation);
        let fills_in = self.scheduler.holding(allocation).is_some_and(|held| held.fills_in);
        self.change_point(point, |record| {
            // Most points have one attempt, and a vector would make room for four.
            record.attempts.reserve_exact(1);
            record.attempts.push(attempt);
            record.fills_in = fills_in;
        });
        self.batch.orders.push((node, self.start_order(point, id)?));
        if let Some((number, attempt)) = self.attempt(point, id) {
            let placed = Reached::Placed { point: point.point, attempt: attempt.clone(), is_first: number == 1 };
            self.note_milestone(point.job, placed);
        }
        Ok(())
    }

    pub(super) fn start_order(&self, point: PointId, id: AttemptId) -> Result<order::Kind> {
        let (attempt_number, attempt) = self.attempt(point, id).context("a running attempt has no record")?;
        let job = &self.jobs[&point.job];
        let (mut planned, record) = (orders::start(&job.plan, point.point)?, &job.record);
        if let Some(timeout_ms) = record.timeout_ms.filter(|_| point.point != WARMUP_POINT) {
            planned.limits.get_or_insert_default().timeout_ms = Some(timeout_ms).filter(|ms| *ms > 0);
        }
        if let Some(limits) = planned.limits.as_mut().filter(|_| !record.owner.is_empty()) {
            limits.stop_grace_ms = limits.stop_grace_ms.min(LONGEST_USERS_GRACE_MS);
        }
        let owner = || v1::Owner { user: record.owner.clone(), unix_account: record.unix_account.clone() };
        Ok(order::Kind::Start(v1::Start {
            owner: (!record.owner.is_empty()).then(owner),
            snapshot: record.snapshot.clone(),
            interactive: record.is_interactive,
            traceparent: record.traceparent.clone(),
            attempt: id.0,
            allocation: attempt.allocation,
            job: point.job.0,
            attempt_number,
            gpu_ids: attempt.gpu_ids.clone(),
            environment: Some((*job.environment).clone()),
            ..planned
        }))
    }

    /// The attempt's point, if it is running on this node. Any other report is a repeat, or another cluster's.
    fn running_on(&self, node: &str, id: AttemptId) -> Option<(PointId, &v1::Attempt)> {
        let point = *self.running.get(&id)?;
        Some((point, self.attempt(point, id).filter(|(_, attempt)| attempt.node == node)?.1))
    }

    pub(super) fn server_ready(&mut self, node: &str, v1::ServerReady { attempt, address }: v1::ServerReady) {
        let Some((point, known)) = self.running_on(node, AttemptId(attempt)) else { return };
        let (allocation, is_news) = (AllocationId(known.allocation), known.address != address);
        self.apply(Event::ServerReady(allocation));
        if is_news {
            self.change_attempt(point, AttemptId(attempt), |attempt| attempt.address = address);
        }
    }

    pub(super) fn end_attempt(&mut self, node: &str, report: v1::AttemptEnded) {
        let id = AttemptId(report.attempt);
        let Some((point, known)) = self.running_on(node, id) else { return };
        let fault = self.nodes.get(node).and_then(|node| node.fault_among(&known.gpu_ids));
        let preempted_by = self.scheduler.holding(AllocationId(known.allocation)).and_then(|held| held.preempted_by);
        self.running.remove(&id);
        self.batch.vacated.insert(point);
        let now_ms = self.now.unix_ms;
        let job = &self.jobs[&point.job];
        let (mut outcome, mut state) = meaning(report.outcome());
        if point.point == WARMUP_POINT && outcome == Outcome::TimedOut {
            (outcome, state) = (Outcome::Succeeded, State::Succeeded);
        }
        let mut verdict = job.plan.spec.judge(
            &job.plan.params(point.point),
            &convert::metrics(&report.metrics),
            outcome == Outcome::Succeeded,
        );
        verdict.warnings.extend(fault);
        let mut reason = match preempted_by {
            Some(other) if outcome == Outcome::Cancelled => format!("preempted by job {other}"),
            _ => report.reason,
        };
        if let Some(why) = verdict.failed_check.filter(|_| point.point != WARMUP_POINT) {
            (outcome, state, reason) = (Outcome::Failed, State::Failed, why);
        }
        let warmups = job.points.get(&WARMUP_POINT).filter(|_| point.point != WARMUP_POINT);
        let warmup = warmups.and_then(|warmups| warmups.attempts.iter().rfind(|warmup| warmup.node == node));
        if let Some(warmup) = warmup.filter(|warmup| warmup.state() != State::Succeeded) {
            verdict.warnings.push(format!(
                "the warm-up on node {node} failed: {}",
                warmup.reason.split(';').next().unwrap_or_default()
            ));
        }
        if outcome == Outcome::Declined {
            self.change_point(point, |record| record.attempts.retain(|attempt| attempt.id != id.0));
            if let Some(job) = self.jobs.get_mut(&point.job)
                && job.record.points.is_some_and(|counts| counts.pending + 1 >= counts.total())
                && job.points.values().all(|point| point.attempts.is_empty())
            {
                job.record.started_at_ms = 0;
            }
        } else {
            self.change_attempt(point, id, |attempt| {
                (attempt.state, attempt.reason, attempt.exit_code) = (state.into(), reason.clone(), report.exit_code);
                attempt.finished_at_ms = now_ms.saturating_sub(report.age_ms).max(attempt.started_at_ms);
                attempt.metrics = convert::wire_metrics(verdict.metrics);
                attempt.warnings = [report.warnings, verdict.warnings].concat();
                (attempt.telemetry, attempt.output_dir, attempt.log_bytes) =
                    (report.telemetry, report.output_dir, report.log_bytes);
                attempt.has_outputs = report.has_outputs;
            });
        }
        if let Some(ended) = self.attempt(point, id).map(|(_, attempt)| attempt.clone()) {
            let Some(record) = self.jobs.get_mut(&point.job).map(|job| &mut job.record) else { return };
            if point.point != WARMUP_POINT && !matches!(state, State::Lost | State::Cancelled) {
                (record.run_ms, record.runs) =
                    (record.run_ms + (ended.finished_at_ms - ended.started_at_ms), record.runs + 1);
            }
            let owner = record.owner.clone();
            self.charge(&owner, &ended);
            self.note_milestone(point.job, Reached::AttemptEnded { point: point.point, attempt: ended });
        }
        // A point that was lost says nothing about its parameters.
        let cutoff = verdict.cutoff.filter(|_| state != State::Lost);
        self.apply(Event::AttemptEnded(AttemptEnd {
            attempt: id,
            outcome,
            reason,
            cutoff,
            keeps_server: report.keeps_server,
        }));
    }
}

fn meaning(reported: Reported) -> (Outcome, State) {
    match reported {
        Reported::Succeeded => (Outcome::Succeeded, State::Succeeded),
        Reported::Failed => (Outcome::Failed, State::Failed),
        Reported::TimedOut => (Outcome::TimedOut, State::TimedOut),
        Reported::Cancelled => (Outcome::Cancelled, State::Cancelled),
        Reported::Lost => (Outcome::Lost, State::Lost),
        Reported::Forgotten => (Outcome::Forgotten, State::Lost),
        Reported::Rebooted => (Outcome::NodeLost, State::Lost),
        Reported::Fenced => (Outcome::Fenced, State::Lost),
        Reported::ServerExitedEarly => (Outcome::ServerDidNotStart { timed_out: false }, State::Failed),
        Reported::ServerNeverReady => (Outcome::ServerDidNotStart { timed_out: true }, State::Failed),
        Reported::Declined => (Outcome::Declined, State::Pending),
        Reported::Refused => (Outcome::Refused, State::Failed),
    }
}
