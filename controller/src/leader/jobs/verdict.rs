//! What the reports of its members' ends make of an attempt.

use super::LiveJob;
use super::group::Group;
use super::orders::{metrics_as_list, metrics_by_name};
use super::timings::Timings;
use berth_model::{
    AllocationId, Attempt, Explanation, MemberEnd, Metric, Outcome, Outputs, PointId, Reason, State, Stopping,
    TaskName, Telemetry, WARMUP_POINT, Warning,
};
use berth_proto::v1;
use berth_proto::wire::present;
use berth_scheduler::AttemptEnd;
use berth_spec::{BUILT_IN_METRICS, Metrics, check_unit};
use std::collections::BTreeMap;

const MAX_UNITS: usize = 2 * berth_spec::MAX_METRICS;

/// What the leader knows of a member's end, beside the report.
pub struct Circumstances {
    pub position: usize,
    /// It is there if one of the member's GPUs is unhealthy.
    pub fault: Option<Warning>,
    pub now_ms: u64,
}

pub struct Verdict {
    pub attempt: Attempt,
    pub end: AttemptEnd,
    /// Of the members' whole runs, as far as it was measured.
    pub energy_j: Option<f64>,
}

impl LiveJob {
    pub fn group<'a>(&'a self, attempt: &'a Attempt) -> Group<'a> {
        Group { spec: &self.plan.spec, attempt }
    }

    /// Notes in the attempt how one member has ended. Says whether the job's points overwrite each other's files, and
    /// must from now on run one at a time.
    pub(super) fn take_report(
        &mut self,
        point: PointId,
        attempt: &mut Attempt,
        report: v1::AttemptEnded,
        known: Circumstances,
    ) -> bool {
        let mut outcome = Outcome::from(report.outcome());
        let mut reason = report.reason.map(Explanation::from);
        let mut metrics = metrics_by_name(report.metrics.into_iter().map(Metric::from));
        let mut warnings = Vec::from_iter(report.warnings.into_iter().map(Warning::from).chain(known.fault));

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
        if known.position > 0 {
            metrics.retain(|name, _| BUILT_IN_METRICS.contains(&name.as_str()));
            let name = self.group(attempt).name_of(known.position);
            warnings = warnings.iter().map(|warning| format!("{name}: {warning}").into()).collect();
        } else if !point.is_warmup() {
            warnings.extend(self.keep_units(&report.units, &mut metrics));
        }

        attempt.warnings.extend(warnings);
        let member = &mut attempt.members[known.position];
        member.task_mut(TaskName::Run).log_bytes = Some(report.log_bytes);
        member.has_history = report.has_history;
        member.has_checkpoint = report.has_checkpoint;
        if report.launched_no_server {
            member.task_mut(TaskName::Server).log_bytes = Some(0);
        }
        member.outputs = Outputs {
            directory: present(report.output_dir),
            is_shipped: report.has_outputs,
            left_out: report.outputs_left_out,
        };
        member.end = Some(Box::new(MemberEnd {
            outcome,
            reason,
            exit_code: report.exit_code,
            keeps_server: report.keeps_server,
            finished_at_ms: known.now_ms.saturating_sub(report.age_ms).max(attempt.started_at_ms),
            metrics: metrics_as_list(metrics),
            telemetry: report.telemetry.map(Telemetry::from),
            run_energy_j: report.run_energy_j,
        }));
        goes_serial
    }

    /// Gives the outcome and the reason that the end of that member makes the attempt's.
    fn cause(&self, attempt: &Attempt, position: usize, stopping: Option<Stopping>) -> (Outcome, Option<Explanation>) {
        let group = self.group(attempt);
        let Some(end) = &attempt.members[position].end else { return (Outcome::Lost, None) };
        // What is declined leaves no record, but other members may have logs by now.
        let is_late = group.has_met() && attempt.allocation == AllocationId::opened_by(attempt.id);
        let (outcome, mut reason) = match end.outcome {
            Outcome::Declined if is_late && stopping.is_some() => (Outcome::Cancelled, Some(Reason::Cancelled.into())),
            Outcome::Declined if is_late => (Outcome::Fenced, Some(Reason::DeclinedLate.into())),
            // A worker isn't asked whether it is ready, so it dies as one that was.
            Outcome::Failed
                if attempt.members[position].is_support && group.has_met() && !group.are_servers_ready() =>
            {
                (Outcome::ServerExitedEarly, end.reason.clone())
            }
            outcome => (outcome, end.reason.clone()),
        };
        if let (Outcome::Cancelled, Some(Stopping::PreemptedBy(by))) = (outcome, stopping) {
            reason = Some(Reason::Preempted { by }.into());
        }
        // The controller says beforehand why it stops an attempt.
        if outcome == Outcome::Cancelled && attempt.reason.is_some() {
            reason = attempt.reason.clone();
        }
        // Beside a server, what has an exit status is the job's own run.
        let is_of_the_run = position == 0 && self.plan.spec.has_server() && !self.plan.spec.is_service();
        let is_of_all = matches!(outcome, Outcome::Cancelled | Outcome::TimedOut | Outcome::Contested);
        if let Some(reason) = &mut reason
            && attempt.members.is_group()
            && !(is_of_all || (is_of_the_run && end.exit_code.is_some()))
        {
            reason.summary = format!("{}: {}", group.name_of(position), reason.summary);
        }
        (outcome, reason)
    }

    /// All its members must have ended.
    pub(super) fn judge(
        &self,
        point: PointId,
        mut attempt: Attempt,
        timings: &Timings,
        stopping: Option<Stopping>,
    ) -> Verdict {
        let group = self.group(&attempt);
        let blamed = group.culprit(timings, stopping.is_some());
        let (mut outcome, mut reason) = self.cause(&attempt, blamed, stopping);
        if point.is_warmup() && outcome == Outcome::TimedOut {
            outcome = Outcome::Succeeded;
        }
        let first = attempt.members.first().end.as_deref();
        let mut metrics = metrics_by_name(first.iter().flat_map(|end| end.metrics.iter().cloned()));
        let mut telemetry = first.and_then(|end| end.telemetry.clone());
        let mut warnings = Vec::new();
        if let Some(telemetry) = &mut telemetry {
            if attempt.members.is_group() {
                warnings = group.add_up(timings, &mut metrics, telemetry);
            }
            if self.plan.spec.sync {
                telemetry.git_commit = self.synced_commit(point.point);
            }
        }

        let warmup = attempt.warms_for.and_then(|waiting| self.plan.server_warmup(waiting).ok());
        let params = warmup.map_or_else(|| self.plan.params(point.point), |warmup| warmup.params);
        let judged = self.plan.spec.judge(&params, &metrics, outcome == Outcome::Succeeded);
        warnings.extend(judged.warnings);
        if !point.is_warmup() {
            warnings.extend(self.warmup_warnings(&attempt));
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

        attempt.exit_code = attempt.members[blamed].end.as_ref().and_then(|end| end.exit_code);
        let mut ends = Vec::new();
        for member in attempt.members.iter_mut() {
            member.endpoint = None;
            ends.extend(member.end.take());
        }
        attempt.state = outcome.state();
        attempt.reason = reason;
        attempt.blamed = blamed;
        attempt.finished_at_ms = ends.iter().map(|end| end.finished_at_ms).max();
        attempt.metrics = metrics_as_list(judged.metrics);
        attempt.warnings.extend(warnings);
        attempt.telemetry = telemetry.map(Box::new);
        attempt.bound();
        let keeps_server = ends.iter().any(|end| end.keeps_server);
        let end =
            AttemptEnd { attempt: attempt.id, outcome, reason: attempt.reason.clone(), cutoff, blamed, keeps_server };
        Verdict {
            attempt,
            end,
            energy_j: ends.iter().filter_map(|end| end.run_energy_j).reduce(|sum, more| sum + more),
        }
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

    /// Gives one for each warm-up before this attempt that failed: those of its nodes, and that of its server.
    fn warmup_warnings(&self, attempt: &Attempt) -> Vec<Warning> {
        let warmups = self.point(WARMUP_POINT).map_or(&[][..], |record| &record.attempts);
        let of_nodes = attempt.members.one_on_each_node().filter_map(|member| {
            let is_its = |warmup: &&Attempt| warmup.warms_for.is_none() && warmup.members.on(&member.node).is_some();
            Some((member, warmups.iter().rfind(is_its)?))
        });
        let of_server =
            warmups.iter().rfind(|warmup| warmup.warms_for.is_some() && warmup.allocation == attempt.allocation);
        let all = of_nodes.chain(of_server.map(|warmup| (attempt.members.first(), warmup)));
        let failed = all.filter(|(_, warmup)| warmup.state != State::Succeeded);
        failed.map(|(member, warmup)| Warning::failed_warmup(&member.node, warmup.reason.as_ref())).collect()
    }

    /// A synced copy has no repository, so its commit is the submitter's.
    fn synced_commit(&self, number: u32) -> Option<String> {
        let point = self.plan.point(number).ok()?;
        self.environment.git_commits.get(point.workdir.as_deref().unwrap_or_default()).cloned()
    }
}
