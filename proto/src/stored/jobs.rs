//! A job's own record.

use super::{Damaged, Record, read_owner, read_state, store_owner, store_state};
use crate::store::v1::{self as store, job_record};
use crate::wire::{count_limit, time_limit};
use berth_model::{
    Answer, Counts, Halt, JobId, JobRecord, Limit, Notify, Overrides, Place, Progress, Reason, Site, State,
};
use bytes::Bytes;
use prost::Message;
use std::time::Duration;

/// A new leader finds out again about any others.
const MAX_SUSPECTS: usize = 1000;

pub(super) fn store_place(place: &Place) -> store::Place {
    store::Place { node: place.node.to_string(), gpu: place.gpu }
}

pub(super) fn read_place(place: store::Place) -> Place {
    Place { node: place.node.into(), gpu: place.gpu }
}

fn store_time(limit: Limit<Duration>) -> u64 {
    limit.most().map_or(0, |most| most.as_millis() as u64)
}

fn store_count(limit: Limit<u32>) -> u32 {
    limit.most().unwrap_or(0)
}

fn store_answer(Answer { points, runs, gpu_seconds, open, is_over_budget }: Answer) -> job_record::Answer {
    job_record::Answer { points, runs, gpu_seconds, open, is_over_budget }
}

fn read_answer(job_record::Answer { points, runs, gpu_seconds, open, is_over_budget }: job_record::Answer) -> Answer {
    Answer { points, runs, gpu_seconds, open, is_over_budget }
}

fn read_counts(stored: store::PointCounts) -> Counts {
    let store::PointCounts { pending, running, succeeded, failed, timed_out, cancelled, skipped, lost } = stored;
    let mut counts = Counts::default();
    let numbers = [pending, running, succeeded, failed, timed_out, cancelled, skipped, lost];
    for (state, number) in State::ALL.into_iter().zip(numbers) {
        counts[state] = number;
    }
    counts
}

impl Record for JobRecord {
    fn to_bytes(&self) -> Vec<u8> {
        let Progress { counts, halt, gpu_model, pin, suspects, demanded, answer } = &self.progress;
        let [pending, running, succeeded, failed, timed_out, cancelled, skipped, lost] =
            State::ALL.map(|state| counts[state]);
        let store_halt =
            |halt: &Halt| job_record::Halt { state: store_state(halt.state), reason: halt.reason.to_string() };
        let stored = store::JobRecord {
            id: self.id.0,
            name: self.name.clone(),
            submitter: self.submitter.clone(),
            owner: store_owner(&self.owner),
            unix_account: self.unix_account.clone(),
            final_state: self.final_state.map(store_state),
            submitted_at_ms: self.submitted_at_ms,
            started_at_ms: self.started_at_ms,
            finished_at_ms: self.finished_at_ms,
            points: Some(store::PointCounts {
                pending,
                running,
                succeeded,
                failed,
                timed_out,
                cancelled,
                skipped,
                lost,
            }),
            halt: halt.as_deref().map(store_halt),
            gpu_model: gpu_model.clone(),
            pin: pin.as_ref().map(|pin| job_record::Pin { node: pin.node.to_string(), gpu_ids: pin.gpus.clone() }),
            suspects: suspects.iter().take(MAX_SUSPECTS).map(store_place).collect(),
            is_sweep: self.is_sweep,
            has_server: self.has_server,
            is_service: self.is_service,
            has_warmup: self.has_warmup,
            is_interactive: self.is_interactive,
            is_search: self.is_search,
            demanded: demanded.clone(),
            answer: answer.as_deref().cloned().map(store_answer),
            definition: self.definition.clone(),
            environment: self.environment.clone(),
            snapshot: self.snapshot.clone(),
            is_held: self.overrides.is_held,
            priority: self.overrides.priority,
            timeout_ms: self.overrides.timeout.map(store_time),
            max_parallel: self.overrides.max_parallel.map(store_count),
            is_held_by_admin: self.admins_overrides.is_held,
            priority_from_admin: self.admins_overrides.priority,
            timeout_ms_from_admin: self.admins_overrides.timeout.map(store_time),
            max_parallel_from_admin: self.admins_overrides.max_parallel.map(store_count),
            run_ms: self.run_ms,
            runs: self.runs,
            traceparent: self.traceparent.clone(),
            metric_units: self.metric_units.clone(),
            notify: self.notify.as_ref().map(|it| it.to.to_string()),
            notifies_only_failure: self.notify.as_ref().is_some_and(|it| it.is_only_for_failure),
            default_timeout_ms: self.default_timeout.map(|it| it.as_millis() as u64),
            max_timeout_ms: self.max_timeout.map(|it| it.as_millis() as u64),
        };
        stored.encode_to_vec()
    }

    fn from_bytes(bytes: Bytes) -> Result<JobRecord, Damaged> {
        let stored = store::JobRecord::decode(bytes)?;
        let read_halt =
            |halt: job_record::Halt| Halt { state: read_state(halt.state), reason: Reason::Stated(halt.reason.into()) };
        Ok(JobRecord {
            id: JobId(stored.id),
            name: stored.name,
            submitter: stored.submitter,
            owner: read_owner(stored.owner),
            unix_account: stored.unix_account,
            final_state: stored.final_state.map(read_state),
            submitted_at_ms: stored.submitted_at_ms,
            started_at_ms: stored.started_at_ms,
            finished_at_ms: stored.finished_at_ms,
            progress: Progress {
                counts: read_counts(stored.points.unwrap_or_default()),
                halt: stored.halt.map(read_halt).map(Box::new),
                gpu_model: stored.gpu_model,
                pin: stored.pin.map(|pin| Site { node: pin.node.into(), gpus: pin.gpu_ids }),
                suspects: stored.suspects.into_iter().map(read_place).collect(),
                demanded: stored.demanded,
                answer: stored.answer.map(read_answer).map(Box::new),
            },
            is_sweep: stored.is_sweep,
            has_server: stored.has_server,
            is_service: stored.is_service,
            has_warmup: stored.has_warmup,
            is_interactive: stored.is_interactive,
            is_search: stored.is_search,
            definition: stored.definition,
            environment: stored.environment,
            snapshot: stored.snapshot,
            overrides: Overrides {
                is_held: stored.is_held,
                priority: stored.priority,
                timeout: stored.timeout_ms.map(time_limit),
                max_parallel: stored.max_parallel.map(count_limit),
            },
            admins_overrides: Overrides {
                is_held: stored.is_held_by_admin,
                priority: stored.priority_from_admin,
                timeout: stored.timeout_ms_from_admin.map(time_limit),
                max_parallel: stored.max_parallel_from_admin.map(count_limit),
            },
            run_ms: stored.run_ms,
            runs: stored.runs,
            traceparent: stored.traceparent,
            metric_units: stored.metric_units,
            notify: stored.notify.map(|to| Notify { to: to.into(), is_only_for_failure: stored.notifies_only_failure }),
            default_timeout: stored.default_timeout_ms.map(Duration::from_millis),
            max_timeout: stored.max_timeout_ms.map(Duration::from_millis),
        })
    }
}
