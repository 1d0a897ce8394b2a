//! What a value in a sweep is by its look: a number, a range, a file of values or a case.

use crate::syntax::node::{Entry, Kind, YamlNode};
use rust_decimal::Decimal;

pub(crate) const RANGE_KEYS: [&str; 4] = ["from", "to", "step", "times"];

pub(crate) fn decimal(text: &str) -> Option<Decimal> {
    if !text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'+' | b'-' | b'e' | b'E')) {
        return None;
    }
    if text.contains(['e', 'E']) { Decimal::from_scientific(text).ok() } else { Decimal::from_str_exact(text).ok() }
}

pub(crate) fn is_range(node: &YamlNode) -> bool {
    let Kind::Map(entries) = &node.kind else { return false };
    let numeric = |key| node.get(key).and_then(|value| value.text(key).ok()).and_then(decimal).is_some();
    let only_range_keys = entries.iter().all(|entry| RANGE_KEYS.contains(&entry.key.as_str()));
    (numeric("from") && numeric("to")) || (only_range_keys && (node.get("from").is_some() || node.get("to").is_some()))
}

/// `{glob: …}` or `{lines: …}`.
pub(crate) fn file_source(node: &YamlNode) -> Option<&Entry> {
    let Kind::Map(entries) = &node.kind else { return None };
    entries.first().filter(|entry| entries.len() == 1 && matches!(entry.key.as_str(), "glob" | "lines"))
}

pub(crate) fn is_case(node: &YamlNode) -> bool {
    match &node.kind {
        Kind::Map(_) => !is_range(node) && file_source(node).is_none(),
        Kind::Rows(rows) => matches!(rows.item.kind, Kind::Map(_)),
        _ => false,
    }
}

pub(crate) fn holds_cases(node: &YamlNode) -> bool {
    matches!(&node.kind, Kind::List(items) if items.first().is_some_and(is_case))
}
