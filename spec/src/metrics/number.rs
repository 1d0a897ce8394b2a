//! Numbers as programs print them. Text that could be read in two ways is no number.

use regex::Regex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

static NUMBER_AND_REST: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([+-]?[0-9.,]*[0-9](?:\.?[eE][+-]?[0-9]+)?) ?(.*)$").expect("the pattern is constant")
});

/// A multiplier on its own, as in `1.2k`, isn't among these: to overlook it would change the number.
static UNIT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?x)^(?:
            %|x|×|°?C|dB|min|h|
            (?:[nuµμmkKMGTP]i?)?(?:s|secs?|seconds?|B|b|bits?|[bB]ps|W|Wh|J|Hz|V|A|(?i:flops?))|
            (?i:it|iters?|toks?|tokens?|reqs?|requests?|samples?|imgs?|images?|ops|[fqrt]ps)
        )?(?:/\p{L}+)?$",
    )
    .expect("the pattern is constant")
});

static GROUPED_IN_THOUSANDS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[+-]?[1-9][0-9]{0,2}(?:(?:,[0-9]{3}){2,}|(?:,[0-9]{3})+\.[0-9]+)$").expect("the pattern is constant")
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quantity {
    pub value: f64,
    /// As it was printed. It is empty if there was none, or if the metric's name has settled it.
    pub unit: String,
}

impl From<f64> for Quantity {
    fn from(value: f64) -> Quantity {
        Quantity { value, unit: String::new() }
    }
}

/// Its text completes "…, which".
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NotANumber {
    Text,
    DoubtfulComma,
}

impl fmt::Display for NotANumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            NotANumber::Text => "isn't a number",
            NotANumber::DoubtfulComma => {
                "has a comma that may be a decimal one: print it with `LC_ALL=C`, or without separators"
            }
        })
    }
}

/// Each kind of unit, with the size of each in the smallest.
const SCALES: [&[(&str, f64)]; 5] = [
    &[
        ("ns", 1.0),
        ("us", 1e3),
        ("µs", 1e3),
        ("μs", 1e3),
        ("ms", 1e6),
        ("msec", 1e6),
        ("s", 1e9),
        ("sec", 1e9),
        ("secs", 1e9),
        ("second", 1e9),
        ("seconds", 1e9),
        ("min", 60e9),
        ("h", 3600e9),
    ],
    &[("W", 1e3), ("mW", 1.0), ("kW", 1e6)],
    &[("J", 1e3), ("mJ", 1.0), ("kJ", 1e6), ("MJ", 1e9), ("Wh", 3.6e6), ("kWh", 3.6e9)],
    // Apart, since people who write `_mb` beside `MiB` mean no conversion.
    &[("KiB", 1.0), ("MiB", 1024.0), ("GiB", 1_048_576.0)],
    &[("kB", 1.0), ("KB", 1.0), ("MB", 1e3), ("GB", 1e6)],
];

/// The kind of a unit, and its size.
fn scale_of(is_it: impl Fn(&str) -> bool) -> Option<(usize, f64)> {
    let within = |(kind, units): (usize, &&[(&str, f64)])| Some((kind, units.iter().find(|(unit, _)| is_it(unit))?.1));
    SCALES.iter().enumerate().find_map(within)
}

/// Of the unit that a name such as `latency_ms` ends in. The endings that are left out more often mean something else.
fn scale_named_by(metric: &str) -> Option<(usize, f64)> {
    let (stem, ending) = metric.rsplit_once('_')?;
    let is_a_unit = !stem.ends_with("per") && !matches!(ending, "min" | "h" | "mj");
    scale_of(|unit| is_a_unit && unit.eq_ignore_ascii_case(ending))
}

/// Reads `1,234.5`, `1e3`, `45%` and `12.5ms`, and overlooks punctuation after them. A value is converted to the unit
/// that the metric's name ends in.
pub fn parse_quantity(metric: &str, text: &str) -> Result<Quantity, NotANumber> {
    let text = text.trim().trim_end_matches(['.', ',', ';', ')', ']']);
    let (_, [number, unit]) = NUMBER_AND_REST.captures(text).ok_or(NotANumber::Text)?.extract();
    if !UNIT.is_match(unit) {
        return Err(NotANumber::Text);
    }
    if number.contains(',') && !GROUPED_IN_THOUSANDS.is_match(number) {
        return Err(NotANumber::DoubtfulComma);
    }
    let value: f64 = number.replace(',', "").parse().map_err(|_| NotANumber::Text)?;
    let quantity = match scale_of(|known| known == unit).zip(scale_named_by(metric)) {
        Some(((kind, printed), (named_kind, named))) if kind == named_kind => {
            Quantity::from(if printed >= named { value * (printed / named) } else { value / (named / printed) })
        }
        _ => Quantity { value, unit: unit.to_owned() },
    };
    if quantity.value.is_finite() { Ok(quantity) } else { Err(NotANumber::Text) }
}

/// Keeps a column to the first unit that it has seen, since programs print `950ms` in one run and `1.2s` in the next.
/// The error is the warning for a value in another unit.
pub fn check_unit(columns: &mut BTreeMap<String, String>, metric: &str, unit: &str) -> Result<(), String> {
    if unit.is_empty() {
        return Ok(());
    }
    let first = columns.entry(metric.to_owned()).or_insert_with(|| unit.to_owned());
    if first == unit {
        return Ok(());
    }
    let kind = |unit: &str| scale_of(|known| known == unit).map(|(kind, _)| kind);
    let way_out = match kind(unit).filter(|its| Some(*its) == kind(first)) {
        Some(kind) => format!("name it `{metric}_{}`, and Berth converts them", ["ms", "w", "j", "mib", "mb"][kind]),
        None => "give each unit a metric of its own".to_owned(),
    };
    Err(format!("metric `{metric}`: it is in `{unit}` here, but in `{first}` on other rows: {way_out}"))
}
