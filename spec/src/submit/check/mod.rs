//! What a new submit may not do, and what it is warned about. Stored jobs aren't held to this.

mod load;
mod search;
mod servers;
pub(crate) mod size;

use crate::job::command::Command;
use crate::job::plan::Plan;
use crate::job::search::WITHIN;
use crate::job::server::Ready;
use crate::job::spec::{Spec, check_keys};
use crate::job::variables::{is_set_by_berth, is_unfit_for_a_parameter};
use crate::metrics::metric::{MEASURED_S, MetricSource};
use crate::syntax::diagnostic::{Diagnostic, Result, Span, suggest};
use crate::syntax::expr::Expr;

use crate::syntax::json;
use crate::syntax::node::YamlNode;
use crate::syntax::regexes::Compiler;
use crate::syntax::template::is_name;

fn check_spelling(what: &str, name: &str, span: Span) -> Result<()> {
    if is_name(name) {
        return Ok(());
    }
    let fixed: String = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
    let example = if is_name(&fixed) && !name.starts_with('<') { format!(": `{fixed}`") } else { String::new() };
    Err(Diagnostic::new(span, format!("`{name}` can't be the name of {what}"))
        .hint(format!("use letters, digits and `_`, with no digit first{example}")))
}

impl Spec {
    fn check_names(&self) -> Result<()> {
        let swept = self.swept.iter().map(|(name, span)| (&**name, *span, None));
        let mut params = Vec::new();
        for (name, span, expr) in swept.chain(self.derive.iter().map(|(name, span, expr)| (&**name, *span, Some(expr))))
        {
            check_spelling("a parameter", name, span)?;
            if is_unfit_for_a_parameter(name) || self.secrets.iter().any(|secret| secret == name) {
                return Err(Diagnostic::new(
                    span,
                    format!("a parameter is a variable, so this would overwrite `{name}`"),
                )
                .hint(format!("rename it, say to `my_{}`", name.to_lowercase())));
            }
            if params.contains(&name) || self.built_in_metrics().contains(&name) {
                return Err(Diagnostic::new(span, format!("the name `{name}` is taken")).hint("rename this one"));
            }
            expr.iter().try_for_each(|expr| expr.check_names(&params))?;
            params.push(name);
        }
        self.filter.iter().try_for_each(|filter| filter.check_names(&params))?;
        for (span, entry) in self.env.iter().chain(self.servers.iter().flat_map(|server| &server.env)) {
            let name = entry.name.as_str();
            check_spelling("a variable", name, *span)?;
            if params.contains(&name) || self.secrets.contains(&entry.name) {
                return Err(Diagnostic::new(*span, format!("`{name}` is already a parameter or a secret"))
                    .hint("remove it from `env`"));
            }
        }
        self.secrets.iter().try_for_each(|name| check_spelling("a secret", name, self.span_of("secrets")))?;
        self.check_references(&params)?;
        self.check_metrics(&params)
    }

    fn check_references(&self, params: &[&str]) -> Result<()> {
        let among = |known: &[&str], name: &str, span: Span| {
            if known.contains(&name) {
                Ok(())
            } else {
                Err(Diagnostic::new(span, format!("`{name}` isn't a parameter of the sweep"))
                    .focus(name)
                    .hint("add it to `sweep`")
                    .suggesting(name, known.iter().copied()))
            }
        };
        self.cutoff.iter().try_for_each(|cutoff| among(&params[..self.swept.len()], &cutoff.axis, cutoff.axis_span))?;
        self.search.iter().try_for_each(|search| among(&params[..self.swept.len()], &search.axis, search.axis_span))?;
        self.warmup
            .iter()
            .flat_map(|warmup| &warmup.with)
            .try_for_each(|(name, span, _)| among(params, name, *span))?;
        for (per, span) in self.servers.iter().flat_map(|server| &server.per) {
            per.iter().try_for_each(|name| among(params, name, *span))?;
        }
        match ["warmup", "check", "cutoff", "search", "measure", "slurm"]
            .iter()
            .find(|field| self.spans.iter().any(|(name, _)| name == *field))
        {
            Some(field) if self.is_service() => {
                Err(Diagnostic::new(self.span_of(field), format!("a service has no `{field}`"))
                    .hint("add a top-level `run` or `load`"))
            }
            _ => Ok(()),
        }
    }

    fn check_regexes(&self) -> Result<()> {
        let mut compiler = Compiler::new(self.metrics.len());
        self.metrics.iter().try_for_each(|metric| metric.check_regex(&mut compiler))?;
        self.measure.iter().try_for_each(|measure| measure.check(&mut compiler))?;
        for server in &self.servers {
            if let Some(Ready::Regex(pattern)) = &server.ready {
                compiler.compile(pattern, server.ready_span)?;
            }
        }
        Ok(())
    }

    fn check_metrics(&self, params: &[&str]) -> Result<()> {
        let mut known = [params, &self.built_in_metrics()].concat();
        for metric in &self.metrics {
            metric.check_name()?;
            if known.contains(&metric.name.as_str()) {
                return Err(Diagnostic::new(metric.name_span, format!("the name `{}` is taken", metric.name))
                    .hint("a parameter or one of Berth's own metrics has it: rename this one"));
            }
        }
        // It is worked out last.
        known.retain(|name| self.search.is_none() || *name != WITHIN);
        let measured = self.metrics.iter().filter(|metric| !matches!(metric.source, MetricSource::Expr(_)));
        known.extend(measured.map(|metric| metric.name.as_str()));
        // What a job puts in its `metrics.json` can't be known yet.
        let writes_metrics = self.run.iter().flat_map(Command::words).any(|word| word.contains("metrics.json"));
        let check = |expr: &Expr, known: &[&str]| {
            let Err(error) = expr.check_names(known) else { return Ok(()) };
            let name = expr.names().into_iter().find(|name| !known.contains(name)).unwrap_or_default();
            match suggest(name, known.iter().copied()) {
                _ if name == MEASURED_S && !writes_metrics => Err(error.hint("add `measure`, or use `duration_s`")),
                _ if writes_metrics && self.metrics.iter().all(|metric| metric.name != name) => Ok(()),
                Some(_) => Err(error),
                None => Err(error.hint(format!(
                    "declare it earlier under `metrics`; if the job writes it, as `{name}: {{file: metrics.json}}`"
                ))),
            }
        };
        for metric in &self.metrics {
            if let MetricSource::Expr(expr) = &metric.source {
                check(expr, &known)?;
                known.push(&metric.name);
            }
        }
        self.check.iter().try_for_each(|expr| check(expr, &known))?;

        self.search.iter().flat_map(|search| search.expressions()).try_for_each(|expr| check(expr, &known))?;
        known.push("failed");
        self.cutoff.iter().try_for_each(|cutoff| check(&cutoff.when, &known))
    }
}

impl Plan {
    /// Reads what `Submission::json` or any other client wrote, and refuses what a new job may not do.
    pub fn from_submitted_json(json: &str) -> Result<Plan> {
        if json.len() > size::MAX_JOB_BYTES {
            return Err(size::job_too_large(Span::default()));
        }
        Plan::checked(&json::parse(json, size::MAX_NODES)?).map(|(plan, _)| plan)
    }

    /// Also gives the warnings. Each limit is checked before the work that it bounds.
    pub(crate) fn checked(root: &YamlNode) -> Result<(Plan, Vec<Diagnostic>)> {
        check_keys(root)?;
        size::check_fields(root)?;
        let spec = Spec::parse(root)?;
        spec.check_counts()?;
        // A wrong name is the better explanation of whatever planning would trip over.
        spec.check_servers()?;
        spec.check_load()?;
        spec.check_names()?;
        spec.check_expansion()?;
        spec.check_regexes()?;
        let plan = Plan::new(spec)?;
        let warnings = plan.check()?;
        Ok((plan, warnings))
    }

    fn check(&self) -> Result<Vec<Diagnostic>> {
        let mut warnings = self.spec.unused_parameters();
        warnings.extend(self.check_load()?.into_iter().chain(self.check_search()?));
        warnings.extend(self.check_per()?.into_iter().chain(self.spec.variable_without_a_shell()));
        warnings.extend(self.check_each_server()?.into_iter().chain(self.cutoff_without_series()));
        warnings.extend(self.spec.axes_written_as_one_value());
        warnings.extend(self.spec.variables_in_values());
        warnings.extend(self.spec.braces_in_a_pattern());
        if self.spec.run.as_ref().is_some_and(Command::ends_in_the_background) {
            let message = "`run` ends with `&`, so it exits at once, and what it has started is stopped";
            warnings.push(Diagnostic::new(self.spec.span_of("run"), message).hint("remove the `&`, or add `wait`"));
        }
        for (span, entry) in self.spec.env.iter().filter(|(_, entry)| is_set_by_berth(&entry.name)) {
            let warning = Diagnostic::new(*span, format!("Berth sets `{}` itself, so this has no effect", entry.name));
            warnings.push(warning.hint("remove it; `gpus` and `gpu_ids` choose the GPUs"));
        }
        Ok(warnings)
    }

    fn cutoff_without_series(&self) -> Option<Diagnostic> {
        let cutoff = self.spec.cutoff.as_ref()?;

        (self.total() > self.spec.repeat && self.cutoff()?.is_empty()).then(|| {
            let message = format!("`cutoff` has no effect, since no two points differ only in `{}`", cutoff.axis);
            Diagnostic::new(cutoff.axis_span, message).hint("compute what goes with it under `derive`")
        })
    }
}
