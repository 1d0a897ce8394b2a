//! Folds the submitter's files and variables into a job, so that it means the same on every machine.

use crate::job::server::is_address;
use crate::job::spec::entries;
use crate::job::variables::is_set_by_berth;
use crate::submit::check::size::{self, MAX_FIELDS_BYTES, MAX_JOB_BYTES, MAX_VARIABLES};
use crate::submit::draft::{Axis, Submitter};
use crate::submit::server_scripts;
use crate::sweep::{MAX_POINTS, too_many_points};
use crate::sweep::{Sweep, spreadsheet};
use crate::syntax::diagnostic::{Diagnostic, Result, Span, suggest};
use crate::syntax::field::Field;
use crate::syntax::fields::{self, JOB, REQUEST, RUN};
use crate::syntax::node::{Kind, YamlNode};
use crate::syntax::params::Params;
use crate::syntax::rows::Packer;
use crate::syntax::shapes::{file_source, holds_cases, is_range};
use crate::syntax::template::{Part, Template};
use crate::syntax::yaml::MAX_EXPANDED_BYTES;
use indexmap::{IndexMap, IndexSet};
use std::cell::Cell;
use std::collections::HashSet;
use std::io;

/// Of `env` entries and defaults within each other, each of which takes a frame of the stack.
const MAX_DEPTH: usize = 256;

const PATH_HINT: &str = "the path counts from the directory that you submit from";

fn unreadable(path: &str, cause: &io::Error, span: Span) -> Diagnostic {
    let error = Diagnostic::new(span, format!("can't read `{path}`: {cause}"));
    if cause.kind() == io::ErrorKind::NotFound { error.hint(PATH_HINT) } else { error }
}

fn too_many_copies(span: Span) -> Diagnostic {
    Diagnostic::new(span, "put into each case, these values expand the job past the limit of 64 MiB")
        .hint("take the parameter out of the cases")
}

/// When a field's value is needed, which decides what it may name.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Submit,
    Placement,
    Run,
}

struct Binder<'a, S> {
    submitter: &'a S,
    params: IndexSet<String>,
    constants: Params,
    env: IndexMap<String, Field>,
    secrets: HashSet<String>,
    /// The names in the `env` of the server whose `ready` is being bound.
    servers_env: HashSet<String>,
    is_for_slurm: bool,
    /// These bound the work on `env` entries that name each other, and on files that are named many times over.
    variables: Budget,
    text_bytes: Budget,
    file_bytes: Budget,
}

/// What is left of a limit, and the error for going past it.
struct Budget(Cell<usize>, fn(Span) -> Diagnostic);

impl Budget {
    fn spend(&self, amount: usize, span: Span) -> Result<()> {
        self.0.get().checked_sub(amount).map(|left| self.0.set(left)).ok_or_else(|| self.1(span))
    }
}

/// Where a template stands.
#[derive(Clone, Copy, Default)]
struct Within {
    /// The position of the `env` entry that it comes from, if it does.
    env: Option<usize>,
    depth: usize,
}

pub(crate) fn bind(root: &mut YamlNode, axes: &[Axis], submitter: &impl Submitter) -> Result<()> {
    let env = entries(root, "env")?.iter().filter_map(|entry| Field::new(&entry.key, &entry.value).ok());
    let env = env.map(|field| (field.name.clone(), field)).collect();
    let secrets = root.get("secrets").map_or(&[][..], YamlNode::items).iter().filter_map(|item| item.text("").ok());
    let secrets = secrets.flat_map(|names| names.split(',')).map(|name| name.trim().to_owned()).collect();
    let is_for_slurm = root.get("slurm").is_some();
    let mut binder = Binder {
        submitter,
        params: IndexSet::new(),
        constants: Params::default(),
        env,
        secrets,
        servers_env: HashSet::new(),
        is_for_slurm,
        variables: Budget(MAX_VARIABLES.into(), size::too_many_variables),
        text_bytes: Budget(MAX_FIELDS_BYTES.into(), size::fields_too_large),
        file_bytes: Budget(MAX_JOB_BYTES.into(), size::job_too_large),
    };

    // A flag may replace a spreadsheet's column, and the name of a file that isn't there.
    root.get_mut("sweep").map_or(Ok(()), |sweep| binder.spreadsheets(sweep))?;
    let copies = Budget(MAX_EXPANDED_BYTES.into(), too_many_copies);
    axes.iter().try_for_each(|axis| axis.lay_over(root, &|bytes| copies.spend(bytes, axis.name_span)))?;
    if let Some(sweep) = root.get_mut("sweep") {
        binder.spreadsheets(sweep)?;
        binder.sweep(sweep)?;
    }
    let (sweep, names) = Sweep::parse(root.get("sweep"))?;
    binder.constants = sweep.constants();
    binder.params = names.keys().map(|name| name.to_string()).collect();
    binder.params.extend(entries(root, "derive")?.iter().map(|entry| entry.key.clone()));

    binder.fields(Some(root), &fields::names(&[JOB]), Stage::Submit)?;
    binder.fields(Some(root), &fields::names(&[REQUEST, RUN]), Stage::Placement)?;
    binder.fields(root.get_mut("warmup"), &["timeout", "stop_signal"], Stage::Placement)?;
    let of_the_load = Vec::from_iter(fields::names(&[fields::LOAD]).into_iter().filter(|name| *name != "url"));
    binder.fields(root.get_mut("load"), &of_the_load, Stage::Placement)?;
    binder.fields(root.get_mut("load"), &["url"], Stage::Run)?;
    binder.fields(root.get_mut("search"), &["budget"], Stage::Submit)?;
    for server in server_scripts::servers_in(root) {
        binder.fields(Some(server), &["image", "ready_timeout", "gpus", "ports", "copies"], Stage::Placement)?;
        if server.get("ready").and_then(|ready| ready.text("").ok()).is_some_and(is_address) {
            binder.servers_env = entries(server, "env")?.iter().map(|entry| entry.key.clone()).collect();
            binder.fields(Some(server), &["ready"], Stage::Run)?;
            binder.servers_env.clear();
        }
    }
    if let Some(YamlNode { kind: Kind::Map(metrics), .. }) = root.get_mut("metrics") {
        metrics
            .iter_mut()
            .try_for_each(|metric| binder.fields(Some(&mut metric.value), &["file", "key"], Stage::Run))?;
    }
    server_scripts::fold_in(root, &binder.params, submitter);
    Ok(())
}

impl<S: Submitter> Binder<'_, S> {
    fn fields(&self, parent: Option<&mut YamlNode>, names: &[&str], stage: Stage) -> Result<()> {
        let Some(YamlNode { kind: Kind::Map(entries), .. }) = parent else { return Ok(()) };
        let mut chosen = entries.iter_mut().filter(|entry| names.contains(&entry.key.as_str()));
        chosen.try_for_each(|entry| self.node(&entry.key, &mut entry.value, stage))
    }

    fn node(&self, field: &str, node: &mut YamlNode, stage: Stage) -> Result<()> {
        match &mut node.kind {
            Kind::Empty | Kind::Rows(_) | Kind::Cell(_) => Ok(()),
            Kind::List(items) => items.iter_mut().try_for_each(|item| self.node(field, item, stage)),
            Kind::Map(entries) => entries.iter_mut().try_for_each(|entry| self.node(field, &mut entry.value, stage)),
            Kind::Text(_) => {
                let field = Field::new(field, node)?;
                node.kind = Kind::Text(self.template(&field, &field.template, stage, Within::default())?.to_string());
                Ok(())
            }
        }
    }

    fn template(&self, field: &Field, template: &Template, stage: Stage, within: Within) -> Result<Template> {
        if within.depth > MAX_DEPTH {
            let message = format!("`{}` leads through more than the limit of {MAX_DEPTH} `env` entries", field.name);
            return Err(Diagnostic::new(field.span, message).hint("write the value out"));
        }
        let below = |env| Within { env, depth: within.depth + 1 };
        let text = |text: &str| self.text_bytes.spend(text.len(), field.span).map(|()| Part::Text(text.to_owned()));
        let mut bound = Vec::new();
        for part in &template.0 {
            let (name, default) = match part {
                Part::Name { name, default } => (name, default),
                Part::Text(literal) => {
                    self.variables.spend(usize::from(literal == "$"), field.span)?;
                    bound.push(text(literal)?);
                    continue;
                }
            };
            self.variables.spend(1, field.span)?;
            self.text_bytes.spend(name.len(), field.span)?;
            let error = |message: String| Diagnostic::new(field.span, message).focus(name);
            let default =
                || default.as_ref().map(|default| self.template(field, default, stage, below(within.env))).transpose();
            let entry = self.env.get_index_of(name).filter(|position| within.env.is_none_or(|own| *position < own));
            let is_param = self.params.contains(name);
            let is_slurms = self.is_for_slurm && name.starts_with("SLURM");
            if self.secrets.contains(name) {
                return Err(
                    error(format!("`{}` would show the secret `{name}`", field.name)).hint("use it in `run` or `env`")
                );
            } else if (is_param && stage != Stage::Submit)
                || (stage == Stage::Run
                    && (entry.is_some() || self.servers_env.contains(name) || is_set_by_berth(name) || is_slurms))
            {
                bound.push(Part::Name { name: name.clone(), default: default()? });
            } else if is_param {
                let varies = || error(format!("`{}` is one for the whole job, but `{name}` can vary", field.name));
                let value = self.constants.get(name).ok_or_else(|| varies().hint("name only constants here"))?;
                bound.push(text(value)?);
            } else if is_set_by_berth(name) {
                return Err(error(format!("`${name}` isn't known until the job runs")).hint("use it in `run` or `env`"));
            } else if let Some(position) = entry {
                bound.extend(self.template(field, &self.env[position].template, stage, below(Some(position)))?.0);
            } else {
                match (self.submitter.variable(name).filter(|value| !value.is_empty()), default()) {
                    (Some(value), _) => bound.push(text(&value)?),
                    (None, Ok(None)) if within.env.is_none() && self.submitter.variable(name).is_none() => {
                        return Err(self.unknown(error(format!("unknown name `${name}` in `{}`", field.name)), name));
                    }
                    (None, default) => bound.extend(default?.unwrap_or_default().0),
                }
            }
        }
        Ok(Template(bound))
    }

    fn unknown(&self, error: Diagnostic, name: &str) -> Diagnostic {
        let known = self.params.iter().chain(self.env.keys()).map(String::as_str);
        match suggest(name, known.chain(["BERTH_PORT", "BERTH_OUTPUT_DIR"])) {
            Some(near) => error.hint(format!("did you mean `${near}`?")),
            None => error.hint(format!("add `{name}` to `sweep`, export it, or give a default: `${{{name}:-value}}`")),
        }
    }

    fn constant(&self, name: &str, node: &YamlNode) -> Result<String> {
        let mut field = Field::new(name, node)?;
        field.template = self.template(&field, &field.template, Stage::Submit, Within::default())?;
        field.expand(&Params::default())
    }

    /// `{csv: FILE}` may be the whole sweep, or stand under a label wherever a list of cases may.
    fn spreadsheets(&self, node: &mut YamlNode) -> Result<()> {
        if let Some(source) = spreadsheet::source(node) {
            let path = self.constant("csv", source)?;
            *node = spreadsheet::cases(&path, &self.read(&path, source.span)?, source.span)?;
            return Ok(());
        }
        let is_list = holds_cases(node);
        let cases = match &mut node.kind {
            Kind::List(cases) if is_list => &mut cases[..],
            _ => std::slice::from_mut(node),
        };
        for case in cases {
            if let Kind::Map(entries) = &mut case.common_mut().kind {
                entries.iter_mut().try_for_each(|entry| self.spreadsheets(&mut entry.value))?;
            }
        }
        Ok(())
    }

    fn sweep(&self, sweep: &mut YamlNode) -> Result<()> {
        match &mut sweep.kind {
            Kind::List(cases) => cases.iter_mut().try_for_each(|case| self.sweep(case.common_mut())),
            Kind::Map(entries) => entries.iter_mut().try_for_each(|entry| {
                if holds_cases(&entry.value) { self.sweep(&mut entry.value) } else { self.axis(&mut entry.value) }
            }),
            _ => Ok(()),
        }
    }

    /// Values stay as written, `$` and all. Only the ends of ranges and the names of files are expanded.
    fn axis(&self, axis: &mut YamlNode) -> Result<()> {
        if !axis.items().iter().any(|item| is_range(item) || file_source(item).is_some()) {
            return Ok(());
        }
        let mut values = Packer::default();
        for item in axis.items() {
            if let Some(source) = file_source(item) {
                let path = self.constant(&source.key, &source.value)?;
                let span = source.value.span;
                if source.key == "glob" {
                    let paths = self
                        .submitter
                        .glob(&path)
                        .map_err(|cause| unreadable(&path, &io::Error::other(cause), span))?;
                    self.file_bytes.spend(paths.iter().map(String::len).sum(), span)?;
                    add_values(&mut values, paths.iter().map(String::as_str), &path, (item.span, span))?;
                } else {
                    let text = self.read(&path, span)?;
                    let lines = text.lines().filter(|line| !line.trim().is_empty());
                    add_values(&mut values, lines, &path, (item.span, span))?;
                }
            } else {
                let mut value = item.clone();
                if let (true, Kind::Map(ends)) = (is_range(item), &mut value.kind) {
                    ends.iter_mut().try_for_each(|end| self.node(&end.key, &mut end.value, Stage::Submit))?;
                }
                values.push(value);
            }
        }
        axis.kind = Kind::List(values.finish());
        Ok(())
    }

    fn read(&self, path: &str, span: Span) -> Result<String> {
        let text = self.submitter.read(path).map_err(|cause| unreadable(path, &cause, span))?;
        self.file_bytes.spend(text.len(), span).map(|()| text)
    }
}

fn add_values<'a>(
    values: &mut Packer,
    found: impl Iterator<Item = &'a str> + Clone,
    path: &str,
    (item, path_span): (Span, Span),
) -> Result<()> {
    if found.clone().next().is_none() {
        return Err(Diagnostic::new(path_span, format!("the axis is empty: `{path}` gives no values")).hint(PATH_HINT));
    } else if found.clone().nth(MAX_POINTS as usize).is_some() {
        return Err(too_many_points(item));
    }
    for value in found {
        let _ = values.push(YamlNode::text_at(item, value));
    }
    Ok(())
}
