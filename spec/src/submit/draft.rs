//! A job on its way from a file and flags to a submit.

use crate::job::plan::Plan;
use crate::job::spec::{Spec, check_keys};
use crate::submit::bind;
use crate::submit::check::size::{self, MAX_JOB_BYTES};
use crate::sweep::spreadsheet;
use crate::syntax::diagnostic::{COMMAND_LINE, Diagnostic, Result, Sources, Span};
use crate::syntax::fields::ANCHORS_PREFIX;
use crate::syntax::node::{Entry, Kind, YamlNode};
use crate::syntax::shapes::holds_cases;
use crate::syntax::template::Template;
use crate::syntax::yaml::flag_value;
use crate::syntax::{json, rows, yaml};
use std::path::Path;

/// What a job file can read on the submitter's machine.
pub trait Submitter {
    fn variable(&self, name: &str) -> Option<String>;
    /// The matching paths, sorted.
    fn glob(&self, pattern: &str) -> std::result::Result<Vec<String>, String>;
    fn read(&self, path: &str) -> std::io::Result<String>;
    /// The text, if this is a regular file that is small enough to be a script.
    fn script(&self, _path: &str) -> Option<String> {
        None
    }
}

/// A script that a command names, which counts from the job's `workdir`.
pub(crate) fn read_script(root: &YamlNode, path: &str, submitter: &impl Submitter) -> Option<String> {
    let workdir = Template::parse(root.get("workdir").map_or(Ok(""), |workdir| workdir.text("")).ok()?).ok()?;
    let workdir = workdir.expand(&|name| submitter.variable(name)).unwrap_or_default();
    submitter.script(Path::new(&workdir).join(path).to_str()?)
}

pub struct Submission {
    root: YamlNode,
    pub plan: Plan,
    pub warnings: Vec<Diagnostic>,
}

impl Submission {
    /// The job with nothing left to read on the submitter's machine. [`Plan::from_json`] reads it.
    ///
    /// It is written anew each time, since it can be several times as large as all else.
    pub fn json(&self) -> String {
        json::write(&self.root)
    }
}

pub struct Draft {
    pub sources: Sources,
    pub(crate) root: YamlNode,
    pub(crate) axes: Vec<Axis>,
}

/// From `--sweep`.
pub(crate) struct Axis {
    pub name: String,
    pub name_span: Span,
    pub values: YamlNode,
}

impl Default for Draft {
    fn default() -> Self {
        Self { sources: Sources::default(), root: empty_map(Span::default()), axes: Vec::new() }
    }
}

pub(crate) fn empty_map(span: Span) -> YamlNode {
    YamlNode { span, kind: Kind::Map(Vec::new()) }
}

impl Draft {
    pub fn load(&mut self, file_name: &str, text: &str) -> Result<()> {
        let whole = self.sources.add(file_name, text);
        self.root = match yaml::parse(text, whole)? {
            YamlNode { kind: Kind::Empty, .. } => empty_map(whole),
            root => root,
        };
        if let Kind::Map(entries) = &mut self.root.kind {
            entries.retain(|entry| !entry.key.starts_with(ANCHORS_PREFIX));
        }
        check_keys(&self.root)
    }

    /// Passes each job that `after` or `after_any` names, to be replaced by its id.
    pub async fn resolve_dependencies<E>(
        &mut self,
        mut resolve: impl AsyncFnMut(&str) -> std::result::Result<u64, E>,
    ) -> std::result::Result<(), E> {
        for field in ["after", "after_any"] {
            for item in self.root.get_mut(field).map_or(&mut [][..], YamlNode::items_mut) {
                let Kind::Text(text) = &mut item.kind else { continue };
                let mut jobs = Vec::new();
                for job in text.split(',').map(str::trim) {
                    let is_a_name = job.contains(char::is_alphabetic) && !job.contains('$');
                    jobs.push(if is_a_name { resolve(job).await?.to_string() } else { job.to_owned() });
                }
                *text = jobs.join(",");
            }
        }
        Ok(())
    }

    /// Names the job, unless it has a name.
    pub fn default_name(&mut self, name: &str) {
        if self.root.get("name").is_none() {
            let name = YamlNode::text_at(Span::default(), Template::literal(name).to_string());
            self.root.set("name", Span::default(), name);
        }
    }

    /// Records a flag as a source, and gives the place of its value.
    fn flag(&mut self, flag: &str, value: &str) -> Span {
        let text = format!("--{} {value}", flag.replace('_', "-"));
        self.sources.add(COMMAND_LINE, &text).part(text.len() - value.len(), text.len())
    }

    pub fn set(&mut self, field: &str, value: &str) {
        let span = self.flag(field, value);
        self.root.set(field, span, YamlNode::text_at(span, value));
    }

    pub fn set_list(&mut self, field: &str, flag: &str, values: &[String]) {
        let span = self.flag(flag, &values.join(" "));
        let items = values.iter().map(|value| YamlNode::text_at(span, value)).collect();
        self.root.set(field, span, YamlNode { span, kind: Kind::List(items) });
    }

    fn assignment<'a>(&mut self, flag: &str, text: &'a str) -> Result<(&'a str, Span, &'a str, Span)> {
        let span = self.flag(flag, text);
        let (key, value) = text.split_once('=').ok_or_else(|| {
            Diagnostic::new(span, format!("`--{flag}` needs a name and a value"))
                .hint(format!("write `--{flag} NAME=VALUE`"))
        })?;
        Ok((key, span.part(0, key.len()), value, span.part(key.len() + 1, text.len())))
    }

    /// Sets one entry of a mapping such as `env`, from a flag's `KEY=VALUE`.
    pub fn set_entry(&mut self, field: &str, flag: &str, assignment: &str) -> Result<()> {
        let (key, key_span, value, value_span) = self.assignment(flag, assignment)?;
        let may_be_a_mapping = field == "metrics" || (field == "load" && key != "body");
        let value =
            if may_be_a_mapping { flag_value(value, value_span)? } else { YamlNode::text_at(value_span, value) };
        self.set_within(field, key, key_span, value);
        Ok(())
    }

    pub(crate) fn set_within(&mut self, field: &str, key: &str, key_span: Span, value: YamlNode) {
        if self.root.get(field).is_none() {
            self.root.set(field, key_span, empty_map(key_span));
        }
        if let Some(map) = self.root.get_mut(field) {
            map.set(key, key_span, value);
        }
    }

    /// `rate=1,2,4` as a row of CSV, or YAML after the `=` if that starts with a bracket: `rate={from: 1, to: 9}`.
    pub fn set_axis(&mut self, assignment: &str) -> Result<()> {
        let (name, name_span, text, span) = self.assignment("sweep", assignment)?;
        let mut values = match text {
            "" => YamlNode { span: name_span, kind: Kind::Empty },
            _ if text.starts_with(['{', '[']) => yaml::parse(text, span).map_err(|error| {
                error.hint(r#"values that start with a bracket go in double quotes: 'v="[8,16]","[32,64]"'"#)
            })?,
            _ => spreadsheet::row(text, span)?,
        };
        // Each case that has the parameter gets a copy, and copies of packed values share their text.
        if let Kind::List(items) = &mut values.kind
            && items.iter().all(|item| matches!(item.kind, Kind::Text(_)))
        {
            *items = rows::packed(items.drain(..).map(|item| YamlNode { span, ..item }));
        }
        self.axes.push(Axis { name: name.to_owned(), name_span, values });
        Ok(())
    }

    pub fn finish(&self, submitter: &impl Submitter) -> Result<Submission> {
        check_keys(&self.root)?;
        size::check_fields(&self.root)?;
        let mut root = self.root.clone();
        bind::bind(&mut root, &self.axes, submitter)?;
        if json::length(&root, MAX_JOB_BYTES).is_none() {
            return Err(size::job_too_large(root.get("sweep").map_or(root.span, |sweep| sweep.span)));
        }
        let (mut plan, mut warnings) = Plan::checked(&root)?;
        let may_overlap = plan.total() > 1 && plan.spec.max_parallel.is_none();
        if let Some(path) = may_overlap.then(|| plan.spec.path_that_points_share()).flatten() {
            let span = plan.spec.span_of("run");
            warnings.push(
                Diagnostic::new(
                    span,
                    format!("all points pass their results through `{path}`, so they run one at a time"),
                )
                .hint("to run them side by side, keep that file in `$BERTH_OUTPUT_DIR`, or set `max_parallel`"),
            );
            root.set("max_parallel", span, YamlNode::text_at(span, "1"));
            plan = Plan::new(Spec::parse(&root)?)?;
        }
        Ok(Submission { root, plan, warnings })
    }
}

impl Axis {
    /// `charge` is given the bytes of each copy of the values, and may refuse it.
    pub fn lay_over(&self, root: &mut YamlNode, charge: &impl Fn(usize) -> Result<()>) -> Result<()> {
        let Axis { name, name_span, values } = self;
        let mut sweep = root.get_mut("sweep").map_or_else(|| empty_map(*name_span), std::mem::take);
        let bytes = values.measure().0;
        if !replace_axis(&mut sweep, name, &|| charge(bytes).map(|()| values.clone()))? {
            if let Kind::List(_) = sweep.kind {
                let cases = Entry { key: "(cases)".to_owned(), key_span: sweep.span, value: sweep };
                sweep = YamlNode { span: cases.key_span, kind: Kind::Map(vec![cases]) };
            }
            sweep.set(name, *name_span, values.clone());
        }
        root.set("sweep", *name_span, sweep);
        Ok(())
    }
}

fn replace_axis(sweep: &mut YamlNode, name: &str, values: &impl Fn() -> Result<YamlNode>) -> Result<bool> {
    let mut replaced = false;
    match &mut sweep.kind {
        Kind::List(cases) => {
            for case in cases {
                replaced |= replace_axis(case.common_mut(), name, values)?;
            }
        }
        Kind::Map(entries) => {
            for entry in entries {
                if holds_cases(&entry.value) {
                    replaced |= replace_axis(&mut entry.value, name, values)?;
                } else if entry.key == name {
                    entry.value = values()?;
                    replaced = true;
                }
            }
        }
        _ => {}
    }
    Ok(replaced)
}
