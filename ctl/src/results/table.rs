//! Results in memory. Rows hold values by column, so that a million of them stay small.

use crate::client::Client;
use crate::output::{joined, json_number, timestamp};
use anyhow::Result;
use berth_proto::v1::{self, State, Target};
use berth_spec::{BUILT_IN_METRICS, MEASURED_S, check_unit};
use indexmap::IndexSet;
use serde_json::{Map, Value, json};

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
}

#[derive(Clone)]
pub struct Row {
    pub id: Target,
    /// Its round, from 1. A summary has none.
    pub repeat: Option<u32>,
    pub state: State,
    pub reason: Box<str>,
    pub params: Vec<Option<Box<str>>>,
    pub metrics: Vec<Option<f64>>,
    /// The attempt that the state comes from, without its metrics.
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

pub fn set<T: Clone>(values: &mut Vec<Option<T>>, column: usize, value: Option<T>) {
    if value.is_some() && values.len() <= column {
        values.resize(column + 1, None);
    }
    if let Some(slot) = values.get_mut(column) {
        *slot = value;
    }
}

impl Row {
    pub fn metric(&self, column: usize) -> Option<f64> {
        self.metrics.get(column).copied().flatten()
    }

    pub fn warnings(&self) -> &[String] {
        self.attempt.as_ref().map_or(&[], |attempt| &attempt.warnings)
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
                self.params.get(column).cloned().flatten().map_or(Cell::Missing, |value| Cell::Text(value.into()))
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
            Column::Fact("warnings") => text(Some(&self.warnings().join("; "))),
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
                set(&mut row.metrics, column, None);
                row.attempt.iter_mut().for_each(|attempt| attempt.warnings.push(warning.clone()));
            }
        }
    }

    fn add(&mut self, job: &v1::Job, mut point: v1::Point) {
        let id = Target { job: job.id, point: job.is_sweep.then_some(point.number) };
        let attempt = point.attempts.pop().filter(|attempt| attempt.state == point.state).map(Box::new);
        let mut row = Row {
            id,
            repeat: Some(point.repeat),
            state: point.state(),
            reason: point.reason.into(),
            params: Vec::new(),
            metrics: Vec::new(),
            attempt,
        };
        for param in point.params {
            set(&mut row.params, self.params.insert_full(param.name).0, Some(param.value.into()));
        }
        for metric in row.attempt.as_mut().map(|attempt| std::mem::take(&mut attempt.metrics)).unwrap_or_default() {
            set(&mut row.metrics, self.metrics.insert_full(metric.name).0, metric.value);
        }
        self.rows.push(row);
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

    /// `values` are the parameters and metrics to include.
    pub fn row_json(&self, row: &Row, values: &[Column]) -> Value {
        let (mut params, mut metrics) = (Map::new(), Map::new());
        for column in values {
            match (*column, row.cell(*column)) {
                (Column::Param(column), Cell::Text(value)) => params.insert(self.params[column].clone(), value.into()),
                (Column::Metric(column), cell) => metrics.insert(self.metrics[column].clone(), cell.to_json()),
                _ => None,
            };
        }
        let fact = |name| row.cell(Column::Fact(name)).to_json();
        json!({
            "id": fact("id"),
            "job": fact("job"),
            "point": fact("point"),
            "repeat": fact("repeat"),
            "started_at": fact("started_at"),
            "state": fact("state"),
            "reason": fact("reason"),
            "node": fact("node"),
            "gpu_model": fact("gpu_model"),
            "gpu_ids": row.attempt.as_ref().map_or(&[][..], |attempt| &attempt.gpu_ids),
            "warnings": row.warnings(),
            "params": params,
            "metrics": metrics,
            "driver": fact("driver"),
            "power_limit_w": fact("power_limit_w"),
            "peak_temperature_c": fact("peak_temperature_c"),
            "mean_clock_mhz": fact("mean_clock_mhz"),
            "git_commit": fact("git_commit"),
            "reused_from": fact("reused_from"),
        })
    }
}
