//! `ctl load`, and the same generator as a job's `load`.

use crate::output::failure::{mistake, misuse};
use crate::output::{self, json_number, note, readable, stdout};
use anyhow::{Context, Result, anyhow};
use berth_load::{Edge, Error, Run};
use berth_spec::Template;
use berth_spec::load::{self, Settings, Summary};
use clap::Args;
use serde_json::{Map, Value};
use std::fs::File;
use std::io::{self, LineWriter, Write};
use std::path::{Path, PathBuf};

const REQUESTS_FILE: &str = "requests.jsonl";
const DEFAULT_URL: &str = "http://localhost:${BERTH_PORT:-8000}";

// Values stay text here, so that a flag and a field are checked by the same code.
#[derive(Args)]
pub struct Flags {
    /// The server's base URL. Its key is read from OPENAI_API_KEY [default: http://localhost:8000, or $BERTH_PORT]
    #[arg(long)]
    url: Option<String>,
    /// [default: the server's first]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// [default: completions]
    #[arg(long, value_name = "completions|chat")]
    api: Option<String>,
    /// Requests a second [default: inf]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    rate: Option<String>,
    /// 1 is Poisson, less is burstier, and inf is even [default: 1]
    #[arg(long, value_name = "N")]
    burstiness: Option<String>,
    /// The most at once. Alone, it is that many users, each sending when its reply has ended
    #[arg(long, value_name = "N")]
    concurrency: Option<String>,
    /// Stop sending after this many [default: 1000, with no rate and no concurrency]
    #[arg(long, value_name = "N")]
    requests: Option<String>,
    /// Stop sending after this long [default: 60s, with a rate or a concurrency]
    #[arg(long, value_name = "DURATION")]
    duration: Option<String>,
    /// A number, or '{from: 512, to: 2048}' [default: 1024]
    #[arg(long, value_name = "N")]
    input_tokens: Option<String>,
    /// The same, for replies [default: 128]
    #[arg(long, value_name = "N")]
    output_tokens: Option<String>,
    /// How much of its start a prompt shares with all others [default: 0]
    #[arg(long, value_name = "N")]
    prefix_tokens: Option<String>,
    /// ShareGPT's JSON, or JSON Lines of prompts or of a timed trace [default: made-up prompts]
    #[arg(long, value_name = "FILE")]
    dataset: Option<String>,
    /// The unit of a trace's timestamps [default: ms]
    #[arg(long, value_name = "ms|s")]
    trace_unit: Option<String>,
    /// Bounds for goodput_per_s, among ttft_ms, tpot_ms and e2e_ms: ttft_ms=500,tpot_ms=50
    #[arg(long, value_name = "NAME=MS,…")]
    slo: Vec<String>,
    /// Send the same prompts at the same times again
    #[arg(long, value_name = "N")]
    seed: Option<String>,
    /// More fields for each request: '{"temperature": 0}'
    #[arg(long, value_name = "JSON")]
    body: Option<String>,
    /// A request has failed this long after it was sent [default: 1h]
    #[arg(long, value_name = "DURATION")]
    request_timeout: Option<String>,
    /// Write requests.jsonl there, with a line for each request
    #[arg(short, long, value_name = "DIR", env = "BERTH_OUTPUT_DIR")]
    output_dir: Option<PathBuf>,
    /// Print one JSON object of the metrics
    #[arg(long)]
    json: bool,
}

impl Flags {
    /// Gives all of `--slo` as one mapping.
    fn slo(&self) -> Option<String> {
        let bounds = self.slo.iter().map(|text| text.trim_matches(['{', '}']).replace(['=', ':'], ": "));
        (!self.slo.is_empty()).then(|| format!("{{{}}}", output::joined(bounds, ", ")))
    }

    fn settings(&self) -> Result<Settings> {
        let mut fields = load::Flags::default();
        for (field, value) in [
            ("url", &self.url),
            ("model", &self.model),
            ("api", &self.api),
            ("rate", &self.rate),
            ("burstiness", &self.burstiness),
            ("concurrency", &self.concurrency),
            ("requests", &self.requests),
            ("duration", &self.duration),
            ("input_tokens", &self.input_tokens),
            ("output_tokens", &self.output_tokens),
            ("prefix_tokens", &self.prefix_tokens),
            ("dataset", &self.dataset),
            ("trace_unit", &self.trace_unit),
            ("slo", &self.slo()),
            ("seed", &self.seed),
            ("body", &self.body),
            ("request_timeout", &self.request_timeout),
        ] {
            if let Some(value) = value {
                fields.set(field, value);
            }
        }
        fields.settings().map_err(|error| mistake(&fields.sources, &error))
    }
}

fn run(settings: &Settings, directory: Option<&Path>, on_window: &dyn Fn(Edge)) -> Result<Summary, Error> {
    let url = Template::parse(settings.url.as_deref().unwrap_or(DEFAULT_URL))
        .and_then(|url| url.expand(&|name| std::env::var(name).ok()))
        .map_err(|cause| Error::Input(format!("in `url`, {cause}")))?;
    let key = std::env::var(load::KEY_VARIABLE).ok();
    berth_load::run(Run { settings, url: &url, key, open_log: &|| open_log(directory), on_window })
}

/// It is written by the line, so that a load which is stopped leaves all that it has measured.
fn open_log(directory: Option<&Path>) -> Result<Box<dyn Write>, Error> {
    let Some(directory) = directory else { return Ok(Box::new(io::sink())) };
    let file = std::fs::create_dir_all(directory).and_then(|()| File::create(directory.join(REQUESTS_FILE)));
    let file = file.map_err(|error| Error::Input(format!("can't write to {}: {error}", directory.display())))?;
    Ok(Box::new(LineWriter::new(file)))
}

fn print_table(summary: &Summary) -> io::Result<()> {
    const STATISTICS: [&str; 5] = ["mean", "p50", "p90", "p95", "p99"];
    let value = |name: &str| summary.metrics.iter().find(|(known, _)| known == name).and_then(|(_, value)| *value);
    let is_a_latency = |name: &str| name.split_once('_').is_some_and(|(start, _)| STATISTICS.contains(&start));
    let totals = summary.metrics.iter().filter(|(name, value)| !is_a_latency(name) && value.is_some());
    let mut out = stdout();
    output::table(&mut out, &["metric", "value"], totals.map(|(name, value)| vec![name.clone(), readable(*value)]))?;
    writeln!(out)?;
    let latencies = ["ttft_ms", "tpot_ms", "itl_ms", "e2e_ms"].into_iter().map(|latency| {
        let values = STATISTICS.map(|statistic| readable(value(&format!("{statistic}_{latency}"))));
        [latency.to_owned()].into_iter().chain(values).collect()
    });
    output::table(&mut out, &[&["latency"][..], &STATISTICS].concat(), latencies)
}

/// With no request completed, there is nothing to show but the cause.
fn conclude(result: Result<Summary, Error>, as_json: bool) -> Result<u8> {
    let summary = match result {
        Ok(summary) => summary,
        Err(Error::Input(cause)) => return Err(misuse(cause)),
        Err(error) => return Err(anyhow!("{error}")),
    };
    if summary.window.is_some() && as_json {
        let metrics = summary.metrics.iter().map(|(name, value)| (name.clone(), json_number(*value)));
        output::line(Value::Object(Map::from_iter(metrics)))?;
    } else if summary.window.is_some() {
        print_table(&summary)?;
    }
    for warning in &summary.warnings {
        note(format!("warning: {warning}"));
    }
    summary.failure.map_or(Ok(0), |failure| Err(anyhow!(failure)))
}

pub fn load(flags: Flags) -> Result<u8> {
    let settings = flags.settings()?;
    let bar = output::Bar::new("{spinner} {elapsed}  sending requests");
    let result = run(&settings, flags.output_dir.as_deref(), &|_| {});
    drop(bar);
    conclude(result, flags.json)
}

/// The agent measures energy between the lines that this prints, and takes the metrics from the file that it writes.
pub fn in_a_job(settings: &[u8]) -> Result<u8> {
    let directory = PathBuf::from(std::env::var_os("BERTH_OUTPUT_DIR").context("this is for a job's own use")?);
    let announce = |edge| _ = output::line(if edge == Edge::Begins { load::WINDOW_BEGINS } else { load::WINDOW_ENDS });
    let result = run(&serde_json::from_slice(settings)?, Some(&directory), &announce);
    let summary = match &result {
        Ok(summary) => serde_json::to_vec(summary)?,
        Err(error) => serde_json::to_vec(&Summary { failure: Some(error.to_string()), ..Summary::default() })?,
    };
    std::fs::write(directory.join(load::SUMMARY_FILE), summary).context("can't write the load's metrics")?;
    conclude(result, false)
}
