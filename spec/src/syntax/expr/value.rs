//! What an expression works on. Parameters are exact decimals, so that `0.1 * 3 == 0.3`; metrics are floats.

use crate::syntax::shapes::decimal;
use rust_decimal::prelude::ToPrimitive;
use rust_decimal::{Decimal, RoundingStrategy};
use std::cmp::Ordering;

/// Null, a number, a text, or both: a parameter that looks like a number keeps its spelling.
#[derive(Clone, Debug, Default)]
pub struct Value {
    number: Option<Number>,
    text: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Number {
    Exact(Decimal),
    Float(f64),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
}

impl From<bool> for Value {
    fn from(holds: bool) -> Value {
        Value { number: Some(Number::Exact(u8::from(holds).into())), text: Some(holds.to_string()) }
    }
}

impl Value {
    pub const NULL: Value = Value { number: None, text: None };

    pub fn param(text: &str) -> Value {
        let number = Number::parse(text);
        match text {
            "true" | "false" => Value::from(text == "true"),
            _ => Value { number, text: Some(text.to_owned()) },
        }
    }

    pub fn text(text: &str) -> Value {
        Value { number: None, text: Some(text.to_owned()) }
    }

    pub fn metric(number: Option<f64>) -> Value {
        Value::computed(number.and_then(Number::finite))
    }

    pub(super) fn computed(number: Option<Number>) -> Value {
        Value { number, text: None }
    }

    pub fn holds(&self) -> bool {
        self.number.map_or(self.text.as_ref().is_some_and(|text| !text.is_empty()), |number| number.float() != 0.0)
    }

    pub fn number(&self) -> Option<f64> {
        self.number.map(Number::float)
    }

    /// The value as a parameter would spell it; `None` for null.
    pub fn spelled(&self) -> Option<String> {
        self.text.clone().or_else(|| match self.number? {
            Number::Exact(exact) if exact.normalize().scale() <= 15 => Some(exact.normalize().to_string()),
            number => Some(number.float().to_string()),
        })
    }

    pub(super) fn operand(&self) -> Result<Option<Number>, String> {
        match (self.number, &self.text) {
            (None, Some(text)) => Err(format!("`{text}` isn't a number")),
            (number, _) => Ok(number),
        }
    }

    /// `None` if either is null.
    pub(super) fn equals(&self, other: &Value) -> Option<bool> {
        match self.number.zip(other.number) {
            Some((left, right)) => Some(left.compare(right).is_eq()),
            None => Some(self.spelled()? == other.spelled()?),
        }
    }

    pub(super) fn order(&self, other: &Value) -> Result<Option<Ordering>, String> {
        match (self.number.zip(other.number), &self.text, &other.text) {
            (None, Some(left), Some(right)) => Ok(Some(left.cmp(right))),
            _ => Ok(self.operand()?.zip(other.operand()?).map(|(left, right)| left.compare(right))),
        }
    }
}

/// As Python, JavaScript and YAML spell it.
fn infinity(text: &str) -> Option<f64> {
    let word = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_infinity = ["inf", ".inf", "infinity"].iter().any(|spelling| word.eq_ignore_ascii_case(spelling));
    is_infinity.then_some(if text.starts_with('-') { f64::NEG_INFINITY } else { f64::INFINITY })
}

impl Number {
    pub fn parse(text: &str) -> Option<Number> {
        if let Some(infinity) = infinity(text) {
            return Some(Number::Float(infinity));
        }
        let float = text.parse::<f64>().ok().and_then(Number::finite)?;
        Some(decimal(text).map_or(float, Number::Exact))
    }

    fn finite(float: f64) -> Option<Number> {
        float.is_finite().then_some(Number::Float(float))
    }

    pub fn float(self) -> f64 {
        match self {
            Number::Exact(exact) if exact.scale() == 0 => exact.to_f64().unwrap_or_default(),
            // Through text, which gives the nearest float: a metric of 0.3 must equal the literal 0.3.
            Number::Exact(exact) => exact.to_string().parse().unwrap_or_default(),
            Number::Float(float) => float,
        }
    }

    pub fn compare(self, other: Number) -> Ordering {
        match (self, other) {
            (Number::Exact(left), Number::Exact(right)) => left.cmp(&right),
            _ => self.float().partial_cmp(&other.float()).unwrap_or(Ordering::Equal),
        }
    }

    pub fn map(self, on_exact: impl Fn(Decimal) -> Decimal, on_float: impl Fn(f64) -> f64) -> Number {
        match self {
            Number::Exact(exact) => Number::Exact(on_exact(exact)),
            Number::Float(float) => Number::finite(on_float(float)).unwrap_or(self),
        }
    }

    pub fn round(self, digits: u32) -> Number {
        let scale = 10f64.powi(digits as i32);
        self.map(
            |exact| exact.round_dp_with_strategy(digits, RoundingStrategy::MidpointAwayFromZero),
            |float| (float * scale).round() / scale,
        )
    }

    /// `None` for a division by zero or an overflow. `//` and `%` round down, as Python's do.
    pub fn apply(self, arithmetic: Arithmetic, other: Number) -> Option<Number> {
        if let (Number::Exact(a), Number::Exact(b)) = (self, other) {
            let exact = match arithmetic {
                Arithmetic::Add => a.checked_add(b),
                Arithmetic::Subtract => a.checked_sub(b),
                Arithmetic::Multiply => a.checked_mul(b).filter(|product| !product.is_zero()),
                Arithmetic::Divide => a.checked_div(b).filter(|quotient| !quotient.is_zero()),
                Arithmetic::FloorDivide => a.checked_div(b).map(|quotient| quotient.floor()),
                Arithmetic::Remainder => a.checked_div(b).and_then(|q| a.checked_sub(q.floor().checked_mul(b)?)),
            };
            if let Some(exact) = exact {
                return Some(Number::Exact(exact));
            }
        }
        let a = self.float();
        let b = other.float();
        // Adding zero turns -0 into 0.
        let result = 0.0
            + match arithmetic {
                Arithmetic::Add => a + b,
                Arithmetic::Subtract => a - b,
                Arithmetic::Multiply => a * b,
                _ if b == 0.0 => return None,
                Arithmetic::Divide => a / b,
                Arithmetic::FloorDivide => (a / b).floor(),
                Arithmetic::Remainder => a - (a / b).floor() * b,
            };
        let was_infinite = a.is_infinite() || b.is_infinite();
        if was_infinite && !result.is_nan() { Some(Number::Float(result)) } else { Number::finite(result) }
    }
}
