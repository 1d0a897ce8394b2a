//! Which parameters a job seems to read, and the warnings that follow. Scripts are opaque, so this is a guess.

use crate::job::command::Command;
use crate::job::server::Ready;
use crate::job::server::Server;
use crate::job::slurm::ARRAY_TASK;
use crate::job::spec::Spec;
use crate::metrics::metric::MetricSource;
use crate::syntax::diagnostic::{Diagnostic, Span};
use crate::syntax::expr::Expr;
use crate::syntax::template::{Template, name_length};
use std::collections::BTreeSet;

impl Spec {
    /// Adds the names that the `env` entries among `names` are built from.
    fn through_env<'a>(&'a self, mut names: BTreeSet<&'a str>) -> BTreeSet<&'a str> {
        for (name, template) in self.env().collect::<Vec<_>>().into_iter().rev() {
            if names.contains(name) {
                names.extend(template.names());
            }
        }
        names
    }

    /// A script may read any parameter from its environment, so only those that are plainly for `run` are left out.
    pub(crate) fn params_a_server_may_read(&self) -> Vec<&str> {
        let by_server = self.named_by_server();
        let by_run = self.named_by_run();
        self.param_names().into_iter().filter(|name| by_server.contains(name) || !by_run.contains(name)).collect()
    }

    /// The parameters that points must agree on to share a server: `per`, and all that may reach it in other ways.
    pub(crate) fn server_params(&self) -> Option<Vec<&str>> {
        if !self.shares_servers() {
            return None;
        }
        let mut reaching = self.named_by_server();
        reaching.extend(self.env().flat_map(|(_, template)| template.names()));
        let by_run = self.named_by_run();
        // A name in capitals that `run` doesn't have is meant as a variable, such as `VLLM_ATTENTION_BACKEND`.
        let is_a_variable = |name: &str| name.len() > 3 && !name.contains(char::is_lowercase) && !by_run.contains(name);
        let mut names = self.param_names();
        reaching.extend(self.listed_in_per());
        names.retain(|name| reaching.contains(name) || is_a_variable(name));
        Some(names)
    }

    pub(crate) fn listed_in_per(&self) -> impl Iterator<Item = &str> {
        self.servers.iter().flat_map(|server| &server.per).flat_map(|(listed, _)| listed).map(String::as_str)
    }

    fn named_by_run(&self) -> BTreeSet<&str> {
        let mut names = self.run.as_ref().map(named_by).unwrap_or_default();
        names.extend(self.load_fields().flat_map(|field| field.template.names()));
        if let Some(slurm) = &self.slurm {
            names.insert(ARRAY_TASK);
            names.extend(slurm.script.iter().flat_map(|script| named_in(script, false)));
        }
        names
    }

    /// Adds the parameters that the derived ones among `names` are computed from.
    pub(crate) fn through_derive<'a>(&'a self, mut names: BTreeSet<&'a str>) -> BTreeSet<&'a str> {
        // Each reads only those before it.
        for (name, _, expr) in self.derive.iter().rev() {
            if names.contains(name.as_str()) {
                names.extend(expr.names());
            }
        }
        names
    }

    pub(crate) fn named_by_server(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        for server in &self.servers {
            names.extend(named_by(&server.run));
            let mounts = self.fields.iter().filter(|(name, _)| *name == "mounts").map(|(_, field)| field);
            let image = server.image.as_ref().or(self.field("image"));
            let own = [&server.gpus, &server.ports, &server.copies].into_iter().flatten();
            let fields = image.into_iter().chain(mounts.filter(|_| image.is_some())).chain(own);
            names.extend(fields.flat_map(|field| field.template.names()));
            names.extend(server.env().flat_map(|(_, template)| template.names()));
            if let Some(Ready::Url(url)) = &server.ready {
                names.extend(url.names());
            }
        }
        self.through_env(names)
    }

    pub(crate) fn variable_without_a_shell(&self) -> Option<Diagnostic> {
        let Some(Command::Exec(words)) = &self.run else { return None };
        let is_shell_flag = |word: &String| word.starts_with('-') && !word.starts_with("--") && word.ends_with('c');
        let text = words.join(" ");
        let is_written = |name: &&str| text.contains(&format!("${name}")) || text.contains(&format!("${{{name}}}"));
        let name = self.param_names().into_iter().find(is_written).filter(|_| !words.iter().any(is_shell_flag))?;
        Some(
            Diagnostic::new(
                self.span_of("run"),
                format!("this command runs with no shell, so `${name}` stays as it is"),
            )
            .hint(format!("write `{{{name}}}`")),
        )
    }

    pub(crate) fn braces_in_a_pattern(&self) -> Option<Diagnostic> {
        self.metrics.iter().find_map(|metric| {
            let MetricSource::File { glob, .. } = &metric.source else { return None };
            let text = glob.to_string().replace("${", "$(");
            let name = self.param_names().into_iter().find(|name| text.contains(&format!("{{{name}}}")))?;
            let warning = Diagnostic::new(metric.name_span, format!("in `file`, `{{{name}}}` stays as it is"));
            Some(warning.hint(format!("write `${{{name}}}`")))
        })
    }

    pub(crate) fn axes_written_as_one_value(&self) -> Vec<Diagnostic> {
        let is_numbers = |value: &str, separator: &str, least| {
            value.split(separator).count() >= least
                && value.split(separator).all(|part| part.trim().parse::<f64>().is_ok())
        };
        let warn = |(name, value): (&str, &str)| {
            let span = *self
                .swept
                .get(name)
                .filter(|_| is_numbers(value, "..", 2) || is_numbers(value, ",", 3) || is_numbers(value, " ", 3))?;
            Some(
                Diagnostic::new(span, format!("`{name}` has the one value `{value}`"))
                    .hint("an axis is written `[1, 2, 4]` or `{from: 1, to: 4}`"),
            )
        };
        self.sweep.constants().iter().filter_map(warn).collect()
    }

    /// Only names that the job itself sets, since a `$` may well be part of a prompt.
    pub(crate) fn variables_in_values(&self) -> Vec<Diagnostic> {
        let env = BTreeSet::from_iter(self.env().map(|(name, _)| name));
        let is_set = |name: &&str| self.swept.contains_key(*name) || env.contains(name);
        let warn = |(name, value): (&str, &str)| {
            let template = Template::parse(value).ok()?;
            let named = template.names().into_iter().find(is_set)?;
            let message = format!("`${named}` in a value of `{name}` stays as it is");
            Some(Diagnostic::new(*self.swept.get(name)?, message).hint("put the text together in `run` or `env`"))
        };
        self.sweep.point(0).iter().filter_map(warn).collect()
    }

    pub(crate) fn unused_parameters(&self) -> Vec<Diagnostic> {
        let mut used = self.named_by_server();
        used.extend(self.named_by_run());
        used.extend(self.servers.iter().flat_map(|server| &server.reset).flat_map(named_by));
        let fields = self.fields.iter().map(|(_, field)| field).chain(self.env.iter().map(|(_, field)| field));
        used.extend(
            fields.chain(self.servers.iter().flat_map(Server::fields)).flat_map(|field| field.template.names()),
        );
        used.extend(self.derive.iter().flat_map(|(_, _, expr)| expr.names()));
        used.extend(self.conditions().chain(self.filter.as_deref()).flat_map(Expr::names));
        for metric in &self.metrics {
            match &metric.source {
                MetricSource::Regex(_) => {}
                MetricSource::File { glob, key } => used.extend(glob.names().into_iter().chain(key.names())),
                MetricSource::Expr(expr) => used.extend(expr.names()),
            }
        }
        let unused = self.swept.iter().filter(|(name, _)| !used.contains(&***name));
        let warn = |(name, span): (_, &Span)| {
            Diagnostic::new(*span, format!("the job names the parameter `{name}` nowhere")).hint(format!(
                "write `${name}` in a script, within single quotes on a command line, or `{{{name}}}` in a list or after `--`"
            ))
        };
        unused.map(warn).collect()
    }
}

fn named_by(command: &Command) -> BTreeSet<&str> {
    command.words().iter().flat_map(|text| named_in(text, matches!(command, Command::Exec(_)))).collect()
}

/// The names that a command's text seems to read: `$a`, `${a}`, `{a}`, `"a"` as in `environ["a"]`, and any in `$(( ))`.
fn named_in(text: &str, has_placeholders: bool) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    let mut at = 0;
    let mut in_arithmetic = false;
    while at < text.len() {
        let (before, rest) = text.split_at(at);
        let length = name_length(rest);
        in_arithmetic = (in_arithmetic || rest.starts_with("((")) && !rest.starts_with("))");
        let within = |open: char, close: char| before.ends_with(open) && rest[length..].starts_with(close);
        let is_variable = before.ends_with('$') || before.ends_with("${") || before.ends_with("${#");
        let is_placeholder = has_placeholders && within('{', '}');
        if length > 0 && (is_variable || is_placeholder || in_arithmetic || within('"', '"') || within('\'', '\'')) {
            names.insert(&rest[..length]);
        }
        at = text.ceil_char_boundary(at + length.max(1));
    }
    names
}
