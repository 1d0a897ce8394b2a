//! Metrics that are added or replaced after the runs.

use crate::error::{BadQuery, Result};
use crate::table::{Column, Results, Row, share};
use berth_model::Warning;
use berth_proto::v1;
use berth_spec::{Expr, Metric, MetricSource, Sources, Span, Value};

impl Results {
    /// Sets a row's metric to a value, or to null with a warning. What was said of its old value no longer holds.
    pub fn replace_metric(&mut self, row: usize, name: String, found: std::result::Result<f64, String>) {
        let row = &mut self.rows[row];
        row.warnings.retain(|warning| warning.metric() != Some(&name));
        row.metrics.set(self.metrics.insert_full(name.clone()).0, found.as_ref().ok().copied());
        if let Err(text) = found {
            row.warnings.push(share(&mut self.warnings, Warning::Metric { name, text }));
        }
    }

    /// Computes the new expressions, and the job's own that rest on new metrics, so that no row contradicts itself.
    pub fn compute_again(&mut self, metrics: &[Metric]) -> Result<()> {
        let names = Vec::from_iter(self.params.iter().chain(&self.metrics).cloned());
        let names = Vec::from_iter(names.iter().map(String::as_str));
        let mut new = Vec::new();
        for metric in metrics {
            let MetricSource::Expr(Expr { text, .. }) = &metric.source else { continue };
            let mut sources = Sources::default();
            let span = sources.add("--metric", text);
            new.push((
                metric.name.clone(),
                Expr::parse_among(text, span, &names).map_err(|error| BadQuery::in_expression(&sources, &error))?,
            ));
        }
        for job in std::mem::take(&mut self.jobs) {
            let mut changed = Vec::from_iter(metrics.iter().map(|metric| metric.name.clone()));
            let mut stale = Vec::new();
            for v1::Pair { name, value } in &job.metric_expressions {
                let expr = Expr::parse_among(value, Span::default(), &names)
                    .or_else(|_| Expr::parse(value, Span::default()))
                    .map_err(|error| BadQuery::Expression(format!("error: {error}")))?;
                if !changed.contains(name) && expr.names().iter().any(|input| changed.iter().any(|name| name == input))
                {
                    changed.push(name.clone());
                    stale.push((name.clone(), expr));
                }
            }
            let mut waiting = Vec::from_iter(new.iter().chain(&stale));
            while !waiting.is_empty() {
                let is_awaited = |input: &&str| waiting.iter().any(|(name, _)| name == input);
                let is_ready = |(name, expr): &&(String, Expr)| {
                    !expr.names().iter().filter(|input| **input != name).any(is_awaited)
                };
                let (name, expr) = waiting.remove(waiting.iter().position(is_ready).unwrap_or(0));
                self.compute(job.id, name, expr);
            }
            self.jobs.push(job);
        }
        Ok(())
    }

    fn compute(&mut self, job: u64, name: &str, expr: &Expr) {
        let column = self.metrics.insert_full(name.to_owned()).0;
        let has_run = |row: &&mut Row| row.id.job == job && row.attempt.is_some() && row.state.has_ended();
        for row in self.rows.iter_mut().filter(has_run) {
            let lookup = |name: &str| {
                let param =
                    self.params.get_index_of(name).filter(|at| row.params.get(*at).is_some_and(Option::is_some));
                let column = param.map(Column::Param).or(self.metrics.get_index_of(name).map(Column::Metric));
                column.map_or(Value::metric(None), |column| row.cell(column).value())
            };
            let value = expr.eval(&lookup).ok().and_then(|value| value.number()).filter(|number| number.is_finite());
            row.metrics.set(column, value);
        }
    }
}
