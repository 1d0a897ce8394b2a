//! Jobs and points as clients see them.

use berth_model::{JobRecord, PointRecord, State, WARMUP_POINT};
use berth_proto::v1;

/// Gives a point's state with its reason.
fn state_of(job: &JobRecord, number: u32, point: &PointRecord) -> (State, Option<String>) {
    if number == WARMUP_POINT {
        // The warm-ups' record has no state of its own, so it shows that of the one which matters most.
        return match point
            .attempts
            .iter()
            .max_by_key(|attempt| (attempt.is_running(), attempt.state != State::Succeeded))
        {
            Some(attempt) => (attempt.state, attempt.reason.as_ref().map(ToString::to_string)),
            None if job.has_ended() => (State::Skipped, None),
            None => (State::Pending, None),
        };
    }
    match &job.progress.halt {
        Some(halt) if point.state == State::Pending => (halt.state, Some(halt.reason.to_string())),
        _ => (point.state, point.reason.clone()),
    }
}

pub fn point(job: &JobRecord, number: u32, record: Option<PointRecord>) -> v1::Point {
    let record = record.unwrap_or_default();
    let (state, reason) = state_of(job, number, &record);
    v1::Point {
        number,
        state: v1::State::from(state).into(),
        reason: reason.unwrap_or_default(),
        attempts: record.attempts.into_iter().map(Into::into).collect(),
        ..Default::default()
    }
}

fn suspects(record: &JobRecord) -> impl Iterator<Item = String> {
    let is_whole_node =
        |name: &str| record.progress.suspects.iter().any(|place| *place.node == *name && place.gpu.is_none());
    let named = record.progress.suspects.iter().filter(move |place| place.gpu.is_none() || !is_whole_node(&place.node));
    named.map(|place| {
        let gpu = place.gpu.map(|index| format!("GPU {index} of ")).unwrap_or_default();
        format!(
            "points failed at once on {gpu}node {}, several in a row, so later ones kept off it; `ctl retry {}` runs them again",
            place.node, record.id
        )
    })
}

fn reason_of_sweep(record: &JobRecord) -> Option<String> {
    let counts = record.progress.counts;
    let total = counts.total();
    let failures = counts.failures();
    if let Some(answer) = &record.progress.answer
        && matches!(record.final_state, Some(State::Succeeded | State::Failed))
    {
        let cause = if counts[State::Succeeded] == 0 {
            "no point of its search succeeded"
        } else {
            "its search found no point within that it could give as its answer"
        };
        answer.points.is_empty().then(|| cause.to_owned())
    } else if let Some(halt) = &record.progress.halt {
        // A search that is letting its servers go has nothing to explain.
        (halt.reason != berth_model::Reason::NotChosen).then(|| halt.reason.to_string())
    } else if record.final_state != Some(State::Failed) {
        None
    } else if failures == 0 {
        Some(format!("{} of {total} points haven't run", counts[State::Skipped]))
    } else if counts[State::Succeeded] == 0 && failures < total {
        Some(format!("no point succeeded: {failures} of {total} failed, and the rest didn't run"))
    } else {
        Some(format!("{failures} of {total} points failed"))
    }
}

pub fn state(record: &JobRecord) -> State {
    let counts = record.progress.counts;
    let pending = counts[State::Pending];
    let has_begun = pending < counts.total() && (record.started_at_ms.is_some() || pending == 0);
    record.final_state.unwrap_or(if has_begun { State::Running } else { State::Pending })
}

/// `only_point` is the record of a job that isn't a sweep. Why a job waits is the leader's to add.
pub fn job(record: &JobRecord, only_point: Option<PointRecord>) -> v1::Job {
    let counts = record.progress.counts;
    let mut job = v1::Job {
        id: record.id.0,
        name: record.name.clone(),
        user: record.submitter.clone(),
        state: v1::State::from(state(record)).into(),
        submitted_at_ms: record.submitted_at_ms,
        started_at_ms: record.started_at_ms.unwrap_or(0),
        finished_at_ms: record.finished_at_ms.unwrap_or(0),
        points: Some(counts.into()),
        is_sweep: record.is_sweep,
        has_server: record.has_server,
        is_service: record.is_service,
        is_search: record.is_search,
        answer: record.progress.answer.as_deref().filter(|_| record.has_ended()).cloned().map(Into::into),
        is_held: record.overrides.holds(),
        ..Default::default()
    };
    if record.is_sweep {
        job.reason = reason_of_sweep(record).unwrap_or_default();
    } else {
        v1::Point { reason: job.reason, attempts: job.attempts, .. } = point(record, 1, only_point);
    }
    if counts[State::Succeeded] > 0 {
        job.warnings = suspects(record).collect();
    }
    job
}

/// Leaves what the whole lab may see. An attempt's reason can quote its command or its output.
pub fn redact(job: &mut v1::Job) {
    if !job.is_sweep {
        job.reason.clear();
    }
    for attempt in &mut job.attempts {
        let v1::Attempt {
            id,
            node,
            gpu_ids,
            gpu_model,
            gpu_share_mib,
            state,
            exit_code,
            started_at_ms,
            finished_at_ms,
            mut members,
            ..
        } = std::mem::take(attempt);
        members.iter_mut().for_each(keep_only_the_place);
        *attempt = v1::Attempt {
            id,
            node,
            gpu_ids,
            gpu_model,
            gpu_share_mib,
            state,
            exit_code,
            started_at_ms,
            finished_at_ms,
            members,
            ..Default::default()
        };
    }
}

pub fn keep_only_the_place(member: &mut v1::Attempt) {
    let v1::Attempt { rank, node, gpu_ids, .. } = std::mem::take(member);
    *member = v1::Attempt { rank, node, gpu_ids, ..Default::default() };
}
