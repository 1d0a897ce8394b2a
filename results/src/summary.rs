//! `--summary`: one row for all the repeats of a setting.

use crate::statistics::Sample;
use crate::table::{Column, Results, Row, STATISTICS};
use berth_model::Warning;
use berth_proto::v1::State;
use indexmap::{IndexMap, IndexSet};
use std::collections::BTreeMap;
use std::sync::Arc;

impl Row {
    /// What its repeats have in common.
    pub fn setting(&self) -> (u64, Vec<Option<Arc<str>>>) {
        (self.id.job, self.params.clone())
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed | State::TimedOut | State::Lost)
    }
}

impl Results {
    pub fn has_repeats(&self) -> bool {
        self.rows.iter().any(|row| row.repeat > Some(1))
    }

    /// The statistics are of the repeats that succeeded. The last two metrics count those, and the ones that failed.
    pub fn summarise(&mut self) {
        let as_metric = |column| if let Column::Metric(at) = column { Some(at) } else { None };
        let order: Vec<usize> = self.value_columns().into_iter().filter_map(as_metric).collect();
        let mut ranks = vec![0; order.len()];
        for (rank, column) in order.iter().enumerate() {
            ranks[*column] = rank;
        }
        let mut groups = IndexMap::<_, Vec<Row>>::new();
        for row in std::mem::take(&mut self.rows) {
            groups.entry(row.setting()).or_default().push(row);
        }
        for rows in groups.into_values() {
            let succeeded: Vec<&Row> = rows.iter().filter(|row| row.state == State::Succeeded).collect();
            let failed = rows.iter().filter(|row| row.has_failed()).count();
            let mut summary = Row { repeat: None, ..succeeded.first().copied().unwrap_or(&rows[0]).clone() };
            let mut values = BTreeMap::<usize, Vec<f64>>::new();
            for (column, value) in succeeded.iter().flat_map(|row| row.metrics.iter()) {
                values.entry(ranks[column]).or_default().push(value);
            }
            let first_of = |rank: usize| rank * STATISTICS.len();
            let statistics = values.iter().flat_map(|(rank, values)| (first_of(*rank)..).zip(statistics(values)));
            let counts = (first_of(order.len())..).zip([succeeded.len(), failed].map(|count| Some(count as f64)));
            summary.metrics = statistics.chain(counts).collect();
            for row in succeeded.iter().skip(1) {
                merge_facts(&mut summary, row);
            }
            if succeeded.len() > 1 {
                let distinct: IndexSet<&Arc<Warning>> = succeeded.iter().flat_map(|row| &row.warnings).collect();
                summary.warnings = distinct.into_iter().cloned().collect();
            }
            if failed > 0 && !succeeded.is_empty() {
                let warning = format!("{failed} of its {} repeats failed, and aren't in its means", rows.len());
                summary.warnings.push(Warning::Other(warning).into());
            }
            self.rows.push(summary);
        }
        let names = order
            .iter()
            .flat_map(|column| STATISTICS.map(|statistic| format!("{}_{statistic}", self.metrics[*column])));
        let is_taken = self.metrics.contains("failed") || self.params.contains("failed");
        let counts = ["count", if is_taken { "berth_failed" } else { "failed" }];
        self.metrics = names.chain(counts.map(str::to_owned)).collect();
        self.is_summary = true;
    }
}

/// The mean, the sample standard deviation, and the count.
fn statistics(values: &[f64]) -> [Option<f64>; 3] {
    let sample = Sample::of(values);
    [sample.map(|it| it.mean), sample.and_then(Sample::deviation), Some(values.len() as f64)]
}

/// A summary names every node and model behind it, and keeps other facts only where the repeats agree.
fn merge_facts(summary: &mut Row, row: &Row) {
    let (Some(all), Some(one)) = (&mut summary.attempt, &row.attempt) else { return };
    for (list, item) in
        [(&mut all.node, &one.node), (&mut all.gpu_model, &one.gpu_model), (&mut all.reused_from, &one.reused_from)]
    {
        if list.is_empty() {
            list.clone_from(item);
        } else if !item.is_empty() && !list.split(", ").any(|listed| listed == item) {
            *list = format!("{list}, {item}");
        }
    }
    if all.gpu_ids != one.gpu_ids {
        all.gpu_ids.clear();
    }
    if let Some((all, one)) = all.telemetry.as_mut().zip(one.telemetry.as_ref()) {
        all.power_limit_w = all.power_limit_w.filter(|limit| Some(*limit) == one.power_limit_w);
        all.mean_clock_mhz = all.mean_clock_mhz.filter(|clock| Some(*clock) == one.mean_clock_mhz);
        all.peak_temperature_c = all.peak_temperature_c.into_iter().chain(one.peak_temperature_c).reduce(f64::max);
        for (kept, other) in [(&mut all.driver, &one.driver), (&mut all.git_commit, &one.git_commit)] {
            if kept != other {
                kept.clear();
            }
        }
    }
}
