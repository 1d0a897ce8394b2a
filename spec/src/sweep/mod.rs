//! The sweep grammar. A sweep is a tree from which any point is computed by its index.

pub(crate) mod range;
pub(crate) mod spreadsheet;

use crate::syntax::shapes::{file_source, holds_cases, is_case, is_range};

use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::node::{Entry, Kind, YamlNode};
use crate::syntax::params::Params;
use crate::syntax::rows::{Cells, Rows};
use indexmap::IndexMap;
use range::Range;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

pub const MAX_POINTS: u32 = 1_000_000;
pub(crate) const MAX_PARAMS: usize = 256;

#[derive(Debug)]
pub(crate) struct Sweep {
    pub len: u64,
    shape: Shape,
}

#[derive(Debug)]
enum Shape {
    /// The first factor changes slowest.
    Product(Vec<Sweep>),
    Cases(Sequence<Sweep>),
    Axis(Arc<str>, Sequence<Segment>),
    /// Cases that differ only in their cells.
    Rows(Box<Sweep>, Arc<Cells>),
    /// Within those, a parameter and its column.
    Cell(Arc<str>, usize),
}

#[derive(Debug)]
enum Segment {
    /// In one column.
    Values(Arc<Cells>),
    Range(Range),
}

/// Parts one after another, each with the index of its first element.
#[derive(Debug)]
struct Sequence<T>(Vec<(u64, T)>);

impl<T> Sequence<T> {
    fn find(&self, index: u64) -> (&T, u64) {
        let (start, part) = &self.0[self.0.partition_point(|(start, _)| *start <= index) - 1];
        (part, index - start)
    }
}

/// Each parameter, with the place where it first stands.
pub(crate) type Names = IndexMap<Arc<str>, Span>;

impl Sweep {
    pub fn parse(node: Option<&YamlNode>) -> Result<(Sweep, Names)> {
        let Some(node) = node else { return Ok((Sweep { len: 1, shape: Shape::Product(Vec::new()) }, Names::new())) };
        match &node.kind {
            _ if spreadsheet::source(node).is_some() => Err(read_at_submit(node.span)),
            Kind::Map(entries) if !entries.is_empty() => product(node),
            Kind::List(items) if !items.is_empty() => cases(node, items),
            _ => Err(Diagnostic::new(node.span, "`sweep` must be a mapping of parameters, or a list of them")
                .hint("for example, `sweep: {rate: [1, 2, 4]}`")),
        }
    }

    pub fn point(&self, index: u64) -> Params {
        let mut params = Params::default();
        self.fill(index, None, &mut params);
        params
    }

    fn fill(&self, index: u64, row: Option<(&Cells, usize)>, params: &mut Params) {
        match &self.shape {
            Shape::Product(factors) => {
                let mut stride = self.len;
                for factor in factors {
                    stride /= factor.len;
                    factor.fill(index / stride % factor.len, row, params);
                }
            }
            Shape::Cases(cases) => {
                let (case, index) = cases.find(index);
                case.fill(index, None, params);
            }
            Shape::Axis(name, segments) => {
                let value = match segments.find(index) {
                    (Segment::Values(values), index) => values.get(index as usize, 0).into(),
                    (Segment::Range(range), index) => range.value(index).into(),
                };
                params.push(name.clone(), value);
            }
            Shape::Rows(case, cells) => case.fill(index % case.len, Some((cells, (index / case.len) as usize)), params),
            Shape::Cell(name, column) => {
                params.push(name.clone(), row.map_or("", |(cells, row)| cells.get(row, *column)).into())
            }
        }
    }

    /// The first point that gets the named parameters from the same places, which is far cheaper to tell than their values.
    pub fn first_alike(&self, index: u64, is_named: &impl Fn(&str) -> bool) -> u64 {
        match &self.shape {
            Shape::Product(factors) => {
                let mut stride = self.len;
                let place = |factor: &Sweep| {
                    stride /= factor.len;
                    stride * factor.first_alike(index / stride % factor.len, is_named)
                };
                factors.iter().map(place).sum()
            }
            Shape::Cases(cases) => {
                let (case, within) = cases.find(index);
                index - within + case.first_alike(within, is_named)
            }
            Shape::Rows(case, _) => index - index % case.len + case.first_alike(index % case.len, is_named),
            Shape::Axis(name, _) if is_named(name) => index,
            Shape::Axis(..) | Shape::Cell(..) => 0,
        }
    }

    fn axes(&self) -> Vec<(&str, u64, &Sequence<Segment>)> {
        match &self.shape {
            Shape::Product(factors) => factors.iter().flat_map(Sweep::axes).collect(),
            Shape::Cases(cases) => cases.0.iter().flat_map(|(_, case)| case.axes()).collect(),
            Shape::Axis(name, segments) => vec![(name, self.len, segments)],
            Shape::Rows(case, _) => case.axes(),
            Shape::Cell(..) => Vec::new(),
        }
    }

    /// The bytes of each parameter's longest value.
    pub fn longest_values(&self) -> HashMap<&str, usize> {
        let mut longest = HashMap::<&str, usize>::new();
        let mut pending = vec![(self, None::<&Cells>)];
        let mut note = |name, bytes| {
            let known = longest.entry(name).or_default();
            *known = (*known).max(bytes);
        };
        while let Some((sweep, cells)) = pending.pop() {
            match &sweep.shape {
                Shape::Product(factors) => pending.extend(factors.iter().map(|factor| (factor, cells))),
                Shape::Cases(cases) => pending.extend(cases.0.iter().map(|(_, case)| (case, None))),
                Shape::Rows(case, cells) => pending.push((case, Some(cells))),
                Shape::Cell(name, column) => note(&**name, cells.map_or(0, |cells| cells.longest(*column))),
                Shape::Axis(name, segments) => segments.0.iter().for_each(|(_, segment)| match segment {
                    Segment::Values(values) => note(name, values.longest(0)),
                    Segment::Range(range) => note(name, range.longest()),
                }),
            }
        }
        longest
    }

    /// The parameters that have several values in one place. The others change only from case to case.
    pub fn listed_params(&self) -> BTreeSet<&str> {
        self.axes().into_iter().filter(|(_, len, _)| *len > 1).map(|(name, ..)| name).collect()
    }

    /// The parameters whose values Berth has spelled.
    pub fn range_params(&self) -> BTreeSet<&str> {
        let has_range =
            |segments: &Sequence<Segment>| segments.0.iter().any(|(_, part)| !matches!(part, Segment::Values(_)));
        self.axes().into_iter().filter(|(.., segments)| has_range(segments)).map(|(name, ..)| name).collect()
    }

    /// The parameters that are written once, with one value, outside any case.
    pub fn constants(&self) -> Params {
        let mut params = Params::default();
        if let Shape::Product(factors) = &self.shape {
            factors.iter().filter(|factor| factor.len == 1).for_each(|factor| factor.fill(0, None, &mut params));
        }
        params
    }
}

fn read_at_submit(span: Span) -> Diagnostic {
    Diagnostic::new(span, "`csv`, `glob` and `lines` are read by `ctl submit`").hint("send the values themselves")
}

fn within_limit(len: u64, span: Span) -> Result<u64> {
    if len > MAX_POINTS.into() { Err(too_many_points(span)) } else { Ok(len) }
}

pub(crate) fn too_many_points(span: Span) -> Diagnostic {
    Diagnostic::new(span, "the sweep has more than the limit of 1,000,000 points, counted before `where`")
        .hint("split it into several jobs")
}

pub(crate) fn too_many_params(span: Span) -> Diagnostic {
    Diagnostic::new(span, format!("the sweep has more than the limit of {MAX_PARAMS} parameters"))
        .hint("move constants to `env`")
}

fn add_name(names: &mut Names, name: Arc<str>, span: Span) -> Result<()> {
    names.entry(name).or_insert(span);
    if names.len() > MAX_PARAMS {
        return Err(too_many_params(span));
    }
    Ok(())
}

fn product(node: &YamlNode) -> Result<(Sweep, Names)> {
    let mut len = 1;
    let mut factors = Vec::new();
    let mut names = Names::new();
    for entry in node.entries("a case")? {
        let (factor, factor_names) = if holds_cases(&entry.value) {
            cases(&entry.value, entry.value.items())?
        } else {
            (axis(entry)?, Names::from([(entry.key.as_str().into(), entry.key_span)]))
        };
        for (name, span) in factor_names {
            if names.contains_key(&name) {
                return Err(Diagnostic::new(span, format!("`{name}` is set twice for the same point"))
                    .hint("set it either in the cases or outside them"));
            }
            add_name(&mut names, name, span)?;
        }
        len = within_limit(len * factor.len, entry.key_span)?;
        factors.push(factor);
    }
    Ok((Sweep { len, shape: Shape::Product(factors) }, names))
}

fn cases(node: &YamlNode, items: &[YamlNode]) -> Result<(Sweep, Names)> {
    let mut len = 0;
    let mut parts = Vec::new();
    let mut names = Names::new();
    for item in items {
        let (case, case_names) = match &item.kind {
            Kind::List(inner) if holds_cases(item) => cases(item, inner)?,
            Kind::Rows(packed) if is_case(item) => rows(packed)?,
            _ if is_case(item) => product(item)?,
            _ => return Err(mixed_list(item)),
        };
        case_names.into_iter().try_for_each(|(name, span)| add_name(&mut names, name, span))?;
        let start = len;
        len = within_limit(len + case.len, node.span)?;
        parts.push((start, case));
    }
    Ok((Sweep { len, shape: Shape::Cases(Sequence(parts)) }, names))
}

fn rows(Rows { item, cells }: &Rows) -> Result<(Sweep, Names)> {
    let (case, names) = product(item)?;
    let len = within_limit(case.len * cells.rows() as u64, item.span)?;
    Ok((Sweep { len, shape: Shape::Rows(Box::new(case), cells.clone()) }, names))
}

fn mixed_list(item: &YamlNode) -> Diagnostic {
    Diagnostic::new(item.span, "a list holds either values or cases, not both")
        .hint("a case is a mapping of parameters, such as `{tp: 2, rate: [1, 2]}`")
}

fn axis(entry: &Entry) -> Result<Sweep> {
    let name = &entry.key;
    if let Kind::Cell(column) = entry.value.kind {
        return Ok(Sweep { len: 1, shape: Shape::Cell(name.as_str().into(), column) });
    }
    let mut len = 0;
    let mut segments = Vec::<(u64, Segment)>::new();
    for item in entry.value.items() {
        let start = len;
        match &item.kind {
            Kind::Text(_) => {
                let value = [item.text(&format!("a value of `{name}`"))?];
                let open = match segments.last_mut() {
                    Some((_, Segment::Values(values))) => Arc::get_mut(values),
                    _ => None,
                };
                if let Some(values) = open {
                    values.push(&value);
                } else {
                    let mut values = Cells::default();
                    values.push(&value);
                    segments.push((start, Segment::Values(Arc::new(values))));
                }
                len += 1;
            }
            Kind::Rows(rows) if !is_case(item) => {
                len += rows.cells.rows() as u64;
                segments.push((start, Segment::Values(rows.cells.clone())));
            }
            Kind::Map(_) if is_range(item) => {
                let range = range::parse(item)?;
                len += range.count;
                segments.push((start, Segment::Range(range)));
            }
            _ => return Err(not_a_value(entry, item)),
        }
        within_limit(len, item.span)?;
    }
    if len == 0 {
        return Err(not_a_value(entry, &YamlNode { span: entry.value.span, kind: Kind::Empty }));
    }
    Ok(Sweep { len, shape: Shape::Axis(name.as_str().into(), Sequence(segments)) })
}

fn not_a_value(axis: &Entry, item: &YamlNode) -> Diagnostic {
    let name = &axis.key;
    let error = |message: String| Diagnostic::new(item.span, message);
    match &item.kind {
        Kind::List(_) => error(format!("a value of `{name}` can't be a list"))
            .hint("for values that go together, use cases: `[{a: 1, b: 2}, {a: 3, b: 4}]`"),
        Kind::Map(_) if file_source(item).is_some() => read_at_submit(item.span),
        Kind::Map(_) | Kind::Rows(_) if matches!(axis.value.kind, Kind::List(_)) => mixed_list(item),
        Kind::Map(_) => item
            .only_keys(&format!("the axis `{name}`"), &["from", "to", "step", "times", "glob", "lines", "csv"])
            .err()
            .unwrap_or_else(|| {
                error(format!("`{name}` is neither a range, `{{glob: …}}` nor `{{lines: …}}`"))
                    .hint("a range has `from` and `to`")
            }),
        _ => error(format!("the axis `{name}` is empty")).hint("give it a value (`''` for an empty one), or remove it"),
    }
}
