//! Results in memory. A row holds only the values that it has, and shares its texts with others.

use super::numbers::Numbers;
use crate::client::Client;
use crate::output::{joined, json_number, timestamp};
use anyhow::Result;
use berth_proto::v1::{self, State, Target};
use berth_spec::{BUILT_IN_METRICS, MEASURED_S, check_unit};
use indexmap::IndexSet;
use serde_json::Value;
use std::collections::HashSet;
use std::sync::Arc;

/// What a row says besides its parameters and metrics.
pub const FACTS: [&str; 17] = [
    "id",
    "state",
    "node",
    "gpu_model",
    "gpu_ids",
    "driver",
    "power_limit_w",
    "peak_temperature_c",
    "mean_clock_mhz",
    "git_commit",
    "warnings",
    "reason",
    "job",
    "point",
    "repeat",
    "started_at",
    "reused_from",
];

#[derive(Default)]
pub struct Results {
    pub jobs: Vec<v1::Job>,
    pub params: IndexSet<String>,
    pub metrics: IndexSet<String>,
    pub rows: Vec<Row>,
    /// Whether each row stands for all the repeats of one setting.
    pub is_summary: bool,
    pub texts: Texts,
}

/// One copy of each text, since many rows have the same values and warnings.
#[derive(Default)]
pub struct Texts(HashSet<Arc<str>>);

impl Texts {
    pub fn share(&mut self, text: &str) -> Arc<str> {
        self.0.get(text).cloned().unwrap_or_else(|| {
            let shared = Arc::<str>::from(text);
            self.0.insert(shared.clone());
            shared
        })
    }
}

#[derive(Clone)]
pub struct Row {
    pub id: Target,
    /// Its round, from 1. A summary has none.
    pub repeat: Option<u32>,
    pub state: State,
    pub reason: Box<str>,
    pub params: Vec<Option<Arc<str>>>,
    pub metrics: Numbers,
    pub warnings: Vec<Arc<str>>,
    /// The attempt that the state comes from, without its metrics and warnings.
    pub attempt: Option<Box<v1::Attempt>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Fact(&'static str),
    Param(usize),
    Metric(usize),
}

pub enum Cell {
    Missing,
    Text(String),
    Number(f64),
}

impl Row {
    pub fn metric(&self, column: usize) -> Option<f64> {
        let is_a_count = self.repeat.is_none() && super::summary::is_a_count(column);
        self.metrics.get(column).or(is_a_count.then_some(0.0))
    }

    pub fn cell(&self, column: Column) -> Cell {
        let text = |text: Option<&str>| {
            text.filter(|text| !text.is_empty()).map_or(Cell::Missing, |text| Cell::Text(text.to_owned()))
        };
        let number = |number: Option<f64>| number.map_or(Cell::Missing, Cell::Number);
        let attempt = self.attempt.as_deref();
        let telemetry = attempt.and_then(|attempt| attempt.telemetry.as_ref());
        match column {
            Column::Param(column) => {
                self.params.get(column).cloned().flatten().map_or(Cell::Missing, |value| Cell::Text(value.to_string()))
            }
            Column::Metric(column) => number(self.metric(column)),
            Column::Fact("id") => Cell::Text(self.id.to_string()),
            Column::Fact("job") => Cell::Text(self.id.job.to_string()),
            Column::Fact("point") => Cell::Number(self.id.point.unwrap_or(1).into()),
            Column::Fact("repeat") => number(self.repeat.map(f64::from)),
            Column::Fact("started_at") => text(attempt.and_then(|attempt| timestamp(attempt.started_at_ms)).as_deref()),
            Column::Fact("reused_from") => text(attempt.map(|attempt| &*attempt.reused_from)),
            Column::Fact("state") => Cell::Text(self.state.word()),
            Column::Fact("node") => text(attempt.map(|attempt| &*attempt.node)),
            Column::Fact("gpu_model") => text(attempt.map(|attempt| &*attempt.gpu_model)),
            Column::Fact("gpu_ids") => text(attempt.map(|attempt| joined(&attempt.gpu_ids, " ")).as_deref()),
            Column::Fact("driver") => text(telemetry.map(|telemetry| &*telemetry.driver)),
            Column::Fact("power_limit_w") => number(telemetry.and_then(|telemetry| telemetry.power_limit_w)),
            Column::Fact("peak_temperature_c") => number(telemetry.and_then(|telemetry| telemetry.peak_temperature_c)),
            Column::Fact("mean_clock_mhz") => number(telemetry.and_then(|telemetry| telemetry.mean_clock_mhz)),
            Column::Fact("git_commit") => text(telemetry.map(|telemetry| &*telemetry.git_commit)),
            Column::Fact("warnings") => text(Some(&self.warnings.join("; "))),
            Column::Fact(_) => text(Some(&self.reason)),
        }
    }
}

impl Cell {
    pub fn to_json(&self) -> Value {
        match self {
            Cell::Missing => Value::Null,
            Cell::Text(text) => text.as_str().into(),
            Cell::Number(number) => json_number(Some(*number)),
        }
    }

    /// A parameter that looks like a number is one.
    pub fn number(&self) -> Option<f64> {
        match self {
            Cell::Missing => None,
            Cell::Text(text) => text.parse().ok().filter(|number: &f64| number.is_finite()),
            Cell::Number(number) => Some(*number),
        }
    }

    /// As an expression sees it, to which `inf` is a number too.
    pub fn value(&self) -> berth_spec::Value {
        match self {
            Cell::Text(text) => berth_spec::Value::param(text),
            cell => berth_spec::Value::metric(cell.number()),
        }
    }
}

impl Results {
    pub async fn fetch(client: &Client, targets: &[Target]) -> Result<Results> {
        let mut results = Results::default();
        for (position, target) in targets.iter().enumerate() {
            if targets[..position]
                .iter()
                .any(|earlier| earlier == target || *earlier == Target { point: None, ..*target })
            {
                continue;
            }
            let job = client.job(target.job, true).await?;
            results.params.extend(job.param_names.iter().cloned());
            results.metrics.extend(job.metric_names.iter().cloned());
            client.points(*target, |point| results.add(&job, point)).await?;
            if results.jobs.iter().all(|known| known.id != job.id) {
                results.jobs.push(job);
            }
        }
        results.keep_units();
        Ok(results)
    }

    /// Makes null a job's metric that is in another unit than an earlier job's.
    fn keep_units(&mut self) {
        let mut units = Default::default();
        for (job, (name, unit)) in self.jobs.iter().flat_map(|job| job.metric_units.iter().map(|unit| (job.id, unit))) {
            let (Err(warning), Some(column)) = (check_unit(&mut units, name, unit), self.metrics.get_index_of(name))
            else {
                continue;
            };
            for row in self.rows.iter_mut().filter(|row| row.id.job == job && row.metric(column).is_some()) {
                row.metrics.set(column, None);
                row.warnings.push(self.texts.share(&warning));
            }
        }
    }

    fn add(&mut self, job: &v1::Job, mut point: v1::Point) {
        let id = Target { job: job.id, point: job.is_sweep.then_some(point.number) };
        let mut attempt = point.attempts.pop().filter(|attempt| attempt.state == point.state).map(Box::new);
        let take =
            |attempt: &mut v1::Attempt| (std::mem::take(&mut attempt.metrics), std::mem::take(&mut attempt.warnings));
        let (metrics, warnings) = attempt.as_deref_mut().map(take).unwrap_or_default();
        let mut params = Vec::with_capacity(point.params.len());
        for param in std::mem::take(&mut point.params) {
            let column = self.params.insert_full(param.name).0;
            params.resize(params.len().max(column + 1), None);
            params[column] = Some(self.texts.share(&param.value));
        }
        self.rows.push(Row {
            id,
            repeat: Some(point.repeat),
            state: point.state(),
            reason: point.reason.into(),
            params,
            metrics: metrics
                .into_iter()
                .map(|metric| (self.metrics.insert_full(metric.name).0, metric.value))
                .collect(),
            warnings: warnings.iter().map(|warning| self.texts.share(warning)).collect(),
            attempt,
        });
    }

    /// Parameters, then the jobs' own metrics, then Berth's.
    pub fn value_columns(&self) -> Vec<Column> {
        let mut metrics: Vec<usize> = (0..self.metrics.len()).collect();
        let is_berths = |name: &str| BUILT_IN_METRICS.contains(&name) || name == MEASURED_S;
        metrics.sort_by_key(|column| is_berths(&self.metrics[*column]));
        (0..self.params.len()).map(Column::Param).chain(metrics.into_iter().map(Column::Metric)).collect()
    }

    /// Unique: where a parameter or a metric has taken a name, what comes second gets a prefix.
    pub fn name(&self, column: Column) -> String {
        match column {
            Column::Param(column) => self.params[column].clone(),
            Column::Metric(column) if self.params.contains(&self.metrics[column]) => {
                format!("metric_{}", self.metrics[column])
            }
            Column::Metric(column) => self.metrics[column].clone(),
            Column::Fact(name) if self.params.contains(name) || self.metrics.contains(name) => format!("berth_{name}"),
            Column::Fact(name) => name.to_owned(),
        }
    }

    pub fn all_columns(&self) -> Vec<(String, Column)> {
        self.value_columns()
            .into_iter()
            .chain(FACTS.map(Column::Fact))
            .map(|column| (self.name(column), column))
            .collect()
    }
}
