//! Jobs and points as clients see them.

use berth_proto::store::v1::{JobRecord, PointRecord};
use berth_proto::v1::{self, State};
use berth_spec::WARMUP_POINT;

pub fn point(job: &JobRecord, number: u32, record: Option<PointRecord>) -> v1::Point {
    let PointRecord { state, reason, attempts, .. } =
        record.unwrap_or_else(|| PointRecord { state: State::Pending.into(), ..Default::default() });
    // The warm-up's record holds one attempt for each node, and no state of its own.
    let warmup = attempts
        .iter()
        .filter(|_| number == WARMUP_POINT)
        .max_by_key(|attempt| (attempt.state() == State::Running, attempt.state() != State::Succeeded));
    let (state, reason) = match (warmup, &job.halt) {
        (Some(attempt), _) => (attempt.state, attempt.reason.clone()),
        _ if number == WARMUP_POINT && job.final_state().has_ended() => (State::Skipped.into(), String::new()),
        _ if number == WARMUP_POINT => (State::Pending.into(), String::new()),
        (_, Some(halt)) if state == i32::from(State::Pending) => (halt.state, halt.reason.clone()),
        _ => (state, reason),
    };
    v1::Point { number, state, reason, attempts, ..Default::default() }
}

fn suspects(record: &JobRecord) -> impl Iterator<Item = String> {
    let is_whole_node = |name: &str| record.suspects.iter().any(|place| place.node == name && place.gpu.is_none());
    let named = record.suspects.iter().filter(move |place| place.gpu.is_none() || !is_whole_node(&place.node));
    named.map(|place| {
        let gpu = place.gpu.map(|index| format!("GPU {index} of ")).unwrap_or_default();
        format!(
            "points failed at once on {gpu}node {}, several in a row, so later ones kept off it; `ctl retry {}` runs them again",
            place.node, record.id
        )
    })
}

/// `only_point` is the record of a job that isn't a sweep. Why a job waits is the leader's to add.
pub fn job(record: &JobRecord, only_point: Option<PointRecord>) -> v1::Job {
    let counts = record.points.unwrap_or_default();
    let state = match record.final_state() {
        State::Unspecified if counts.pending < counts.total() && (record.started_at_ms > 0 || counts.pending == 0) => {
            State::Running
        }
        State::Unspecified => State::Pending,
        state => state,
    };
    let failures = counts.failed + counts.timed_out + counts.lost;
    let (reason, attempts) = match &record.halt {
        _ if !record.is_sweep => {
            let point = point(record, 1, only_point);
            (point.reason, point.attempts)
        }
        Some(halt) => (halt.reason.clone(), Vec::new()),
        None if state == State::Failed && counts.succeeded == 0 && failures > 0 && failures < counts.total() => (
            format!("no point succeeded: {failures} of {} failed, and the rest didn't run", counts.total()),
            Vec::new(),
        ),
        None if state == State::Failed && failures == 0 => {
            (format!("{} of {} points haven't run", counts.skipped, counts.total()), Vec::new())
        }
        None if state == State::Failed => (format!("{failures} of {} points failed", counts.total()), Vec::new()),
        None => Default::default(),
    };
    v1::Job {
        id: record.id,
        name: record.name.clone(),
        user: record.user.clone(),
        state: state.into(),
        reason,
        submitted_at_ms: record.submitted_at_ms,
        started_at_ms: record.started_at_ms,
        finished_at_ms: record.finished_at_ms,
        points: Some(counts),
        is_sweep: record.is_sweep,
        attempts,
        has_server: record.has_server,
        is_service: record.is_service,
        is_held: record.is_held,
        warnings: suspects(record).filter(|_| counts.succeeded > 0).collect(),
        ..Default::default()
    }
}

/// Leaves what the whole lab may see. An attempt's reason can quote its command or its output.
pub fn redact(job: &mut v1::Job) {
    if !job.is_sweep {
        job.reason.clear();
    }
    for attempt in &mut job.attempts {
        let v1::Attempt { id, node, gpu_ids, gpu_model, state, exit_code, started_at_ms, finished_at_ms, .. } =
            std::mem::take(attempt);
        *attempt = v1::Attempt {
            id,
            node,
            gpu_ids,
            gpu_model,
            state,
            exit_code,
            started_at_ms,
            finished_at_ms,
            ..Default::default()
        };
    }
}
