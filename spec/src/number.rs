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

fn nanoseconds_in(unit: &str) -> Option<f64> {
    match unit {
        "ns" => Some(1.0),
        "us" | "µs" | "μs" => Some(1e3),
        "ms" | "msec" => Some(1e6),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1e9),
        "min" => Some(60e9),
        "h" => Some(3600e9),
        _ => None,
    }
}

/// The unit of time that a name such as `latency_ms` ends in. `latency_min` is more often a minimum.
fn nanoseconds_named_by(metric: &str) -> Option<f64> {
    let (stem, unit) = metric.rsplit_once('_')?;
    if stem.ends_with("per") || matches!(unit, "min" | "h") { None } else { nanoseconds_in(unit) }
}

/// Reads `1,234.5`, `1e3`, `45%` and `12.5ms`, and overlooks punctuation after them. A time is converted to the unit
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
    let quantity = match (nanoseconds_in(unit), nanoseconds_named_by(metric)) {
        (Some(printed), Some(named)) if printed >= named => Quantity::from(value * (printed / named)),
        (Some(printed), Some(named)) => Quantity::from(value / (named / printed)),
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
    let way_out = match nanoseconds_in(unit).and(nanoseconds_in(first)) {
        Some(_) => format!("name it `{metric}_ms`, and Berth converts them"),
        None => "give each unit a metric of its own".to_owned(),
    };
    Err(format!("metric `{metric}`: it is in `{unit}` here, but in `{first}` on other rows: {way_out}"))
}
