//! Where a job's metrics come from, and what `check` and `cutoff` make of them.

use crate::job::fields::{METRIC, names};
use crate::job::spec::{Spec, expression};
use crate::metrics::metric_regex::MetricRegex;
use crate::syntax::diagnostic::{Diagnostic, Result, Span, suggest};
use crate::syntax::expr::{Expr, Value};
use crate::syntax::field::Field;
use crate::syntax::node::{Entry, Kind, YamlNode};
use crate::syntax::params::Params;
use crate::syntax::regexes::Compiler;
use crate::syntax::template::Template;
use crate::syntax::units::shortened;
use crate::syntax::yaml;
use indexmap::IndexMap;

pub const MAX_METRICS: usize = 256;
pub const MAX_NAME_BYTES: usize = 128;
pub const BUILT_IN_METRICS: [&str; 4] = ["duration_s", "energy_j", "avg_power_w", "peak_memory_mib"];
/// Berth's own only in a job with `measure`.
pub const MEASURED_S: &str = "measured_s";

/// How much of an expression, or of the values that it saw, a warning or a reason quotes.
const QUOTED_BYTES: usize = 400;

/// A point's metrics in column order; `None` is a missing value.
pub type Metrics = IndexMap<String, Option<f64>>;

#[derive(Debug)]
pub struct Metric {
    pub name: String,
    pub source: MetricSource,
    pub(crate) name_span: Span,
    source_span: Span,
}

#[derive(Debug)]
pub enum MetricSource {
    Regex(String),
    File { glob: Template, key: Template },
    Expr(Expr),
}

/// No regex starts with `{`.
pub(crate) fn flag_value(text: &str, span: Span) -> Result<YamlNode> {
    if text.starts_with('{') { yaml::parse(text, span) } else { Ok(YamlNode::text_at(span, text)) }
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

    /// One from a flag: `NAME=REGEX`, or `NAME={file: GLOB, key: PATH}`.
    pub fn from_flag(name: &str, text: &str, span: Span) -> Result<Metric> {
        let metric = Metric::parse(&Entry { key: name.to_owned(), key_span: span, value: flag_value(text, span)? })?;
        metric.check_name()?;
        metric.check_regex(&mut Compiler::new(1))?;
        Ok(metric)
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
            MetricSource::Regex(value.text(&what)?.to_owned())
        };
        Ok(Metric { name: name.clone(), source, name_span: *key_span, source_span: value.span })
    }

    /// Its name and its pattern, if it is a regex.
    pub fn regex(&self) -> Option<(&str, &str)> {
        if let MetricSource::Regex(pattern) = &self.source { Some((&self.name, pattern)) } else { None }
    }

    pub(crate) fn check_name(&self) -> Result<()> {
        if self.name.trim().is_empty() || self.name.len() > MAX_NAME_BYTES || self.name.contains(char::is_control) {
            return Err(Diagnostic::new(self.name_span, "this can't be the name of a metric")
                .hint(format!("give it 1 to {MAX_NAME_BYTES} bytes, on one line")));
        }
        Ok(())
    }

    pub(crate) fn check_regex<'a>(&'a self, compiler: &mut Compiler<'a>) -> Result<()> {
        let MetricSource::Regex(pattern) = &self.source else { return Ok(()) };
        MetricRegex::new(&self.name, compiler.compile(pattern, self.source_span)?).check_groups(self.source_span)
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
    pub(crate) fn built_in_metrics(&self) -> Vec<&'static str> {
        let mut names = BUILT_IN_METRICS.to_vec();
        if self.measure.is_some() {
            names.insert(1, MEASURED_S);
        }
        names
    }

    pub fn reads_files(&self) -> bool {
        self.metrics.iter().any(|metric| matches!(metric.source, MetricSource::File { .. }))
    }

    /// The columns that every row has: the job's own metrics, then Berth's.
    pub fn metric_names(&self) -> Vec<&str> {
        self.metrics.iter().map(|metric| metric.name.as_str()).chain(self.built_in_metrics()).collect()
    }

    /// Puts measurements in column order, and adds the metrics that are expressions.
    fn complete_metrics(&self, params: &Params, measured: &Metrics) -> (Metrics, Vec<String>) {
        let mut metrics: Metrics = self.metrics.iter().map(|metric| (metric.name.clone(), None)).collect();
        let berths = self.built_in_metrics();
        let (built_in, own): (Vec<_>, Vec<_>) = measured.iter().partition(|(name, _)| berths.contains(&name.as_str()));
        metrics.extend(own.into_iter().map(|(name, value)| (name.clone(), *value)));
        metrics.extend(berths.into_iter().map(|name| (name.to_owned(), None)));
        metrics.extend(built_in.into_iter().map(|(name, value)| (name.clone(), *value)));
        let mut warnings = Vec::new();
        for metric in &self.metrics {
            let MetricSource::Expr(expr) = &metric.source else { continue };
            match expr.eval(&|name| lookup(params, &metrics, name)) {
                Ok(value) => metrics[&metric.name] = value.number().filter(|number| number.is_finite()),
                Err(message) => warnings.push(format!("metric `{}`: {}", metric.name, quoted(&message))),
            }
        }
        (metrics, warnings)
    }

    /// Warns of the names that were left for `metrics.json` to give, and that it hasn't.
    fn unknown_names(&self, metrics: &Metrics) -> Vec<String> {
        let params = self.param_names();
        let computed = self.metrics.iter().filter_map(|metric| match &metric.source {
            MetricSource::Expr(expr) => Some(expr),
            _ => None,
        });
        let mut warnings = Vec::new();
        for expr in computed.chain(self.check.as_deref()).chain(self.cutoff.as_ref().map(|cutoff| &cutoff.when)) {
            let is_known = |name: &&str| *name == "failed" || params.contains(name) || metrics.contains_key(*name);
            if let Some(name) = expr.names().into_iter().find(|name| !is_known(name)) {
                let near = suggest(name, metrics.keys().map(String::as_str));
                let hint = near.map(|near| format!("; did you mean `{near}`?")).unwrap_or_default();
                warnings.push(format!("`{}`: the run gave no metric `{}`{hint}", quoted(&expr.text), quoted(name)));
            }
        }
        warnings
    }

    pub fn judge(&self, params: &Params, measured: &Metrics, exited_well: bool) -> Verdict {
        let (metrics, mut warnings) = self.complete_metrics(params, measured);
        if exited_well {
            warnings.extend(self.unknown_names(&metrics));
        }
        // Gives whether the expression holds, and the expression with the values that it saw.
        let mut test = |expr: &Expr, failed: Option<bool>| {
            let lookup = |name: &str| match failed {
                Some(failed) if name == "failed" => Value::from(failed),
                _ => lookup(params, &metrics, name),
            };
            let text = quoted(&expr.text);
            let holds = expr.eval(&lookup).map_err(|message| warnings.push(format!("`{text}`: {}", quoted(&message))));
            let spell = |name: &&str| format!("{name} = {}", lookup(name).spelled().as_deref().unwrap_or("null"));
            let values = expr.names().iter().map(spell).collect::<Vec<_>>().join(", ");
            (holds.is_ok_and(|value| value.holds()), format!("`{text}` with {}", quoted(&values)))
        };
        let check = self.check.as_ref().filter(|_| exited_well).map(|check| test(check, None));
        let failed_check = check.filter(|(holds, _)| !holds).map(|(_, shown)| format!("the check failed: {shown}"));
        let failed = !exited_well || failed_check.is_some();
        let cutoff = self.cutoff.as_ref().map(|cutoff| test(&cutoff.when, Some(failed)));
        let cutoff = cutoff.filter(|(holds, _)| *holds).map(|(_, shown)| shown);
        Verdict { metrics, warnings, failed_check, cutoff }
    }
}

fn quoted(text: &str) -> String {
    shortened(text, QUOTED_BYTES)
}

fn lookup(params: &Params, metrics: &Metrics, name: &str) -> Value {
    params.get(name).map_or_else(|| Value::metric(metrics.get(name).copied().flatten()), Value::param)
}
