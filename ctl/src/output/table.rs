//! Tables. On a terminal they fit its width and have colour; anywhere else, each row is one plain line.

use super::plain;
use comfy_table::{Cell, CellAlignment, ColumnConstraint, Table, Width, presets};
use console::measure_text_width;
use crossterm::style::Color;
use std::io::{self, Write};

/// On a terminal, a table is laid out a page at a time, so that a million rows need no more memory.
const ROWS_PER_PAGE: usize = 10_000;
const BYTES_PER_PAGE: usize = 16 << 20;
/// What the layout takes for a cell, beside its text.
const BYTES_PER_CELL: usize = 256;
/// Elsewhere, one long value doesn't pad every other row beyond this.
const WIDEST_PADDING: usize = 1000;
const GAP: usize = 2;
/// Text is wrapped down to this width, or to its longest word if that is shorter than twice this.
const NARROWEST_TEXT: usize = 12;

/// Of a job's, a node's or a GPU's state.
pub fn state_colour(word: &str) -> Option<Color> {
    match word {
        "succeeded" | "free" | "ready" | "ok" => Some(Color::DarkGreen),
        "running" | "allocated" => Some(Color::DarkCyan),
        "pending" | "reserved" | "busy" | "drained" | "draining" | "warning" => Some(Color::DarkYellow),
        "failed" | "timed_out" | "lost" | "unhealthy" | "unknown" | "unreachable" | "problem" => Some(Color::DarkRed),
        _ => None,
    }
}

fn is_numeric(cell: &str) -> bool {
    cell == "-" || cell.parse::<f64>().is_ok()
}

struct Column {
    index: usize,
    is_numeric: bool,
    /// Both with the gap.
    least_width: usize,
    full_width: usize,
}

impl Column {
    fn measure(index: usize, header: &[String], rows: &[Vec<String>]) -> Column {
        let cells = || rows.iter().map(|row| &row[index]);
        let widest = |texts: &mut dyn Iterator<Item = &str>| texts.map(measure_text_width).max().unwrap_or(0);
        let is_numeric = index > 0 && cells().all(|cell| is_numeric(cell));
        let whole = widest(&mut cells().map(String::as_str));
        let word = widest(&mut cells().flat_map(|cell| cell.split(' ')));
        let least = if is_numeric { whole } else { whole.min(word.clamp(NARROWEST_TEXT, 2 * NARROWEST_TEXT)) };
        let least_width = least.max(widest(&mut header[index].split(' '))) + GAP;
        Column { index, is_numeric, least_width, full_width: whole.max(measure_text_width(&header[index])) + GAP }
    }
}

/// Columns that hold only numbers are set flush right.
pub fn table(
    out: &mut impl Write,
    header: &[impl AsRef<str>],
    rows: impl Iterator<Item = Vec<String>> + Clone,
) -> io::Result<()> {
    let terminal = Some(console::Term::stdout()).filter(console::Term::is_term);
    let header: Vec<String> = header.iter().map(|name| plain(name.as_ref())).collect();
    let rows = rows.map(|row| Vec::from_iter(row.iter().map(|cell| plain(cell))));
    match terminal {
        Some(terminal) => write_pages(out, &header, rows, terminal.size_checked().map(|(_, columns)| columns.into())),
        None => write_lines(out, header, rows),
    }
}

/// Goes through the rows twice, to measure and to write, and so holds only one.
fn write_lines(
    out: &mut impl Write,
    header: Vec<String>,
    rows: impl Iterator<Item = Vec<String>> + Clone,
) -> io::Result<()> {
    let width = |cell: &str| if cell.is_ascii() { cell.len() } else { measure_text_width(cell) };
    let mut columns = Vec::from_iter(header.iter().zip(0..).map(|(name, index)| (width(name), index > 0)));
    for row in rows.clone() {
        for ((widest, is_flush_right), cell) in columns.iter_mut().zip(&row) {
            *widest = width(cell).min(WIDEST_PADDING).max(*widest);
            *is_flush_right = *is_flush_right && is_numeric(cell);
        }
    }
    for row in std::iter::once(header).chain(rows) {
        let mut line = String::new();
        for ((widest, is_flush_right), cell) in columns.iter().zip(&row) {
            let padding = " ".repeat(widest.saturating_sub(width(cell)) + GAP);
            let (before, after) = padding.split_at(if *is_flush_right { padding.len() - GAP } else { 0 });
            line.extend([before, cell, after]);
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    out.flush()
}

/// What doesn't fit the width goes on below, after the row's name again.
fn write_pages(
    out: &mut impl Write,
    header: &[String],
    rows: impl Iterator<Item = Vec<String>>,
    width: Option<usize>,
) -> io::Result<()> {
    let mut rows = rows.peekable();
    loop {
        let mut page = Vec::new();
        let mut bytes = 0;
        while let Some(row) = rows.next_if(|_| page.len() < ROWS_PER_PAGE && bytes < BYTES_PER_PAGE) {
            bytes += row.iter().map(|cell| cell.len() + BYTES_PER_CELL).sum::<usize>();
            page.push(row);
        }
        let columns = Vec::from_iter((0..header.len()).map(|index| Column::measure(index, header, &page)));
        let naming =
            Vec::from_iter(columns.iter().take_while(|column| column.index == 0 || header[column.index] == "gpu"));
        let mut parts = vec![naming.clone()];
        for column in &columns[naming.len()..] {
            let has_room = |part: &&mut Vec<&Column>| {
                let used: usize = part.iter().map(|column| column.least_width).sum();
                part.len() == naming.len() || width.is_none_or(|width| used + column.least_width <= width + GAP)
            };
            match parts.last_mut().filter(has_room) {
                Some(part) => part.push(column),
                None => parts.push([&naming[..], &[column]].concat()),
            }
        }
        let laid_out = parts.iter().map(|part| lay_out(part, header, &page, width));
        writeln!(out, "{}", super::joined(laid_out, "\n\n"))?;
        if rows.peek().is_none() {
            return out.flush();
        }
    }
}

/// The columns that lack least are filled first, so that few are wrapped.
fn share_out(columns: &[&Column], width: usize) -> Vec<usize> {
    let mut widths = Vec::from_iter(columns.iter().map(|column| column.least_width));
    let mut spare = width.saturating_sub(widths.iter().sum());
    let mut lacks = Vec::from_iter(columns.iter().map(|column| column.full_width - column.least_width).zip(0..));
    lacks.sort();
    for (lack, position) in lacks {
        widths[position] += lack.min(spare);
        spare -= lack.min(spare);
    }
    widths
}

fn lay_out(columns: &[&Column], header: &[String], rows: &[Vec<String>], width: Option<usize>) -> String {
    let cell = |row: &[String], column: &Column| {
        let cell = Cell::new(&row[column.index]);
        match state_colour(&row[column.index]).filter(|_| header[column.index] == "state" && super::has_colour()) {
            Some(colour) => cell.fg(colour),
            None => cell,
        }
    };
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().map(|column| &header[column.index]));
    table.add_rows(rows.iter().map(|row| Vec::from_iter(columns.iter().map(|column| cell(row, column)))));
    let widths = width.map(|width| share_out(columns, width + GAP));
    for (position, (drawn, column)) in table.column_iter_mut().zip(columns).enumerate() {
        drawn.set_padding((0, GAP as u16));
        if let Some(widths) = &widths {
            drawn.set_constraint(ColumnConstraint::Absolute(Width::Fixed(widths[position] as u16)));
        }
        if column.is_numeric {
            drawn.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.style_text_only();
    table.trim_fmt()
}
