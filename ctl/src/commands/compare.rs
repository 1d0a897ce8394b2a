//! `ctl compare`.

use crate::cluster;
use crate::commands::results::{self, Format};
use crate::commands::submit::environment::read_text;
use crate::output::failure::misuse;
use crate::output::{self, note, stdout};
use anyhow::{Result, bail};
use berth_client::{Client, Id};
use berth_proto::v1::Target;
use berth_results::{Cell, Change, Comparison, Side};
use berth_spec::Plan;
use clap::Args;
use indexmap::IndexSet;
use std::path::Path;

const MAX_FILE_BYTES: usize = 256 << 20;
const MAX_NOTES: usize = 20;

#[derive(Args)]
pub struct Flags {
    /// A job, or a file from `ctl results --format json`
    base: String,
    /// Another, whose rows are paired with those that have the same parameters
    #[arg(required_unless_present = "by")]
    new: Option<String>,
    /// Compare each value of this parameter with its first
    #[arg(long, value_name = "NAME", conflicts_with = "new")]
    by: Option<String>,
    /// Exit with 1 if this holds for any pair. A metric stands for its ratio, and NAME_low and NAME_high for the interval
    #[arg(long, value_name = "EXPR")]
    fail_if: Option<String>,
    #[arg(long, default_value = "table")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

struct Source {
    side: Side,
    /// Only a job can tell which of its parameters are derived.
    derived: Vec<String>,
}

fn read_file(path: &str) -> Result<Source> {
    let text = std::fs::File::open(path).and_then(|file| read_text(file, MAX_FILE_BYTES));
    let text = text.map_err(|error| misuse(format!("can't read {path}: {error}")))?;
    let rows = serde_json::from_str(&text)
        .map_err(|error| misuse(format!("{path} isn't what `ctl results ID --format json` prints: {error}")))?;
    Ok(Source { side: Side { name: path.to_owned(), rows, units: Default::default() }, derived: Vec::new() })
}

/// A number is a job, even if a file has that name.
async fn read(word: &str) -> Result<Source> {
    let is_a_path = word.contains('/') || word.to_ascii_lowercase().ends_with(".json") || Path::new(word).is_file();
    if is_a_path && word.parse::<f64>().is_err() {
        return read_file(word);
    }
    let (client, target) = cluster::find(&word.parse::<Id>().map_err(misuse)?).await?;
    read_job(&client, target).await
}

async fn read_job(client: &Client, target: Target) -> Result<Source> {
    let results = results::fetch(client, &[target], false).await?;
    let plan = Plan::from_json(&results.jobs[0].job_json)?;
    let derived = plan.spec.derived_params().map(str::to_owned).collect();
    Ok(Source { side: Side::of(format!("job {target}"), &results)?, derived })
}

pub async fn of_jobs(client: &Client, base: Target, new: Target) -> Result<Comparison> {
    Ok(Comparison::of(&read_job(client, base).await?.side, &read_job(client, new).await?.side))
}

fn print(comparison: &Comparison, format: Format) -> Result<()> {
    if format == Format::Json {
        return Ok(output::json_array(&mut stdout(), comparison.pairs.iter().map(|pair| pair.to_json()))?);
    }
    let params = IndexSet::<&String>::from_iter(comparison.pairs.iter().flat_map(|pair| pair.params.keys()));
    let has_repeats =
        comparison.pairs.iter().flat_map(|pair| pair.metrics.values()).any(|it| it.low.or(it.p).is_some());
    let numbers =
        &["base", "new", "ratio", "low", "high", "p"][..if has_repeats || format == Format::Csv { 6 } else { 3 }];
    let header = params.iter().map(|name| name.as_str()).chain(["metric"]).chain(numbers.iter().copied());
    let mut rows = Vec::new();
    for pair in &comparison.pairs {
        for (name, &Change { base, new, ratio, low, high, p }) in &pair.metrics {
            let texts = params.iter().map(|param| pair.params.get(*param)).chain([Some(name)]);
            let texts = texts.map(|text| text.cloned().map_or(Cell::Missing, Cell::Text));
            let values = [base, new, ratio, low, high, p].map(|value| value.map_or(Cell::Missing, Cell::Number));
            rows.push(Vec::from_iter(texts.chain(values.into_iter().take(numbers.len()))));
        }
    }
    let header = results::Header { names: header.map(str::to_owned).collect(), is_a_number: &|at| at > params.len() };
    Ok(results::write_cells(&mut stdout(), format, header, rows.iter().cloned())?)
}

fn note_some<'a>(label: &str, lines: impl ExactSizeIterator<Item = &'a String>) {
    let more = lines.len().saturating_sub(MAX_NOTES);
    for line in lines.take(MAX_NOTES) {
        note(format!("{label}: {line}"));
    }
    if more > 0 {
        note(format!("{label}: and {more} more"));
    }
}

pub async fn compare(flags: Flags) -> Result<u8> {
    let base = read(&flags.base).await?;
    let comparison = match (&flags.by, &flags.new) {
        (Some(name), _) => Comparison::by(&base.side, name, &Vec::from_iter(base.derived.iter().map(String::as_str)))?,
        (None, new) => Comparison::of(&base.side, &read(new.as_deref().unwrap_or_default()).await?.side),
    };
    let failures = flags.fail_if.as_deref().map(|condition| comparison.failures(condition)).transpose()?;
    let format = if flags.json { Format::Json } else { flags.format };
    if !comparison.pairs.is_empty() || format == Format::Json {
        // A reader that leaves early mustn't turn a failed gate into a pass.
        let printed = print(&comparison, format);
        if failures.as_ref().is_none_or(Vec::is_empty) {
            printed?;
        }
    }
    note_some("warning", comparison.warnings.iter());
    match &failures {
        Some(failures) => note_some("failed", failures.iter()),
        None => note_some("warning", comparison.unpaired.iter()),
    }
    if comparison.pairs.is_empty() {
        bail!("no two successful rows have the same parameters, so there is nothing to compare");
    }
    Ok(failures.is_some_and(|failures| !failures.is_empty()).into())
}
