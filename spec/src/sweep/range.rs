//! Ranges of a sweep, in decimal arithmetic.

use crate::sweep::{MAX_POINTS, too_many_points};
use crate::syntax::diagnostic::{Diagnostic, Result};
use crate::syntax::node::YamlNode;
use crate::syntax::shapes::{RANGE_KEYS, decimal};
use rust_decimal::prelude::ToPrimitive;
use rust_decimal::{Decimal, RoundingStrategy};

/// A geometric range keeps one value in this many, and multiplies on from there.
const STRIDE: usize = 32;

#[derive(Debug)]
pub(crate) struct Range {
    pub count: u64,
    decimals: u32,
    rule: Rule,
}

#[derive(Debug)]
enum Rule {
    Steps { from: Decimal, step: Decimal },
    Multiples { kept: Vec<Decimal>, times: Decimal },
}

impl Range {
    pub fn value(&self, index: u64) -> String {
        let value = match &self.rule {
            Rule::Steps { from, step } => from + step * Decimal::from(index),
            Rule::Multiples { kept, times } => {
                (0..index as usize % STRIDE).fold(kept[index as usize / STRIDE], |value, _| value * times)
            }
        };
        spell(value, self.decimals)
    }

    pub fn longest(&self) -> usize {
        self.value(0).len().max(self.value(self.count - 1).len())
    }
}

fn spell(value: Decimal, decimals: u32) -> String {
    let mut value = value.round_dp_with_strategy(decimals, RoundingStrategy::MidpointAwayFromZero).normalize();
    value.rescale(decimals);
    value.to_string()
}

pub(crate) fn parse(node: &YamlNode) -> Result<Range> {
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
    let from = number("from")?;
    let to = number("to")?;
    match (node.get("step"), node.get("times")) {
        (Some(_), Some(times)) => {
            Err(Diagnostic::new(times.span, "a range has `step` or `times`, not both").hint("remove one of the two"))
        }
        (_, Some(_)) => geometric(node, from, to, number("times")?),
        (Some(_), _) => arithmetic(node, from, to, number("step")?),
        _ => arithmetic(node, from, to, Decimal::ONE),
    }
}

fn never_ends(node: &YamlNode, from: Decimal, to: Decimal) -> Diagnostic {
    Diagnostic::new(node.span, format!("this range never ends: it can't get from {from} to {to}"))
}

fn arithmetic(node: &YamlNode, from: Decimal, to: Decimal, step: Decimal) -> Result<Range> {
    if step.is_zero() || (to != from && (to < from) != step.is_sign_negative()) {
        let sign = if to < from { "negative" } else { "positive" };
        return Err(never_ends(node, from, to).hint(format!("give it a {sign} `step`")));
    }
    let steps = (to - from).checked_div(step).and_then(|steps| steps.floor().to_u64());
    let steps = steps.filter(|steps| *steps < MAX_POINTS.into()).ok_or_else(|| too_many_points(node.span))?;
    let decimals = from.scale().max(to.scale()).max(step.scale());
    Ok(Range { count: steps + 1, decimals, rule: Rule::Steps { from, step } })
}

fn geometric(node: &YamlNode, from: Decimal, to: Decimal, times: Decimal) -> Result<Range> {
    let same_side = !from.is_zero() && !to.is_zero() && from.is_sign_negative() == to.is_sign_negative();
    let grows = times > Decimal::ONE;
    if !same_side || times <= Decimal::ZERO || times == Decimal::ONE || (to != from && grows != (to.abs() > from.abs()))
    {
        return Err(never_ends(node, from, to)
            .hint("`times` must be above 1 to grow, or between 0 and 1 to shrink, and neither end may be 0"));
    }
    let decimals = from.scale().max(to.scale()).max(times.scale());
    let within = |value: &Decimal| if grows { value.abs() <= to.abs() } else { value.abs() >= to.abs() };
    let mut kept = Vec::new();
    let mut count = 0;
    for value in std::iter::successors(Some(from), |value| value.checked_mul(times)).take_while(within) {
        if count == MAX_POINTS as usize {
            return Err(too_many_points(node.span));
        }
        kept.extend((count % STRIDE == 0).then_some(value));
        count += 1;
    }
    Ok(Range { count: count as u64, decimals, rule: Rule::Multiples { kept, times } })
}
