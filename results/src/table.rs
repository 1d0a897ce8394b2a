//! Results in memory. A row holds only the values that it has, and shares its texts with others.

use crate::fact::Fact;
use crate::numbers::Numbers;
use crate::numbers::json_number;
use berth_model::Warning;
use berth_model::text::{joined, timestamp};
use berth_proto::v1::{self, State, Target};
use berth_spec::{BUILT_IN_METRICS, MEASURED_S, check_unit};
use indexmap::IndexSet;
use serde_json::Value;
use std::borrow::Borrow;
use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

pub(crate) const STATISTICS: [&str; 3] = ["mean", "std", "count"];

/// Says whether a summary's column is a count. A count of 0 isn't stored, since each row may have metrics of its own.
fn is_a_count(column: usize) -> bool {
    column % STATISTICS.len() == 2
}

#[derive(Default)]
pub struct Results {
    pub jobs: Vec<v1::Job>,
    pub params: IndexSet<String>,
    pub metrics: IndexSet<String>,
    pub rows: Vec<Row>,
    /// Whether each row stands for all the repeats of one setting.
    pub is_summary: bool,
    /// Many rows have the same values and warnings, of which these hold one copy each.
    values: HashSet<Arc<str>>,
    pub(crate) warnings: HashSet<Arc<Warning>>,
}

pub(crate) fn share<T: ?Sized + Hash + Eq>(
    known: &mut HashSet<Arc<T>>,
    value: impl Borrow<T> + Into<Arc<T>>,
) -> Arc<T> {
    if let Some(shared) = known.get(value.borrow()) {
        return shared.clone();
    }
    let shared: Arc<T> = value.into();
    known.insert(shared.clone());
    shared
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
    pub warnings: Vec<Arc<Warning>>,
    /// The attempt that the state comes from, without its metrics and warnings.
    pub attempt: Option<Box<v1::Attempt>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Fact(Fact),
    Param(usize),
    Metric(usize),
}

#[derive(Clone)]
pub enum Cell {
    Missing,
    Text(String),
    Number(f64),
}

impl Row {
    pub fn metric(&self, column: usize) -> Option<f64> {
        let is_a_count = self.repeat.is_none() && is_a_count(column);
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
            Column::Fact(Fact::Id) => Cell::Text(self.id.to_string()),
            Column::Fact(Fact::Job) => Cell::Text(self.id.job.to_string()),
            Column::Fact(Fact::Point) => Cell::Number(self.id.point.unwrap_or(1).into()),
            Column::Fact(Fact::Repeat) => number(self.repeat.map(f64::from)),
            Column::Fact(Fact::StartedAt) => {
                text(attempt.and_then(|attempt| timestamp(attempt.started_at_ms)).as_deref())
            }
            Column::Fact(Fact::ReusedFrom) => text(attempt.map(|attempt| &*attempt.reused_from)),
            Column::Fact(Fact::State) => Cell::Text(self.state.word()),
            Column::Fact(Fact::Node) => text(attempt.map(|attempt| &*attempt.node)),
            Column::Fact(Fact::GpuModel) => text(attempt.map(|attempt| &*attempt.gpu_model)),
            Column::Fact(Fact::GpuIds) => text(attempt.map(|attempt| joined(&attempt.gpu_ids, " ")).as_deref()),
            Column::Fact(Fact::Driver) => text(telemetry.map(|telemetry| &*telemetry.driver)),
            Column::Fact(Fact::PowerLimitW) => number(telemetry.and_then(|telemetry| telemetry.power_limit_w)),
            Column::Fact(Fact::PeakTemperatureC) => {
                number(telemetry.and_then(|telemetry| telemetry.peak_temperature_c))
            }
            Column::Fact(Fact::MeanClockMhz) => number(telemetry.and_then(|telemetry| telemetry.mean_clock_mhz)),
            Column::Fact(Fact::GitCommit) => text(telemetry.map(|telemetry| &*telemetry.git_commit)),
            Column::Fact(Fact::Warnings) => text(Some(&joined(&self.warnings, "; "))),
            Column::Fact(Fact::Reason) => text(Some(&self.reason)),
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
    /// A job is added before its points, since it gives the order of the columns.
    pub fn add_job(&mut self, job: &v1::Job) {
        self.params.extend(job.param_names.iter().cloned());
        self.metrics.extend(job.metric_names.iter().cloned());
        if self.jobs.iter().all(|known| known.id != job.id) {
            self.jobs.push(job.clone());
        }
    }

    /// The copy has no jobs.
    pub(crate) fn copy_of_rows(&self) -> Results {
        Results {
            params: self.params.clone(),
            metrics: self.metrics.clone(),
            rows: self.rows.clone(),
            ..Results::default()
        }
    }

    /// Makes null a job's metric that is in another unit than an earlier job's.
    pub fn keep_units(&mut self) {
        let mut units = Default::default();
        for (job, (name, unit)) in self.jobs.iter().flat_map(|job| job.metric_units.iter().map(|unit| (job.id, unit))) {
            let (Err(warning), Some(column)) = (check_unit(&mut units, name, unit), self.metrics.get_index_of(name))
            else {
                continue;
            };
            for row in self.rows.iter_mut().filter(|row| row.id.job == job && row.metric(column).is_some()) {
                row.metrics.set(column, None);
                row.warnings
                    .push(share(&mut self.warnings, Warning::Metric { name: name.clone(), text: warning.clone() }));
            }
        }
    }

    pub fn add_point(&mut self, job: &v1::Job, mut point: v1::Point) {
        let id = Target { job: job.id, point: job.is_sweep.then_some(point.number) };
        let mut attempt = point.attempts.pop().filter(|attempt| attempt.state == point.state).map(Box::new);
        let mut metrics = Vec::new();
        let mut warnings = Vec::new();
        if let Some(attempt) = &mut attempt {
            metrics = std::mem::take(&mut attempt.metrics);
            warnings = attempt.typed_warnings();
            attempt.warnings = Vec::new();
            attempt.metrics_of_warnings = Default::default();
        }
        let mut params = Vec::with_capacity(point.params.len());
        for param in std::mem::take(&mut point.params) {
            let column = self.params.insert_full(param.name).0;
            params.resize(params.len().max(column + 1), None);
            params[column] = Some(share(&mut self.values, param.value));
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
            warnings: warnings.into_iter().map(|warning| share(&mut self.warnings, warning)).collect(),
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
            Column::Fact(fact) if self.params.contains(fact.name()) || self.metrics.contains(fact.name()) => {
                format!("berth_{}", fact.name())
            }
            Column::Fact(fact) => fact.name().to_owned(),
        }
    }

    pub fn all_columns(&self) -> Vec<(String, Column)> {
        self.value_columns()
            .into_iter()
            .chain(Fact::ALL.map(Column::Fact))
            .map(|column| (self.name(column), column))
            .collect()
    }
}
