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

/// Gives the member at that position as if it were an attempt of its own.
fn show_member(attempt: &Attempt, position: usize) -> v1::Attempt {
    let member = &attempt.members[position];
    v1::Attempt {
        id: attempt.id.of_member(position).0,
        allocation: attempt.allocation.of_member(position).0,
        state: v1::State::from(attempt.state).into(),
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
        server: member.server.clone().unwrap_or_default(),
        is_support: member.is_support,
        ..Default::default()
    }
}

impl From<Attempt> for v1::Attempt {
    fn from(attempt: Attempt) -> v1::Attempt {
        let mut first = show_member(&attempt, 0);
        if attempt.members.is_group() {
            let ranks = attempt.members.ranks().into_iter().enumerate();
            first.members =
                ranks.map(|(position, rank)| v1::Attempt { rank, ..show_member(&attempt, position) }).collect();
            first.gpu_ids = first.gpus_by_node().swap_remove(0).1;
            let mut models = attempt.members.iter().map(|member| &member.gpu_model);
            first.gpu_model = models.find(|model| !model.is_empty()).cloned().unwrap_or_default();
        }
        let metric_of = |(position, warning): (u32, &Warning)| Some((position, warning.metric()?.to_owned()));
        v1::Attempt {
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
            ..first
        }
    }
}

impl v1::Attempt {
    /// An attempt that is no group is its own one member.
    pub fn each_member(&self) -> &[v1::Attempt] {
        if self.members.is_empty() { std::slice::from_ref(self) } else { &self.members }
    }

    /// Gives the members that are copies of `servers`, each with its number among those of its name.
    pub fn server_copies(&self) -> impl Iterator<Item = (usize, &v1::Attempt)> {
        let by_server = self.members.chunk_by(|one, other| one.server == other.server);
        by_server.flat_map(|copies| copies.iter().enumerate()).filter(|(_, member)| !member.server.is_empty())
    }

    /// Gives `rank 1`, `proxy`, or for one of several copies `decode 0`.
    pub fn member_name(&self, position: usize) -> String {
        let member = &self.each_member()[position];
        match self.server_copies().nth(position) {
            None => format!("rank {}", member.rank),
            Some((copy, _)) if self.members.iter().filter(|other| other.server == member.server).count() > 1 => {
                format!("{} {copy}", member.server)
            }
            Some(_) => member.server.clone(),
        }
    }

    /// Gives each node with the attempt's GPUs there, in the order of the ranks.
    pub fn gpus_by_node(&self) -> Vec<(&str, Vec<u32>)> {
        let mut nodes = Vec::<(&str, Vec<u32>)>::new();
        for member in self.each_member() {
            match nodes.get_mut(member.rank as usize) {
                Some((_, gpus)) => {
                    gpus.extend(&member.gpu_ids);
                    gpus.sort_unstable();
                }
                None => nodes.push((&member.node, member.gpu_ids.clone())),
            }
        }
        nodes
    }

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

    pub fn is_support(&self) -> bool {
        self.membership.as_ref().is_some_and(|it| it.is_support)
    }

    pub fn allocation_id(&self) -> AllocationId {
        AllocationId(self.allocation)
    }
}
