//! OTLP exporters, as the standard `OTEL_*` variables ask for them. Each sends from a thread and a queue of its own.

use super::sender::{Sender, Transport};
use super::split::{self, Layout};
use anyhow::{Context, Result, bail};
use http::uri::PathAndQuery;
use opentelemetry::KeyValue;
use opentelemetry_otlp::{LogExporter, MetricExporter, Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use std::time::Duration;
use tonic::transport::{ClientTlsConfig, Endpoint};

const WRONG_VARIABLE: &str = "an OTEL_EXPORTER_OTLP_ variable is wrong";

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn setting(signal: &str, name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The crates would dial localhost unasked, and know neither `OTEL_SDK_DISABLED` nor `OTEL_TRACES_EXPORTER`.
pub fn is_wanted(signal: &str) -> bool {
    let is_disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let chosen = variable(&format!("OTEL_{signal}_EXPORTER"));
    let is_chosen = |names: String| names.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp"));
    !is_disabled && chosen.map_or(setting(signal, "ENDPOINT").is_some(), is_chosen)
}

/// As the standard has it, an address with no scheme is reached by TLS unless it is said to be insecure.
fn grpc_url(signal: &str) -> String {
    let is_insecure = setting(signal, "INSECURE").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    match setting(signal, "ENDPOINT") {
        None => "http://localhost:4317".to_owned(),
        Some(url) if url.contains("://") => url,
        Some(address) => format!("{}://{address}", if is_insecure { "http" } else { "https" }),
    }
}

/// Also gives the address, if the exporter isn't to work that out.
fn sender(signal: &str, method: &'static str, layout: Layout) -> Result<(Sender, Option<String>)> {
    berth_client::choose_tls_provider();
    let (transport, url) = match setting(signal, "PROTOCOL").map(|name| name.to_lowercase()).as_deref() {
        None | Some("http/protobuf") => (Transport::Http(reqwest::Client::builder().build()?), None),
        Some("grpc") => {
            let url = grpc_url(signal);
            let mut endpoint = Endpoint::from_shared(url.clone()).context(WRONG_VARIABLE)?;
            if endpoint.uri().scheme_str() == Some("https") {
                endpoint = endpoint.tls_config(ClientTlsConfig::new().with_enabled_roots())?;
            }
            (Transport::Grpc(endpoint.connect_lazy(), PathAndQuery::from_static(method)), Some(url))
        }
        Some(other) => bail!("OTEL_EXPORTER_OTLP_PROTOCOL is `{other}`: use `http/protobuf` or `grpc`"),
    };
    let timeout = setting(signal, "TIMEOUT").and_then(|ms| ms.parse().ok()).map(Duration::from_millis);
    let timeout = timeout.unwrap_or(opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT);
    Ok((Sender { transport, layout, timeout, runtime: tokio::runtime::Handle::current() }, url))
}

macro_rules! exporter {
    ($function:ident, $exporter:ty, $signal:literal, $service:literal, $layout:expr) => {
        /// It needs an async runtime that keeps running.
        pub fn $function() -> Result<Option<$exporter>> {
            let build = || {
                let (sender, url) =
                    sender($signal, concat!("/opentelemetry.proto.collector.", $service, "/Export"), $layout)?;
                let mut builder = <$exporter>::builder().with_http().with_protocol(Protocol::HttpBinary);
                if let Some(url) = url {
                    builder = builder.with_endpoint(url);
                }
                // The limit would be on a request before it is split.
                builder.with_http_client(sender).with_max_request_body_size(usize::MAX).build().context(WRONG_VARIABLE)
            };
            is_wanted($signal).then(build).transpose()
        }
    };
}

exporter!(spans, SpanExporter, "TRACES", "trace.v1.TraceService", split::RECORDS);
exporter!(metrics, MetricExporter, "METRICS", "metrics.v1.MetricsService", split::METRICS);
exporter!(logs, LogExporter, "LOGS", "logs.v1.LogsService", split::RECORDS);

/// What the variables say wins over `defaults`.
pub fn resource(service: &str, defaults: &[(&'static str, String)]) -> Resource {
    let own = [("service.name", service.to_owned()), ("service.version", env!("CARGO_PKG_VERSION").to_owned())];
    let detected = Resource::builder().build();
    let given = detected.iter().filter(|(_, value)| !value.as_str().starts_with("unknown_service"));
    Resource::builder_empty()
        .with_attributes(own.iter().chain(defaults).map(|(key, value)| KeyValue::new(*key, value.clone())))
        .with_attributes(given.map(|(key, value)| KeyValue::new(key.clone(), value.clone())))
        .build()
}
