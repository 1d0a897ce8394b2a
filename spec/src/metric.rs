//! Where a job's metrics come from, and what `check` and `cutoff` make of them.

use crate::diagnostic::{Diagnostic, Result, Span};
use crate::expr::{Expr, Value};
use crate::field::Field;
use crate::node::{Entry, Kind};
use crate::params::Params;
use crate::spec::{Spec, expression};
use crate::template::Template;
use crate::vocabulary::{METRIC, names};
use indexmap::IndexMap;
use regex::bytes::{Regex, RegexBuilder};

pub const MAX_METRICS: usize = 256;
pub const BUILT_IN_METRICS: [&str; 4] = ["duration_s", "energy_j", "avg_power_w", "peak_memory_mib"];

/// A point's metrics in column order; `None` is a missing value.
pub type Metrics = IndexMap<String, Option<f64>>;

#[derive(Debug)]
pub struct Metric {
    pub name: String,
    pub source: MetricSource,
    pub(crate) name_span: Span,
}

#[derive(Debug)]
pub enum MetricSource {
    Regex(String),
    File { glob: Template, key: Template },
    Expr(Expr),
}

pub(crate) fn compile_regex(pattern: &str, span: Span) -> Result<Regex> {
    RegexBuilder::new(pattern).multi_line(true).size_limit(1 << 20).dfa_size_limit(1 << 20).build().map_err(|error| {
        let text = error.to_string();
        let cause = text.rsplit("error: ").next().unwrap_or(&text);
        Diagnostic::new(span, format!("this regex is wrong: {cause}"))
            .hint("put it in single quotes, and a `\\` before any bracket that is meant as text")
    })
}

pub fn compile_metric_regex(pattern: &str, span: Span) -> Result<Regex> {
    let regex = compile_regex(pattern, span)?;
    if regex.captures_len() < 2 {
        return Err(Diagnostic::new(span, "this regex has no group to take the number from")
            .hint(r"put the number in parentheses: 'Throughput: (\S+)'"));
    }
    Ok(regex)
}

impl Metric {
    pub(crate) fn parse_all(entries: &[Entry]) -> Result<Vec<Metric>> {
        if let Some(extra) = entries.get(MAX_METRICS) {
            return Err(Diagnostic::new(
                extra.key_span,
                format!("the job has more than the limit of {MAX_METRICS} metrics"),
            )
            .hint("keep the rest in a file in `$BERTH_OUTPUT_DIR`"));
        }
        entries.iter().map(Metric::parse).collect()
    }

    fn parse(Entry { key: name, key_span, value }: &Entry) -> Result<Metric> {
        let what = format!("the metric `{name}`");
        let source = if let Kind::Map(_) = value.kind {
            value.only_keys(&what, &names(&[METRIC]))?;
            match value.get("expr") {
                Some(expr) => {
                    value.only_keys(&format!("{what}, which has `expr`"), &["expr"])?;
                    MetricSource::Expr(expression("expr", expr)?)
                }
                None => MetricSource::File {
                    glob: Field::new("file", value.require(&what, "file")?)?.template,
                    key: Field::optional(value, "key")?.map_or_else(|| Template::literal(name), |key| key.template),
                },
            }
        } else {
            let pattern = value.text(&what)?;
            compile_metric_regex(pattern, value.span)?;
            MetricSource::Regex(pattern.to_owned())
        };
        Ok(Metric { name: name.clone(), source, name_span: *key_span })
    }
}

/// What an attempt's measurements mean for the sweep.
#[derive(Debug)]
pub struct Verdict {
    pub metrics: Metrics,
    pub warnings: Vec<String>,
    /// Why the point has failed although it exited with 0.
    pub failed_check: Option<String>,
    /// Why its series ends here.
    pub cutoff: Option<String>,
}

impl Spec {
    /// The columns that every row has: the job's own metrics, then Berth's.
    pub fn metric_names(&self) -> Vec<&str> {
        self.metrics.iter().map(|metric| metric.name.as_str()).chain(BUILT_IN_METRICS).collect()
    }

    /// Puts measurements in column order, and adds the metrics that are expressions.
    fn complete_metrics(&self, params: &Params, measured: &Metrics) -> (Metrics, Vec<String>) {
        let mut metrics: Metrics = self.metrics.iter().map(|metric| (metric.name.clone(), None)).collect();
        let (built_in, own): (Vec<_>, Vec<_>) =
            measured.iter().partition(|(name, _)| BUILT_IN_METRICS.contains(&name.as_str()));
        metrics.extend(own.into_iter().map(|(name, value)| (name.clone(), *value)));
        metrics.extend(BUILT_IN_METRICS.map(|name| (name.to_owned(), None)));
        metrics.extend(built_in.into_iter().map(|(name, value)| (name.clone(), *value)));
        let mut warnings = Vec::new();
        for metric in &self.metrics {
            let MetricSource::Expr(expr) = &metric.source else { continue };
            match expr.eval(&|name| lookup(params, &metrics, name)) {
                Ok(value) => metrics[&metric.name] = value.number(),
                Err(message) => warnings.push(format!("metric `{}`: {message}", metric.name)),
            }
        }
        (metrics, warnings)
    }

    pub fn judge(&self, params: &Params, measured: &Metrics, exited_well: bool) -> Verdict {
        let (metrics, mut warnings) = self.complete_metrics(params, measured);
        // Gives whether the expression holds, and the expression with the values that it saw.
        let mut test = |expr: &Expr, failed: Option<bool>| {
            let lookup = |name: &str| match failed {
                Some(failed) if name == "failed" => Value::from(failed),
                _ => lookup(params, &metrics, name),
            };
            let holds = expr.eval(&lookup).map_err(|message| warnings.push(format!("`{}`: {message}", expr.text)));
            let spell = |name: &&str| format!("{name} = {}", lookup(name).spelled().as_deref().unwrap_or("null"));
            let values = expr.names().iter().map(spell).collect::<Vec<_>>().join(", ");
            (holds.is_ok_and(|value| value.holds()), format!("`{}` with {values}", expr.text))
        };
        let check = self.check.as_ref().filter(|_| exited_well).map(|check| test(check, None));
        let failed_check = check.filter(|(holds, _)| !holds).map(|(_, shown)| format!("the check failed: {shown}"));
        let failed = !exited_well || failed_check.is_some();
        let cutoff = self.cutoff.as_ref().map(|cutoff| test(&cutoff.when, Some(failed)));
        let cutoff = cutoff.filter(|(holds, _)| *holds).map(|(_, shown)| shown);
        Verdict { metrics, warnings, failed_check, cutoff }
    }
}

fn lookup(params: &Params, metrics: &Metrics, name: &str) -> Value {
    params.get(name).map_or_else(|| Value::metric(metrics.get(name).copied().flatten()), Value::param)
}
