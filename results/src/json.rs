//! Rows as JSON, which is written as it is made.

use crate::fact::Fact;
use crate::numbers::json_number;
use crate::table::{Cell, Column, Results, Row};
use berth_proto::v1;
use indexmap::IndexSet;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::Arc;

/// With more metrics than this, the points have their own, and nulls for all the others' would swamp the values.
const MAX_METRICS_WITH_NULLS: usize = 1000;

struct Shown {
    params: Vec<usize>,
    metrics: Vec<usize>,
    /// Where each of those metrics stands, if a row lists only the ones that it has.
    ranks: Option<HashMap<usize, usize>>,
}

struct JsonRow<'a> {
    results: &'a Results,
    shown: Arc<Shown>,
    row: &'a Row,
}

struct Object<'a>(Vec<(&'a str, Value)>);

/// Gives each node of the attempt, if there is one, with its rank and its GPUs.
pub fn json_members(attempt: Option<&v1::Attempt>) -> Value {
    let nodes = attempt.map(v1::Attempt::gpus_by_node).unwrap_or_default().into_iter().enumerate();
    nodes.map(|(rank, (node, gpu_ids))| json!({"rank": rank, "node": node, "gpu_ids": gpu_ids})).collect()
}

impl Results {
    /// The parameters and metrics among `columns` are included, and all facts.
    pub fn json_rows(&self, columns: &[Column], with_nulls: bool) -> impl Iterator<Item = impl Serialize> {
        let mut params = IndexSet::new();
        let mut metrics = IndexSet::new();
        for column in columns {
            match *column {
                Column::Param(at) => params.insert(at),
                Column::Metric(at) => metrics.insert(at),
                Column::Fact(_) => false,
            };
        }
        let is_sparse = !with_nulls || metrics.len() > MAX_METRICS_WITH_NULLS;
        let ranks = is_sparse.then(|| metrics.iter().copied().zip(0..).collect());
        let shown = Arc::new(Shown { params: Vec::from_iter(params), metrics: Vec::from_iter(metrics), ranks });
        self.rows.iter().map(move |row| JsonRow { results: self, shown: shown.clone(), row })
    }
}

impl JsonRow<'_> {
    fn params(&self) -> Object<'_> {
        let param = |at: &usize| match self.row.cell(Column::Param(*at)) {
            Cell::Text(value) => Some((self.results.params[*at].as_str(), value.into())),
            _ => None,
        };
        Object(self.shown.params.iter().filter_map(param).collect())
    }

    fn metrics(&self) -> Object<'_> {
        let metric = |at: usize| (self.results.metrics[at].as_str(), json_number(self.row.metric(at)));
        let Some(ranks) = &self.shown.ranks else {
            return Object(self.shown.metrics.iter().copied().map(metric).collect());
        };
        let mut own = Vec::from_iter(self.row.metrics.iter().filter_map(|(at, _)| Some((*ranks.get(&at)?, at))));
        own.sort_unstable();
        Object(own.into_iter().map(|(_, at)| metric(at)).collect())
    }
}

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl Serialize for JsonRow<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let row = self.row;
        let mut map = out.serialize_map(None)?;
        let value_of = |fact| row.cell(Column::Fact(fact)).to_json();
        for fact in [
            Fact::Id,
            Fact::Job,
            Fact::Point,
            Fact::Repeat,
            Fact::StartedAt,
            Fact::State,
            Fact::Reason,
            Fact::Node,
            Fact::GpuModel,
        ] {
            map.serialize_entry(fact.name(), &value_of(fact))?;
        }
        map.serialize_entry("gpu_ids", row.attempt.as_ref().map_or(&[][..], |attempt| &attempt.gpu_ids))?;
        map.serialize_entry("members", &json_members(row.attempt.as_deref()))?;
        map.serialize_entry("warnings", &Vec::from_iter(row.warnings.iter().map(|warning| warning.text())))?;
        map.serialize_entry("params", &self.params())?;
        map.serialize_entry("metrics", &self.metrics())?;
        for fact in [
            Fact::Driver,
            Fact::PowerLimitW,
            Fact::PeakTemperatureC,
            Fact::MeanClockMhz,
            Fact::GitCommit,
            Fact::ReusedFrom,
        ] {
            map.serialize_entry(fact.name(), &value_of(fact))?;
        }
        map.end()
    }
}
