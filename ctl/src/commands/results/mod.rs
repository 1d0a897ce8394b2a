//! `ctl results`.

mod extract;
mod format;

use berth_model::text::plural;
use berth_results::Results;

use crate::cluster;
use crate::commands::answer;
use crate::output::{joined, note, stdout};
use anyhow::Result;
use berth_client::Client;
use berth_client::Id;
use berth_proto::v1::{self, State, Target};
use clap::Args;
pub use format::{Format, Header, write_cells};
use indexmap::IndexMap;

const MAX_NOTES: usize = 20;

// The rows to show, for a table or a report.
#[derive(Args)]
pub struct Selection {
    /// Jobs or points
    #[arg(required = true, value_name = "ID")]
    ids: Vec<Id>,
    /// Extract a metric from the stored logs, or with 'NAME={file: GLOB, key: PATH}' from the stored outputs
    #[arg(long, value_name = "NAME=REGEX")]
    metric: Vec<String>,
    /// Keep the rows for which this holds. Repeats that are averaged are judged by their mean
    #[arg(long = "where", value_name = "EXPR")]
    pub filter: Option<String>,
}

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    selection: Selection,
    #[arg(long, default_value = "table")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Summarise repeats as mean, standard deviation and count
    #[arg(long)]
    summary: bool,
    /// Keep the rows that no other beats: 'min:j_per_token,max:tokens_per_s'
    #[arg(long, value_name = "GOALS")]
    pareto: Vec<String>,
    /// Keep the best successful row: 'min:j_per_token' or 'max:tokens_per_s / tp'
    #[arg(long, value_name = "GOAL", conflicts_with = "pareto")]
    best: Option<String>,
    /// With --best, keep the best for each value of these
    #[arg(long, value_name = "NAME,…", requires = "best")]
    by: Vec<String>,
    /// Include the points that a search hasn't run
    #[arg(short, long)]
    all: bool,
    /// Order by these columns; -NAME or NAME:desc for the greatest first
    #[arg(long, value_name = "NAME,…", allow_hyphen_values = true)]
    sort: Vec<String>,
    /// Show only these columns, in this order
    #[arg(long, value_name = "NAME,…")]
    columns: Vec<String>,
}

impl Selection {
    /// Gives the rows whatever `--where` says. With `all`, those that a search hasn't run are among them.
    pub async fn fetch(&self, all: bool) -> Result<Results> {
        let metrics = self.metric.iter().map(|flag| extract::parse_metric(flag)).collect::<Result<Vec<_>>>()?;
        let client = cluster::connect().await?;
        let mut targets = Vec::new();
        for id in &self.ids {
            targets.push(id.target(&client).await?);
        }
        let mut results = fetch(&client, &targets, all).await?;
        if !metrics.is_empty() {
            extract::extract(&mut results, &client, &metrics).await?;
        }
        Ok(results)
    }
}

pub async fn fetch(client: &Client, targets: &[Target], all: bool) -> Result<Results> {
    let mut results = Results::default();
    for (position, target) in targets.iter().enumerate() {
        let earlier = &targets[..position];
        if earlier.contains(target) || earlier.contains(&Target { point: None, ..*target }) {
            continue;
        }
        let job = client.job(target.job, true).await?;
        results.add_job(&job);
        let shows_all = all || !job.is_search || target.point.is_some();
        let add = |point: v1::Point| {
            if shows_all
                || (!point.attempts.is_empty() && point.state() != State::Skipped)
                || point.state() == State::Failed
            {
                results.add_point(&job, point);
            }
        };
        client.points(*target, add).await?;
    }
    results.keep_units();
    Ok(results)
}

pub async fn results(flags: Flags) -> Result<()> {
    let mut results = flags.selection.fetch(flags.all).await?;
    // A summary hides its repeats, but not why they failed.
    let of_repeats = flags.summary.then(|| remarks(&results, true));
    if flags.summary {
        results.summarise();
    }
    flags.selection.filter.iter().try_for_each(|filter| results.keep_where(filter))?;
    let remarks = of_repeats.unwrap_or_else(|| remarks(&results, true));
    if !flags.pareto.is_empty() {
        let left_out = results.keep_pareto_front(&flags.pareto)?;
        if left_out > 0 {
            note(format!("note: --pareto leaves out {} with no value for one of its goals", plural(left_out, "row")));
        }
    }
    if let Some(goal) = &flags.best {
        if results.has_repeats() {
            note("note: --best takes the best single run; with --summary it takes the best mean of the repeats");
        }
        let left_out = results.keep_best(goal, &flags.by)?;
        let is_of_a_search = results.jobs.iter().all(|job| job.is_search) && !flags.summary;
        if is_of_a_search && !results.rows.iter().all(|row| answer::is_within(&results, row)) {
            note("note: --best has kept a row that is outside the search's bounds; `--where within` leaves those out");
        }
        if left_out > 0 {
            note(format!("note: --best leaves out {} with no value for it", plural(left_out, "row")));
        }
    }
    results.sort(&flags.sort)?;
    let format = if flags.json { Format::Json } else { flags.format };
    let columns = if flags.columns.is_empty() {
        format::default_columns(&results, format)
    } else {
        let names = results.items(&flags.columns, |name| name);
        names.iter().map(|name| results.column("--columns", name)).collect::<Result<_, _>>()?
    };
    format::write(&results, &mut stdout(), format, &columns)?;
    if matches!(format, Format::Table | Format::Md) {
        remarks.into_iter().for_each(note);
    }
    Ok(())
}

/// What `ctl submit --wait` prints.
pub async fn print_default(client: &Client, target: Target, as_json: bool) -> Result<()> {
    let results = fetch(client, &[target], false).await?;
    let format = if as_json { Format::Json } else { Format::Table };
    format::write(&results, &mut stdout(), format, &format::default_columns(&results, format))?;
    // Why a single job failed is the command's last line anyway.
    remarks(&results, results.jobs.iter().any(|job| job.is_sweep)).into_iter().for_each(note);
    for line in answer::statement(&results, &results.jobs[0]) {
        if as_json { note(line) } else { crate::output::line(crate::output::plain(&line.to_string()))? }
    }
    Ok(())
}

/// The warnings and failures that a table has no column for, each once.
fn remarks(results: &Results, with_failures: bool) -> Vec<String> {
    // Each with its first few rows, and the number of the others.
    let mut remarks = IndexMap::<(&str, &str), (Vec<Target>, usize)>::new();
    for row in &results.rows {
        let has_failed = with_failures && row.has_failed();
        let warnings = row.warnings.iter().map(|warning| ("warning", warning.text()));
        for remark in has_failed.then_some(("failed", &*row.reason)).into_iter().chain(warnings) {
            let (ids, others) = remarks.entry(remark).or_default();
            if ids.len() < 3 { ids.push(row.id) } else { *others += 1 }
        }
    }
    let line = |((kind, text), (ids, others)): (&(&str, &str), &(Vec<Target>, usize))| {
        let more = if *others > 0 { format!(" and {others} more") } else { String::new() };
        format!("{kind}: {}{more}: {text}", joined(ids, ", "))
    };
    let rest = (remarks.len() > MAX_NOTES)
        .then(|| format!("and {} more; --format csv has them all", remarks.len() - MAX_NOTES));
    remarks.iter().take(MAX_NOTES).map(line).chain(rest).collect()
}
