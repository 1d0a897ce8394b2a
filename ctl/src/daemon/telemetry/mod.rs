//! Sets up where a daemon's logs, spans and metrics go.

mod endpoint;
mod otlp;
mod sender;
mod split;
mod submit_span;

pub use endpoint::Readiness;
pub use submit_span::{EXPORT_COMMAND, SubmitSpan, export};

use anyhow::Result;
use clap::{Args, ValueEnum};
use opentelemetry::trace::TracerProvider;
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::metrics::{Instrument, SdkMeterProvider, Stream};
use opentelemetry_sdk::trace::SdkTracerProvider;
use std::io::IsTerminal;
use std::time::Duration;
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, Registry};

/// For each metric. The default of 2,000 would be passed by the states of 334 GPUs.
const MAX_SERIES: usize = 200_000;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Args, Default)]
#[group(id = "telemetry")]
pub struct Flags {
    /// Serve /metrics, /healthz and /readyz there, over HTTP and to anyone
    #[arg(long, env = "BERTH_METRICS_LISTEN", value_name = "HOST:PORT")]
    metrics_listen: Option<String>,
    /// Of the daemon's own log, on standard error
    #[arg(long, env = "BERTH_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

pub struct Telemetry {
    spans: Option<SdkTracerProvider>,
    logs: Option<SdkLoggerProvider>,
    metrics: Option<SdkMeterProvider>,
    pub readiness: Readiness,
    pub is_json: bool,
}

fn log_filter() -> EnvFilter {
    EnvFilter::try_from_env("BERTH_LOG").unwrap_or_else(|_| EnvFilter::new("warn,berth=info,ctl=info"))
}

fn stderr(format: LogFormat) -> impl Layer<Registry> {
    let lines =
        tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    lines.with_filter(log_filter())
}

/// For a command that runs a daemon's code, and exports nothing.
pub fn log_to_stderr() {
    tracing_subscriber::registry().with(stderr(LogFormat::Text)).init();
}

/// Its resource names no host, so that the cluster's series go on when another controller leads.
fn meter_provider(service: &str, scraped: Option<&prometheus::Registry>) -> Result<Option<SdkMeterProvider>> {
    let pushed = otlp::metrics()?;
    let roomy = |_: &Instrument| Stream::builder().with_cardinality_limit(MAX_SERIES).build().ok();
    if pushed.is_none() && scraped.is_none() {
        return Ok(None);
    }
    let mut builder = SdkMeterProvider::builder().with_resource(otlp::resource(service, &[])).with_view(roomy);
    if let Some(exporter) = pushed {
        builder = builder.with_periodic_exporter(exporter);
    }
    if let Some(registry) = scraped {
        let reader = opentelemetry_prometheus::exporter().with_registry(registry.clone()).scope_info_enabled(false);
        builder = builder.with_reader(reader.build()?);
    }
    Ok(Some(builder.build()))
}

impl Telemetry {
    pub async fn start(service: &str, flags: Flags) -> Result<Telemetry> {
        let resource = || otlp::resource(service, &[("host.name", berth_host::host_name())]);
        let spans = otlp::spans()?.map(|exporter| {
            SdkTracerProvider::builder().with_resource(resource()).with_batch_exporter(exporter).build()
        });
        let logs = otlp::logs()?.map(|exporter| {
            SdkLoggerProvider::builder().with_resource(resource()).with_batch_exporter(exporter).build()
        });
        let registry = prometheus::Registry::new();
        let metrics = meter_provider(service, flags.metrics_listen.as_ref().map(|_| &registry))?;
        spans.iter().cloned().for_each(opentelemetry::global::set_tracer_provider);
        metrics.iter().cloned().for_each(opentelemetry::global::set_meter_provider);

        // What the exporters' own libraries say must not be exported in turn.
        let is_ours = |event: &tracing::Metadata<'_>| ["berth", "ctl"].iter().any(|us| event.target().starts_with(us));
        let span_layer = spans.as_ref().map(|spans| {
            let layer = tracing_opentelemetry::layer().with_tracer(spans.tracer("berth"));
            let layer =
                layer.with_location(false).with_threads(false).with_tracked_inactivity(false).with_target(false);
            layer.with_filter(filter_fn(move |span| span.is_span() && is_ours(span)))
        });
        let log_layer = logs
            .as_ref()
            .map(|logs| OpenTelemetryTracingBridge::new(logs).with_filter(log_filter().and(filter_fn(is_ours))));
        tracing_subscriber::registry().with(stderr(flags.log_format)).with(span_layer).with(log_layer).init();

        let readiness = Readiness::default();
        if let Some(address) = &flags.metrics_listen {
            endpoint::serve(address, registry, readiness.clone()).await?;
        }
        Ok(Telemetry { spans, logs, metrics, readiness, is_json: matches!(flags.log_format, LogFormat::Json) })
    }

    /// Sends what is queued, unless the collector is slow.
    pub async fn flush(self) {
        let mut flushes = tokio::task::JoinSet::new();
        flushes.spawn_blocking(move || self.spans.map(|spans| spans.force_flush()));
        flushes.spawn_blocking(move || self.logs.map(|logs| logs.force_flush()));
        flushes.spawn_blocking(move || self.metrics.map(|metrics| metrics.force_flush()));
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, flushes.join_all()).await;
    }
}
