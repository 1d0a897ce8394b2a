//! Expressions: `where`, `derive`, `check`, `cutoff.when` and computed metrics.

mod parse;
mod value;

use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use std::cmp::Ordering;
pub use value::Value;
use value::{Arithmetic, Number};

#[derive(Clone, Debug)]
pub struct Expr {
    pub text: String,
    pub(crate) span: Span,
    root: Term,
}

#[derive(Clone, Debug)]
enum Term {
    Constant(Value),
    Name(String),
    Not(Box<Term>),
    Binary(Operator, Box<Term>, Box<Term>),
    Call(Function, Vec<Term>),
}

#[derive(Clone, Copy, Debug)]
enum Operator {
    Or,
    And,
    Equal(bool),
    Order(fn(Ordering) -> bool),
    Arithmetic(Arithmetic),
}

#[derive(Clone, Copy, Debug)]
enum Function {
    Min,
    Max,
    Abs,
    Round,
    Floor,
    Ceil,
}

type Evaluated = std::result::Result<Value, String>;

impl Expr {
    pub fn parse(text: &str, span: Span) -> Result<Expr> {
        Ok(Expr { root: parse::parse(text, span, &[])?, text: text.trim().to_owned(), span })
    }

    /// For when all names are known. One such as `acc,none` then needs no backticks, unless the text means something else.
    pub fn parse_among(text: &str, span: Span, known: &[&str]) -> Result<Expr> {
        let parse = |unusual: &[&str]| {
            let expr = Expr { root: parse::parse(text, span, unusual)?, text: text.trim().to_owned(), span };
            expr.check_names(known).map(|()| expr)
        };
        parse(if known.contains(&"inf") { &["inf"] } else { &[] }).or_else(|_| parse(known))
    }

    /// For a job that has a parameter or a metric of that name, which then wins over the number.
    pub(crate) fn take_inf_for_a_name(&mut self) -> Result<()> {
        self.root = parse::parse(&self.text, self.span, &["inf"])?;
        Ok(())
    }

    fn terms(&self) -> impl Iterator<Item = &Term> {
        self.root.terms()
    }

    pub fn names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for term in self.terms() {
            if let Term::Name(name) = term
                && !names.contains(&name.as_str())
            {
                names.push(name.as_str());
            }
        }
        names
    }

    /// The most bytes that its value can have, given the most that each name has.
    pub(crate) fn longest(&self, of_name: &impl Fn(&str) -> usize) -> usize {
        self.root.longest(of_name)
    }

    /// The same for each term but the operators.
    pub(crate) fn term_lengths(&self, of_name: &impl Fn(&str) -> usize) -> impl Iterator<Item = usize> {
        self.terms().filter(|term| !matches!(term, Term::Binary(..))).map(|term| term.longest(of_name))
    }

    /// Refuses a name that isn't among `known`.
    pub fn check_names(&self, known: &[&str]) -> Result<()> {
        let Some(name) = self.names().into_iter().find(|name| !known.contains(name)) else { return Ok(()) };
        let error =
            Diagnostic::new(self.span, format!("`{name}` is no parameter or metric that is known here")).focus(name);
        let is_compared =
            ["==", "!="].iter().any(|equals| self.text.replace(' ', "").contains(&format!("{equals}{name}")));
        Err(if is_compared {
            error.hint(format!("if it is text, write `\"{name}\"`"))
        } else {
            error.suggesting(name, known.iter().copied())
        })
    }

    /// Fails only where text is used as a number.
    pub fn eval(&self, lookup: &impl Fn(&str) -> Value) -> Evaluated {
        self.root.eval(lookup)
    }

    /// For a condition, gives the logarithm of the factor by which it is missed. That is negative if it holds.
    pub(crate) fn excess(&self, lookup: &impl Fn(&str) -> Value) -> Option<f64> {
        self.root.excess(lookup)
    }

    /// Whether a name under a `!` has no value.
    pub(crate) fn negates_a_null(&self, lookup: &impl Fn(&str) -> Value) -> bool {
        let is_null = |term: &Term| matches!(term, Term::Name(name) if lookup(name).spelled().is_none());
        self.terms().any(|term| matches!(term, Term::Not(inner) if inner.terms().any(is_null)))
    }
}

impl Term {
    /// Gives itself and all within it, from left to right.
    fn terms(&self) -> impl Iterator<Item = &Term> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            let term = pending.pop()?;
            match term {
                Term::Constant(_) | Term::Name(_) => {}
                Term::Not(inner) => pending.push(inner),
                Term::Binary(_, left, right) => pending.extend([&**right, &**left]),
                Term::Call(_, arguments) => pending.extend(arguments.iter().rev()),
            }
            Some(term)
        })
    }

    fn excess(&self, lookup: &impl Fn(&str) -> Value) -> Option<f64> {
        let Term::Binary(operator, left, right) = self else { return None };
        match operator {
            Operator::And => {
                // A part such as `errors == 0` has no measure, which matters only if it is the one that fails.
                let of = |part: &Term| part.excess(lookup).or(part.eval(lookup).ok()?.holds().then_some(f64::MIN));
                Some(of(left)?.max(of(right)?)).filter(|excess| *excess > f64::MIN)
            }
            Operator::Or => Some(left.excess(lookup)?.min(right.excess(lookup)?)),
            Operator::Order(accepts) => {
                let amount = |side: &Term| side.eval(lookup).ok()?.number().filter(|number| *number > 0.0);
                let ratio = (amount(left)? / amount(right)?).ln();
                Some(if accepts(Ordering::Less) { ratio } else { -ratio }).filter(|excess| excess.is_finite())
            }
            Operator::Equal(_) | Operator::Arithmetic(_) => None,
        }
    }

    fn longest(&self, of_name: &impl Fn(&str) -> usize) -> usize {
        /// A decimal with its sign and its point.
        const NUMBER_BYTES: usize = 31;
        match self {
            Term::Constant(value) => value.spelled().map_or(0, |text| text.len()),
            Term::Name(name) => of_name(name),
            _ => NUMBER_BYTES,
        }
    }

    fn eval(&self, lookup: &impl Fn(&str) -> Value) -> Evaluated {
        match self {
            Term::Constant(value) => Ok(value.clone()),
            Term::Name(name) => Ok(lookup(name)),
            Term::Not(inner) => Ok(Value::from(!inner.eval(lookup)?.holds())),
            Term::Binary(operator, left, right) => {
                let left = left.eval(lookup)?;
                let right = || right.eval(lookup);
                Ok(match operator {
                    Operator::Or => Value::from(left.holds() || right()?.holds()),
                    Operator::And => Value::from(left.holds() && right()?.holds()),
                    Operator::Equal(wanted) => Value::from(left.equals(&right()?) == Some(*wanted)),
                    Operator::Order(accepts) => Value::from(left.order(&right()?)?.is_some_and(accepts)),
                    Operator::Arithmetic(arithmetic) => {
                        let operands = left.operand()?.zip(right()?.operand()?);
                        Value::computed(operands.and_then(|(left, right)| left.apply(*arithmetic, right)))
                    }
                })
            }
            Term::Call(function, arguments) => {
                let mut numbers = Vec::new();
                for argument in arguments {
                    let Some(number) = argument.eval(lookup)?.operand()? else { return Ok(Value::NULL) };
                    numbers.push(number);
                }
                Ok(Value::computed(call(*function, &numbers)))
            }
        }
    }
}

fn call(function: Function, numbers: &[Number]) -> Option<Number> {
    let first = *numbers.first()?;
    match function {
        Function::Min => numbers.iter().copied().min_by(|a, b| a.compare(*b)),
        Function::Max => numbers.iter().copied().max_by(|a, b| a.compare(*b)),
        Function::Abs => Some(first.map(|exact| exact.abs(), f64::abs)),
        Function::Floor => Some(first.map(|exact| exact.floor(), f64::floor)),
        Function::Ceil => Some(first.map(|exact| exact.ceil(), f64::ceil)),
        Function::Round => Some(first.round(numbers.get(1).map_or(0, |digits| digits.float().clamp(0.0, 15.0) as u32))),
    }
}
