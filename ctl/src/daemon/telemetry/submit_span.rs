//! The span of `ctl submit`, where a job's trace begins. Another process sends it, so that no submit waits for a collector.

use super::otlp;
use anyhow::Result;
use berth_proto::trace;
use opentelemetry::trace::{Span, SpanKind, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue, SpanId, TraceId};
use opentelemetry_sdk::trace::{IdGenerator, Sampler, SdkTracerProvider};
use serde::{Deserialize, Serialize};
use std::process::{Command, Stdio};
use std::time::SystemTime;

pub const EXPORT_COMMAND: &str = "__export";
const NAME: &str = "submit";

#[derive(Serialize, Deserialize)]
pub struct SubmitSpan {
    /// That of whatever runs `ctl`.
    parent: String,
    own: Option<String>,
    began: SystemTime,
}

#[derive(Serialize, Deserialize)]
struct Finished {
    span: SubmitSpan,
    ended: SystemTime,
    job: u64,
}

#[derive(Debug)]
struct Chosen(TraceId, SpanId);

impl IdGenerator for Chosen {
    fn new_trace_id(&self) -> TraceId {
        self.0
    }

    fn new_span_id(&self) -> SpanId {
        self.1
    }
}

impl SubmitSpan {
    pub fn begin() -> SubmitSpan {
        let parent = std::env::var(trace::VARIABLE).unwrap_or_default();
        let began = SystemTime::now();
        // With no exporter, this only picks the ids and asks the sampler.
        let pick =
            || SdkTracerProvider::builder().build().tracer("berth").start_with_context(NAME, &trace::context(&parent));
        let is_exported = otlp::is_wanted("TRACES");
        // Without a collector of its own, the caller can still say that the job isn't to be traced.
        let picked = (is_exported || std::env::var_os("OTEL_TRACES_SAMPLER").is_some()).then(pick);
        let own = picked.filter(|span| is_exported || !span.span_context().is_sampled());
        let own = own.and_then(|span| trace::traceparent(&Context::new().with_span(span)));
        SubmitSpan { parent, own, began }
    }

    pub fn traceparent(&self) -> String {
        self.own.as_ref().unwrap_or(&self.parent).clone()
    }

    pub fn end(self, job: u64) {
        if self.own.as_ref().is_some_and(|own| trace::context(own).span().span_context().is_sampled())
            && let Ok(finished) = serde_json::to_string(&Finished { span: self, ended: SystemTime::now(), job })
        {
            let mut command = Command::new(berth_host::OWN_BINARY);
            command.args([EXPORT_COMMAND, &finished]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            berth_host::sys::detach(&mut command);
            let _ = command.spawn().map(|mut child| std::thread::spawn(move || child.wait()));
        }
    }
}

pub fn export(finished: &[u8]) -> Result<()> {
    let Finished { span: SubmitSpan { parent, own, began }, ended, job } = serde_json::from_slice(finished)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let _within = runtime.enter();
    let ids = trace::context(&own.unwrap_or_default()).span().span_context().clone();
    let Some(exporter) = otlp::spans()? else { return Ok(()) };
    let provider = SdkTracerProvider::builder()
        .with_resource(otlp::resource("berth-ctl", &[("host.name", berth_host::host_name())]))
        .with_id_generator(Chosen(ids.trace_id(), ids.span_id()))
        .with_sampler(Sampler::AlwaysOn)
        .with_batch_exporter(exporter)
        .build();
    let tracer = provider.tracer("berth");
    let span = tracer.span_builder(NAME).with_kind(SpanKind::Client).with_start_time(began);
    let span = span.with_attributes([KeyValue::new("berth.job.id", job.to_string())]);
    span.start_with_context(&tracer, &trace::context(&parent)).end_with_timestamp(ended);
    Ok(provider.shutdown()?)
}
