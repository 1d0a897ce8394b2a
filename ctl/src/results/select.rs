//! Choosing and ordering rows: `--where`, `--summary`, `--pareto` and `--sort`.

use super::table::{Cell, Column, Results, Row};
use crate::failure::{mistake, misuse};
use anyhow::Result;
use berth_proto::v1::State;
use berth_spec::{Expr, Sources, Value, suggest};
use indexmap::IndexMap;
use std::cmp::Ordering;

impl Results {
    /// After `--summary`, a metric's name stands for its mean.
    pub fn column(&self, flag: &str, name: &str) -> Result<Column> {
        let all = self.all_columns();
        let find = |wanted: &str| all.iter().find(|(known, _)| known == wanted).map(|(_, column)| *column);
        find(name).or_else(|| find(&format!("{name}_mean"))).ok_or_else(|| {
            let names = all.iter().map(|(known, _)| known.as_str());
            let way_out = suggest(name, names.clone()).map_or_else(
                || format!("the columns are {}", crate::output::joined(names, ", ")),
                |near| format!("did you mean `{near}`?"),
            );
            misuse(format!("{flag} names `{name}`, which is no column: {way_out}"))
        })
    }

    pub fn keep_where(&mut self, text: &str) -> Result<()> {
        let (mut sources, columns) = (Sources::default(), self.all_columns());
        let span = sources.add("--where", text);
        let known: Vec<&str> = columns.iter().map(|(name, _)| name.as_str()).collect();
        let expr = Expr::parse(text, span)
            .and_then(|expr| expr.check_names(&known).map(|()| expr))
            .map_err(|error| mistake(&sources, &error))?;
        let mut failure = None;
        self.rows.retain(|row| {
            let value =
                |name: &str| match columns.iter().find(|(known, _)| known == name).map(|(_, column)| row.cell(*column))
                {
                    Some(Cell::Text(text)) => Value::param(&text),
                    cell => Value::metric(cell.and_then(|cell| cell.number())),
                };
            expr.eval(&value)
                .map_err(|cause| failure = Some(format!("in --where, for {}: {cause}", row.id)))
                .is_ok_and(|value| value.holds())
        });
        failure.map_or(Ok(()), |failure| Err(misuse(failure)))
    }

    /// One row for each job's points with the same parameters, from those that succeeded.
    pub fn summarise(&mut self) {
        let order: Vec<usize> = self
            .value_columns()
            .into_iter()
            .filter_map(|column| if let Column::Metric(at) = column { Some(at) } else { None })
            .collect();
        let mut groups = IndexMap::<_, Vec<Row>>::new();
        for row in std::mem::take(&mut self.rows) {
            groups.entry((row.id.job, row.params.clone())).or_default().push(row);
        }
        for rows in groups.into_values() {
            let succeeded: Vec<&Row> = rows.iter().filter(|row| row.state == State::Succeeded).collect();
            let mut summary = succeeded.first().copied().unwrap_or(&rows[0]).clone();
            let statistics = order.iter().flat_map(|column| {
                statistics(&succeeded.iter().filter_map(|row| row.metric(*column)).collect::<Vec<_>>())
            });
            summary.metrics = statistics.chain([Some(succeeded.len() as f64)]).collect();
            succeeded.iter().skip(1).for_each(|row| merge_facts(&mut summary, row));
            self.rows.push(summary);
        }
        let names = order.iter().flat_map(|column| {
            ["mean", "std", "count"].map(|statistic| format!("{}_{statistic}", self.metrics[*column]))
        });
        self.metrics = names.chain(["count".to_owned()]).collect();
    }

    /// Keeps the successful rows that no other matches in every goal and beats in one.
    pub fn keep_pareto_front(&mut self, goals: &[String]) -> Result<()> {
        let goal = |goal: &String| match goal.trim().split_once(':') {
            Some(("min", name)) => Ok((self.column("--pareto", name)?, 1.0)),
            Some(("max", name)) => Ok((self.column("--pareto", name)?, -1.0)),
            _ => Err(misuse(format!("--pareto can't use `{goal}`: write `min:NAME` or `max:NAME`"))),
        };
        let goals = goals.iter().map(goal).collect::<Result<Vec<_>>>()?;
        let costs = |row: &Row| {
            goals
                .iter()
                .map(|(column, sign)| Some(row.cell(*column).number()? * sign + 0.0))
                .collect::<Option<Vec<f64>>>()
        };
        let rows = self.rows.iter().enumerate().filter(|(_, row)| row.state == State::Succeeded);
        let mut candidates: Vec<(Vec<f64>, usize)> =
            rows.filter_map(|(position, row)| Some((costs(row)?, position))).collect();
        if let left_out @ 1.. = self.rows.iter().filter(|row| row.state == State::Succeeded).count() - candidates.len()
        {
            crate::output::note(format!(
                "note: --pareto leaves out {} with no value for one of its goals",
                berth_spec::units::plural(left_out, "row")
            ));
        }
        // In this order, only an earlier row can beat a later one.
        candidates.sort_by(|a, b| a.partial_cmp(b).unwrap_or(Ordering::Equal));
        let (mut front, mut is_kept) = (Vec::<Vec<f64>>::new(), vec![false; self.rows.len()]);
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
        Ok(())
    }

    pub fn sort(&mut self, keys: &[String]) -> Result<()> {
        let key = |key: &String| {
            let descending = key.strip_prefix('-').or_else(|| key.strip_suffix(":desc"));
            Ok((self.column("--sort", descending.unwrap_or(key.trim_end_matches(":asc")))?, descending.is_some()))
        };
        let keys = keys.iter().map(key).collect::<Result<Vec<_>>>()?;
        self.rows.sort_by(|a, b| {
            keys.iter().fold(Ordering::Equal, |order, (column, descending)| {
                order.then_with(|| compare(a, b, *column, *descending))
            })
        });
        Ok(())
    }
}

/// Numbers come before text, and missing values last in either direction.
fn compare(a: &Row, b: &Row, column: Column, descending: bool) -> Ordering {
    let (left, right) = (a.cell(column), b.cell(column));
    let order = match (&left, &right, left.number(), right.number()) {
        _ if column == Column::Fact("id") => (a.id.job, a.id.point).cmp(&(b.id.job, b.id.point)),
        (Cell::Missing, ..) | (_, Cell::Missing, ..) => {
            return matches!(left, Cell::Missing).cmp(&matches!(right, Cell::Missing));
        }
        (.., Some(left), Some(right)) => left.total_cmp(&right),
        (Cell::Text(left), Cell::Text(right), None, None) => left.cmp(right),
        (.., left, right) => left.is_none().cmp(&right.is_none()),
    };
    if descending { order.reverse() } else { order }
}

/// The mean, the sample standard deviation, and the count.
fn statistics(values: &[f64]) -> [Option<f64>; 3] {
    let count = values.len() as f64;
    // Measured from the first value, so that equal values give exactly that value and no deviation.
    let mean = values.first().map(|first| first + values.iter().map(|value| value - first).sum::<f64>() / count);
    let deviation = |mean: f64| (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt();
    [mean, mean.map(deviation), Some(count)].map(|number| number.filter(|number| number.is_finite()))
}

/// A summary names every node and model behind it, and keeps other facts only where the repeats agree.
fn merge_facts(summary: &mut Row, row: &Row) {
    let (Some(all), Some(one)) = (&mut summary.attempt, &row.attempt) else { return };
    for (list, item) in [(&mut all.node, &one.node), (&mut all.gpu_model, &one.gpu_model)] {
        if !list.split(", ").any(|listed| listed == item) {
            *list = format!("{list}, {item}");
        }
    }
    if all.gpu_ids != one.gpu_ids {
        all.gpu_ids.clear();
    }
    let new_warnings: Vec<String> =
        one.warnings.iter().filter(|warning| !all.warnings.contains(warning)).cloned().collect();
    all.warnings.extend(new_warnings);
    if let Some((all, one)) = all.telemetry.as_mut().zip(one.telemetry.as_ref()) {
        all.power_limit_w = all.power_limit_w.filter(|limit| Some(*limit) == one.power_limit_w);
        all.mean_clock_mhz = all.mean_clock_mhz.filter(|clock| Some(*clock) == one.mean_clock_mhz);
        all.peak_temperature_c = all.peak_temperature_c.into_iter().chain(one.peak_temperature_c).reduce(f64::max);
        for (kept, other) in [(&mut all.driver, &one.driver), (&mut all.git_commit, &one.git_commit)] {
            if kept != other {
                kept.clear();
            }
        }
    }
}
