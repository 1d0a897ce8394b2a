//! An OTLP receiver, on OpenTelemetry's own protocol package.

use crate::{Daemon, Shell, cache, free_address, has, repository, wait_until};
use serde_json::Value;
use std::path::PathBuf;

pub struct Collector {
    pub daemon: Daemon,
}

/// A program that `tests/install-components` has put in the cache.
pub fn installed(path: &str) -> Option<PathBuf> {
    Some(cache().join(path)).filter(|program| has(path, program.exists()))
}

impl Collector {
    /// The shell's variables then name it. `protocol` is as `OTEL_EXPORTER_OTLP_PROTOCOL` spells it.
    pub fn start(shell: &mut Shell, protocol: &str) -> Option<Collector> {
        let (mut command, grpc, http) =
            (shell.command(installed("python/bin/python")?), free_address(), free_address());
        command.arg(repository().join("tests/telemetry/receiver.py")).args([&grpc, &http]);
        let daemon = Daemon::start(command, shell.state("collector.log"));
        wait_until("the collector listens", || daemon.log().contains("ready\n"));
        shell.export("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", if protocol == "grpc" { grpc } else { http }));
        shell.export("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        for pace in ["OTEL_BSP_SCHEDULE_DELAY", "OTEL_BLRP_SCHEDULE_DELAY", "OTEL_METRIC_EXPORT_INTERVAL"] {
            shell.export(pace, 500);
        }
        Some(Collector { daemon })
    }

    /// All of one kind so far: `span`, `log` or `metric`, which is also the key of its name or text.
    pub fn received(&self, kind: &str) -> Vec<Value> {
        let log = self.daemon.log();
        log.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|item| item[kind].is_string())
            .collect()
    }
}
