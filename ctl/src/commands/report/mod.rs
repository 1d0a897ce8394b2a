//! `ctl report`: the results and the page that plots them, in one file.

mod extras;

use crate::commands::results::Selection;
use crate::output::failure::misuse;
use crate::output::{note, timestamp};
use anyhow::{Context, Result};
use berth_client::Client;
use berth_results::{Column, Results};
use clap::Args;
use serde::Serialize;
use serde_json::ser::Formatter;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

const PAGE: &str = include_str!("page.html");
pub const SECTIONS: &str = include_str!("sections.html");
pub const STYLE: &str = include_str!("page.css");
/// `ctl web` shows results with it too.
pub const SCRIPT: &str = concat!(
    include_str!("labels.js"),
    include_str!("analysis.js"),
    include_str!("plot.js"),
    include_str!("dom.js"),
    include_str!("figures.js"),
    include_str!("conclusions.js"),
    include_str!("page.js")
);

/// A browser can't draw many more.
const MAX_ROWS: usize = 100_000;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    selection: Selection,
    /// The file to write
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
}

/// Applies `filter` to the results, and gives what the page has besides them.
pub async fn prepare(client: &Client, results: &mut Results, filter: Option<&str>) -> Result<Value> {
    // An answer stands whatever the filter leaves out.
    let searches = extras::searches(results);
    filter.iter().try_for_each(|filter| results.keep_settings_where(filter))?;
    if results.rows.len() > MAX_ROWS {
        return Err(misuse(format!(
            "{} rows are more than a report's limit of 100,000: choose fewer with --where",
            results.rows.len()
        )));
    }
    Ok(json!({"searches": searches, "power": extras::power(client, results).await?}))
}

pub async fn report(flags: Flags) -> Result<()> {
    let mut results = flags.selection.fetch(false).await?;
    let extras = prepare(&crate::cluster::connect().await?, &mut results, flags.selection.filter.as_deref()).await?;
    let written = File::create(&flags.output).and_then(|file| write_page(&mut BufWriter::new(file), &results, extras));
    written.with_context(|| format!("can't write {}", flags.output.display()))?;
    note(format!("wrote {}, with {}", flags.output.display(), berth_model::text::plural(results.rows.len(), "row")));
    Ok(())
}

/// JSON with no `<`, so that nothing in it can end the script element.
struct WithinScript;

impl Formatter for WithinScript {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        if fragment.contains('<') {
            out.write_all(fragment.replace('<', "\\u003c").as_bytes())
        } else {
            out.write_all(fragment.as_bytes())
        }
    }
}

#[derive(Serialize)]
struct Data<R> {
    #[serde(flatten)]
    about: Value,
    #[serde(flatten)]
    extras: Value,
    rows: Vec<R>,
}

pub fn write_data(out: impl Write, results: &Results, extras: Value) -> io::Result<()> {
    let columns = results.value_columns();
    let metrics = columns
        .iter()
        .filter_map(|column| if let Column::Metric(at) = column { Some(results.metrics[*at].as_str()) } else { None });
    let job = |job: &berth_proto::v1::Job| json!({"id": job.id.to_string(), "name": job.name, "state": job.state().word(), "submitted_at": timestamp(job.submitted_at_ms), "job_file": job.job_file});
    let about = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "generated_at": timestamp(berth_host::unix_time_ms()),
        "jobs": results.jobs.iter().map(job).collect::<Value>(),
        "params": results.params,
        "metrics": metrics.collect::<Value>(),
    });
    let data = Data { about, extras, rows: results.json_rows(&columns, false).collect() };
    Ok(data.serialize(&mut serde_json::Serializer::with_formatter(out, WithinScript))?)
}

fn write_page(out: &mut impl Write, results: &Results, extras: Value) -> io::Result<()> {
    let page =
        PAGE.replacen("<!--SECTIONS-->", SECTIONS, 1).replacen("/*STYLE*/", STYLE, 1).replacen("/*SCRIPT*/", SCRIPT, 1);
    let (before, after) = page.split_once("/*DATA*/").expect("the page has a place for the data");
    out.write_all(before.as_bytes())?;
    write_data(&mut *out, results, extras)?;
    out.write_all(after.as_bytes())?;
    out.flush()
}
