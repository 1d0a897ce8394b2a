//! What the report of an attempt's end makes of its point.

use super::attempts::is_full;
use super::{Leader, LiveJob, Reached};
use crate::leader::convert;
use berth_proto::v1::{self, State, attempt_ended::Outcome as Reported};
use berth_scheduler::{AllocationId, AttemptEnd, AttemptId, Event, JobId, Outcome, PointId};
use berth_spec::{Metrics, WARMUP_POINT, check_unit};

const MAX_UNITS: usize = 2 * berth_spec::MAX_METRICS;

impl LiveJob {
    /// Makes null each metric that is in another unit than on earlier rows, and gives the warnings for that.
    fn keep_units(&mut self, report: &v1::AttemptEnded, metrics: &mut Metrics) -> Vec<String> {
        let mut warnings = Vec::new();
        for (name, value) in metrics.iter_mut().filter(|(_, value)| value.is_some()) {
            let unit = report.units.get(name).map_or("", String::as_str);
            // Points may each bring names of their own, and the job's record must stay small.
            if self.record.metric_units.len() >= MAX_UNITS && !self.record.metric_units.contains_key(name) {
                continue;
            }
            if let Err(warning) = check_unit(&mut self.record.metric_units, name, unit) {
                *value = None;
                warnings.push(warning);
            }
        }
        warnings
    }

    /// One for each warm-up before this attempt that failed: its node's, and its server's.
    fn warmup_warnings(&self, attempt: &v1::Attempt) -> Vec<String> {
        let warmups = self.points.get(&WARMUP_POINT).map_or(&[][..], |record| &record.attempts);
        let of_node = warmups.iter().rfind(|warmup| warmup.warms_for.is_none() && warmup.node == attempt.node);
        let of_server =
            warmups.iter().rfind(|warmup| warmup.warms_for.is_some() && warmup.allocation == attempt.allocation);
        let warning = |warmup: &v1::Attempt| {
            let cause = warmup.reason.split(';').next().unwrap_or_default();
            format!("the warm-up on node {} failed: {cause}", warmup.node)
        };
        of_node.into_iter().chain(of_server).filter(|warmup| warmup.state() != State::Succeeded).map(warning).collect()
    }

    /// A synced copy has no repository, so its commit is the submitter's.
    fn synced_commit(&self, number: u32) -> Option<String> {
        let point = self.plan.point(number).ok()?;
        self.environment.git_commits.get(point.workdir.as_deref().unwrap_or_default()).cloned()
    }
}

impl Leader {
    pub(super) fn end_attempt(&mut self, node: &str, mut report: v1::AttemptEnded) {
        report.bound();
        let id = AttemptId(report.attempt);
        let Some((point, mut attempt)) = self.running_on(node, id).map(|(point, known)| (point, known.clone())) else {
            return;
        };
        let fault = self.nodes.get(node).and_then(|node| node.fault_among(&attempt.gpu_ids));
        let preempted_by = self.scheduler.holding(AllocationId(attempt.allocation)).and_then(|held| held.preempted_by);
        self.running.remove(&id);
        self.batch.vacated.insert(point);
        let shared_files = std::mem::take(&mut report.shared_files);
        let contests = self.settle_claims(point, id, &shared_files);
        let Some(job) = self.jobs.get_mut(&point.job) else { return };

        let is_warmup = point.point == WARMUP_POINT;
        let (mut outcome, mut state) = match meaning(report.outcome()) {
            (Outcome::TimedOut, _) if is_warmup => (Outcome::Succeeded, State::Succeeded),
            meant => meant,
        };
        let mut reason = match preempted_by {
            Some(other) if outcome == Outcome::Cancelled => format!("preempted by job {other}"),
            _ => report.reason.clone(),
        };
        let mut metrics = convert::metrics(&report.metrics);
        let mut warnings = std::mem::take(&mut report.warnings);
        for contest in &contests {
            metrics.extend(contest.file.metrics.iter().map(|name| (name.clone(), None)));
            if outcome == Outcome::Succeeded && !is_warmup {
                (outcome, state, reason) = (Outcome::Contested, State::Failed, contest.reason(point));
            } else {
                warnings.push(contest.reason(point));
            }
        }
        let goes_serial = outcome == Outcome::Contested && contests.iter().any(|contest| contest.is_within(point.job));
        if goes_serial {
            reason += &format!("; points now run one at a time, also in `ctl retry {}`", point.job);
        }
        if !is_warmup {
            warnings.extend(job.keep_units(&report, &mut metrics));
        }
        let params = attempt.warms_for.and_then(|waiting| job.plan.server_warmup(waiting).ok());
        let params = params.map_or_else(|| job.plan.params(point.point), |warmup| warmup.params);
        let verdict = job.plan.spec.judge(&params, &metrics, outcome == Outcome::Succeeded);
        warnings.extend(verdict.warnings.into_iter().chain(fault));
        if !is_warmup {
            warnings.extend(job.warmup_warnings(&attempt));
            if let Some(why) = verdict.failed_check {
                (outcome, state, reason) = (Outcome::Failed, State::Failed, why);
            }
        }
        let cutoff = match verdict.cutoff {
            // Neither says anything about its parameters.
            _ if state == State::Lost || outcome == Outcome::Contested => None,
            None if state == State::TimedOut && job.plan.spec.has_cutoff() => Some("it timed out".to_owned()),
            cutoff => cutoff,
        };
        if let Some(telemetry) = report.telemetry.as_mut().filter(|_| job.plan.spec.sync) {
            telemetry.git_commit = job.synced_commit(point.point).unwrap_or_default();
        }

        berth_proto::bounds::shorten_reason(&mut reason);
        if outcome == Outcome::Declined {
            self.forget_attempt(point, id);
        } else {
            (attempt.state, attempt.reason, attempt.exit_code) = (state.into(), reason.clone(), report.exit_code);
            attempt.finished_at_ms = self.now.unix_ms.saturating_sub(report.age_ms).max(attempt.started_at_ms);
            (attempt.metrics, attempt.warnings) = (convert::wire_metrics(verdict.metrics), warnings);
            (attempt.telemetry, attempt.output_dir) = (report.telemetry, report.output_dir);
            (attempt.log_bytes, attempt.has_outputs) = (report.log_bytes, report.has_outputs);
            attempt.outputs_left_out = report.outputs_left_out;
            self.record_end(point, attempt, report.run_energy_j);
        }
        if goes_serial {
            self.run_one_at_a_time(point.job);
        }
        let keeps_server = report.keeps_server;
        self.apply(Event::AttemptEnded(AttemptEnd { attempt: id, outcome, reason, cutoff, keeps_server }));
        let is_full = self.jobs.get(&point.job).and_then(|job| job.points.get(&point.point)).is_some_and(is_full);
        if is_full && self.scheduler.point_state(point) == Some(berth_scheduler::State::Pending) {
            self.apply(Event::Cancel(point.job, Some(point.point)));
            self.change_attempt(point, id, |last| {
                last.warnings.push("the point has had its limit of attempts".to_owned())
            });
        }
    }

    fn forget_attempt(&mut self, point: PointId, id: AttemptId) {
        self.change_point(point, |record| record.attempts.retain(|attempt| attempt.id != id.0));
        if let Some(job) = self.jobs.get_mut(&point.job)
            && job.record.points.is_some_and(|counts| counts.pending + 1 >= counts.total())
            && job.points.values().all(|point| point.attempts.is_empty())
        {
            job.record.started_at_ms = 0;
        }
    }

    fn record_end(&mut self, point: PointId, ended: v1::Attempt, energy_j: Option<f64>) {
        self.change_attempt(point, AttemptId(ended.id), |attempt| attempt.clone_from(&ended));
        let Some(record) = self.jobs.get_mut(&point.job).map(|job| &mut job.record) else { return };
        if point.point != WARMUP_POINT && !matches!(ended.state(), State::Lost | State::Cancelled) {
            record.run_ms += ended.finished_at_ms - ended.started_at_ms;
            record.runs += 1;
        }
        self.charge(point.job, &ended, energy_j);
        self.note_milestone(point.job, Reached::AttemptEnded { point: point.point, attempt: ended });
    }

    fn run_one_at_a_time(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.record.max_parallel = Some(1);
        self.apply_settings(id);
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
