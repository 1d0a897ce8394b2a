//! OTLP exporters, as the standard `OTEL_*` variables ask for them. Each sends from a thread and a queue of its own.

use anyhow::{Context, Result, bail};
use opentelemetry::KeyValue;
use opentelemetry_otlp::{LogExporter, MetricExporter, SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use tonic::transport::ClientTlsConfig;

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

/// Without it, the gRPC exporter would trust no certificate at all.
fn tls_for_grpc(signal: &str) -> Result<Option<ClientTlsConfig>> {
    berth_proto::choose_tls_provider();
    let is_plain = setting(signal, "ENDPOINT").is_none_or(|url| url.starts_with("http://"))
        || setting(signal, "INSECURE").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    match setting(signal, "PROTOCOL").map(|name| name.to_lowercase()).as_deref() {
        Some("grpc") if !is_plain => Ok(Some(ClientTlsConfig::new().with_enabled_roots())),
        None | Some("grpc" | "http/protobuf") => Ok(None),
        Some(other) => bail!("OTEL_EXPORTER_OTLP_PROTOCOL is `{other}`: use `http/protobuf` or `grpc`"),
    }
}

macro_rules! exporter {
    ($function:ident, $exporter:ty, $signal:literal) => {
        /// For gRPC, it needs an async runtime that keeps running.
        pub fn $function() -> Result<Option<$exporter>> {
            let build = || {
                let built = match tls_for_grpc($signal)? {
                    Some(tls) => <$exporter>::builder().with_tonic().with_tls_config(tls).build(),
                    None => <$exporter>::builder().build(),
                };
                built.context("an OTEL_EXPORTER_OTLP_ variable is wrong")
            };
            is_wanted($signal).then(build).transpose()
        }
    };
}

exporter!(spans, SpanExporter, "TRACES");
exporter!(metrics, MetricExporter, "METRICS");
exporter!(logs, LogExporter, "LOGS");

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
