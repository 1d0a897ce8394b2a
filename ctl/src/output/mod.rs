//! Writing for people and for programs. Data goes to standard output, and all else to standard error.

pub(crate) mod failure;
mod notes;
mod table;

pub use berth_model::text::{joined, timestamp};
pub use berth_results::json_number;
pub use notes::{Bar, divert_notes, note};
pub use table::{state_colour, table};

use serde_json::Value;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};

/// On standard output.
pub fn has_colour() -> bool {
    static HAS: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| io::stdout().is_terminal() && console::colors_enabled());
    *HAS
}

pub fn stdout() -> BufWriter<StdoutLock<'static>> {
    BufWriter::new(io::stdout().lock())
}

pub fn line(text: impl std::fmt::Display) -> io::Result<()> {
    let mut out = stdout();
    writeln!(out, "{text}").and_then(|()| out.flush())
}

fn escape_controls(text: &str, kept: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && !kept.contains(&c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Users' text on one line, with nothing in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    escape_controls(text, &[])
}

/// The same, for where it may have several lines and tabs.
pub fn plain_lines(text: &str) -> String {
    escape_controls(text, &['\n', '\t'])
}

/// One element on each line.
pub fn json_array(out: &mut impl Write, elements: impl Iterator<Item = impl serde::Serialize>) -> io::Result<()> {
    let mut separator = "";
    write!(out, "[")?;
    for element in elements {
        write!(out, "{}\n  ", std::mem::replace(&mut separator, ","))?;
        serde_json::to_writer(&mut *out, &element)?;
    }
    writeln!(out, "{}]", if separator.is_empty() { "" } else { "\n" })?;
    out.flush()
}

pub fn json_text(text: &str) -> Value {
    Some(text).filter(|text| !text.is_empty()).into()
}

pub fn json_metrics(metrics: &[berth_proto::v1::Metric]) -> Value {
    Value::Object(metrics.iter().map(|metric| (metric.name.clone(), json_number(metric.value))).collect())
}

/// For reading: three decimals, or four significant digits if that is more.
pub fn readable(number: Option<f64>) -> String {
    match number {
        None => "-".to_owned(),
        Some(number) if number != 0.0 && !(1e-6..1e15).contains(&number.abs()) => format!("{number:.3e}"),
        Some(number) => {
            let decimals = (3.0 - number.abs().log10().floor()).clamp(3.0, 9.0) as usize;
            format!("{number:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
        }
    }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}
