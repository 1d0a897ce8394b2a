//! `ctl plot`: sorts rows into lines. Settings that differ are never averaged together.

mod axis;
mod draw;

pub use draw::Format;

use crate::error::{BadQuery, Result};
use crate::fact::Fact;
use crate::statistics::Sample;
use crate::table::{Cell, Column, Results, Row};
use axis::{Axis, Scale};
use berth_model::text::joined;
use berth_proto::v1::State;
use indexmap::{IndexMap, IndexSet};

/// No legend can tell more apart.
const MAX_LINES: usize = 24;
const UNITS: [(&str, &str); 15] = [
    ("tokens_per_s", "tokens/s"),
    ("j_per_token", "J/token"),
    ("requests_per_s", "requests/s"),
    ("goodput_per_s", "requests/s"),
    ("_per_s", "1/s"),
    ("_ms", "ms"),
    ("_us", "µs"),
    ("_s", "s"),
    ("_j", "J"),
    ("_w", "W"),
    ("_mib", "MiB"),
    ("_gib", "GiB"),
    ("_mhz", "MHz"),
    ("_pct", "%"),
    ("temperature_c", "°C"),
];

pub struct PlotRequest<'a> {
    pub x: &'a str,
    pub y: &'a str,
    pub by: &'a [String],
    pub log_x: bool,
    pub log_y: bool,
}

/// A mean, with the standard deviation of its repeats.
#[derive(Clone, Copy)]
struct Estimate {
    value: f64,
    error: Option<f64>,
}

struct Mark {
    x: Estimate,
    y: Estimate,
}

struct Line {
    label: String,
    marks: Vec<Mark>,
}

pub struct Figure {
    x: Axis,
    y: Axis,
    lines: Vec<Line>,
    /// This many successful rows lack one of the two values, or have one that a log scale can't show.
    pub left_out: usize,
}

fn text(row: &Row, column: Column) -> Option<String> {
    row.cell(column).value().spelled()
}

fn group<'a>(rows: &[&'a Row], columns: &[Column]) -> IndexMap<Vec<Option<String>>, Vec<&'a Row>> {
    let mut groups = IndexMap::<_, Vec<&Row>>::new();
    for row in rows {
        groups.entry(columns.iter().map(|column| text(row, *column)).collect()).or_default().push(row);
    }
    groups
}

/// One axis of a plot, and how rows get their places on it.
struct Coordinate {
    column: Column,
    /// They are there if some value isn't a number.
    categories: Option<IndexSet<String>>,
}

impl Coordinate {
    fn new(column: Column, rows: &[&Row]) -> Coordinate {
        let is_numeric = rows.iter().all(|row| row.cell(column).number().is_some());
        Coordinate {
            column,
            categories: (!is_numeric).then(|| rows.iter().filter_map(|row| text(row, column)).collect()),
        }
    }

    fn place(&self, row: &Row) -> Option<f64> {
        match &self.categories {
            Some(categories) => categories.get_index_of(&text(row, self.column)?).map(|position| position as f64),
            None => row.cell(self.column).number(),
        }
    }

    fn estimate(&self, repeats: &[&Row]) -> Option<Estimate> {
        let sample = Sample::of(&Vec::from_iter(repeats.iter().filter_map(|row| self.place(row))))?;
        Some(Estimate { value: sample.mean, error: sample.deviation().filter(|deviation| *deviation > 0.0) })
    }
}

impl Results {
    fn title(&self, column: Column) -> String {
        let name = self.name(column);
        let printed = self.jobs.iter().find_map(|job| job.metric_units.get(&name)).filter(|unit| !unit.is_empty());
        let by_name = UNITS.iter().find(|(ending, _)| name.ends_with(ending)).map(|(_, unit)| *unit);
        printed.map(String::as_str).or(by_name).map_or(name.clone(), |unit| format!("{name} ({unit})"))
    }

    /// Gives the parameter that a line runs along, and the columns that tell lines apart.
    fn line_columns(&self, rows: &[&Row], axes: [Column; 2], by: Vec<Column>) -> (Option<Column>, Vec<Column>) {
        let params = (0..self.params.len()).map(Column::Param);
        let mut others = Vec::from_iter([Column::Fact(Fact::Job)].into_iter().chain(params));
        others.retain(|column| !by.contains(column) && group(rows, &[*column]).len() > 1);
        let is_an_amount = |column: &&Column| {
            matches!(column, Column::Param(_)) && rows.iter().all(|row| row.cell(**column).value().number().is_some())
        };
        let busiest = others.iter().filter(is_an_amount).rev().max_by_key(|column| group(rows, &[**column]).len());
        let along = axes.into_iter().find(|column| !matches!(column, Column::Metric(_))).or(busiest.copied());
        others.retain(|column| Some(*column) != along && !axes.contains(column));
        // One that only follows the others, as a derived one does, would cut the lines into dots.
        for position in (0..others.len()).rev() {
            let mut rest = others.clone();
            rest.remove(position);
            let count = |columns: &[Column], along: Option<Column>| {
                group(rows, &[&by[..], columns, along.as_slice()].concat()).len()
            };
            let leaves_only_dots = count(&others, None) == count(&others, along);
            let along = along.filter(|_| leaves_only_dots && others[position] != Column::Fact(Fact::Job));
            if count(&rest, along) == count(&others, along) {
                others = rest;
            }
        }
        (along, [by, others].concat())
    }

    fn axis(&self, coordinate: Coordinate, flag: &str, is_log: bool, places: Vec<Estimate>) -> Result<Axis> {
        let is_a_metric = matches!(coordinate.column, Column::Metric(_));
        let scale = match coordinate.categories {
            Some(_) if is_log => return Err(BadQuery::Flag(format!("{flag} needs numbers"))),
            Some(categories) => Scale::Categories(categories.into_iter().collect()),
            None if is_log || (!is_a_metric && axis::suits_a_log_scale(&places)) => Scale::Log,
            None => Scale::Linear,
        };
        Ok(Axis::new(self.title(coordinate.column), scale, &places, is_a_metric))
    }

    pub fn plot(&self, request: &PlotRequest<'_>) -> Result<Figure> {
        let axes = [self.column("-x", request.x)?, self.column("-y", request.y)?];
        let by =
            self.items(request.by, |name| name).iter().map(|name| self.column("--by", name)).collect::<Result<_>>()?;
        let mut rows = Vec::from_iter(self.rows.iter().filter(|row| row.state == State::Succeeded));
        let succeeded = rows.len();
        let can_be_shown = |cell: Cell, is_log: bool| {
            let has_no_logarithm = cell.number().is_some_and(|it| it <= 0.0);
            !(matches!(cell, Cell::Missing) || (is_log && has_no_logarithm))
        };
        rows.retain(|row| {
            can_be_shown(row.cell(axes[0]), request.log_x) && can_be_shown(row.cell(axes[1]), request.log_y)
        });
        if rows.is_empty() {
            return Err(BadQuery::Flag(format!(
                "no successful row has both `{}` and `{}` to plot{}",
                request.x,
                request.y,
                if request.log_x || request.log_y { "; a log scale takes only values above 0" } else { "" }
            )));
        }
        let (along, apart) = self.line_columns(&rows, axes, by);
        let groups = group(&rows, &apart);
        if groups.len() > MAX_LINES {
            let names = joined(apart.iter().map(|column| self.name(*column)), ", ");
            let message = format!(
                "the values of {names} make {} lines, over the limit of {MAX_LINES}: choose fewer with --where",
                groups.len()
            );
            return Err(BadQuery::Flag(message));
        }
        let [x, y] = axes.map(|column| Coordinate::new(column, &rows));
        let order = along.map(|column| Coordinate::new(column, &rows));
        let mut lines = Vec::new();
        for (values, mut rows) in groups {
            let place = |row: &Row| order.as_ref().and_then(|order| order.place(row)).unwrap_or(0.0);
            rows.sort_by(|a, b| place(a).total_cmp(&place(b)));
            let fixed =
                Vec::from_iter(along.into_iter().chain(axes.into_iter().filter(|it| !matches!(it, Column::Metric(_)))));
            let settings = group(&rows, &fixed).into_values();
            let marks =
                settings.filter_map(|repeats| Some(Mark { x: x.estimate(&repeats)?, y: y.estimate(&repeats)? }));
            let named = apart
                .iter()
                .zip(values)
                .filter_map(|(column, value)| Some(format!("{}={}", self.name(*column), value?)));
            lines.push(Line { label: joined(named, ", "), marks: marks.collect() });
        }
        let places = |of: fn(&Mark) -> Estimate| Vec::from_iter(lines.iter().flat_map(|line| &line.marks).map(of));
        Ok(Figure {
            x: self.axis(x, "--log-x", request.log_x, places(|mark| mark.x))?,
            y: self.axis(y, "--log-y", request.log_y, places(|mark| mark.y))?,
            left_out: succeeded - rows.len(),
            lines,
        })
    }
}
