//! The controller's part of a job's trace. A span is made only once it is over, so none is lost with a leader.

use crate::leader::{Milestone, Reached};
use berth_model::text::joined;
use berth_model::{Attempt, Metric, State};
use berth_proto::trace;
use opentelemetry::trace::{Span, Status, Tracer};
use opentelemetry::{Context, KeyValue};
use std::time::{Duration, SystemTime};

fn at(unix_ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms)
}

fn describe(point: u32, attempt: &Attempt) -> Vec<KeyValue> {
    vec![
        KeyValue::new("berth.point", i64::from(point)),
        KeyValue::new("berth.node", attempt.members.first().node.to_string()),
        KeyValue::new("berth.gpu.ids", joined(attempt.members.first().gpus(), " ")),
        KeyValue::new("berth.nodes", joined(attempt.members.one_on_each_node().map(|member| &member.node), " ")),
    ]
}

/// `step` is how long the leader took over it.
pub(super) fn record(milestone: &Milestone, step: Duration, with_results: bool) {
    let Milestone { job, name, traceparent, submitted_at_ms, reached } = milestone;
    let parent = traceparent.as_deref().map_or_else(Context::new, trace::context);
    if let Reached::JobEnded(state) = reached {
        let _in_trace = parent.clone().attach();
        tracing::info!(trace_id = trace::id(&parent).map(tracing::field::display), "job {job} {}", state.word());
    }
    if traceparent.is_none() {
        return;
    }
    let now = SystemTime::now();
    let tracer = opentelemetry::global::tracer("berth");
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
            let metric = |metric: &Metric| Some(KeyValue::new(format!("berth.metric.{}", metric.name), metric.value?));
            if with_results {
                attributes.extend(attempt.metrics.iter().filter_map(metric).take(100));
            }
            emit("result", attempt.finished_at_ms.map_or(now, at), now, attributes, Some(attempt.state));
        }
        Reached::JobEnded(state) => {
            let names = [("berth.user", name.user.name()), ("berth.job.name", &name.name)];
            let names = names.map(|(key, value)| KeyValue::new(key, value.to_owned()));
            emit("job", at(*submitted_at_ms), now, names.into(), Some(*state));
        }
    }
}
