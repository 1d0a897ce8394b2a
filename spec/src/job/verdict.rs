//! What a job's expressions, its `check` and its `cutoff` make of a run's metrics.

use crate::job::search::WITHIN;
use crate::job::server::Server;
use crate::job::spec::Spec;
use crate::load;
use crate::metrics::metric::{BUILT_IN_METRICS, MEASURED_S, MetricSource, Metrics};
use crate::syntax::diagnostic::suggest;
use crate::syntax::expr::{Expr, Value};
use crate::syntax::params::Params;
use berth_model::Warning;
use berth_model::text::shortened;
use berth_search::Finding;

/// How much of an expression, or of the values that it saw, a warning or a reason quotes.
const QUOTED_BYTES: usize = 400;

/// What an attempt's measurements mean for the sweep.
#[derive(Debug)]
pub struct Verdict {
    pub metrics: Metrics,
    pub warnings: Vec<Warning>,
    /// Why the point has failed although it exited with 0.
    pub failed_check: Option<String>,
    /// Why its series ends here.
    pub cutoff: Option<String>,
}

impl Spec {
    pub(crate) fn built_in_metrics(&self) -> Vec<&str> {
        let mut names = BUILT_IN_METRICS.to_vec();
        names.extend(self.servers.iter().filter_map(Server::energy_metric));
        if self.measure.is_some() || self.load.is_some() {
            names.insert(1, MEASURED_S);
        }
        if self.load.is_some() {
            names.splice(..0, load::METRICS.into_iter().chain([load::J_PER_TOKEN]));
        }
        if self.search.is_some() {
            names.insert(0, WITHIN);
        }
        names
    }

    /// Gives the expressions by which a run is judged.
    pub fn conditions(&self) -> impl Iterator<Item = &Expr> {
        let search = self.search.iter().flat_map(|search| search.expressions());
        self.check.as_deref().into_iter().chain(self.cutoff.as_ref().map(|cutoff| &cutoff.when)).chain(search)
    }

    /// Gives what the metrics of a run that has succeeded tell a search.
    pub fn finding(&self, params: &Params, metrics: &Metrics) -> Option<Finding> {
        Some(self.search.as_ref()?.finding(&|name| lookup(params, metrics, name)))
    }

    pub fn reads_files(&self) -> bool {
        self.metrics.iter().any(|metric| matches!(metric.source, MetricSource::File { .. }))
    }

    /// The columns that every row has: the job's own metrics, then Berth's.
    pub fn metric_names(&self) -> Vec<&str> {
        self.metrics.iter().map(|metric| metric.name.as_str()).chain(self.built_in_metrics()).collect()
    }

    /// Puts measurements in column order, and adds the metrics that are expressions.
    fn complete_metrics(&self, params: &Params, measured: &Metrics) -> (Metrics, Vec<Warning>) {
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
                Err(message) => warnings.push(Warning::of_metric(&metric.name, &quoted(&message))),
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
        for expr in computed.chain(self.conditions()) {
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
        let (mut metrics, mut warnings) = self.complete_metrics(params, measured);
        if exited_well {
            warnings.extend(self.unknown_names(&metrics).into_iter().map(Warning::Other));
        }
        // Gives whether the expression holds, and the expression with the values that it saw.
        let mut test = |expr: &Expr, failed: Option<bool>| {
            let lookup = |name: &str| match failed {
                Some(failed) if name == "failed" => Value::from(failed),
                _ => lookup(params, &metrics, name),
            };
            let text = quoted(&expr.text);
            let holds =
                expr.eval(&lookup).map_err(|message| warnings.push(format!("`{text}`: {}", quoted(&message)).into()));
            let spell = |name: &&str| format!("{name} = {}", lookup(name).spelled().as_deref().unwrap_or("null"));
            let values = expr.names().iter().map(spell).collect::<Vec<_>>().join(", ");
            (holds.is_ok_and(|value| value.holds()), format!("`{text}` with {}", quoted(&values)))
        };
        let check = self.check.as_ref().filter(|_| exited_well).map(|check| test(check, None));
        let failed_check = check.filter(|(holds, _)| !holds).map(|(_, shown)| format!("the check failed: {shown}"));
        let failed = !exited_well || failed_check.is_some();
        let cutoff = self.cutoff.as_ref().map(|cutoff| test(&cutoff.when, Some(failed)));
        let cutoff = cutoff.filter(|(holds, _)| *holds).map(|(_, shown)| shown);
        if let Some((search, finding)) = self.search.as_ref().zip(self.finding(params, &metrics)) {
            let is_null = |name: &&str| lookup(params, &metrics, name).spelled().is_none();
            if let Some(name) = search.expressions().flat_map(Expr::names).find(is_null).filter(|_| !failed) {
                warnings.push(format!("`{}` has no value here, and the search needs it", quoted(name)).into());
            }
            metrics.insert(WITHIN.to_owned(), Some(u8::from(finding.is_within && !failed).into()));
        }
        Verdict { metrics, warnings, failed_check, cutoff }
    }
}

fn quoted(text: &str) -> String {
    shortened(text, QUOTED_BYTES)
}

fn lookup(params: &Params, metrics: &Metrics, name: &str) -> Value {
    params.get(name).map_or_else(|| Value::metric(metrics.get(name).copied().flatten()), Value::param)
}
