//! Spells out a point for the agent, which never sees a job file.

use crate::leader::convert;
use berth_proto::v1::{self, metric_source, server};
use berth_spec::claim::{Claim, OwnFile};
use berth_spec::{Command, MetricSource, Mount, Plan, Point, Ready, Spec};

pub fn work(spec: &Spec, point: &Point) -> v1::Work {
    let command = |command: &Command| v1::Command {
        words: command.for_point(&point.params).words().to_vec(),
        shell: matches!(command, Command::Shell(_)),
    };
    let server = |server: &berth_spec::Server| v1::Server {
        run: Some(command(&server.run)),
        reset: server.reset.as_ref().map(command),
        ready: spec.readiness().map(|ready| match ready {
            Ready::Url(url) => server::Ready::ReadyUrl(url.to_string()),
            Ready::Regex(regex) => server::Ready::ReadyRegex(regex),
            Ready::Port(port) => server::Ready::ReadyPort(port.to_string()),
        }),
        shared: server.is_shared(),
        image: point.server_image.clone().unwrap_or_default(),
    };
    let mount = |Mount { host, container, read_only }| v1::Mount { host, container, read_only };
    v1::Work {
        run: spec.run.as_ref().map(command),
        server: spec.server.as_deref().map(server),
        params: convert::pairs(&point.params),
        env: spec.env().map(|(name, value)| v1::Pair { name: name.to_owned(), value: value.to_string() }).collect(),
        workdir: point.workdir.clone().filter(|_| !spec.sync || spec.workdir_varies()).unwrap_or_default(),
        inherit_env: spec.inherit_env,
        ports: point.request.ports,
        power_limit_mw: point.request.power_limit_mw,
        gpu_clock_mhz: point.request.gpu_clock_mhz,
        image: point.image.clone().unwrap_or_default(),
        mounts: point.mounts.iter().cloned().map(mount).collect(),
        containers_inherit_env: spec.containers_inherit_env && spec.has_image(),
        measure: spec
            .measure
            .as_ref()
            .map(|measure| v1::Measure { from: measure.from.clone(), to: measure.to.clone() }),
    }
}

pub fn metric_sources(spec: &Spec, claims: &[Claim]) -> Vec<v1::MetricSource> {
    let source = |metric: &berth_spec::Metric| {
        let kind = match &metric.source {
            MetricSource::Regex(regex) => metric_source::Kind::Regex(regex.clone()),
            MetricSource::File { glob, key } => {
                let own =
                    claims.iter().filter(|claim| claim.metrics.contains(&metric.name)).flat_map(|claim| &claim.own);
                let own =
                    own.cloned().map(|OwnFile { glob, of_any_point }| metric_source::OwnFile { glob, of_any_point });
                let file = metric_source::File { glob: glob.to_string(), key: key.to_string(), own: own.collect() };
                metric_source::Kind::File(file)
            }
            MetricSource::Expr(_) => return None,
        };
        Some(v1::MetricSource { name: metric.name.clone(), kind: Some(kind) })
    };
    spec.metrics.iter().filter_map(source).collect()
}

/// What an attempt of that point runs.
pub fn point_of(plan: &Plan, number: u32, attempt: &v1::Attempt) -> anyhow::Result<Point> {
    Ok(attempt.warms_for.map_or_else(|| plan.point(number), |waiting| plan.server_warmup(waiting))?)
}

/// The part of a start order that follows from the plan.
pub fn start(plan: &Plan, number: u32, point: &Point, claims: &[Claim]) -> v1::Start {
    let limits = v1::Limits {
        timeout_ms: point.limits.timeout.map(|timeout| timeout.as_millis() as u64),
        stop_signal: point.limits.stop_signal,
        stop_grace_ms: point.limits.stop_grace.as_millis() as u64,
        ready_timeout_ms: point.limits.ready_timeout.as_millis() as u64,
        millicpus: point.request.millicpus,
        memory_mib: point.request.memory_mib,
        requeue_after_ms: plan.spec.requeue_after.map(|period| period.as_millis() as u64),
    };
    v1::Start {
        point: number,
        round: plan.round(number),
        work: Some(work(&plan.spec, point)),
        limits: Some(limits),
        metrics: metric_sources(&plan.spec, claims),
        ..Default::default()
    }
}
