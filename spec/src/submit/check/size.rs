//! How large a new job may be. Lengths are added up and nothing is expanded, so a refusal is quick.
//!
//! Each parameter counts at its longest value, which makes one check hold for every point.

use crate::job::command::Command;
use crate::job::server::Ready;
use crate::job::server::Server;
use crate::job::spec::Spec;
use crate::metrics::metric::MetricSource;
use crate::sweep::MAX_PARAMS;
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::fields::{REQUEST, names};
use crate::syntax::globs::MAX_PATH_BYTES;
use crate::syntax::node::{Kind, YamlNode};
use crate::syntax::template::{MAX_POINT_BYTES, MAX_VALUE_BYTES, Template};
use std::collections::HashMap;

/// As JSON, with all its values.
pub const MAX_JOB_BYTES: usize = 56 << 20;
/// More than a job file can expand to, so only a program that writes JSON itself meets this.
pub(crate) const MAX_NODES: usize = 1_000_000;
/// All but the sweep. Most of it is sent to a node for each attempt.
pub(crate) const MAX_FIELDS_BYTES: usize = 4 << 20;
pub(crate) const MAX_VARIABLES: usize = 100_000;
/// The scheduler holds one for each lane.
const MAX_REQUEST_BYTES: usize = 4 << 10;
const MAX_PLANNING_STEPS: u64 = 100_000_000;
/// Copying this much text takes about as long as any other step, and so does a search among this many parameters.
const BYTES_IN_A_STEP: usize = 1 << 10;
const PARAMS_IN_A_STEP: usize = 32;

pub(crate) fn job_too_large(span: Span) -> Diagnostic {
    Diagnostic::new(span, "with all its values, the job is larger than the limit of 56 MiB")
        .hint("split it into several jobs")
}

pub(crate) fn fields_too_large(span: Span) -> Diagnostic {
    Diagnostic::new(span, "without its sweep, the job expands to more than the limit of 4 MiB")
        .hint("keep long text in a file that the job reads")
}

pub(crate) fn too_many_variables(span: Span) -> Diagnostic {
    Diagnostic::new(span, "the job names variables more often than the limit of 100,000 times")
        .hint("move the bulk of it to a script")
}

/// For before the fields are parsed, which takes memory for each `$`.
pub(crate) fn check_fields(root: &YamlNode) -> Result<()> {
    let mut bytes = 0;
    let mut dollars = 0;
    for field in root.entries("the job")?.iter().filter(|field| field.key != "sweep") {
        let mut pending = vec![&field.value];
        while let Some(node) = pending.pop() {
            match &node.kind {
                Kind::Text(text) => {
                    bytes += text.len();
                    dollars += text.matches('$').count();
                }
                Kind::List(items) => pending.extend(items),
                Kind::Map(entries) => {
                    bytes += entries.iter().map(|entry| entry.key.len()).sum::<usize>();
                    pending.extend(entries.iter().map(|entry| &entry.value));
                }
                _ => {}
            }
        }
        if bytes > MAX_FIELDS_BYTES {
            return Err(fields_too_large(field.key_span));
        } else if dollars > MAX_VARIABLES {
            return Err(too_many_variables(field.key_span));
        }
    }
    Ok(())
}

/// The most bytes that each name can stand for. One that only the node knows isn't here, and is bounded there.
#[derive(Default)]
struct Longest<'a>(HashMap<&'a str, usize>);

impl Longest<'_> {
    fn of(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }

    fn expanded(&self, template: &Template) -> usize {
        template.longest(&|name| self.of(name))
    }
}

/// The text of a point so far.
struct Total(usize);

impl Total {
    /// The kernel counts a NUL after each argument and variable.
    fn add(&mut self, what: &str, span: Span, bytes: usize) -> Result<()> {
        self.0 += bytes + 1;
        let message = if bytes + 1 > MAX_VALUE_BYTES {
            format!("{what} can expand to {bytes} bytes, but must stay under the limit of 128 KiB")
        } else if self.0 > MAX_POINT_BYTES {
            format!("with {what}, a point's parameters, variables and commands expand past the limit of 1 MiB")
        } else {
            return Ok(());
        };
        Err(Diagnostic::new(span, message).hint("keep long text in a file, and pass its path"))
    }

    fn add_path(&mut self, what: &str, span: Span, bytes: usize) -> Result<()> {
        if bytes > MAX_PATH_BYTES {
            let message = format!("{what} can expand to {bytes} bytes, which is past the limit of 4 KiB");
            return Err(Diagnostic::new(span, message).hint("shorten it, or the values that it names"));
        }
        self.add(what, span, bytes)
    }
}

impl Spec {
    pub(crate) fn check_counts(&self) -> Result<()> {
        let items = |field: &str| self.fields.iter().filter(|(name, _)| *name == field).count();
        let counts = [
            ("derive", self.derive.len(), MAX_PARAMS, "compute the rest in `run`"),
            ("env", self.env.len(), 10_000, "keep the rest in a file that `run` reads"),
            ("after", self.after.len(), 10_000, "run those jobs as one sweep"),
            ("after_any", self.after_any.len(), 10_000, "run those jobs as one sweep"),
            ("secrets", self.secrets.len(), 1000, "name only the variables that are secret"),
            ("mounts", items("mounts"), 1000, "mount a directory that holds them"),
            ("servers", self.servers.len(), 32, "give one of them `copies`"),
            ("labels", items("labels"), 64, "give those nodes one label in common"),
        ];
        match counts.into_iter().find(|(_, count, most, _)| count > most) {
            Some((field, _, most, way_out)) => {
                let message = format!("`{field}` has more than the limit of {most} entries");
                Err(Diagnostic::new(self.span_of(field), message).hint(way_out))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_expansion(&self) -> Result<()> {
        let mut total = Total(0);
        let mut longest = self.add_params(&mut total)?;
        self.add_fields(&longest, &mut total)?;
        self.check_planning(&longest, total.0)?;
        self.add_commands(&longest, &mut total)?;
        for (span, entry) in self.env.iter().chain(self.servers.iter().flat_map(|server| &server.env)) {
            let bytes = longest.expanded(&entry.template);
            total.add(&format!("the variable `{}`", entry.name), *span, entry.name.len() + 1 + bytes)?;
            longest.0.insert(&entry.name, bytes);
        }
        for server in &self.servers {
            if let Some(Ready::Url(url)) = &server.ready {
                total.add_path("`ready`", server.span, longest.expanded(url))?;
            }
        }
        for metric in &self.metrics {
            let MetricSource::File { glob, key } = &metric.source else { continue };
            total.add_path("`file`", metric.name_span, longest.expanded(glob))?;
            total.add_path("`key`", metric.name_span, longest.expanded(key))?;
        }
        Ok(())
    }

    fn add_params(&self, total: &mut Total) -> Result<Longest<'_>> {
        let mut longest = Longest(self.sweep.longest_values());
        for (name, _, value) in self.warmup.iter().flat_map(|warmup| &warmup.with) {
            longest.0.insert(name, longest.of(name).max(value.len()));
        }
        for (name, _, expr) in &self.derive {
            longest.0.insert(name, longest.of(name).max(expr.longest(&|name| longest.of(name))));
        }
        let swept = self.swept.iter().map(|(name, span)| (&**name, *span));
        for (name, span) in swept.chain(self.derive.iter().map(|(name, span, _)| (name.as_str(), *span))) {
            total.add(&format!("the parameter `{name}`"), span, name.len() + 1 + longest.of(name))?;
        }
        Ok(longest)
    }

    fn add_fields(&self, longest: &Longest<'_>, total: &mut Total) -> Result<()> {
        let of_the_request = names(&[REQUEST]);
        let mut request_bytes = 0;
        for (name, field) in &self.fields {
            let bytes = longest.expanded(&field.template);
            total.add_path(&format!("`{name}`"), field.span, bytes)?;
            if of_the_request.contains(name) {
                request_bytes += bytes + if *name == "labels" { field.name.len() } else { 0 };
            }
            if request_bytes > MAX_REQUEST_BYTES {
                let message = format!("with `{name}`, what a point asks of a node is longer than the limit of 4 KiB");
                return Err(Diagnostic::new(field.span, message).hint("use fewer or shorter labels"));
            }
        }
        let of_the_server = self.servers.iter().flat_map(Server::fields);
        let load_bytes = self.load_fields().map(|field| field.name.len() + longest.expanded(&field.template) + 8);
        if self.load.is_some() {
            // As JSON, it is one argument of a command, and any byte may need an escape.
            total.add("`load`", self.span_of("load"), 6 * load_bytes.sum::<usize>())?;
        }
        let of_the_warmup = self.warmup.iter().flat_map(|warmup| warmup.timeout.iter().chain(&warmup.stop_signal));
        of_the_server.chain(of_the_warmup).try_for_each(|field| {
            total.add_path(&format!("`{}`", field.name), field.span, longest.expanded(&field.template))
        })
    }

    fn add_commands(&self, longest: &Longest<'_>, total: &mut Total) -> Result<()> {
        let of_the_server = self.servers.iter().flat_map(|server| std::iter::once(&server.run).chain(&server.reset));
        let field = if self.has_named_servers() { "servers" } else { "server" };
        let commands = self.run.iter().map(|run| ("run", run)).chain(of_the_server.map(|command| (field, command)));
        for (field, command) in commands {
            let what = match command {
                Command::Shell(_) => format!("the script of `{field}`"),
                Command::Exec(_) => format!("an argument of `{field}`"),
            };
            let span = self.span_of(field);
            command
                .longest_words(|name| longest.0.get(name).copied())
                .try_for_each(|bytes| total.add(&what, span, bytes))?;
        }
        let Some(slurm) = &self.slurm else { return Ok(()) };
        let span = self.span_of("slurm");
        slurm.script.iter().try_for_each(|script| total.add("the Slurm script", span, script.len()))?;
        slurm.output.iter().chain(&slurm.error).try_for_each(|file| total.add_path("its output file", span, file.len()))
    }

    /// Every controller that takes the lead plans each waiting job again. `bytes` are a point's parameters and fields.
    fn check_planning(&self, longest: &Longest<'_>, mut bytes: usize) -> Result<()> {
        let of_the_server = self.servers.iter().flat_map(Server::fields);
        let fields =
            Vec::from_iter(self.fields.iter().map(|(_, field)| field).chain(of_the_server).chain(self.load_fields()));
        let named: usize = fields.iter().map(|field| field.template.names().len()).sum();
        let mut terms = 0;
        for expr in self.derive.iter().map(|(.., expr)| expr).chain(self.filter.as_deref()) {
            for term_bytes in expr.term_lengths(&|name| longest.of(name)) {
                terms += 1;
                bytes += term_bytes;
            }
        }

        if terms + named == 0 && self.cutoff.is_none() && self.search.is_none() && !self.shares_servers() {
            return Ok(());
        }
        let params = self.swept.len() + self.derive.len();
        let lookups = (params + terms + named) * params.div_ceil(PARAMS_IN_A_STEP);
        let steps = (lookups + fields.len() + bytes / BYTES_IN_A_STEP) as u64;
        if steps * self.sweep.len > MAX_PLANNING_STEPS {
            let message = format!(
                "planning {} points at {steps} steps each takes more than the limit of 100,000,000 steps",
                self.sweep.len
            );
            return Err(Diagnostic::new(self.span_of("sweep"), message)
                .hint("split it into several jobs, or move constants to `env` and shorten `derive` and `where`"));
        }
        Ok(())
    }
}
