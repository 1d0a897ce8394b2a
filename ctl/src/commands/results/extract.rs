//! `--metric`: metrics that the job didn't have, from its stored logs and outputs.

use crate::commands::logs::LOGS_AT_ONCE;
use crate::output::failure::{mistake, misuse};
use anyhow::{Context, Result};
use berth_client::Client;
use berth_metric_files::{Finding, Source, without_value};
use berth_proto::v1::{self, Target};
use berth_results::Results;
use berth_spec::claim::Variables;
use berth_spec::{Metric, MetricRegex, MetricScanner, MetricSource, Plan, Sources, check_unit};
use futures_util::future::try_join_all;
use std::collections::BTreeMap;
use std::io::Write;

pub fn parse_metric(flag: &str) -> Result<Metric> {
    let (name, text) = flag
        .split_once('=')
        .filter(|(name, _)| !name.is_empty())
        .ok_or_else(|| misuse("write --metric 'NAME=REGEX', or 'NAME={file: GLOB, key: PATH}'"))?;
    let mut sources = Sources::default();
    let span = sources.add("--metric", text);
    Metric::from_flag(name, text, span).map_err(|error| mistake(&sources, &error))
}

async fn scan_log(client: &Client, id: Target, attempt: &v1::Attempt, regexes: &[MetricRegex]) -> Result<Vec<Finding>> {
    if regexes.is_empty() {
        return Ok(Vec::new());
    }
    let mut scanner = MetricScanner::new(regexes.iter().cloned());
    let mut length = 0;
    let request = v1::ReadLogRequest { target: Some(id), log: Some(v1::LogId::run(attempt.id)), ..Default::default() };
    let take = |output: &[u8]| {
        scanner.feed(output);
        length += output.len() as u64;
        Ok(())
    };
    client.read_log(request, take).await?;
    scanner.finish();
    let finding = |(name, value): (&str, _)| {
        if length < attempt.log_bytes {
            without_value(name, "the log isn't stored whole")
        } else {
            (name.to_owned(), value)
        }
    };
    Ok(scanner.values().map(finding).collect())
}

async fn read_outputs(
    client: &Client,
    id: Target,
    attempt: &v1::Attempt,
    plan: &Plan,
    metrics: &[Metric],
) -> Result<Vec<Finding>> {
    let point = plan.point(id.point.unwrap_or(1))?;
    let known = [("BERTH_JOB_ID", id.job.to_string()), ("BERTH_POINT", id.point.unwrap_or(1).to_string())];
    // A reused run had other numbers.
    let is_own = attempt.reused_from.is_empty();
    let outer = |name: &str| known.iter().find(|(known, _)| is_own && *known == name).map(|(_, value)| value.clone());
    let variables = Variables::new(&plan.spec, &point, &outer);
    let mut findings = Vec::new();
    let mut sources = Vec::new();
    for Metric { name, source, .. } in metrics {
        let MetricSource::File { glob, key } = source else { continue };
        match variables.within_outputs(glob, key) {
            Some((glob, key)) => sources.push(Source { name: name.clone(), glob, key }),
            None => findings.push(without_value(name, "its `file` has a variable that only the run knew: write `*`")),
        }
    }
    let unwritable = || format!("can't write to {}: set TMPDIR", std::env::temp_dir().display());
    let mut archive = tempfile::tempfile().with_context(unwritable)?;
    let take = |data: &[u8]| archive.write_all(data).with_context(unwritable);
    let problem = if attempt.has_outputs {
        client.read_outputs(id, attempt, take, |_, _| {}).await?
    } else {
        Some("no output directory of this run is stored, and files elsewhere may have changed".to_owned())
    };
    match problem {
        Some(problem) => findings.extend(sources.iter().map(|source| without_value(&source.name, &problem))),
        None => findings.extend(berth_metric_files::read_archive(&archive, &sources)?),
    }
    Ok(findings)
}

/// A metric of the same name is replaced.
pub async fn extract(results: &mut Results, client: &Client, metrics: &[Metric]) -> Result<()> {
    results.metrics.extend(metrics.iter().map(|metric| metric.name.clone()));
    let regexes = MetricRegex::compile_all(metrics.iter().filter_map(Metric::regex))?;
    let mut plans = BTreeMap::new();
    if metrics.iter().any(|metric| matches!(metric.source, MetricSource::File { .. })) {
        for job in &results.jobs {
            plans.insert(job.id, Plan::from_json(&job.job_json)?);
        }
    }
    let ended = results.rows.iter().enumerate().filter(|(_, row)| row.state.has_ended());
    let ended = Vec::from_iter(ended.filter_map(|(position, row)| Some((position, row.id, row.attempt.as_ref()?))));
    let mut by_position = Vec::new();
    for some in ended.chunks(LOGS_AT_ONCE) {
        let of_logs =
            try_join_all(some.iter().map(|(_, id, attempt)| scan_log(client, *id, attempt, &regexes))).await?;
        // Outputs come one at a time, since each takes its whole size on the disk.
        for ((position, id, attempt), mut findings) in some.iter().zip(of_logs) {
            if let Some(plan) = plans.get(&id.job) {
                findings.extend(read_outputs(client, *id, attempt, plan, metrics).await?);
            }
            by_position.extend(findings.into_iter().map(|finding| (*position, finding)));
        }
    }
    let mut units = BTreeMap::new();
    for (position, (name, found)) in by_position {
        let found = found.and_then(|found| check_unit(&mut units, &name, &found.unit).map(|()| found.value));
        results.replace_metric(position, name, found);
    }
    Ok(results.compute_again(metrics)?)
}
