//! Ranges of a sweep, in decimal arithmetic.

use crate::diagnostic::{Diagnostic, Result};
use crate::node::Node;
use crate::plan::{MAX_POINTS, too_many_points};
use crate::sweep::Segment;
use rust_decimal::prelude::ToPrimitive;
use rust_decimal::{Decimal, RoundingStrategy};

pub(crate) const RANGE_KEYS: [&str; 4] = ["from", "to", "step", "times"];

pub(crate) fn decimal(text: &str) -> Option<Decimal> {
    if !text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'+' | b'-' | b'e' | b'E')) {
        return None;
    }
    match text.contains(['e', 'E']) {
        true => Decimal::from_scientific(text).ok(),
        false => Decimal::from_str_exact(text).ok(),
    }
}

pub(crate) fn spell(value: Decimal, decimals: u32) -> String {
    let mut value = value.round_dp_with_strategy(decimals, RoundingStrategy::MidpointAwayFromZero).normalize();
    value.rescale(decimals);
    value.to_string()
}

pub(crate) fn parse(node: &Node) -> Result<Segment> {
    node.only_keys("a range", &RANGE_KEYS)?;
    let number = |key: &str| {
        let value = node.require("this range", key)?;
        let text = value.text(&format!("`{key}`"))?;
        let fits = |number: &Decimal| number.abs() < Decimal::from(10u64.pow(19));
        decimal(text).filter(fits).ok_or_else(|| {
            Diagnostic::new(value.span, format!("`{key}` must be a number of at most 19 digits, but is `{text}`"))
                .hint("to sweep other values, list them: `[a, b]`")
        })
    };
    let (from, to) = (number("from")?, number("to")?);
    match (node.get("step"), node.get("times")) {
        (Some(_), Some(times)) => {
            Err(Diagnostic::new(times.span, "a range has `step` or `times`, not both").hint("remove one of the two"))
        }
        (_, Some(_)) => geometric(node, from, to, number("times")?),
        (Some(_), _) => arithmetic(node, from, to, number("step")?),
        _ => arithmetic(node, from, to, Decimal::ONE),
    }
}

fn never_ends(node: &Node, from: Decimal, to: Decimal) -> Diagnostic {
    Diagnostic::new(node.span, format!("this range never ends: it can't get from {from} to {to}"))
}

fn arithmetic(node: &Node, from: Decimal, to: Decimal, step: Decimal) -> Result<Segment> {
    if step.is_zero() || (to != from && (to < from) != step.is_sign_negative()) {
        let sign = if to < from { "negative" } else { "positive" };
        return Err(never_ends(node, from, to).hint(format!("give it a {sign} `step`")));
    }
    let steps = (to - from).checked_div(step).and_then(|steps| steps.floor().to_u64());
    let steps = steps.filter(|steps| *steps < MAX_POINTS.into()).ok_or_else(|| too_many_points(node.span))?;
    Ok(Segment::Steps { from, step, count: steps + 1, decimals: from.scale().max(to.scale()).max(step.scale()) })
}

fn geometric(node: &Node, from: Decimal, to: Decimal, times: Decimal) -> Result<Segment> {
    let same_side = !from.is_zero() && !to.is_zero() && from.is_sign_negative() == to.is_sign_negative();
    let grows = times > Decimal::ONE;
    if !same_side || times <= Decimal::ZERO || times == Decimal::ONE || (to != from && grows != (to.abs() > from.abs()))
    {
        return Err(never_ends(node, from, to)
            .hint("`times` must be above 1 to grow, or between 0 and 1 to shrink, and neither end may be 0"));
    }
    let decimals = from.scale().max(to.scale()).max(times.scale());
    let within = |value: &Decimal| if grows { value.abs() <= to.abs() } else { value.abs() >= to.abs() };
    let values: Vec<_> = std::iter::successors(Some(from), |value| value.checked_mul(times))
        .take_while(within)
        .take(MAX_POINTS as usize + 1)
        .map(|value| spell(value, decimals).into())
        .collect();
    if values.len() > MAX_POINTS as usize { Err(too_many_points(node.span)) } else { Ok(Segment::Multiples(values)) }
}
