//! The `search` field, and what it makes of a run's metrics.

use crate::job::spec::constant;
use crate::metrics::metric::expression;
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::expr::{Expr, Value};
use crate::syntax::fields::{SEARCH, names};
use crate::syntax::node::YamlNode;
use crate::syntax::units;
use berth_search::{Budget, Direction, Finding};

/// In a search, this metric is 1 for a point within its bounds, and 0 for one outside.
pub const WITHIN: &str = "within";

#[derive(Debug)]
pub struct Search {
    pub axis: String,
    pub(crate) axis_span: Span,
    pub within: Option<Expr>,
    pub best: Option<Goal>,
    pub budget: Option<Budget>,
}

/// `max:EXPR` or `min:EXPR`.
#[derive(Debug)]
pub struct Goal {
    pub direction: Direction,
    pub expr: Expr,
}

impl Goal {
    /// `parse` is given the expression.
    pub fn parse(text: &str, span: Span, parse: impl Fn(&str, Span) -> Result<Expr>) -> Result<Goal> {
        let (word, expr) = text.split_once(':').unwrap_or_default();
        let direction = match word.trim().to_ascii_lowercase().as_str() {
            "max" => Direction::Max,
            "min" => Direction::Min,
            _ => {
                return Err(Diagnostic::new(span, format!("`{text}` doesn't say whether more or less is better"))
                    .hint("write `max:EXPR` or `min:EXPR`"));
            }
        };
        Ok(Goal { direction, expr: parse(expr, span)? })
    }

    /// YAML reads `{min: x}` as a mapping, which means the same.
    fn from_node(node: &YamlNode) -> Result<Goal> {
        match node.entries("") {
            Ok([only]) => Goal::parse(&format!("{}:{}", only.key, only.value.text("`best`")?), node.span, Expr::parse),
            _ => Goal::parse(node.text("`best`")?, node.span, Expr::parse),
        }
    }
}

fn budget(text: &str) -> std::result::Result<Budget, String> {
    let budget = if text.parse::<f64>().is_ok() {
        units::whole(text, 1, u32::MAX).map(Budget::Points)
    } else {
        units::positive_duration(text).map(|time| Budget::GpuSeconds(time.as_secs_f64()))
    };
    budget.map_err(|_| "a number of points, such as `40`, or GPU time, such as `8h`".to_owned())
}

impl Search {
    pub(crate) fn parse(node: &YamlNode) -> Result<Search> {
        node.only_keys("`search`", &names(&[SEARCH]))?;
        let axis = node.require("`search`", "axis")?;
        Ok(Search {
            axis: axis.text("`axis`")?.to_owned(),
            axis_span: axis.span,
            within: node.get("within").map(|within| expression("within", within)).transpose()?,
            best: node.get("best").map(Goal::from_node).transpose()?,
            budget: constant(node, "budget", budget)?,
        })
    }

    pub fn expressions(&self) -> impl DoubleEndedIterator<Item = &Expr> {
        self.within.iter().chain(self.best.as_ref().map(|best| &best.expr))
    }

    pub(crate) fn expressions_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        self.within.iter_mut().chain(self.best.as_mut().map(|best| &mut best.expr))
    }

    /// It is for a run that has succeeded. `!(x > 5)` holds for a null, but a bound that wasn't measured isn't kept.
    pub(crate) fn finding(&self, lookup: &impl Fn(&str) -> Value) -> Finding {
        let holds =
            |within: &Expr| within.eval(lookup).is_ok_and(|value| value.holds()) && !within.negates_a_null(lookup);
        let score = self.best.as_ref().and_then(|best| best.expr.eval(lookup).ok()?.number());
        Finding {
            is_within: self.within.as_ref().is_none_or(holds),
            excess: self.within.as_ref().and_then(|within| within.excess(lookup)),
            score: score.filter(|score| score.is_finite()),
        }
    }
}
