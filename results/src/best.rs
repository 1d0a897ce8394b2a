//! `--best`: the best successful row, or that of each group.

use crate::error::{BadQuery, Result};
use crate::table::Results;
use berth_proto::v1::State;
use berth_spec::{Direction, Expr, Goal, Sources};
use std::collections::{HashMap, HashSet};

impl Results {
    /// Of equal rows the first is kept. Gives the number of successful rows that it left out for lack of a value.
    pub fn keep_best(&mut self, text: &str, by: &[String]) -> Result<usize> {
        let mut sources = Sources::default();
        let span = sources.add("--best", text);
        let columns = self.names();
        let known = Vec::from_iter(columns.keys().map(String::as_str));
        let goal = Goal::parse(text, span, |text, span| Expr::parse_among(text, span, &known));
        let goal = goal.map_err(|error| BadQuery::in_expression(&sources, &error))?;
        let by =
            self.items(by, |name| name).iter().map(|name| self.column("--by", name)).collect::<Result<Vec<_>>>()?;
        let mut left_out = 0;
        let mut best = HashMap::<Vec<Option<String>>, (f64, usize)>::new();
        for (position, row) in self.rows.iter().enumerate().filter(|(_, row)| row.state == State::Succeeded) {
            let value = goal.expr.eval(&|name| row.cell(columns[name]).value());
            let value = value.map_err(|cause| BadQuery::Flag(format!("in --best, for {}: {cause}", row.id)))?;
            let Some(score) = value.number() else {
                left_out += 1;
                continue;
            };
            let gain = if goal.direction == Direction::Max { score } else { -score };
            let group = by.iter().map(|column| row.cell(*column).value().spelled()).collect();
            let leader = best.entry(group).or_insert((gain, position));
            if gain > leader.0 {
                *leader = (gain, position);
            }
        }
        let kept = HashSet::<usize>::from_iter(best.into_values().map(|(_, position)| position));
        let mut positions = 0..;
        self.rows.retain(|_| positions.next().is_some_and(|position| kept.contains(&position)));
        Ok(left_out)
    }
}
