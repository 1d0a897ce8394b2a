//! `--metric`: metrics that the job didn't have, from its stored logs and outputs.

use super::table::{Column, Results, Row};
use crate::client::Client;
use crate::output::failure::{mistake, misuse};
use anyhow::{Context, Result};
use berth_metric_files::{Finding, Source, without_value};
use berth_proto::v1::{self, Target};
use berth_spec::claim::Variables;
use berth_spec::{Expr, Metric, MetricRegex, MetricScanner, MetricSource, Plan, Sources, Span, Value, check_unit};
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
    let (mut scanner, mut length) = (MetricScanner::new(regexes.iter().cloned()), 0);
    let request = v1::ReadLogRequest { target: Some(id), log: Some(v1::LogId::run(attempt.id)), ..Default::default() };
    let take = |output: &[u8]| {
        scanner.feed(output);
        length += output.len() as u64;
        Ok(())
    };
    client.read_log(request, take).await?;
    scanner.finish();
    let finding = |(name, value): (&str, _)| match length < attempt.log_bytes {
        true => without_value(name, "the log isn't stored whole"),
        false => (name.to_owned(), value),
    };
    Ok(scanner.values().map(finding).collect())
}

async fn read_outputs(
    client: &Client,
    (id, attempt): (Target, &v1::Attempt),
    plan: &Plan,
    metrics: &[Metric],
) -> Result<Vec<Finding>> {
    let point = plan.point(id.point.unwrap_or(1))?;
    let known = [("BERTH_JOB_ID", id.job.to_string()), ("BERTH_POINT", id.point.unwrap_or(1).to_string())];
    // A reused run had other numbers.
    let is_own = attempt.reused_from.is_empty();
    let outer = |name: &str| known.iter().find(|(known, _)| is_own && *known == name).map(|(_, value)| value.clone());
    let variables = Variables::new(&plan.spec, &point, &outer);
    let (mut findings, mut sources) = (Vec::new(), Vec::new());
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
    let problem = match attempt.has_outputs {
        true => crate::commands::pull::download(client, id, attempt, take, |_, _| {}).await?,
        false => Some("no output directory of this run is stored, and files elsewhere may have changed".to_owned()),
    };
    match problem {
        Some(problem) => findings.extend(sources.iter().map(|source| without_value(&source.name, &problem))),
        None => findings.extend(berth_metric_files::read_archive(&archive, &sources)?),
    }
    Ok(findings)
}

impl Results {
    /// A metric of the same name is replaced.
    pub async fn extract(&mut self, client: &Client, metrics: &[Metric]) -> Result<()> {
        self.metrics.extend(metrics.iter().map(|metric| metric.name.clone()));
        let regexes = MetricRegex::compile_all(metrics.iter().filter_map(Metric::regex))?;
        let (mut plans, mut units) = (BTreeMap::new(), BTreeMap::new());
        if metrics.iter().any(|metric| matches!(metric.source, MetricSource::File { .. })) {
            for job in &self.jobs {
                plans.insert(job.id, Plan::from_json(&job.job_json)?);
            }
        }
        for row in self.rows.iter_mut().filter(|row| row.state.has_ended()) {
            let Some(attempt) = &row.attempt else { continue };
            let mut findings = scan_log(client, row.id, attempt, &regexes).await?;
            if let Some(plan) = plans.get(&row.id.job) {
                findings.extend(read_outputs(client, (row.id, attempt), plan, metrics).await?);
            }
            for (name, found) in findings {
                let about_it = format!("metric `{name}`");
                row.warnings.retain(|warning| !warning.starts_with(&about_it));
                let found = found.and_then(|found| check_unit(&mut units, &name, &found.unit).map(|()| found.value));
                let value = found.map_err(|warning| row.warnings.push(self.texts.share(&warning))).ok();
                row.metrics.set(self.metrics.insert_full(name).0, value);
            }
        }
        self.compute_again(metrics)
    }

    /// Computes the new expressions, and the job's own that rest on new metrics, so that no row contradicts itself.
    fn compute_again(&mut self, metrics: &[Metric]) -> Result<()> {
        let names = Vec::from_iter(self.params.iter().chain(&self.metrics).cloned());
        let names = Vec::from_iter(names.iter().map(String::as_str));
        let mut new = Vec::new();
        for metric in metrics {
            let MetricSource::Expr(Expr { text, .. }) = &metric.source else { continue };
            let mut sources = Sources::default();
            let span = sources.add("--metric", text);
            new.push((
                metric.name.clone(),
                Expr::parse_among(text, span, &names).map_err(|error| mistake(&sources, &error))?,
            ));
        }
        for job in std::mem::take(&mut self.jobs) {
            let mut changed = Vec::from_iter(metrics.iter().map(|metric| metric.name.clone()));
            let mut stale = Vec::new();
            for v1::Pair { name, value } in &job.metric_expressions {
                let expr = Expr::parse_among(value, Span::default(), &names)
                    .or_else(|_| Expr::parse(value, Span::default()))?;
                if !changed.contains(name) && expr.names().iter().any(|input| changed.iter().any(|name| name == input))
                {
                    changed.push(name.clone());
                    stale.push((name.clone(), expr));
                }
            }
            let mut waiting = Vec::from_iter(new.iter().chain(&stale));
            while !waiting.is_empty() {
                let is_awaited = |input: &&str| waiting.iter().any(|(name, _)| name == input);
                let is_ready = |(name, expr): &&(String, Expr)| {
                    !expr.names().iter().filter(|input| **input != name).any(is_awaited)
                };
                let (name, expr) = waiting.remove(waiting.iter().position(is_ready).unwrap_or(0));
                self.compute(job.id, name, expr);
            }
            self.jobs.push(job);
        }
        Ok(())
    }

    fn compute(&mut self, job: u64, name: &str, expr: &Expr) {
        let column = self.metrics.insert_full(name.to_owned()).0;
        let has_run = |row: &&mut Row| row.id.job == job && row.attempt.is_some() && row.state.has_ended();
        for row in self.rows.iter_mut().filter(has_run) {
            let lookup = |name: &str| {
                let param =
                    self.params.get_index_of(name).filter(|at| row.params.get(*at).is_some_and(Option::is_some));
                let column = param.map(Column::Param).or(self.metrics.get_index_of(name).map(Column::Metric));
                column.map_or(Value::metric(None), |column| row.cell(column).value())
            };
            let value = expr.eval(&lookup).ok().and_then(|value| value.number()).filter(|number| number.is_finite());
            row.metrics.set(column, value);
        }
    }
}
