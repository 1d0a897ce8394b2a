//! The four formats. In each, users' text stays text and numbers stay numbers.

use crate::output::{self, json_array, plain, plain_lines, readable};
use berth_proto::v1;
use berth_results::{Cell, Column, Fact, Results};
use berth_spec::{BUILT_IN_METRICS, MEASURED_S, Plan, load};
use clap::ValueEnum;
use std::io::{self, Write};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    #[value(alias = "markdown")]
    Md,
    Csv,
    Json,
}

fn for_reading(cell: Cell) -> String {
    match cell {
        Cell::Text(text) => text,
        cell => readable(cell.number()),
    }
}

/// A spreadsheet would run text that starts like a formula, unless a `'` comes first.
fn for_spreadsheets(cell: Cell) -> String {
    match (cell.number(), cell) {
        (None, Cell::Text(text))
            if text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r', '\n']) =>
        {
            format!("'{}", plain_lines(&text))
        }
        (_, Cell::Text(text)) => plain_lines(&text),
        (number, _) => number.map(|number| number.to_string()).unwrap_or_default(),
    }
}

fn for_markdown(text: &str) -> String {
    let characters: Vec<char> = plain(text).chars().collect();
    let is_in_a_word = |at: usize| {
        [at.wrapping_sub(1), at + 1].iter().all(|at| characters.get(*at).is_some_and(|c| c.is_alphanumeric()))
    };
    let escape = |(at, c): (usize, &char)| match c {
        '<' => "&lt;".to_owned(),
        '>' => "&gt;".to_owned(),
        '&' => "&amp;".to_owned(),
        '_' if is_in_a_word(at) => c.to_string(),
        '\\' | '|' | '*' | '_' | '`' | '[' | ']' | '~' | '$' => format!("\\{c}"),
        _ => c.to_string(),
    };
    characters.iter().enumerate().map(escape).collect()
}

/// These of a load's metrics are null unless it has an `slo`, or the GPUs have sensors.
const OPTIONAL: [&str; 2] = ["goodput_per_s", load::J_PER_TOKEN];

/// Gives those of a load's many metrics that a table leaves out, unless the job is judged by them.
fn minor_load_metrics(results: &Results) -> Vec<&'static str> {
    const MAJOR: [&str; 7] = [
        "requests_per_s",
        "output_tokens_per_s",
        "goodput_per_s",
        "p50_ttft_ms",
        "p99_ttft_ms",
        "p50_tpot_ms",
        "p99_tpot_ms",
    ];
    let has_load = |job: &v1::Job| load::METRICS.iter().all(|name| job.metric_names.iter().any(|own| own == name));
    if !results.jobs.iter().all(has_load) {
        return Vec::new();
    }
    let mut minor = Vec::from_iter(load::METRICS.into_iter().chain([MEASURED_S]).filter(|name| !MAJOR.contains(name)));
    for plan in results.jobs.iter().filter_map(|job| Plan::from_json(&job.job_json).ok()) {
        minor.retain(|name| plan.spec.conditions().all(|condition| !condition.names().contains(name)));
    }
    minor
}

pub fn default_columns(results: &Results, format: Format) -> Vec<Column> {
    let mut values = results.value_columns();
    if format == Format::Table {
        // A terminal is narrow: leave out what these GPUs don't measure, and counts that say nothing new.
        let count = results.metrics.len().saturating_sub(2);
        let failed = results.metrics.len().saturating_sub(1);
        let minor = minor_load_metrics(results);
        values.retain(|column| {
            let Column::Metric(column) = *column else { return true };
            if results.is_summary && column == failed {
                return results.rows.iter().any(|row| row.metric(failed) != Some(0.0));
            }
            let name = &results.metrics[column];
            let is_empty = |name: &str| {
                results
                    .metrics
                    .get_index_of(name)
                    .is_some_and(|at| results.rows.iter().all(|row| row.metric(at).is_none()))
            };
            let (stem, statistic) = name.rsplit_once('_').filter(|_| results.is_summary).unwrap_or((name, ""));
            let may_lack_sensors =
                BUILT_IN_METRICS[1..].contains(&stem) || (!minor.is_empty() && OPTIONAL.contains(&stem));
            let is_unmeasured = may_lack_sensors && (is_empty(stem) || is_empty(&format!("{stem}_mean")));
            !is_unmeasured
                && !minor.contains(&stem)
                && (statistic != "count" || results.rows.iter().any(|row| row.metric(column) != row.metric(count)))
        });
    }
    let is_shown = |fact: &Fact| match fact {
        _ if format == Format::Csv => true,
        Fact::Repeat => results.has_repeats(),
        Fact::ReusedFrom => results.rows.iter().any(|row| !matches!(row.cell(Column::Fact(*fact)), Cell::Missing)),
        fact => matches!(fact, Fact::Node | Fact::GpuModel),
    };
    let (first, last) = Fact::ALL.split_at(2);
    let last = last.iter().copied().filter(is_shown).map(Column::Fact);
    first.iter().copied().map(Column::Fact).chain(values).chain(last).collect()
}

pub fn write(results: &Results, out: &mut impl Write, format: Format, columns: &[Column]) -> io::Result<()> {
    if format == Format::Json {
        return json_array(out, results.json_rows(columns, true));
    }
    let names = columns.iter().map(|column| results.name(*column)).collect();
    let header = Header { names, is_a_number: &|at| matches!(columns[at], Column::Metric(_)) };
    write_cells(
        out,
        format,
        header,
        results.rows.iter().map(|row| columns.iter().map(|column| row.cell(*column)).collect()),
    )
}

pub struct Header<'a> {
    pub names: Vec<String>,
    /// It is given the position of a column.
    pub is_a_number: &'a dyn Fn(usize) -> bool,
}

/// JSON has a form of its own for each command, so here it gets a table.
pub fn write_cells(
    out: &mut impl Write,
    format: Format,
    Header { names: header, is_a_number }: Header<'_>,
    cells: impl Iterator<Item = Vec<Cell>> + Clone,
) -> io::Result<()> {
    let rows = |show: fn(Cell) -> String| cells.clone().map(move |row| Vec::from_iter(row.into_iter().map(show)));
    match format {
        Format::Table | Format::Json => output::table(out, &header, rows(for_reading)),
        Format::Csv => {
            let mut csv = csv::Writer::from_writer(out);
            let header = header.into_iter().map(|name| for_spreadsheets(Cell::Text(name))).collect();
            for record in std::iter::once(header).chain(rows(for_spreadsheets)) {
                csv.write_record(record).map_err(|error| match error.into_kind() {
                    csv::ErrorKind::Io(error) => error,
                    other => io::Error::other(format!("{other:?}")),
                })?;
            }
            csv.flush()
        }
        Format::Md => {
            let line = |cells: Vec<String>| {
                format!("| {} |", output::joined(cells.iter().map(|cell| for_markdown(cell)), " | "))
            };
            let rule = (0..header.len()).map(|at| if is_a_number(at) { "---:" } else { "---" }.to_owned()).collect();
            [header, rule]
                .into_iter()
                .chain(rows(for_reading))
                .try_for_each(|cells| writeln!(out, "{}", line(cells)))?;
            out.flush()
        }
    }
}
