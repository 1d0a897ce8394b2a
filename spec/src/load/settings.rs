//! One point's load, with every field worked out.

use crate::syntax::diagnostic::{Diagnostic, Result};
use crate::syntax::field::Field;
use crate::syntax::fields::{LENGTHS, SLO, names};
use crate::syntax::node::{Kind, YamlNode};
use crate::syntax::params::Params;
use crate::syntax::units;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::time::Duration;

const MAX_REQUESTS: u32 = 100_000_000;
const MAX_AT_ONCE: u32 = 100_000;
const MAX_TOKENS: u32 = 10_000_000;
const DEFAULT_DURATION: Duration = Duration::from_secs(60);
const DEFAULT_REQUESTS: u32 = 1000;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);
/// With another value for any of these, the generator would count wrongly.
const OWN_IN_A_BODY: [&str; 7] = ["model", "prompt", "messages", "stream", "n", "max_tokens", "max_completion_tokens"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Api {
    Completions,
    Chat,
}

/// Each request draws one evenly, and both ends count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lengths {
    pub from: u32,
    pub to: u32,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Slo {
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub e2e_ms: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// It is a template, since only the node knows the job's ports.
    pub url: Option<String>,
    pub model: Option<String>,
    pub api: Api,
    /// Without one, requests go out as fast as `concurrency` lets them.
    pub rate: Option<f64>,
    /// Without one, the gaps are even.
    pub burstiness: Option<f64>,
    pub concurrency: Option<u32>,
    pub requests: Option<u32>,
    pub duration: Option<Duration>,
    pub input_tokens: Option<Lengths>,
    pub output_tokens: Option<Lengths>,
    pub prefix_tokens: Option<Lengths>,
    pub dataset: Option<String>,
    /// What 1 is among a trace's timestamps.
    pub trace_unit: Option<Duration>,
    pub slo: Option<Slo>,
    pub seed: Option<u64>,
    pub body: Map<String, Value>,
    pub request_timeout: Duration,
}

type Parsed<T> = std::result::Result<T, String>;

impl Settings {
    pub const DEFAULT_INPUT: Lengths = Lengths { from: 1024, to: 1024 };
    pub const DEFAULT_OUTPUT: Lengths = Lengths { from: 128, to: 128 };

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Gives how many requests to send and for how long, of which one at least is there. A trace has its own length.
    pub fn extent(&self) -> (Option<u32>, Option<Duration>) {
        let is_paced = self.rate.is_some() || self.concurrency.is_some();
        let (requests, duration) = match (self.requests, self.duration) {
            (None, None) if is_paced => (None, Some(DEFAULT_DURATION)),
            (None, None) => (Some(DEFAULT_REQUESTS), None),
            given => given,
        };
        match self.rate.zip(duration) {
            Some((rate, duration)) => {
                let due = ((rate * duration.as_secs_f64()).round() as u32).max(1);
                (Some(requests.map_or(due, |most| most.min(due))), None)
            }
            None => (requests, duration),
        }
    }
}

fn positive(text: &str) -> Parsed<f64> {
    text.parse().ok().filter(|number| (1e-6..=1e9).contains(number)).ok_or_else(|| "a number above 0".to_owned())
}

fn unless_infinite<T>(text: &str, parse: impl Fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    let is_infinite = ["inf", ".inf", "infinity"].iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_infinite { Ok(None) } else { parse(text).map(Some).map_err(|wanted| format!("{wanted}, or `inf`")) }
}

fn api(text: &str) -> Parsed<Api> {
    match text.to_ascii_lowercase().as_str() {
        "completions" => Ok(Api::Completions),
        "chat" => Ok(Api::Chat),
        _ => Err("`completions` or `chat`".to_owned()),
    }
}

fn trace_unit(text: &str) -> Parsed<Duration> {
    match text {
        "ms" => Ok(Duration::from_millis(1)),
        "s" => Ok(Duration::from_secs(1)),
        _ => Err("`ms` or `s`".to_owned()),
    }
}

struct Reader<'a> {
    node: &'a YamlNode,
    params: &'a Params,
}

impl Reader<'_> {
    /// An empty value counts as none, so that a sweep can leave a field out in some of its points.
    fn value<T>(&self, name: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Option<T>> {
        let Some(field) = Field::optional(self.node, name)? else { return Ok(None) };
        field.value(self.params, |text| if text.is_empty() { Ok(None) } else { parse(text).map(Some) })
    }

    fn error(&self, name: &str, message: &str) -> Diagnostic {
        let span = self.node.get(name).map_or(self.node.span, |node| node.span);
        Diagnostic::new(span, format!("{message}{}", self.params.clause()))
    }

    fn lengths(&self, name: &str, least: u32) -> Result<Option<Lengths>> {
        let length = |text: &str| units::whole(text, least, MAX_TOKENS);
        let Some(node @ YamlNode { kind: Kind::Map(_), .. }) = self.node.get(name) else {
            let exact = |text: &str| length(text).map_err(|wanted| format!("{wanted}, or `{{from: 100, to: 200}}`"));
            return Ok(self.value(name, exact)?.map(|exact| Lengths { from: exact, to: exact }));
        };
        let what = format!("`{name}`");
        node.only_keys(&what, &names(&[LENGTHS]))?;
        let end = |key| Field::new(key, node.require(&what, key)?)?.value(self.params, length);
        let lengths = Lengths { from: end("from")?, to: end("to")? };
        if lengths.from > lengths.to {
            return Err(self.error(name, "`from` is above `to`").hint("swap them"));
        }
        Ok(Some(lengths))
    }

    fn slo(&self) -> Result<Option<Slo>> {
        let Some(node) = self.node.get("slo") else { return Ok(None) };
        node.only_keys("`slo`", &names(&[SLO]))?;
        let bound = |name| Reader { node, ..*self }.value(name, positive);
        Ok(Some(Slo { ttft_ms: bound("ttft_ms")?, tpot_ms: bound("tpot_ms")?, e2e_ms: bound("e2e_ms")? }))
    }

    /// A job file keeps every value as text, so what looks like a number or a switch is sent as one.
    fn json(&self, node: &YamlNode) -> Result<Value> {
        match &node.kind {
            Kind::Map(entries) => entries.iter().map(|it| Ok((it.key.clone(), self.json(&it.value)?))).collect(),
            Kind::List(items) => items.iter().map(|item| self.json(item)).collect(),
            Kind::Text(_) => {
                let text = Field::new("body", node)?.expand(self.params)?;
                let typed = text.to_ascii_lowercase().parse().ok();
                Ok(typed
                    .filter(|it| matches!(it, Value::Null | Value::Bool(_) | Value::Number(_)))
                    .unwrap_or(text.into()))
            }
            _ => Ok(Value::Null),
        }
    }

    fn body(&self) -> Result<Map<String, Value>> {
        let object =
            |text: &str| text.parse().map_err(|_| r#"a mapping, or JSON such as `{"temperature": 0}`"#.to_owned());
        let body = match self.node.get("body") {
            Some(node @ YamlNode { kind: Kind::Map(_), .. }) => self.json(node)?.as_object().cloned(),
            _ => self.value("body", object)?,
        };
        let body: Map<String, Value> = body.unwrap_or_default();
        match OWN_IN_A_BODY.iter().find(|name| body.contains_key(**name)) {
            Some(name) => Err(self
                .error("body", &format!("`body` can't set `{name}`"))
                .hint("Berth sets it, by `model`, `input_tokens`, `output_tokens` or `dataset`")),
            None => Ok(body),
        }
    }

    fn check(&self, settings: &Settings) -> Result<()> {
        let is_all_at_once = settings.rate.is_none() && settings.concurrency.is_none() && settings.dataset.is_none();
        let (requests, _) = settings.extent();
        let least_input = settings.input_tokens.unwrap_or(Settings::DEFAULT_INPUT).from;
        if is_all_at_once && requests.is_none_or(|requests| requests > MAX_AT_ONCE) {
            let name = if requests.is_none() { "duration" } else { "requests" };
            let message =
                "with no `rate` and no `concurrency`, all requests go out at once, which is limited to 100,000";
            Err(self.error(name, message).hint("add `rate` or `concurrency`, or give a number of `requests`"))
        } else if requests > Some(MAX_REQUESTS) {
            Err(self.error("rate", "that is more than the limit of 100,000,000 requests").hint("shorten `duration`"))
        } else if settings.dataset.is_some() && (settings.input_tokens.is_some() || settings.prefix_tokens.is_some()) {
            let message = "`dataset` has its own prompts, so `input_tokens` and `prefix_tokens` would have no effect";
            Err(self.error("dataset", message).hint("remove them"))
        } else if settings.prefix_tokens.is_some_and(|prefix| prefix.to > least_input) {
            let message = "`prefix_tokens` is more than a prompt has";
            Err(self.error("prefix_tokens", message).hint("`input_tokens` counts the shared part too: raise it"))
        } else {
            Ok(())
        }
    }
}

pub(crate) fn parse(node: &YamlNode, params: &Params) -> Result<Settings> {
    let read = Reader { node, params };
    let text = |text: &str| Ok(text.to_owned());
    let settings = Settings {
        url: Field::optional(node, "url")?.map(|url| url.template.to_string()),
        model: read.value("model", text)?,
        api: read.value("api", api)?.unwrap_or(Api::Completions),
        rate: read.value("rate", |text| unless_infinite(text, positive))?.flatten(),
        burstiness: read.value("burstiness", |text| unless_infinite(text, positive))?.unwrap_or(Some(1.0)),
        concurrency: read
            .value("concurrency", |text| unless_infinite(text, |text| units::whole(text, 1, MAX_AT_ONCE)))?
            .flatten(),
        requests: read.value("requests", |text| units::whole(text, 1, MAX_REQUESTS))?,
        duration: read.value("duration", units::positive_duration)?,
        input_tokens: read.lengths("input_tokens", 1)?,
        output_tokens: read.lengths("output_tokens", 1)?,
        prefix_tokens: read.lengths("prefix_tokens", 0)?,
        dataset: read.value("dataset", text)?,
        trace_unit: read.value("trace_unit", trace_unit)?,
        slo: read.slo()?,
        seed: read.value("seed", |text| text.parse().map_err(|_| "a whole number from 0".to_owned()))?,
        body: read.body()?,
        request_timeout: read.value("request_timeout", units::positive_duration)?.unwrap_or(DEFAULT_TIMEOUT),
    };
    read.check(&settings).map(|()| settings)
}
