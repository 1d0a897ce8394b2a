//! Results and comparisons, which are made anew only when one of their jobs has changed.

use super::cache::Json;
use super::problem::bad_request;
use super::routes::parse_target;
use super::sessions::Viewer;
use crate::commands::{compare, report, results};
use anyhow::Result;
use berth_proto::v1::Target;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_JOBS: usize = 20;
/// A report's limit is on its rows, but all points are read to find those.
const MAX_POINTS: u32 = 200_000;

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct ResultsQuery {
    jobs: String,
    r#where: String,
}

#[derive(Deserialize)]
pub struct ComparisonQuery {
    base: String,
    new: String,
}

/// Gives a text that changes whenever one of their points does, or the right to read them.
async fn version(viewer: &Viewer, targets: &[Target]) -> Result<String> {
    let describe = async || {
        let mut states = Vec::new();
        let mut points = 0;
        for target in targets {
            let job = viewer.client.job(target.job, false).await?;
            points += if target.point.is_some() { 1 } else { job.points.unwrap_or_default().total() };
            states.push(format!("{:?} {} {} {}", job.points, job.finished_at_ms, job.attempts.len(), job.may_use));
        }
        if points > MAX_POINTS {
            return Err(bad_request("a page shows at most 200,000 points: use `ctl report --where`"));
        }
        Ok(json!(states))
    };
    Ok(viewer.cache.get(&format!("version {targets:?}"), String::new(), describe).await?.tag)
}

pub async fn results(viewer: &Viewer, key: &str, query: ResultsQuery) -> Result<Json> {
    let ids = query.jobs.split([',', ' ']).filter(|id| !id.is_empty());
    let targets = ids.map(parse_target).collect::<Result<Vec<_>>>()?;
    if !(1..=MAX_JOBS).contains(&targets.len()) {
        return Err(bad_request(format!("name from 1 to {MAX_JOBS} jobs")));
    }
    let make = async || {
        let mut results = results::fetch(&viewer.client, &targets, false).await?;
        let filter = Some(query.r#where.trim()).filter(|filter| !filter.is_empty());
        let extras = report::prepare(&viewer.client, &mut results, filter).await?;
        let mut bytes = Vec::new();
        report::write_data(&mut bytes, &results, extras)?;
        Ok(bytes)
    };
    viewer.cache.get(key, version(viewer, &targets).await?, make).await
}

pub async fn comparison(viewer: &Viewer, key: &str, query: ComparisonQuery) -> Result<Json> {
    let (base, new) = (parse_target(&query.base)?, parse_target(&query.new)?);
    let make = async || {
        let comparison = compare::of_jobs(&viewer.client, base, new).await?;
        let pairs: Value = comparison.pairs.iter().map(|pair| pair.to_json()).collect();
        let notes = Vec::from_iter(comparison.warnings.iter().chain(&comparison.unpaired));
        Ok(json!({"pairs": pairs, "notes": notes}))
    };
    viewer.cache.get(key, version(viewer, &[base, new]).await?, make).await
}
