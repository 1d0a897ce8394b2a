//! Carries a job's trace from one process to the next, as a W3C `traceparent`. Empty text is no trace.

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use std::collections::HashMap;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// Where a process finds the span that it runs under.
pub const VARIABLE: &str = "TRACEPARENT";
const KEY: &str = "traceparent";

pub fn context(traceparent: &str) -> Context {
    let carrier = HashMap::from([(KEY.to_owned(), traceparent.to_owned())]);
    TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier)
}

pub fn traceparent(context: &Context) -> Option<String> {
    let mut carrier = HashMap::new();
    TraceContextPropagator::new().inject_context(context, &mut carrier);
    carrier.remove(KEY)
}

pub fn id(context: &Context) -> Option<String> {
    Some(context.span().span_context()).filter(|span| span.is_valid()).map(|span| span.trace_id().to_string())
}

/// Puts a new span under `parent`. Its field `trace_id` is filled in, for the log lines within it.
pub fn under(parent: &str, span: Span) -> Span {
    let parent = context(parent);
    let _ = span.set_parent(parent.clone());
    span.record("trace_id", id(&span.context()).or_else(|| id(&parent)).map(tracing::field::display));
    span
}

/// The present span, or `parent` in a process that exports none.
pub fn current_or(parent: &str) -> Option<String> {
    traceparent(&Span::current().context()).or_else(|| traceparent(&context(parent)))
}
