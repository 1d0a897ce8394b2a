//! The records of a point and of its attempts.

use super::{Damaged, Record, read_state, store_state};
use crate::store::v1::{self as store, attempt_record as part};
use berth_model::{
    AllocationId, Attempt, AttemptId, Endpoint, Explanation, Grant, JobId, Member, MemberEnd, Members, Metric, Outcome,
    Outputs, PointRecord, Rival, Share, Stopping, Target, Task, TaskName, Telemetry, Warning,
};
use bytes::Bytes;
use prost::Message;

const TASKS: [TaskName; 4] = [TaskName::Run, TaskName::Server, TaskName::Reset, TaskName::Exec];

/// They are in the order of their stored numbers.
const OUTCOMES: [Outcome; 13] = [
    Outcome::Failed,
    Outcome::Succeeded,
    Outcome::TimedOut,
    Outcome::Cancelled,
    Outcome::Lost,
    Outcome::Forgotten,
    Outcome::NodeLost,
    Outcome::Fenced,
    Outcome::ServerExitedEarly,
    Outcome::ServerNeverReady,
    Outcome::Declined,
    Outcome::Refused,
    Outcome::Contested,
];

/// A point with its last attempt. Each earlier one has a record of its own, so a retry never rewrites it.
#[derive(Debug, Default, PartialEq)]
pub struct PointHead {
    pub point: PointRecord,
    pub has_earlier_attempts: bool,
}

impl PointHead {
    /// Gives the head that the point would have with these attempts.
    pub fn of(point: &PointRecord, attempts: &[Attempt]) -> PointHead {
        let point = PointRecord {
            attempts: attempts.last().cloned().into_iter().collect(),
            reason: point.reason.clone(),
            rivals: point.rivals.clone(),
            ..*point
        };
        PointHead { point, has_earlier_attempts: attempts.len() > 1 }
    }
}

impl Record for PointHead {
    fn to_bytes(&self) -> Vec<u8> {
        let point = &self.point;
        let rival = |rival: &Rival| store::Rival {
            glob: rival.glob.clone(),
            takes_named_files: rival.takes_named_files,
            job: rival.job.0,
            is_another_users: rival.is_another_users,
        };
        let stored = store::PointRecord {
            state: store_state(point.state),
            reason: point.reason.clone(),
            unconverted_attempts: Vec::new(),
            last_attempt: point.attempts.last().map(store_attempt),
            has_earlier_attempts: self.has_earlier_attempts,
            failures: point.failures,
            ends_series: point.ends_series,
            cancelling: point.stopping == Some(Stopping::ForGood),
            preempted_by: if let Some(Stopping::PreemptedBy(job)) = point.stopping { Some(job.0) } else { None },
            fills_in: point.fills_in,
            rivals: point.rivals.iter().map(rival).collect(),
        };
        stored.encode_to_vec()
    }

    fn from_bytes(bytes: Bytes) -> Result<PointHead, Damaged> {
        store::PointRecord::decode(bytes)?.try_into()
    }
}

impl TryFrom<store::PointRecord> for PointHead {
    type Error = Damaged;

    fn try_from(stored: store::PointRecord) -> Result<PointHead, Damaged> {
        // Read as a point without attempts, it would make housekeeping delete their logs.
        if !stored.unconverted_attempts.is_empty() {
            return Err(Damaged::Unconverted);
        }
        let rival = |rival: store::Rival| Rival {
            glob: rival.glob,
            takes_named_files: rival.takes_named_files,
            job: JobId(rival.job),
            is_another_users: rival.is_another_users,
        };
        let preempted = stored.preempted_by.map(|job| Stopping::PreemptedBy(JobId(job)));
        let point = PointRecord {
            state: read_state(stored.state),
            reason: stored.reason,
            attempts: stored.last_attempt.map(read_attempt).transpose()?.into_iter().collect(),
            failures: stored.failures,
            ends_series: stored.ends_series,
            stopping: if stored.cancelling { Some(Stopping::ForGood) } else { preempted },
            fills_in: stored.fills_in,
            rivals: stored.rivals.into_iter().map(rival).collect(),
        };
        Ok(PointHead { point, has_earlier_attempts: stored.has_earlier_attempts })
    }
}

impl Record for Attempt {
    fn to_bytes(&self) -> Vec<u8> {
        store_attempt(self).encode_to_vec()
    }

    fn from_bytes(bytes: Bytes) -> Result<Attempt, Damaged> {
        read_attempt(store::AttemptRecord::decode(bytes)?)
    }
}

fn store_member(member: &Member) -> part::Member {
    let task = |task: &Task| part::Task {
        name: task.name.word().to_owned(),
        address: task.address.clone(),
        log_bytes: task.log_bytes,
    };
    part::Member {
        node: member.node.to_string(),
        grants: member.grants.iter().map(store_grant).collect(),
        gpu_model: member.gpu_model.clone(),
        node_gpus: member.node_gpus,
        tasks: member.tasks.iter().map(task).collect(),
        output_dir: member.outputs.directory.clone(),
        are_outputs_shipped: member.outputs.is_shipped,
        outputs_left_out: member.outputs.left_out.clone(),
        has_history: member.has_history,
        has_checkpoint: member.has_checkpoint,
        server: member.server.clone(),
        is_support: member.is_support,
        endpoint: member.endpoint.as_deref().cloned().map(|Endpoint { host, master_port, port }| part::Endpoint {
            host,
            master_port,
            port,
        }),
        end: member.end.as_deref().map(store_end),
    }
}

fn store_end(end: &MemberEnd) -> part::MemberEnd {
    part::MemberEnd {
        outcome: OUTCOMES.iter().position(|known| *known == end.outcome).unwrap_or_default() as i32,
        reason: end.reason.clone().map(store_reason),
        exit_code: end.exit_code,
        keeps_server: end.keeps_server,
        finished_at_ms: end.finished_at_ms,
        metrics: store_metrics(&end.metrics),
        telemetry: end.telemetry.as_ref().map(store_telemetry),
        run_energy_j: end.run_energy_j,
    }
}

fn read_end(end: part::MemberEnd) -> MemberEnd {
    MemberEnd {
        outcome: OUTCOMES[end.outcome() as usize],
        reason: end.reason.map(read_reason),
        exit_code: end.exit_code,
        keeps_server: end.keeps_server,
        finished_at_ms: end.finished_at_ms,
        metrics: read_metrics(end.metrics),
        telemetry: end.telemetry.map(read_telemetry),
        run_energy_j: end.run_energy_j,
    }
}

fn store_reason(Explanation { summary, detail, is_out_of_memory }: Explanation) -> part::Reason {
    part::Reason { summary, detail, is_out_of_memory }
}

fn read_reason(part::Reason { summary, detail, is_out_of_memory }: part::Reason) -> Explanation {
    Explanation { summary, detail, is_out_of_memory }
}

fn store_metrics(metrics: &[Metric]) -> Vec<part::Metric> {
    metrics.iter().map(|it| part::Metric { name: it.name.clone(), value: it.value }).collect()
}

fn read_metrics(metrics: Vec<part::Metric>) -> Vec<Metric> {
    metrics.into_iter().map(|it| Metric { name: it.name, value: it.value }).collect()
}

fn store_telemetry(it: &Telemetry) -> part::Telemetry {
    part::Telemetry {
        driver: it.driver.clone(),
        is_simulated: it.is_simulated,
        power_limit_w: it.power_limit_w,
        peak_temperature_c: it.peak_temperature_c,
        mean_clock_mhz: it.mean_clock_mhz,
        git_commit: it.git_commit.clone(),
    }
}

fn read_telemetry(it: part::Telemetry) -> Telemetry {
    Telemetry {
        driver: it.driver,
        is_simulated: it.is_simulated,
        power_limit_w: it.power_limit_w,
        peak_temperature_c: it.peak_temperature_c,
        mean_clock_mhz: it.mean_clock_mhz,
        git_commit: it.git_commit,
    }
}

fn store_grant(grant: &Grant) -> part::Grant {
    match grant.share {
        Share::Whole => part::Grant { gpu: grant.gpu, share_mib: None, card_mib: None },
        Share::Part { mib, card_mib } => part::Grant { gpu: grant.gpu, share_mib: Some(mib), card_mib: Some(card_mib) },
    }
}

fn read_grant(grant: part::Grant) -> Grant {
    let part = grant.share_mib.zip(grant.card_mib).map(|(mib, card_mib)| Share::Part { mib, card_mib });
    Grant { gpu: grant.gpu, share: part.unwrap_or(Share::Whole) }
}

fn read_member(member: part::Member) -> Member {
    let task = |task: part::Task| {
        let name = TASKS.into_iter().find(|name| name.word() == task.name)?;
        Some(Task { name, address: task.address, log_bytes: task.log_bytes })
    };
    Member {
        node: member.node.into(),
        grants: member.grants.into_iter().map(read_grant).collect(),
        gpu_model: member.gpu_model,
        node_gpus: member.node_gpus,
        tasks: member.tasks.into_iter().filter_map(task).collect(),
        has_history: member.has_history,
        has_checkpoint: member.has_checkpoint,
        server: member.server,
        is_support: member.is_support,
        endpoint: member
            .endpoint
            .map(|part::Endpoint { host, master_port, port }| Endpoint { host, master_port, port }.into()),
        end: member.end.map(|end| read_end(end).into()),
        outputs: Outputs {
            directory: member.output_dir,
            is_shipped: member.are_outputs_shipped,
            left_out: member.outputs_left_out,
        },
    }
}

fn store_attempt(attempt: &Attempt) -> store::AttemptRecord {
    let warning = |warning: &Warning| part::Warning {
        text: warning.text().to_owned(),
        metric: warning.metric().map(str::to_owned),
        is_of_other_code: matches!(warning, Warning::OtherCode(_)),
    };
    store::AttemptRecord {
        id: attempt.id.0,
        allocation: attempt.allocation.0,
        members: attempt.members.iter().map(store_member).collect(),
        state: store_state(attempt.state),
        reason: attempt.reason.clone().map(store_reason),
        exit_code: attempt.exit_code,
        started_at_ms: attempt.started_at_ms,
        finished_at_ms: attempt.finished_at_ms,
        metrics: store_metrics(&attempt.metrics),
        warnings: attempt.warnings.iter().map(warning).collect(),
        telemetry: attempt.telemetry.as_deref().map(store_telemetry),
        reused_from: attempt.reused_from.map(|from| store::Target { job: from.job.0, point: from.point }),
        warms_for: attempt.warms_for,
        blamed: attempt.blamed as u32,
    }
}

fn read_attempt(stored: store::AttemptRecord) -> Result<Attempt, Damaged> {
    let warning = |part::Warning { text, metric, is_of_other_code }| match metric {
        Some(name) => Warning::Metric { name, text },
        None if is_of_other_code => Warning::OtherCode(text),
        None => Warning::Other(text),
    };
    Ok(Attempt {
        id: AttemptId(stored.id),
        allocation: AllocationId(stored.allocation),
        members: Members::new(stored.members.into_iter().map(read_member).collect()).ok_or(Damaged::Lacks("member"))?,
        state: read_state(stored.state),
        reason: stored.reason.map(read_reason),
        exit_code: stored.exit_code,
        started_at_ms: stored.started_at_ms,
        finished_at_ms: stored.finished_at_ms,
        metrics: read_metrics(stored.metrics),
        warnings: stored.warnings.into_iter().map(warning).collect(),
        telemetry: stored.telemetry.map(read_telemetry).map(Box::new),
        reused_from: stored.reused_from.map(|from| Target { job: JobId(from.job), point: from.point }),
        warms_for: stored.warms_for,
        blamed: stored.blamed as usize,
    })
}
