//! What a report has besides its rows: each search's answer and scores, and some points' power over time.

use crate::commands::answer;
use anyhow::Result;
use berth_client::Client;
use berth_proto::v1::{self, Target};
use berth_results::{Results, Row};
use berth_spec::{Metrics, Plan};
use serde_json::{Map, Value, json};

/// Each takes a call, and up to 20 KB of the page.
const MAX_POWER_CURVES: usize = 64;

fn search(results: &Results, job: &v1::Job) -> Option<Value> {
    let plan = job.is_search.then(|| Plan::from_json(&job.job_json).ok())??;
    let search = plan.spec.search.as_ref()?;
    let score = |row: &Row| {
        let metrics =
            Metrics::from_iter(results.metrics.iter().enumerate().map(|(at, name)| (name.clone(), row.metric(at))));
        Some((row.id.to_string(), plan.spec.finding(&plan.params(row.id.point.unwrap_or(1)), &metrics)?.score?.into()))
    };
    Some(json!({
        "job": job.id.to_string(),
        "axis": search.axis,
        "best": search.best.as_ref().map(|best| &best.expr.text),
        "names": search.expressions().rev().flat_map(|expr| expr.names()).collect::<Value>(),
        "answer": job.answer.as_ref().map(|found| answer::ids(job, found)).unwrap_or_default(),
        "statement": answer::statement(results, job).iter().map(|line| json!([line.label, line.text])).collect::<Value>(),
        "scores": Map::from_iter(results.rows.iter().filter(|row| row.id.job == job.id).filter_map(score)),
    }))
}

pub fn searches(results: &Results) -> Value {
    results.jobs.iter().filter_map(|job| search(results, job)).collect()
}

fn curve(id: Target, history: &v1::History) -> Option<Value> {
    let seconds = |ms: u64| ms as f64 / 1e3;
    let sample = |sample: &v1::history::Sample| {
        let watts: f64 =
            sample.gpus.iter().map(|gpu| gpu.power_w).sum::<Option<f64>>().filter(|_| !sample.gpus.is_empty())?;
        Some(json!([seconds(sample.at_ms), (watts * 10.0).round() / 10.0]))
    };
    let samples = Vec::from_iter(history.samples.iter().filter_map(sample));
    let window = history.window_from_ms.zip(history.window_to_ms).map(|(from, to)| [from, to].map(seconds));
    (!samples.is_empty()).then(
        || json!({"id": id.to_string(), "samples": samples, "window": window, "length": seconds(history.length_ms)}),
    )
}

/// The points of answers come first.
pub async fn power(client: &Client, results: &Results) -> Result<Value> {
    let is_an_answer = |row: &Row| {
        let answer = results.jobs.iter().find(|job| job.id == row.id.job).and_then(|job| job.answer.as_ref());
        answer.is_some_and(|answer| answer.points.contains(&row.id.point.unwrap_or(1)))
    };
    // The readings of a group's first member would pass for those of all.
    let has_readings = |attempt: &&v1::Attempt| {
        attempt.has_history && attempt.members.len() < 2 && attempt.telemetry.as_ref().is_some_and(|it| !it.simulated)
    };
    let mut rows =
        Vec::from_iter(results.rows.iter().filter_map(|row| Some((row, row.attempt.as_deref().filter(has_readings)?))));
    rows.sort_by_key(|(row, _)| !is_an_answer(row));
    let mut curves = Vec::new();
    for (row, attempt) in rows.iter().take(MAX_POWER_CURVES) {
        // One that can't be had has kept its reader waiting, and the next would too.
        let Ok(history) = client.read_history(row.id, attempt).await? else { break };
        curves.extend(curve(row.id, &history));
    }
    Ok(json!({"curves": curves, "count": rows.len()}))
}
