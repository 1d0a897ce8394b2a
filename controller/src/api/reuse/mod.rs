//! `--reuse`: takes over the results of another job's identical, successful points.

mod identity;
mod new_metrics;

use crate::Shared;
use crate::leader::{NewJob, convert, orders};
use crate::storage::records::{self, Pages};
use anyhow::Result;
use berth_proto::store::v1::{JobRecord, PointRecord};
use berth_proto::v1;
use berth_spec::claim::Variables;
use berth_spec::{Metric, WARMUP_POINT, check_unit};
use identity::{Identity, PARTS, identity};
use std::collections::{BTreeMap, VecDeque};

const OTHER_CODE: &str = "this row is reused from a run of ";
/// The reason for reusing nothing is sought among this many points of each job.
const SAMPLE: usize = 200;

/// The warning for a result whose code may not be today's.
fn other_code(old: &str, today: &str) -> Option<String> {
    let shown = |commit: &str| match commit.strip_suffix("-dirty") {
        _ if commit.is_empty() => "no known commit".to_owned(),
        Some(commit) => format!("{commit:.12}-dirty"),
        None => format!("{commit:.12}"),
    };
    if old != today {
        Some(format!("{OTHER_CODE}{}, and the code is now at {}", shown(old), shown(today)))
    } else {
        old.ends_with("-dirty").then(|| format!("{OTHER_CODE}{}, whose edits may not be today's", shown(old)))
    }
}

/// What differs between the two points that are most alike.
fn nearest_difference<'a>(old: impl Iterator<Item = &'a Identity>, new: &[Identity]) -> Vec<&'static str> {
    let differences = |(old, new): (&Identity, &Identity)| {
        Vec::from_iter((0..PARTS.len()).filter(|part| old[*part] != new[*part]).map(|part| PARTS[part]))
    };
    let pairs = old.take(SAMPLE).flat_map(|old| new.iter().map(move |new| (old, new)));
    pairs.map(differences).min_by_key(Vec::len).unwrap_or_default()
}

impl Shared {
    /// Gives the reason if there is no point to take over.
    pub(crate) async fn reuse_points(&self, old: &JobRecord, job: &mut NewJob) -> Result<Option<String>> {
        let (plan, old_plan) = (job.plan.clone(), self.storage.plan(&old.definition).await?);
        let old_environment = self.storage.blob::<v1::Environment>(&old.environment).await?;
        let ranges = [plan.spec.range_params(), old_plan.spec.range_params()].concat();
        // Each result is used once, so that more repeats mean more runs.
        let mut results = BTreeMap::<Identity, VecDeque<(u32, v1::Attempt)>>::new();
        let mut pages = Pages::new(&self.storage.db, records::points_prefix(old.id), u64::from(WARMUP_POINT) + 1);
        while let Some(page) = pages.next::<PointRecord>().await? {
            for (number, mut record) in page.into_iter().filter(|(_, record)| record.state() == v1::State::Succeeded) {
                let (number, Some(mut attempt)) = (number as u32, record.attempts.pop()) else { continue };
                attempt.reused_from = v1::Target { job: old.id, point: old.is_sweep.then_some(number) }.to_string();
                let identity = identity(&old_plan, number, &old_environment, &ranges)?;
                results.entry(identity).or_default().push_back((number, attempt));
            }
        }

        let (old_sources, sources) =
            (orders::metric_sources(&old_plan.spec, &[]), orders::metric_sources(&plan.spec, &[]));
        let is_unchanged = |name: &str| sources.iter().any(|new| new.name == name && old_sources.contains(new));
        let changed: Vec<&Metric> = plan.spec.metrics.iter().filter(|metric| !is_unchanged(&metric.name)).collect();
        let declared = old_plan.spec.metrics.iter().chain(&plan.spec.metrics).map(|metric| metric.name.as_str());
        let stale: Vec<&str> = declared.filter(|name| !is_unchanged(name)).collect();
        job.record.metric_units = old.metric_units.clone();
        job.record.metric_units.retain(|name, _| !stale.contains(&name.as_str()));
        let reader = new_metrics::Reader::new(&self.logs, &changed)?;

        let (mut sample, mut failed_check) = (Vec::new(), None);
        for number in 1..=plan.total() {
            let identity = identity(&plan, number, &job.environment, &ranges)?;
            sample.extend((sample.len() < SAMPLE).then_some(identity));
            let Some((old_number, mut attempt)) = results.get_mut(&identity).and_then(VecDeque::pop_front) else {
                continue;
            };
            attempt.metrics.retain(|metric| !stale.contains(&metric.name.as_str()));
            let is_stale = |warning: &str| stale.iter().any(|name| warning.starts_with(&format!("metric `{name}`")));
            attempt.warnings.retain(|warning| !is_stale(warning) && !warning.starts_with(OTHER_CODE));

            let old_point = old_plan.point(old_number)?;
            let files = reader
                .files(&Variables::new(&old_plan.spec, &old_point, &|name| convert::inherited(&old_environment, name)));
            for (name, found) in reader.read(&attempt, files).await? {
                let units = &mut job.record.metric_units;
                let found = found.and_then(|found| check_unit(units, &name, &found.unit).map(|()| found.value));
                attempt
                    .metrics
                    .push(v1::Metric { name, value: found.map_err(|warning| attempt.warnings.push(warning)).ok() });
            }
            let today = job.environment.git_commits.get(old_point.workdir.as_deref().unwrap_or_default());
            let commit = attempt.telemetry.as_ref().map_or("", |telemetry| &telemetry.git_commit);
            let is_without_commits = commit.is_empty() && today.is_none();
            attempt.warnings.extend(other_code(commit, today.map_or("", String::as_str)));
            if is_without_commits && old.snapshot != job.record.snapshot {
                attempt.warnings.push(format!("{OTHER_CODE}another synced directory, whose code may not be today's"));
            }

            let verdict = plan.spec.judge(&plan.params(number), &convert::metrics(&attempt.metrics), true);
            if let Some(why) = verdict.failed_check {
                failed_check.get_or_insert(format!("for {}, {why}", attempt.reused_from));
                continue;
            }
            attempt.metrics = convert::wire_metrics(verdict.metrics);
            attempt.bound();
            let (state, reason) = (attempt.state, format!("reused from {}", attempt.reused_from));
            let ends_series = verdict.cutoff.is_some();
            job.reused.push((
                number,
                PointRecord { state, reason, attempts: vec![attempt], ends_series, ..Default::default() },
            ));
        }
        Ok(match failed_check {
            _ if !job.reused.is_empty() => None,
            Some(why) => Some(why),
            None if results.is_empty() => Some(format!("no point of job {} has succeeded", old.id)),
            None => Some(format!(
                "even the points most alike differ in {}",
                nearest_difference(results.keys(), &sample).join(", and in ")
            )),
        })
    }
}
