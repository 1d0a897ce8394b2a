//! Choosing and ordering rows: `--where`, `--pareto` and `--sort`.

use crate::error::{BadQuery, Result};
use crate::fact::Fact;
use crate::table::{Cell, Column, Results, Row};
use berth_model::text::joined;
use berth_proto::v1::State;
use berth_spec::{Expr, Sources, suggest};
use indexmap::IndexMap;
use std::cmp::Ordering;
use std::collections::HashSet;

impl Results {
    /// After `--summary`, a metric's name stands for its mean.
    pub(crate) fn names(&self) -> IndexMap<String, Column> {
        let mut names = IndexMap::from_iter(self.all_columns());
        if !self.is_summary {
            return names;
        }
        for (name, column) in names.clone() {
            if let (Some(metric), Column::Metric(_)) = (name.strip_suffix("_mean"), column) {
                names.entry(metric.to_owned()).or_insert(column);
            }
        }
        names
    }

    pub fn column(&self, flag: &str, name: &str) -> Result<Column> {
        let all = self.names();
        all.get(name).copied().ok_or_else(|| {
            let names = all.keys().map(String::as_str);
            let way_out = suggest(name, names.clone()).map_or_else(
                || format!("the columns are {}", joined(names, ", ")),
                |near| format!("did you mean `{near}`?"),
            );
            BadQuery::Flag(format!("{flag} names `{name}`, which is no column: {way_out}"))
        })
    }

    /// Splits a flag's values at the commas that aren't part of a column's name. `name_in` finds the name in an item.
    pub fn items(&self, lists: &[String], name_in: fn(&str) -> &str) -> Vec<String> {
        let names = self.names();
        let mut items = Vec::new();
        let most_parts = names.keys().map(|name| name.split(',').count()).max().unwrap_or(1);
        for list in lists {
            let parts: Vec<&str> = list.split(',').collect();
            let mut rest = &parts[..];
            while !rest.is_empty() {
                let item = |length: usize| rest[..length].join(",").trim().to_owned();
                let length =
                    (1..=rest.len().min(most_parts)).rfind(|length| names.contains_key(name_in(&item(*length))));
                items.push(item(length.unwrap_or(1)));
                rest = &rest[length.unwrap_or(1)..];
            }
        }
        items
    }

    fn condition(&self, text: &str) -> Result<(Expr, IndexMap<String, Column>)> {
        let mut sources = Sources::default();
        let columns = self.names();
        let span = sources.add("--where", text);
        let known: Vec<&str> = columns.keys().map(String::as_str).collect();
        let expr = Expr::parse_among(text, span, &known).map_err(|error| BadQuery::in_expression(&sources, &error))?;
        Ok((expr, columns))
    }

    pub fn keep_where(&mut self, text: &str) -> Result<()> {
        let (expr, columns) = self.condition(text)?;
        if self.is_summary && expr.names().iter().any(|name| columns[*name] == Column::Fact(Fact::Repeat)) {
            return Err(BadQuery::Flag(
                "here --where judges the means of all repeats, so it can't choose by `repeat`: list the points to use, as in `12.5 12.6`".to_owned(),
            ));
        }
        let mut failure = None;
        self.rows.retain(|row| {
            expr.eval(&|name| row.cell(columns[name]).value())
                .map_err(|cause| failure = Some(format!("in --where, for {}: {cause}", row.id)))
                .is_ok_and(|value| value.holds())
        });
        failure.map_or(Ok(()), |failure| Err(BadQuery::Flag(failure)))
    }

    /// For a report, which averages repeats. A condition on a metric keeps or drops all of a setting's repeats, by
    /// their mean.
    pub fn keep_settings_where(&mut self, text: &str) -> Result<()> {
        let (expr, columns) = self.condition(text)?;
        if !expr.names().iter().any(|name| matches!(columns[*name], Column::Metric(_))) || !self.has_repeats() {
            return self.keep_where(text);
        }
        let mut summary = self.copy_of_rows();
        summary.summarise();
        summary.keep_where(text)?;
        let kept: HashSet<_> = summary.rows.iter().map(Row::setting).collect();
        self.rows.retain(|row| kept.contains(&row.setting()));
        Ok(())
    }

    /// Keeps the successful rows that no other matches in every goal and beats in one. Gives the number of
    /// successful rows that it left out for lack of a value.
    pub fn keep_pareto_front(&mut self, goals: &[String]) -> Result<usize> {
        let goal = |goal: &String| match goal.trim().split_once(':') {
            Some(("min", name)) => Ok((self.column("--pareto", name)?, 1.0)),
            Some(("max", name)) => Ok((self.column("--pareto", name)?, -1.0)),
            _ => Err(BadQuery::Flag(format!("--pareto can't use `{goal}`: write `min:NAME` or `max:NAME`"))),
        };
        let goals = self.items(goals, |goal| goal.split_once(':').map_or(goal, |(_, name)| name));
        let goals = goals.iter().map(goal).collect::<Result<Vec<_>>>()?;
        let costs = |row: &Row| {
            goals
                .iter()
                .map(|(column, sign)| Some(row.cell(*column).value().number()? * sign + 0.0))
                .collect::<Option<Vec<f64>>>()
        };
        let rows = self.rows.iter().enumerate().filter(|(_, row)| row.state == State::Succeeded);
        let mut candidates: Vec<(Vec<f64>, usize)> =
            rows.filter_map(|(position, row)| Some((costs(row)?, position))).collect();
        let left_out = self.rows.iter().filter(|row| row.state == State::Succeeded).count() - candidates.len();
        // In this order, only an earlier row can beat a later one.
        candidates.sort_by(|a, b| a.partial_cmp(b).unwrap_or(Ordering::Equal));
        let mut front = Vec::<Vec<f64>>::new();
        let mut is_kept = vec![false; self.rows.len()];
        for (costs, position) in candidates {
            is_kept[position] = !front
                .iter()
                .rev()
                .any(|other| *other != costs && other.iter().zip(&costs).all(|(other, own)| other <= own));
            if is_kept[position] && front.last() != Some(&costs) {
                front.push(costs);
            }
        }
        let mut is_kept = is_kept.into_iter();
        self.rows.retain(|_| is_kept.next() == Some(true));
        Ok(left_out)
    }

    pub fn sort(&mut self, keys: &[String]) -> Result<()> {
        let key = |key: &String| {
            let (name, is_descending) =
                if self.names().contains_key(key) { (key.as_str(), false) } else { sort_key(key) };
            Ok((self.column("--sort", name)?, is_descending))
        };
        let keys = self.items(keys, |key| sort_key(key).0);
        let keys = keys.iter().map(key).collect::<Result<Vec<_>>>()?;
        self.rows.sort_by(|a, b| {
            keys.iter().fold(Ordering::Equal, |order, (column, descending)| {
                order.then_with(|| compare(a, b, *column, *descending))
            })
        });
        Ok(())
    }
}

/// The column, and whether the greatest comes first.
fn sort_key(key: &str) -> (&str, bool) {
    let descending = key.strip_prefix('-').or_else(|| key.strip_suffix(":desc"));
    (descending.unwrap_or(key.trim_end_matches(":asc")), descending.is_some())
}

/// Numbers come before text, and missing values last in either direction.
fn compare(a: &Row, b: &Row, column: Column, descending: bool) -> Ordering {
    let left = a.cell(column);
    let right = b.cell(column);
    let order = match (&left, &right, left.value().number(), right.value().number()) {
        _ if column == Column::Fact(Fact::Id) => (a.id.job, a.id.point).cmp(&(b.id.job, b.id.point)),
        (Cell::Missing, ..) | (_, Cell::Missing, ..) => {
            return matches!(left, Cell::Missing).cmp(&matches!(right, Cell::Missing));
        }
        (.., Some(left), Some(right)) => left.total_cmp(&right),
        (Cell::Text(left), Cell::Text(right), None, None) => natord::compare(left, right),
        (.., left, right) => left.is_none().cmp(&right.is_none()),
    };
    if descending { order.reverse() } else { order }
}
