//! `--reuse`: takes over the results of another job's identical, successful points.

mod identity;
mod new_metrics;

use crate::leader::NewJob;
use crate::leader::jobs::orders;
use crate::storage::Storage;
use crate::storage::logs::Logs;
use crate::storage::points::PointReader;
use anyhow::Result;
use berth_model::{Attempt, JobRecord, PointRecord, Reason, State, Target, Warning};
use berth_proto::v1;
use berth_spec::claim::Variables;
use berth_spec::{Metric, check_unit};
use identity::{Identity, PARTS, identity};
use std::collections::{BTreeMap, VecDeque};

/// The reason for reusing nothing is sought among this many points of each job.
const SAMPLE: usize = 200;

/// What differs between the two points that are most alike.
fn nearest_difference<'a>(old: impl Iterator<Item = &'a Identity>, new: &[Identity]) -> Vec<&'static str> {
    let differences = |(old, new): (&Identity, &Identity)| {
        Vec::from_iter((0..PARTS.len()).filter(|part| old[*part] != new[*part]).map(|part| PARTS[part]))
    };
    let pairs = old.take(SAMPLE).flat_map(|old| new.iter().map(move |new| (old, new)));
    pairs.map(differences).min_by_key(Vec::len).unwrap_or_default()
}

/// Gives the reason if there is no point to take over.
pub async fn reuse_points(storage: &Storage, logs: &Logs, old: &JobRecord, job: &mut NewJob) -> Result<Option<String>> {
    let plan = job.plan.clone();
    let old_plan = storage.plan(&old.definition).await?;
    let old_environment = storage.blob::<v1::Environment>(&old.environment).await?;
    let ranges = [plan.spec.range_params(), old_plan.spec.range_params()].concat();
    // Each result is used once, so that more repeats mean more runs.
    let mut results = BTreeMap::<Identity, VecDeque<(u32, Attempt)>>::new();
    let mut points = PointReader::within_job(&storage.db, old.id.point(1));
    while let Some((id, mut record)) = points.next().await? {
        if record.state == State::Succeeded
            && let Some(attempt) = record.attempts.pop()
        {
            let identity = identity(&old_plan, id.point, &old_environment, &ranges)?;
            results.entry(identity).or_default().push_back((id.point, attempt));
        }
    }

    let old_sources = orders::metric_sources(&old_plan.spec, &[]);
    let sources = orders::metric_sources(&plan.spec, &[]);
    let is_unchanged = |name: &str| sources.iter().any(|new| new.name == name && old_sources.contains(new));
    let changed: Vec<&Metric> = plan.spec.metrics.iter().filter(|metric| !is_unchanged(&metric.name)).collect();
    let declared = old_plan.spec.metrics.iter().chain(&plan.spec.metrics).map(|metric| metric.name.as_str());
    let stale: Vec<&str> = declared.filter(|name| !is_unchanged(name)).collect();
    job.record.metric_units = old.metric_units.clone();
    job.record.metric_units.retain(|name, _| !stale.contains(&name.as_str()));
    let reader = new_metrics::Reader::new(logs, &changed)?;

    let mut sample = Vec::new();
    let mut failed_check = None;
    for number in 1..=plan.total() {
        let identity = identity(&plan, number, &job.environment, &ranges)?;
        sample.extend((sample.len() < SAMPLE).then_some(identity));
        let Some((old_number, mut attempt)) = results.get_mut(&identity).and_then(VecDeque::pop_front) else {
            continue;
        };
        let was_a_verdict = |name: &str| old.is_search && name == berth_spec::WITHIN;
        attempt.metrics.retain(|metric| !stale.contains(&metric.name.as_str()) && !was_a_verdict(&metric.name));
        let from = Target { job: old.id, point: old.is_sweep.then_some(old_number) };
        attempt.reused_from = Some(from);
        attempt.warnings.retain(|warning| match warning {
            Warning::Metric { name, .. } => !stale.contains(&name.as_str()),
            Warning::OtherCode(_) => false,
            Warning::Other(_) => true,
        });
        let old_point = old_plan.point(old_number)?;
        let files = reader
            .files(&Variables::new(&old_plan.spec, &old_point, &|name| orders::inherited(&old_environment, name)));
        for (name, found) in reader.read(&attempt, files).await? {
            let units = &mut job.record.metric_units;
            let found = found.and_then(|found| check_unit(units, &name, &found.unit).map(|()| found.value));
            if let Err(text) = &found {
                attempt.warnings.push(Warning::Metric { name: name.clone(), text: text.clone() });
            }
            attempt.metrics.push(berth_model::Metric { name, value: found.ok() });
        }

        let today = job.environment.git_commits.get(old_point.workdir.as_deref().unwrap_or_default());
        let today = today.map(String::as_str).filter(|commit| !commit.is_empty());
        let commit = attempt.telemetry.as_ref().and_then(|telemetry| telemetry.git_commit.as_deref());
        if commit.is_none() && today.is_none() && old.snapshot != job.record.snapshot {
            attempt.warnings.push(Warning::other_synced_directory());
        }
        attempt.warnings.extend(Warning::other_commit(commit, today));

        let verdict = plan.spec.judge(&plan.params(number), &orders::metrics_by_name(attempt.metrics.drain(..)), true);
        if let Some(why) = verdict.failed_check {
            failed_check.get_or_insert(format!("for {from}, {why}"));
            continue;
        }
        attempt.metrics = orders::metrics_as_list(verdict.metrics);
        attempt.bound();
        let point = PointRecord {
            state: attempt.state,
            reason: Some(Reason::Reused { from }.to_string()),
            attempts: vec![attempt],
            ends_series: verdict.cutoff.is_some(),
            ..PointRecord::default()
        };
        job.reused.push((number, point));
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
