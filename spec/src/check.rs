//! What a new submit may not do, and what it is warned about. Stored jobs aren't held to this.

use crate::command::Command;
use crate::diagnostic::{Diagnostic, Result, Span, suggest};
use crate::expr::Expr;
use crate::metric::{BUILT_IN_METRICS, MetricSource};
use crate::plan::Plan;
use crate::server::Ready;
use crate::spec::Spec;
use crate::template::is_name;
use crate::variables::{is_set_by_berth, is_unfit_for_a_parameter};
use std::collections::{BTreeSet, HashMap};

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
    pub(crate) fn check_names(&self) -> Result<()> {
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
            if params.contains(&name) || BUILT_IN_METRICS.contains(&name) {
                return Err(Diagnostic::new(span, format!("the name `{name}` is taken")).hint("rename this one"));
            }
            expr.iter().try_for_each(|expr| expr.check_names(&params))?;
            params.push(name);
        }
        self.filter.iter().try_for_each(|filter| filter.check_names(&params))?;
        for (span, entry) in &self.env {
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
        let among = |known: &[&str], name: &str, span: Span| match known.contains(&name) {
            true => Ok(()),
            false => Err(Diagnostic::new(span, format!("`{name}` isn't a parameter of the sweep"))
                .focus(name)
                .hint("add it to `sweep`")
                .suggesting(name, known.iter().copied())),
        };
        self.cutoff.iter().try_for_each(|cutoff| among(&params[..self.swept.len()], &cutoff.axis, cutoff.axis_span))?;
        self.warmup
            .iter()
            .flat_map(|warmup| &warmup.with)
            .try_for_each(|(name, span, _)| among(params, name, *span))?;
        if let Some((per, span)) = self.server.as_ref().and_then(|server| server.per.as_ref()) {
            per.iter().try_for_each(|name| among(params, name, *span))?;
        }
        if let Some(Ready::Url(url)) = self.server.as_ref().and_then(|server| server.ready.as_ref())
            && url.to_string().starts_with("https:")
        {
            return Err(Diagnostic::new(self.span_of("server"), "`ready` can't probe an https URL")
                .focus("https:")
                .hint("use `http://`, or a regex on the server's log"));
        }
        if let Some(Ready::Regex(pattern)) = self.server.as_ref().and_then(|server| server.ready.as_ref())
            && (pattern.contains("$BERTH_") || pattern.contains("${BERTH_"))
        {
            return Err(Diagnostic::new(
                self.span_of("server"),
                "`ready` is taken as a regex here, in which variables aren't expanded",
            )
            .hint("a URL starts with `http://`"));
        }
        match ["warmup", "check", "cutoff"].iter().find(|field| self.spans.iter().any(|(name, _)| name == *field)) {
            Some(field) if self.run.is_none() => {
                Err(Diagnostic::new(self.span_of(field), format!("a service has no `{field}`"))
                    .hint("add a top-level `run`"))
            }
            _ => Ok(()),
        }
    }

    fn check_metrics(&self, params: &[&str]) -> Result<()> {
        let mut known = [params, &BUILT_IN_METRICS].concat();
        for metric in &self.metrics {
            check_spelling("a metric", &metric.name, metric.name_span)?;
            if known.contains(&metric.name.as_str()) {
                return Err(Diagnostic::new(metric.name_span, format!("the name `{}` is taken", metric.name))
                    .hint("a parameter or one of Berth's own metrics has it: rename this one"));
            }
        }
        let measured = self.metrics.iter().filter(|metric| !matches!(metric.source, MetricSource::Expr(_)));
        known.extend(measured.map(|metric| metric.name.as_str()));
        // What a job puts in its `metrics.json` can't be known yet.
        let writes_metrics = self.run.iter().flat_map(Command::words).any(|word| word.contains("metrics.json"));
        let check = |expr: &Expr, known: &[&str]| {
            let Err(error) = expr.check_names(known) else { return Ok(()) };
            let name = expr.names().into_iter().find(|name| !known.contains(name)).unwrap_or_default();
            match suggest(name, known.iter().copied()) {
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
        known.push("failed");
        self.cutoff.iter().try_for_each(|cutoff| check(&cutoff.when, &known))
    }
}

impl Plan {
    /// Refuses what a new job may not do, and gives the warnings.
    pub fn check(&self) -> Result<Vec<Diagnostic>> {
        self.spec.check_names()?;
        let mut warnings = self.spec.unused_parameters();
        warnings.extend(self.check_per()?.into_iter().chain(self.spec.variable_without_a_shell()));
        warnings.extend(self.spec.axes_written_as_one_value());
        warnings.extend(self.spec.variables_in_values());
        for (span, entry) in self.spec.env.iter().filter(|(_, entry)| is_set_by_berth(&entry.name)) {
            let warning = Diagnostic::new(*span, format!("Berth sets `{}` itself, so this has no effect", entry.name));
            warnings.push(warning.hint("remove it; `gpus` and `gpu_ids` choose the GPUs"));
        }
        Ok(warnings)
    }

    /// Points that share a server must agree on all that it reads, or some would measure the wrong one.
    fn check_per(&self) -> Result<Option<Diagnostic>> {
        let spec = &self.spec;
        let Some((per, span)) = spec.server.as_ref().and_then(|server| server.per.as_ref()) else { return Ok(None) };
        let named = spec.named_by_server();
        let in_env: BTreeSet<&str> = spec.env().flat_map(|(_, template)| template.names()).collect();
        let mut suspects = spec.param_names();
        suspects.retain(|name| (named.contains(name) || in_env.contains(name)) && !per.iter().any(|kept| kept == name));
        if suspects.is_empty() {
            return Ok(None);
        }
        let mut first_of_group = HashMap::new();
        let mut warning = None;
        for (params, point) in self.first_round().zip(1..) {
            let group = self.lanes()[self.lane_of(point)].server_group;
            let first = first_of_group.entry(group).or_insert_with(|| params.clone());
            for name in suspects.iter().filter(|name| first.get(name) != params.get(name)) {
                if named.contains(name) {
                    return Err(Diagnostic::new(*span, format!("`per` leaves out `{name}`, which the server names"))
                        .hint(format!(
                            "add `{name}` to `per`, or points would share a server started with another value"
                        )));
                }
                warning.get_or_insert_with(|| {
                    Diagnostic::new(
                        *span,
                        format!("`env` depends on `{name}`, but a shared server keeps its first value"),
                    )
                    .hint(format!("add `{name}` to `per` if the server reads that variable"))
                });
            }
        }
        Ok(warning)
    }
}
