//! The `load` field: its settings for one point, and what the load generator gives back.

mod settings;

pub(crate) use settings::parse;
pub use settings::{Api, Lengths, Settings, Slo};

use crate::syntax::diagnostic::{COMMAND_LINE, Diagnostic, Result, Sources, Span};
use crate::syntax::field::Field;
use crate::syntax::fields::{LOAD, names};
use crate::syntax::node::{Kind, YamlNode};
use crate::syntax::params::Params;
use crate::syntax::template::Template;
use crate::syntax::yaml::flag_value;
use serde::{Deserialize, Serialize};

/// The hidden command of the binary that runs a job's load. Its argument is the [`Settings`] as JSON.
pub const COMMAND: &str = "__load";
pub const KEY_VARIABLE: &str = "OPENAI_API_KEY";
/// In a job, the generator prints these two lines. The agent measures from the last of the first to the second.
pub const WINDOW_BEGINS: &str = "load: the window for energy begins";
pub const WINDOW_ENDS: &str = "load: the window for energy ends";
/// It is in the output directory, and holds the [`Summary`].
pub const SUMMARY_FILE: &str = "load.json";
pub const J_PER_TOKEN: &str = "j_per_token";

/// They are in the order of their columns.
pub const METRICS: [&str; 27] = [
    "completed",
    "failed_requests",
    "requests_per_s",
    "output_tokens_per_s",
    "total_tokens_per_s",
    "goodput_per_s",
    "mean_ttft_ms",
    "p50_ttft_ms",
    "p90_ttft_ms",
    "p95_ttft_ms",
    "p99_ttft_ms",
    "mean_tpot_ms",
    "p50_tpot_ms",
    "p90_tpot_ms",
    "p95_tpot_ms",
    "p99_tpot_ms",
    "mean_itl_ms",
    "p50_itl_ms",
    "p90_itl_ms",
    "p95_itl_ms",
    "p99_itl_ms",
    "mean_e2e_ms",
    "p50_e2e_ms",
    "p90_e2e_ms",
    "p95_e2e_ms",
    "p99_e2e_ms",
    "client_lag_ms",
];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub metrics: Vec<(String, Option<f64>)>,
    pub warnings: Vec<String>,
    /// Why the load has failed.
    pub failure: Option<String>,
    pub window: Option<Window>,
}

/// The stretch between the two lines.
#[derive(Debug, Serialize, Deserialize)]
pub struct Window {
    pub output_tokens_per_s: Option<f64>,
    /// If it isn't, it is the whole run.
    pub is_steady: bool,
}

/// The field as it is written, which may name parameters.
#[derive(Debug)]
pub struct Load {
    pub(crate) node: YamlNode,
    /// Every value in it, at any depth.
    pub(crate) fields: Vec<Field>,
}

fn collect_fields(name: &str, node: &YamlNode, fields: &mut Vec<Field>) -> Result<()> {
    match &node.kind {
        Kind::Map(entries) => entries.iter().try_for_each(|entry| collect_fields(&entry.key, &entry.value, fields)),
        Kind::List(items) => items.iter().try_for_each(|item| collect_fields(name, item, fields)),
        Kind::Text(_) => Field::new(name, node).map(|field| fields.push(field)),
        _ => Ok(()),
    }
}

impl Load {
    pub(crate) fn parse(node: &YamlNode) -> Result<Load> {
        let mut node = node.clone();
        if node.kind == Kind::Empty {
            node.kind = Kind::Map(Vec::new());
        }
        node.only_keys("`load`", &names(&[LOAD]))?;
        let mut fields = Vec::new();
        collect_fields("load", &node, &mut fields)?;
        Ok(Load { node, fields })
    }

    pub(crate) fn url(&self) -> Option<&str> {
        self.node.get("url")?.text("").ok()
    }
}

/// The flags of `ctl load`, which are checked as the fields of those names are.
#[derive(Default)]
pub struct Flags {
    pub sources: Sources,
    values: Vec<(&'static str, String, Span)>,
}

impl Flags {
    pub fn set(&mut self, field: &'static str, value: &str) {
        let text = format!("--{} {value}", field.replace('_', "-"));
        let span = self.sources.add(COMMAND_LINE, &text).part(text.len() - value.len(), text.len());
        self.values.push((field, value.to_owned(), span));
    }

    pub fn settings(&self) -> std::result::Result<Settings, Diagnostic> {
        let mut root = YamlNode { span: Span::default(), kind: Kind::Map(Vec::new()) };
        for (field, value, span) in &self.values {
            // The shell has expanded what there was to expand.
            let literal = Template::literal(value).to_string();
            let node = if *field == "body" { YamlNode::text_at(*span, literal) } else { flag_value(&literal, *span)? };
            root.set(field, *span, node);
        }
        parse(&root, &Params::default())
    }
}
