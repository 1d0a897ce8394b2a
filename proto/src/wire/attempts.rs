//! Attempts on the wire: as agents report them, and as clients see them.

use super::present;
use crate::v1::{self, attempt_ended::Outcome as Reported};
use berth_model::text::{shorten, shorten_lines};
use berth_model::{AllocationId, Attempt, AttemptId, Explanation, Metric, Outcome, Telemetry, Warning};

const UNIT_BYTES: usize = 512;

impl From<Reported> for Outcome {
    fn from(reported: Reported) -> Outcome {
        match reported {
            Reported::Succeeded => Outcome::Succeeded,
            Reported::Failed => Outcome::Failed,
            Reported::TimedOut => Outcome::TimedOut,
            Reported::Cancelled => Outcome::Cancelled,
            Reported::Lost => Outcome::Lost,
            Reported::Forgotten => Outcome::Forgotten,
            Reported::NodeLost => Outcome::NodeLost,
            Reported::Fenced => Outcome::Fenced,
            Reported::ServerExitedEarly => Outcome::ServerExitedEarly,
            Reported::ServerNeverReady => Outcome::ServerNeverReady,
            Reported::Declined => Outcome::Declined,
            Reported::Refused => Outcome::Refused,
        }
    }
}

impl From<Outcome> for Reported {
    fn from(outcome: Outcome) -> Reported {
        match outcome {
            Outcome::Succeeded => Reported::Succeeded,
            Outcome::Failed | Outcome::Contested => Reported::Failed,
            Outcome::TimedOut => Reported::TimedOut,
            Outcome::Cancelled => Reported::Cancelled,
            Outcome::Lost => Reported::Lost,
            Outcome::Forgotten => Reported::Forgotten,
            Outcome::NodeLost => Reported::NodeLost,
            Outcome::Fenced => Reported::Fenced,
            Outcome::ServerExitedEarly => Reported::ServerExitedEarly,
            Outcome::ServerNeverReady => Reported::ServerNeverReady,
            Outcome::Declined => Reported::Declined,
            Outcome::Refused => Reported::Refused,
        }
    }
}

impl From<v1::Explanation> for Explanation {
    fn from(reason: v1::Explanation) -> Explanation {
        Explanation { summary: reason.summary, detail: reason.detail, is_out_of_memory: reason.is_out_of_memory }
    }
}

impl From<Explanation> for v1::Explanation {
    fn from(reason: Explanation) -> v1::Explanation {
        v1::Explanation { summary: reason.summary, detail: reason.detail, is_out_of_memory: reason.is_out_of_memory }
    }
}

impl From<v1::Warning> for Warning {
    fn from(v1::Warning { text, metric }: v1::Warning) -> Warning {
        match metric {
            Some(name) => Warning::Metric { name, text },
            None => Warning::Other(text),
        }
    }
}

impl From<Warning> for v1::Warning {
    fn from(warning: Warning) -> v1::Warning {
        v1::Warning { metric: warning.metric().map(str::to_owned), text: warning.text().to_owned() }
    }
}

impl From<String> for v1::Warning {
    fn from(text: String) -> v1::Warning {
        v1::Warning { text, metric: None }
    }
}

impl From<v1::Metric> for Metric {
    fn from(v1::Metric { name, value }: v1::Metric) -> Metric {
        Metric { name, value }
    }
}

impl From<Metric> for v1::Metric {
    fn from(Metric { name, value }: Metric) -> v1::Metric {
        v1::Metric { name, value }
    }
}

impl From<v1::Telemetry> for Telemetry {
    fn from(telemetry: v1::Telemetry) -> Telemetry {
        Telemetry {
            driver: telemetry.driver,
            is_simulated: telemetry.simulated,
            power_limit_w: telemetry.power_limit_w,
            peak_temperature_c: telemetry.peak_temperature_c,
            mean_clock_mhz: telemetry.mean_clock_mhz,
            git_commit: present(telemetry.git_commit),
        }
    }
}

impl From<Telemetry> for v1::Telemetry {
    fn from(telemetry: Telemetry) -> v1::Telemetry {
        v1::Telemetry {
            driver: telemetry.driver,
            simulated: telemetry.is_simulated,
            power_limit_w: telemetry.power_limit_w,
            peak_temperature_c: telemetry.peak_temperature_c,
            mean_clock_mhz: telemetry.mean_clock_mhz,
            git_commit: telemetry.git_commit.unwrap_or_default(),
        }
    }
}

/// Clients are shown the first member.
impl From<Attempt> for v1::Attempt {
    fn from(attempt: Attempt) -> v1::Attempt {
        let member = attempt.members.first();
        let metric_of = |(position, warning): (u32, &Warning)| Some((position, warning.metric()?.to_owned()));
        v1::Attempt {
            id: attempt.id.0,
            allocation: attempt.allocation.0,
            node: member.node.to_string(),
            gpu_ids: member.gpus(),
            gpu_share_mib: member.share_mib(),
            gpu_model: member.gpu_model.clone(),
            node_gpus: member.node_gpus.unwrap_or(0),
            address: member.server_address().unwrap_or_default().to_owned(),
            log_bytes: member.run_log_bytes(),
            output_dir: member.outputs.directory.clone().unwrap_or_default(),
            has_outputs: member.outputs.is_shipped,
            has_history: member.has_history,
            outputs_left_out: member.outputs.left_out.clone(),
            state: v1::State::from(attempt.state).into(),
            ran_out_of_memory: attempt.reason.as_ref().is_some_and(|reason| reason.is_out_of_memory),
            reason: attempt.reason.map(|reason| reason.to_string()).unwrap_or_default(),
            exit_code: attempt.exit_code,
            started_at_ms: attempt.started_at_ms,
            finished_at_ms: attempt.finished_at_ms.unwrap_or(0),
            metrics: attempt.metrics.into_iter().map(Into::into).collect(),
            metrics_of_warnings: (0..).zip(&attempt.warnings).filter_map(metric_of).collect(),
            warnings: attempt.warnings.iter().map(Warning::to_string).collect(),
            telemetry: attempt.telemetry.map(|telemetry| (*telemetry).into()),
            reused_from: attempt.reused_from.map(|target| target.to_string()).unwrap_or_default(),
            warms_for: attempt.warms_for,
        }
    }
}

impl v1::Attempt {
    pub fn typed_warnings(&self) -> Vec<Warning> {
        let typed = |(position, text): (u32, &String)| {
            v1::Warning { text: text.clone(), metric: self.metrics_of_warnings.get(&position).cloned() }.into()
        };
        (0..).zip(&self.warnings).map(typed).collect()
    }
}

impl v1::AttemptEnded {
    /// Whatever made its text, it then fits in a message.
    pub fn bound(&mut self) {
        if let Some(mut reason) = self.reason.take().map(Explanation::from) {
            reason.bound();
            self.reason = Some(reason.into());
        }
        shorten_lines(&mut self.warnings, |warning| &mut warning.text, v1::Warning::from);
        shorten_lines(&mut self.outputs_left_out, |line| line, |more| more);
        let mut metrics = self.metrics.drain(..).map(Metric::from).collect();
        Metric::bound_all(&mut metrics);
        self.metrics.extend(metrics.into_iter().map(v1::Metric::from));
        for unit in self.units.values_mut() {
            shorten(unit, UNIT_BYTES);
        }
    }
}

impl v1::Work {
    pub fn is_load(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.is_load)
    }
}

impl v1::Start {
    pub fn attempt_id(&self) -> AttemptId {
        AttemptId(self.attempt)
    }

    pub fn allocation_id(&self) -> AllocationId {
        AllocationId(self.allocation)
    }
}
