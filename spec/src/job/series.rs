//! Which parameters tell one `cutoff` series from another.

use crate::job::spec::Spec;
use crate::syntax::shapes::decimal;
use std::cmp::Reverse;
use std::collections::HashMap;

/// Bounds cases × parameters², which is what the search for followers costs.
const MAX_WORK: usize = 200_000_000;

/// One parameter's value in each case, as a number that is equal for equal values.
struct Column<'a> {
    name: &'a str,
    values: Vec<u32>,
    ids: HashMap<Option<String>, u32>,
}

impl Column<'_> {
    fn changes(&self) -> usize {
        self.values.windows(2).filter(|pair| pair[0] != pair[1]).count()
    }

    fn is_numeric(&self) -> bool {
        self.ids.keys().flatten().all(|value| decimal(value).is_some())
    }
}

/// The size of each set of cases that agree on `columns`.
fn group_sizes<'a>(cases: usize, columns: impl Iterator<Item = &'a Column<'a>> + Clone) -> Vec<usize> {
    let mut sizes = HashMap::<Vec<u32>, usize>::new();
    for case in 0..cases {
        *sizes.entry(columns.clone().map(|column| column.values[case]).collect()).or_default() += 1;
    }
    sizes.into_values().collect()
}

impl Spec {
    /// All that vary, but for the axis and those that only move with it, as `prompts` does in
    /// `[{rate: 1, prompts: 300}, {rate: 2, prompts: 600}]`.
    pub(crate) fn series_params(&self, axis: &str) -> Vec<&str> {
        let constants = self.sweep.constants();
        let names = self.swept.keys().map(|name| &**name);
        let mut others: Vec<&str> = names.filter(|name| *name != axis && constants.get(name).is_none()).collect();
        let followers = self.followers(axis, &others);
        others.retain(|name| !followers.contains(name));
        others
    }

    /// The axis, then the others, in the first point of each combination of cases.
    fn columns<'a>(&self, axis: &'a str, others: &[&'a str]) -> Option<Vec<Column<'a>>> {
        let column = |name: &&'a str| Column { name, values: Vec::new(), ids: HashMap::new() };
        let mut columns: Vec<Column<'a>> = [&axis].into_iter().chain(others).map(column).collect();
        for index in (0..self.sweep.len).filter(|index| self.sweep.first_alike(*index, &|_| false) == *index) {
            let params = self.sweep.point(index);
            if columns[0].values.len() * columns.len().pow(2) > MAX_WORK {
                return None;
            } else if params.get(axis).is_none() {
                continue;
            }
            for column in &mut columns {
                let next = column.ids.len() as u32;
                column.values.push(*column.ids.entry(params.get(column.name).map(str::to_owned)).or_insert(next));
            }
        }
        Some(columns)
    }

    fn followers<'a>(&self, axis: &'a str, others: &[&'a str]) -> Vec<&'a str> {
        let listed = self.sweep.listed_params();
        // Where a case lists the axis's values, it is a series as it stands.
        let columns = if listed.contains(axis) { None } else { self.columns(axis, others) };
        let Some(mut kept) = columns else { return Vec::new() };
        let axis = kept.remove(0);
        let cases = axis.values.len();
        // Of two parameters that explain each other, the livelier is the likelier to follow the axis.
        kept.sort_by_cached_key(|column| Reverse((column.ids.len(), column.changes())));
        let asked_for: Vec<&str> = self.fields.iter().flat_map(|(_, field)| field.template.names()).collect();
        let mut followers = Vec::new();
        for name in kept.iter().map(|column| column.name).filter(|name| !listed.contains(name)).collect::<Vec<_>>() {
            let without = kept.iter().filter(|column| column.name != name);
            let is_determined = group_sizes(cases, without.chain([&axis])).len()
                == group_sizes(cases, kept.iter().chain([&axis])).len();
            let series = group_sizes(cases, kept.iter());
            let is_an_amount = kept.iter().any(|column| column.name == name && column.is_numeric());
            // A name or a request that holds for several points marks a series, even if another has only one.
            let breaks_series = series.iter().all(|size| *size == 1)
                || (series.contains(&1) && is_an_amount && !asked_for.contains(&name));
            if is_determined && breaks_series {
                kept.retain(|column| column.name != name);
                followers.push(name);
            }
        }
        followers
    }
}
