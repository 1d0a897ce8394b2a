//! A parsed job file. Parsing accepts all that was ever stored; what a new submit may not do is in `check`.

use crate::job::command::Command;
use crate::job::search::Search;
use crate::job::server::Server;
use crate::job::slurm::Slurm;
use crate::load::Load;
use crate::metrics::measure::Measure;
use crate::metrics::metric::expression;
use crate::metrics::metric::{Metric, MetricSource};
use crate::sweep::MAX_POINTS;
use crate::sweep::{Names, Sweep};
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::expr::Expr;
use crate::syntax::field::Field;
use crate::syntax::fields::{self, names};
use crate::syntax::node::{Entry, Kind, YamlNode};
use crate::syntax::params::Params;
use crate::syntax::template::Template;
use crate::syntax::units;
use berth_model::Notify;
use std::time::Duration;

/// What few jobs have is boxed, since a controller holds one of these for each that waits.
#[derive(Debug)]
pub struct Spec {
    pub name: String,
    /// A service has neither of these two.
    pub run: Option<Command>,
    pub load: Option<Box<Load>>,
    /// It has the one of `server`, or those of `servers`.
    pub servers: Box<[Server]>,
    pub inherit_env: bool,
    /// A container gets the submitter's environment only if the job says so.
    pub containers_inherit_env: bool,
    pub sync: bool,
    pub preemptible: bool,
    pub secrets: Vec<String>,
    pub after: Vec<u64>,
    pub after_any: Vec<u64>,
    pub priority: i32,
    pub repeat: u32,
    pub max_parallel: Option<u32>,
    pub on_failure: OnFailure,
    pub mix_gpu_models: bool,
    pub pin: bool,
    pub requeue_after: Option<Duration>,
    pub notify: Option<Box<Notify>>,
    pub measure: Option<Box<Measure>>,
    pub slurm: Option<Box<Slurm>>,
    pub metrics: Vec<Metric>,
    pub check: Option<Box<Expr>>,
    pub search: Option<Box<Search>>,
    /// Whether the job has `sweep` or `repeat`. Its points then have ids of their own, even if there is just one.
    pub is_sweep: bool,
    pub(crate) env: Box<[(Span, Field)]>,
    pub(crate) sweep: Sweep,
    pub(crate) swept: Names,
    pub(crate) derive: Box<[(String, Span, Expr)]>,
    pub(crate) filter: Option<Box<Expr>>,
    pub(crate) cutoff: Option<Box<Cutoff>>,
    pub(crate) warmup: Option<Box<Warmup>>,
    /// The request's and the run's fields. One that is a list or a mapping has an element for each item.
    pub(crate) fields: Box<[(&'static str, Field)]>,
    pub(crate) spans: Box<[(&'static str, Span)]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnFailure {
    Continue,
    Stop,
}

#[derive(Debug)]
pub(crate) struct Cutoff {
    pub axis: String,
    pub axis_span: Span,
    pub when: Expr,
}

#[derive(Debug)]
pub(crate) struct Warmup {
    pub with: Vec<(String, Span, String)>,
    pub timeout: Option<Field>,
    pub stop_signal: Option<Field>,
}

impl Spec {
    pub(crate) fn parse(root: &YamlNode) -> Result<Spec> {
        check_keys(root)?;
        let run = root.get("run").map(|node| Command::parse("`run`", node)).transpose()?;
        let servers: Box<[Server]> = Server::parse_all(root)?.into();
        let load = root.get("load").map(Load::parse).transpose()?.map(Box::new);
        let command = run.as_ref().or(servers.first().map(|server| &server.run));
        if command.is_none() && load.is_none() {
            return Err(Diagnostic::new(root.span, "the job has nothing to run")
                .hint("add `run:` to the file, pass `--run 'COMMAND'`, or put the command after `--`"));
        }
        let (sweep, swept) = Sweep::parse(root.get("sweep"))?;
        let repeat = constant(root, "repeat", |text| units::whole(text, 1, MAX_POINTS))?.unwrap_or(1);
        let on_failure = |text: &str| match text.to_ascii_lowercase().as_str() {
            "continue" => Ok(OnFailure::Continue),
            "stop" => Ok(OnFailure::Stop),
            _ => Err("`continue` or `stop`".to_owned()),
        };
        let requeue_after = |text: &str| match units::duration(text) {
            _ if text == "never" => Ok(None),
            Ok(period) if period >= Duration::from_secs(1) => Ok(Some(period)),
            _ => Err("`never`, or a duration of a second or more, such as `2m`".to_owned()),
        };
        let inherit_env = constant(root, "inherit_env", units::boolean)?;
        let job_id = |text: &str| text.parse().map_err(|_| "the id of a whole job, such as `12`".to_owned());
        let derived = |entry: &Entry| Ok((entry.key.clone(), entry.key_span, expression(&entry.key, &entry.value)?));
        let mut spec = Spec {
            name: constant(root, "name", |text| Ok(text.to_owned()))?
                .unwrap_or_else(|| command.map_or("load".to_owned(), Command::name)),
            inherit_env: inherit_env.unwrap_or(root.get("image").is_none()),
            containers_inherit_env: inherit_env.unwrap_or(false),
            sync: constant(root, "sync", units::boolean)?.unwrap_or(false),
            preemptible: constant(root, "preemptible", units::boolean)?.unwrap_or(false),
            secrets: constants(root, "secrets", |text| Ok(text.to_owned()))?,
            after: constants(root, "after", job_id)?,
            after_any: constants(root, "after_any", job_id)?,
            priority: constant(root, "priority", |text| text.parse().map_err(|_| "a whole number".into()))?
                .unwrap_or(0),
            max_parallel: constant(root, "max_parallel", |text| units::whole(text, 1, MAX_POINTS))?,
            on_failure: constant(root, "on_failure", on_failure)?.unwrap_or(OnFailure::Continue),
            mix_gpu_models: constant(root, "mix_gpu_models", units::boolean)?.unwrap_or(false),
            pin: constant(root, "pin", units::boolean)?.unwrap_or(false),
            requeue_after: constant(root, "requeue_after", requeue_after)?.flatten(),
            notify: root.get("notify").map(|_| notify(root)).transpose()?.map(Box::new),
            measure: root.get("measure").map(Measure::parse).transpose()?.map(Box::new),
            slurm: root.get("slurm").map(Slurm::parse).transpose()?.map(Box::new),
            metrics: Metric::parse_all(entries(root, "metrics")?)?,
            check: root.get("check").map(|node| expression("check", node)).transpose()?.map(Box::new),
            search: root.get("search").map(Search::parse).transpose()?.map(Box::new),
            is_sweep: root.get("sweep").is_some() || repeat > 1,
            env: variables(root)?,
            derive: entries(root, "derive")?.iter().map(derived).collect::<Result<_>>()?,
            filter: root.get("where").map(|node| expression("where", node)).transpose()?.map(Box::new),
            cutoff: root.get("cutoff").map(Cutoff::parse).transpose()?.map(Box::new),
            warmup: root.get("warmup").map(Warmup::parse).transpose()?.map(Box::new),
            fields: point_fields(root)?.into(),
            spans: names(&fields::TOP_LEVEL)
                .into_iter()
                .filter_map(|name| Some((name, root.get(name)?.span)))
                .collect(),
            run,
            load,
            servers,
            repeat,
            sweep,
            swept,
        };
        if spec.param_names().contains(&"inf") || spec.metrics.iter().any(|metric| metric.name == "inf") {
            spec.expressions().try_for_each(Expr::take_inf_for_a_name)?;
        }
        Ok(spec)
    }

    fn expressions(&mut self) -> impl Iterator<Item = &mut Expr> {
        let computed = self.metrics.iter_mut().filter_map(|metric| match &mut metric.source {
            MetricSource::Expr(expr) => Some(expr),
            _ => None,
        });
        let conditions = self.filter.as_deref_mut().into_iter().chain(self.check.as_deref_mut());
        let cutoff = self.cutoff.as_mut().map(|cutoff| &mut cutoff.when);
        let search = self.search.iter_mut().flat_map(|search| search.expressions_mut());
        self.derive.iter_mut().map(|(.., expr)| expr).chain(conditions).chain(cutoff).chain(computed).chain(search)
    }

    /// Swept parameters, then derived ones.
    pub fn param_names(&self) -> Vec<&str> {
        self.swept.keys().map(|name| &**name).chain(self.derive.iter().map(|(name, ..)| name.as_str())).collect()
    }

    pub fn derived_params(&self) -> impl Iterator<Item = &str> {
        self.derive.iter().map(|(name, ..)| name.as_str())
    }

    /// The parameters that are written as ranges.
    pub fn range_params(&self) -> Vec<&str> {
        self.sweep.range_params().into_iter().collect()
    }

    pub fn env(&self) -> impl Iterator<Item = (&str, &Template)> {
        self.env.iter().map(|(_, field)| (field.name.as_str(), &field.template))
    }

    pub(crate) fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|(known, _)| *known == name).map(|(_, field)| field)
    }

    pub fn is_service(&self) -> bool {
        self.run.is_none() && self.load.is_none()
    }

    pub(crate) fn load_fields(&self) -> impl Iterator<Item = &Field> {
        self.load.iter().flat_map(|load| &load.fields)
    }

    pub fn has_cutoff(&self) -> bool {
        self.cutoff.is_some()
    }

    /// Even with one node, such a job gets the variables that `torchrun` reads.
    pub fn has_nodes(&self) -> bool {
        self.field("nodes").is_some()
    }

    pub fn has_timeout(&self) -> bool {
        self.field("timeout").is_some()
    }

    pub fn has_image(&self) -> bool {
        self.field("image").is_some() || self.servers.iter().any(|server| server.image.is_some())
    }

    /// `sync` ships the working directory itself if all points have the same, and otherwise the submitter's.
    pub fn workdir_varies(&self) -> bool {
        self.field("workdir").is_some_and(|field| !field.template.names().is_empty())
    }

    pub fn has_warmup(&self) -> bool {
        self.warmup.is_some()
    }

    /// Where a top-level field's value stands, for errors that only the cluster can find.
    pub fn span_of(&self, field: &str) -> Span {
        self.spans.iter().find(|(name, _)| *name == field).map(|(_, span)| *span).unwrap_or_default()
    }
}

pub(crate) fn check_keys(root: &YamlNode) -> Result<()> {
    let known = names(&fields::TOP_LEVEL);
    root.only_keys("the job", &known).map_err(|error| {
        let entries = root.entries("the job").unwrap_or_default();
        match entries.iter().map(|entry| entry.key.as_str()).find(|key| !known.contains(key)) {
            Some("command" | "cmd" | "script") => error.hint("did you mean `run`?"),
            _ => error,
        }
    })
}

pub(crate) fn entries<'a>(parent: &'a YamlNode, key: &str) -> Result<&'a [Entry]> {
    parent.get(key).map_or(Ok(&[]), |node| node.entries(&format!("`{key}`")))
}

/// Gives the entries of `env`, each with the place of its name.
pub(crate) fn variables(parent: &YamlNode) -> Result<Box<[(Span, Field)]>> {
    let variable = |entry: &Entry| match entry.value.kind {
        Kind::Empty => Ok((entry.key_span, Field::new(&entry.key, &YamlNode::text_at(entry.key_span, ""))?)),
        _ => Ok((entry.key_span, Field::new(&entry.key, &entry.value)?)),
    };
    entries(parent, "env")?.iter().map(variable).collect()
}

type Parse<T> = std::result::Result<T, String>;

pub(crate) fn constant<T>(root: &YamlNode, name: &str, parse: impl Fn(&str) -> Parse<T>) -> Result<Option<T>> {
    Field::optional(root, name)?.map(|field| field.value(&Params::default(), parse)).transpose()
}

/// A list, or one text with commas.
pub(crate) fn constants<T>(root: &YamlNode, name: &str, parse: impl Fn(&str) -> Parse<T>) -> Result<Vec<T>> {
    let mut values = Vec::new();
    for item in root.get(name).map_or(&[][..], YamlNode::items) {
        let parse_each = |text: &str| text.split(',').map(|word| parse(word.trim())).collect::<Parse<Vec<T>>>();
        values.extend(Field::new(name, item)?.value(&Params::default(), parse_each)?);
    }
    Ok(values)
}

fn notify(root: &YamlNode) -> Result<Notify> {
    let name = |text: &str| Ok(text.into());
    let Some(fields) = root.get("notify").filter(|node| matches!(node.kind, Kind::Map(_))) else {
        return Ok(Notify { to: constant(root, "notify", name)?.unwrap_or_default(), is_only_for_failure: false });
    };
    fields.only_keys("`notify`", &names(&[fields::NOTIFY]))?;
    fields.require("`notify`", "to")?;
    let is_failure = |text: &str| match text.to_ascii_lowercase().as_str() {
        "end" => Ok(false),
        "failure" => Ok(true),
        _ => Err("`end` or `failure`".to_owned()),
    };
    Ok(Notify {
        to: constant(fields, "to", name)?.unwrap_or_default(),
        is_only_for_failure: constant(fields, "on", is_failure)?.unwrap_or(false),
    })
}

fn point_fields(root: &YamlNode) -> Result<Vec<(&'static str, Field)>> {
    let mut fields = Vec::new();
    for name in names(&[fields::REQUEST, fields::RUN]) {
        let Some(node) = root.get(name) else { continue };
        match name {
            "labels" => {
                for entry in node.entries("`labels`")? {
                    fields.push((name, Field::new(&entry.key, &entry.value)?));
                }
            }
            "gpu_ids" if node.items().is_empty() => {
                return Err(Diagnostic::new(node.span, "`gpu_ids` is empty").hint("remove it to allow any GPU"));
            }
            "gpu_ids" | "mounts" => {
                for item in node.items() {
                    fields.push((name, Field::new(name, item)?));
                }
            }
            _ => fields.push((name, Field::new(name, node)?)),
        }
    }
    Ok(fields)
}

impl Cutoff {
    fn parse(node: &YamlNode) -> Result<Cutoff> {
        node.only_keys("`cutoff`", &names(&[fields::CUTOFF]))?;
        let axis = node.require("`cutoff`", "axis")?;
        let when = expression("when", node.require("`cutoff`", "when")?)?;
        Ok(Cutoff { axis: axis.text("`axis`")?.to_owned(), axis_span: axis.span, when })
    }
}

impl Warmup {
    fn parse(node: &YamlNode) -> Result<Warmup> {
        node.only_keys("`warmup`", &names(&[fields::WARMUP]))?;
        let value = |entry: &Entry| Ok((entry.key.clone(), entry.key_span, entry.value.text("this")?.to_owned()));
        Ok(Warmup {
            with: entries(node, "with")?.iter().map(value).collect::<Result<_>>()?,
            timeout: Field::optional(node, "timeout")?,
            stop_signal: Field::optional(node, "stop_signal")?,
        })
    }
}
