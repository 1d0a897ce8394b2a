//! What a new submit may not do, and what it is warned about. Stored jobs aren't held to this.

mod load;
mod search;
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
use crate::syntax::field::Field;
use crate::syntax::json;
use crate::syntax::node::YamlNode;
use crate::syntax::regexes::Compiler;
use crate::syntax::template::is_name;
use std::collections::{BTreeMap, BTreeSet};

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
            .hint("a path on the job's port starts with `/`, and a URL starts with `http://`"));
        }
        if self.server.as_ref().is_some_and(|server| server.run.ends_in_the_background()) {
            return Err(Diagnostic::new(
                self.span_of("server"),
                "the server is put in the background, so it would end at once",
            )
            .focus("&")
            .hint("remove the `&`: Berth keeps the server running beside `run`"));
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
        match self.server.as_ref().map(|server| (&server.ready, server.ready_span)) {
            Some((Some(Ready::Regex(pattern)), span)) => compiler.compile(pattern, span).map(drop),
            _ => Ok(()),
        }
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
        warnings.extend(self.check_readiness()?.into_iter().chain(self.cutoff_without_series()));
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

    fn check_readiness(&self) -> Result<Option<Diagnostic>> {
        let span = self.spec.span_of("server");
        match self.spec.readiness() {
            Some(Ready::Url(url))
                if url.names().contains(&"BERTH_PORT") && self.lanes().iter().any(|lane| lane.request.ports == 0) =>
            {
                Err(Diagnostic::new(span, "`ready` asks the job's port, but `ports` is 0").hint("remove `ports`"))
            }
            None if self.spec.server.is_some() && !self.spec.is_service() => Ok(Some(
                Diagnostic::new(span, "nothing shows when the server is ready, so `run` starts at once")
                    .hint("start it on `$BERTH_PORT`, or give it a `ready`"),
            )),
            _ => Ok(None),
        }
    }

    fn cutoff_without_series(&self) -> Option<Diagnostic> {
        let cutoff = self.spec.cutoff.as_ref()?;

        (self.total() > self.spec.repeat && self.cutoff()?.is_empty()).then(|| {
            let message = format!("`cutoff` has no effect, since no two points differ only in `{}`", cutoff.axis);
            Diagnostic::new(cutoff.axis_span, message).hint("compute what goes with it under `derive`")
        })
    }

    /// `per` must say all that the server names. What may reach it in other ways gets a server for each value.
    fn check_per(&self) -> Result<Option<Diagnostic>> {
        let spec = &self.spec;
        let Some((per, span)) = spec.server.as_ref().and_then(|server| server.per.as_ref()) else { return Ok(None) };
        let named = spec.named_by_server();
        if spec.repeat > 1 && named.contains("BERTH_REPEAT") {
            return Err(Diagnostic::new(*span, "the server names `BERTH_REPEAT`, but may be shared between rounds")
                .hint("in place of `repeat`, sweep a parameter such as `seed`, and add it to `per`"));
        }
        let passes_the_round_on = |(_, entry): &&(Span, Field)| entry.template.names().contains(&"BERTH_REPEAT");
        if let Some((span, entry)) = spec.env.iter().find(passes_the_round_on).filter(|_| spec.repeat > 1) {
            let message = format!("`{}` reaches the server too, which may be shared between rounds", entry.name);
            return Err(Diagnostic::new(*span, message)
                .hint(format!("set it in `run`: `{}=$BERTH_REPEAT …`. For the server, sweep a seed", entry.name)));
        }
        let mut implied = spec.server_params().unwrap_or_default();
        implied.retain(|name| !per.iter().any(|listed| listed == name));
        if implied.is_empty() {
            return Ok(None);
        }
        let mut stated: BTreeSet<&str> = per.iter().map(String::as_str).collect();
        stated.extend(spec.field("workdir").iter().flat_map(|field| field.template.names()));
        let requests: Vec<_> = self.lanes().iter().map(|lane| lane.request.without_settings()).collect();
        let mut first_of_group = BTreeMap::new();
        let mut warning = None;
        for (params, point) in self.first_round().zip(1..) {
            let group = (params.key(stated.iter().copied()), &requests[self.lane_of(point)]);
            let first = first_of_group.entry(group).or_insert_with(|| params.clone());
            for name in implied.iter().filter(|name| first.get(name) != params.get(name)) {
                if named.contains(name) {
                    return Err(Diagnostic::new(*span, format!("`per` leaves out `{name}`, which the server names"))
                        .hint(format!(
                            "add `{name}` to `per`, or points would share a server started with another value"
                        )));
                }
                warning.get_or_insert_with(|| {
                    let message =
                        format!("`{name}` reaches the server as a variable, so each value gets its own server");
                    Diagnostic::new(*span, message).hint(format!(
                        "add it to `per`; or if only `run` reads it, name `${name}` there and not in `env`"
                    ))
                });
            }
        }
        Ok(warning)
    }
}
