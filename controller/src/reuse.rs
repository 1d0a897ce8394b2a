//! `--reuse`: takes over the results of another job's identical, successful points.

use crate::records::{self, Pages};
use crate::{Shared, convert, orders};
use anyhow::Result;
use berth_proto::store::v1::{JobRecord, PointRecord};
use berth_proto::v1::{self, metric_source::Kind};
use berth_spec::{MetricScanner, Plan, Request, Span, WARMUP_POINT, compile_metric_regex};
use prost::Message;
use std::collections::{BTreeMap, VecDeque};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Equal for points that run the same commands, with the same parameters and `env`, on the same kind of GPUs.
fn identity(plan: &Plan, number: u32, directory: &[u8]) -> Result<(Vec<u8>, Request)> {
    let point = plan.point(number)?;
    let mut work = orders::work(&plan.spec, &point);
    work.params.sort_by(|a, b| a.name.cmp(&b.name));
    work.workdir = Path::new(std::ffi::OsStr::from_bytes(directory)).join(&work.workdir).to_string_lossy().into_owned();
    Ok((berth_proto::fingerprint(&work.encode_to_vec()).to_vec(), point.request))
}

impl Shared {
    pub(crate) async fn reusable_points(
        &self,
        old: &JobRecord,
        plan: &Plan,
        directory: &[u8],
    ) -> Result<Vec<(u32, PointRecord)>> {
        let old_plan = self.storage.plan(&old.definition).await?;
        let old_directory = self.storage.blob::<v1::Environment>(&old.environment).await?.directory;
        // Each result is used once, so that more repeats mean more runs.
        let mut results = BTreeMap::<_, VecDeque<v1::Attempt>>::new();
        let mut pages = Pages::new(&self.storage.archive, records::points_prefix(old.id), u64::from(WARMUP_POINT) + 1);
        while let Some(page) = pages.next::<PointRecord>().await? {
            for (number, mut record) in page.into_iter().filter(|(_, record)| record.state() == v1::State::Succeeded) {
                let Some(mut attempt) = record.attempts.pop() else { continue };
                attempt.reused_from =
                    v1::Target { job: old.id, point: old.is_sweep.then_some(number as u32) }.to_string();
                results.entry(identity(&old_plan, number as u32, &old_directory)?).or_default().push_back(attempt);
            }
        }
        let (old_sources, sources) = (orders::metric_sources(&old_plan.spec), orders::metric_sources(&plan.spec));
        let changed: Vec<_> = sources.iter().filter(|source| !old_sources.contains(source)).collect();
        let is_stale = |name: &str| {
            old_plan.spec.metrics.iter().any(|old| old.name == name) && !sources.iter().any(|new| new.name == name)
        };
        let mut reused = Vec::new();
        for number in 1..=plan.total() {
            let Some(mut attempt) = results.get_mut(&identity(plan, number, directory)?).and_then(VecDeque::pop_front)
            else {
                continue;
            };
            attempt.metrics.retain(|metric| !is_stale(&metric.name));
            self.measure_again(&mut attempt, &changed).await?;
            let verdict = plan.spec.judge(&plan.params(number), &convert::metrics(&attempt.metrics), true);
            if verdict.failed_check.is_none() {
                attempt.metrics = convert::wire_metrics(verdict.metrics);
                let (state, reason) = (attempt.state, format!("reused from {}", attempt.reused_from));
                let ends_series = verdict.cutoff.is_some();
                reused.push((
                    number,
                    PointRecord { state, reason, attempts: vec![attempt], ends_series, ..Default::default() },
                ));
            }
        }
        Ok(reused)
    }

    /// Regexes that are new are run over the stored log. Files are out of reach, on the node.
    async fn measure_again(&self, attempt: &mut v1::Attempt, changed: &[&v1::MetricSource]) -> Result<()> {
        let mut regexes = Vec::new();
        for v1::MetricSource { name, kind } in changed {
            attempt.metrics.retain(|metric| metric.name != *name);
            attempt.warnings.retain(|warning| !warning.starts_with(&format!("metric `{name}`")));
            match kind {
                Some(Kind::Regex(pattern)) => {
                    regexes.push((name.clone(), compile_metric_regex(pattern, Span::default())?))
                }
                _ => attempt.warnings.push(format!("metric `{name}`: the reused run didn't read this file")),
            }
        }
        let (mut scanner, mut offset) = (MetricScanner::new(regexes), 0);
        if !scanner.is_empty() {
            let log = self.logs.view(v1::LogId::run(attempt.id)).await?;
            while let Some(chunk) = log.next(&mut offset).await? {
                scanner.feed(&chunk);
            }
        }
        scanner.finish();
        for (name, value) in scanner.values() {
            let value = value.map_err(|warning| attempt.warnings.push(warning)).ok();
            attempt.metrics.push(v1::Metric { name: name.to_owned(), value });
        }
        Ok(())
    }
}
