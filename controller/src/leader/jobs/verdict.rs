//! What the report of an attempt's end makes of it.

use super::LiveJob;
use super::orders::{metrics_as_list, metrics_by_name};
use berth_model::{
    Attempt, Explanation, JobId, Metric, NodeName, Outcome, Outputs, PointId, Reason, State, TaskName, Telemetry,
    WARMUP_POINT, Warning,
};
use berth_proto::v1;
use berth_proto::wire::present;
use berth_scheduler::AttemptEnd;
use berth_spec::{Metrics, check_unit};
use std::collections::BTreeMap;

const MAX_UNITS: usize = 2 * berth_spec::MAX_METRICS;

/// What the leader knows of an attempt's end, beside the report.
pub struct Circumstances {
    pub node: NodeName,
    pub preempted_by: Option<JobId>,
    /// It is there if one of the attempt's GPUs is unhealthy.
    pub fault: Option<Warning>,
    pub now_ms: u64,
}

pub struct Verdict {
    pub attempt: Attempt,
    pub end: AttemptEnd,
    /// Whether the job's points overwrite each other's files, and must from now on run one at a time.
    pub goes_serial: bool,
}

impl LiveJob {
    pub(super) fn judge(
        &mut self,
        point: PointId,
        mut attempt: Attempt,
        report: v1::AttemptEnded,
        known: Circumstances,
    ) -> Verdict {
        let mut outcome = Outcome::from(report.outcome());
        if point.is_warmup() && outcome == Outcome::TimedOut {
            outcome = Outcome::Succeeded;
        }
        let mut reason = match known.preempted_by {
            Some(by) if outcome == Outcome::Cancelled => Some(Reason::Preempted { by }.into()),
            _ => report.reason.map(Explanation::from),
        };
        let mut metrics = metrics_by_name(report.metrics.into_iter().map(Metric::from));
        let mut warnings = Vec::from_iter(report.warnings.into_iter().map(Warning::from));

        let mut is_contested_within = false;
        for file in report.shared_files {
            let Some(rival) = self.rival_for(point.point, &file) else { continue };
            is_contested_within |= rival == point.job;
            metrics.extend(file.metrics.iter().map(|name| (name.clone(), None)));
            let other = (rival != point.job).then_some(rival);
            let contested = Reason::ContestedFile { name: file.shown_name, metrics: file.metrics, other };
            if outcome == Outcome::Succeeded && !point.is_warmup() {
                outcome = Outcome::Contested;
                reason = Some(contested.into());
            } else {
                warnings.push(contested.to_string().into());
            }
        }
        let goes_serial = outcome == Outcome::Contested && is_contested_within;
        if goes_serial {
            let remedy = format!("points now run one at a time, also in `ctl retry {}`", point.job);
            reason = reason.map(|reason| reason.with_detail(remedy));
        }

        if !point.is_warmup() {
            warnings.extend(self.keep_units(&report.units, &mut metrics));
        }
        let warmup = attempt.warms_for.and_then(|waiting| self.plan.server_warmup(waiting).ok());
        let params = warmup.map_or_else(|| self.plan.params(point.point), |warmup| warmup.params);
        let judged = self.plan.spec.judge(&params, &metrics, outcome == Outcome::Succeeded);
        warnings.extend(judged.warnings.into_iter().chain(known.fault));
        if !point.is_warmup() {
            warnings.extend(self.warmup_warnings(&attempt, &known.node));
            if let Some(why) = judged.failed_check {
                outcome = Outcome::Failed;
                reason = Some(why.into());
            }
        }
        let cutoff = match judged.cutoff {
            // Neither says anything about its parameters.
            _ if outcome.state() == State::Lost || outcome == Outcome::Contested => None,
            None if outcome == Outcome::TimedOut && self.plan.spec.has_cutoff() => Some("it timed out".to_owned()),
            cutoff => cutoff,
        };

        attempt.state = outcome.state();
        attempt.reason = reason;
        attempt.exit_code = report.exit_code;
        attempt.finished_at_ms = Some(known.now_ms.saturating_sub(report.age_ms).max(attempt.started_at_ms));
        attempt.metrics = metrics_as_list(judged.metrics);
        attempt.warnings = warnings;
        attempt.telemetry = report.telemetry.map(|telemetry| Box::new(Telemetry::from(telemetry)));
        if let Some(telemetry) = &mut attempt.telemetry
            && self.plan.spec.sync
        {
            telemetry.git_commit = self.synced_commit(point.point);
        }
        if let Some(member) = attempt.members.on_mut(&known.node) {
            member.task_mut(TaskName::Run).log_bytes = Some(report.log_bytes);
            member.has_history = report.has_history;
            member.outputs = Outputs {
                directory: present(report.output_dir),
                is_shipped: report.has_outputs,
                left_out: report.outputs_left_out,
            };
        }
        attempt.bound();
        let reason = attempt.reason.clone();
        let end = AttemptEnd { attempt: attempt.id, outcome, reason, cutoff, keeps_server: report.keeps_server };
        Verdict { attempt, end, goes_serial }
    }

    /// Makes null each metric that is in another unit than on earlier rows, and gives the warnings for that.
    fn keep_units(&mut self, units: &BTreeMap<String, String>, metrics: &mut Metrics) -> Vec<Warning> {
        let known = &mut self.record.metric_units;
        let mut warnings = Vec::new();
        for (name, value) in metrics.iter_mut().filter(|(_, value)| value.is_some()) {
            // Points may each bring names of their own, and the job's record must stay small.
            let has_room = known.len() < MAX_UNITS || known.contains_key(name);
            if has_room && let Err(text) = check_unit(known, name, units.get(name).map_or("", String::as_str)) {
                *value = None;
                warnings.push(Warning::Metric { name: name.clone(), text });
            }
        }
        warnings
    }

    /// Gives one for each warm-up before this attempt that failed: its node's, and its server's.
    fn warmup_warnings(&self, attempt: &Attempt, node: &str) -> Vec<Warning> {
        let warmups = self.point(WARMUP_POINT).map_or(&[][..], |record| &record.attempts);
        let of_node = warmups.iter().rfind(|warmup| warmup.warms_for.is_none() && warmup.members.on(node).is_some());
        let of_server =
            warmups.iter().rfind(|warmup| warmup.warms_for.is_some() && warmup.allocation == attempt.allocation);
        let failed = of_node.into_iter().chain(of_server).filter(|warmup| warmup.state != State::Succeeded);
        failed.map(|warmup| Warning::failed_warmup(node, warmup.reason.as_ref())).collect()
    }

    /// A synced copy has no repository, so its commit is the submitter's.
    fn synced_commit(&self, number: u32) -> Option<String> {
        let point = self.plan.point(number).ok()?;
        self.environment.git_commits.get(point.workdir.as_deref().unwrap_or_default()).cloned()
    }
}
