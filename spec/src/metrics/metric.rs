//! Where a job's metrics come from.

use crate::syntax::fields::{METRIC, names};

use crate::metrics::metric_regex::MetricRegex;
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::expr::Expr;
use crate::syntax::field::Field;
use crate::syntax::node::{Entry, Kind, YamlNode};

use crate::syntax::regexes::Compiler;
use crate::syntax::template::Template;
use crate::syntax::yaml::flag_value;

use indexmap::IndexMap;

pub const MAX_METRICS: usize = 256;
pub const MAX_NAME_BYTES: usize = 128;
pub const BUILT_IN_METRICS: [&str; 4] = ["duration_s", "energy_j", "avg_power_w", "peak_memory_mib"];
/// Berth's own only in a job with `measure`.
pub const MEASURED_S: &str = "measured_s";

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

pub(crate) fn expression(name: &str, node: &YamlNode) -> Result<Expr> {
    Expr::parse(node.text(&format!("`{name}`"))?, node.span)
}
