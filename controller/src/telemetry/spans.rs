//! The controller's part of a job's trace. A span is made only once it is over, so none is lost with a leader.

use crate::leader::{Milestone, Reached};
use berth_proto::trace;
use berth_proto::v1::{self, State};
use berth_spec::units::joined;
use opentelemetry::trace::{Span, Status, Tracer};
use opentelemetry::{Context, KeyValue};
use std::time::{Duration, SystemTime};

fn at(unix_ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms)
}

fn describe(point: u32, attempt: &v1::Attempt) -> Vec<KeyValue> {
    vec![
        KeyValue::new("berth.point", i64::from(point)),
        KeyValue::new("berth.node", attempt.node.clone()),
        KeyValue::new("berth.gpu.ids", joined(&attempt.gpu_ids, " ")),
    ]
}

/// `step` is how long the leader took over it.
pub(super) fn record(milestone: &Milestone, step: Duration, with_results: bool) {
    let Milestone { job, name, traceparent, submitted_at_ms, reached } = milestone;
    let parent = if traceparent.is_empty() { Context::new() } else { trace::context(traceparent) };
    if let Reached::JobEnded(state) = reached {
        let _in_trace = parent.clone().attach();
        tracing::info!(trace_id = trace::id(&parent).map(tracing::field::display), "job {job} {}", state.word());
    }
    if traceparent.is_empty() {
        return;
    }
    let (now, tracer) = (SystemTime::now(), opentelemetry::global::tracer("berth"));
    let emit = |span, from: SystemTime, until: SystemTime, mut attributes: Vec<KeyValue>, state: Option<State>| {
        attributes.push(KeyValue::new("berth.job.id", job.to_string()));
        attributes.extend(state.map(|state| KeyValue::new("berth.state", state.word())));
        let span = tracer.span_builder(span).with_start_time(from.min(until)).with_attributes(attributes);
        let mut span = span.start_with_context(&tracer, &parent);
        // Not the reason, which can quote the job's output.
        if let Some(failure @ (State::Failed | State::TimedOut | State::Lost)) = state {
            span.set_status(Status::error(failure.word()));
        }
        span.end_with_timestamp(until);
    };
    match reached {
        Reached::Placed { point, attempt, is_first } => {
            if *is_first {
                emit("queue", at(*submitted_at_ms), now - step, describe(*point, attempt), None);
            }
            emit("placement", now - step, now, describe(*point, attempt), None);
        }
        Reached::AttemptEnded { point, attempt } => {
            let mut attributes = describe(*point, attempt);
            attributes.extend(attempt.exit_code.map(|code| KeyValue::new("process.exit.code", i64::from(code))));
            let metric =
                |metric: &v1::Metric| Some(KeyValue::new(format!("berth.metric.{}", metric.name), metric.value?));
            if with_results {
                attributes.extend(attempt.metrics.iter().filter_map(metric).take(100));
            }
            emit("result", at(attempt.finished_at_ms), now, attributes, Some(attempt.state()));
        }
        Reached::JobEnded(state) => {
            let names = [("berth.user", &name.user), ("berth.job.name", &name.name)];
            let names = names.map(|(key, value)| KeyValue::new(key, value.clone()));
            emit("job", at(*submitted_at_ms), now, names.into(), Some(*state));
        }
    }
}
