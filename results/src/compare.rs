//! `ctl compare`: pairs the settings of two sets of rows, and says how each metric has changed.

use crate::error::{BadQuery, Result};
use crate::numbers::json_number;
use crate::statistics::Change;
use crate::table::Results;
use berth_model::text::{joined, plural, short_list};
use berth_spec::{Expr, Sources, Value, suggest};
use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;
use serde_json::{Map, json};
use std::collections::{BTreeMap, BTreeSet};

type Params = IndexMap<String, String>;

/// A row, as `ctl results --format json` prints it.
#[derive(Deserialize)]
pub struct Observation {
    id: String,
    state: String,
    params: Params,
    metrics: IndexMap<String, Option<f64>>,
    gpu_model: Option<String>,
    driver: Option<String>,
}

/// The rows of a job or of a file.
pub struct Side {
    /// It is as messages call it.
    pub name: String,
    pub rows: Vec<Observation>,
    /// The unit that each metric was printed with, as far as that is known.
    pub units: BTreeMap<String, String>,
}

impl Side {
    pub fn of(name: String, results: &Results) -> serde_json::Result<Side> {
        let columns = results.value_columns();
        let rows = results.json_rows(&columns, false).map(|row| serde_json::from_value(json!(row)));
        let units = results.jobs.iter().flat_map(|job| job.metric_units.clone()).collect();
        Ok(Side { name, rows: rows.collect::<serde_json::Result<_>>()?, units })
    }
}

/// The repeats of one setting.
#[derive(Clone)]
struct Setting<'a> {
    params: &'a Params,
    rows: Vec<&'a Observation>,
}

/// It is equal for settings that make a pair.
type Key = BTreeMap<String, String>;

fn spell(params: &Params) -> String {
    joined(params.iter().map(|(name, value)| format!("{name}={value}")), " ")
}

fn settings<'a>(rows: impl Iterator<Item = &'a Observation>, ignored: &[&str]) -> IndexMap<Key, Setting<'a>> {
    let mut settings = IndexMap::<Key, Setting<'a>>::new();
    for row in rows {
        let key = row.params.clone().into_iter().filter(|(name, _)| !ignored.contains(&name.as_str())).collect();
        settings.entry(key).or_insert(Setting { params: &row.params, rows: Vec::new() }).rows.push(row);
    }
    settings
}

/// A range spells `1` as `1.0` if its step has a fraction.
fn as_numbers(key: &Key) -> Key {
    let respell = |value: &String| value.parse::<f64>().map_or(value.clone(), |number| number.to_string());
    key.iter().map(|(name, value)| (name.clone(), respell(value))).collect()
}

impl Setting<'_> {
    fn succeeded(&self) -> impl Iterator<Item = &Observation> {
        self.rows.iter().copied().filter(|row| row.state == "succeeded")
    }

    fn values(&self, metric: &str) -> Vec<f64> {
        self.succeeded().filter_map(|row| *row.metrics.get(metric)?).collect()
    }

    fn describe(&self) -> String {
        let ids = short_list(self.rows.iter().map(|row| &row.id));
        if self.params.is_empty() { ids } else { format!("{ids} ({})", spell(self.params)) }
    }
}

pub struct Pair {
    /// They are those of the new side.
    pub params: Params,
    pub metrics: IndexMap<String, Change>,
}

impl Pair {
    pub fn to_json(&self) -> serde_json::Value {
        let change = |(name, change): (&String, &Change)| {
            let Change { base, new, ratio, low, high, p } = *change;
            let [base, new, ratio, low, high, p] = [base, new, ratio, low, high, p].map(json_number);
            (name.clone(), json!({"base": base, "new": new, "ratio": ratio, "low": low, "high": high, "p": p}))
        };
        json!({"params": self.params, "metrics": Map::from_iter(self.metrics.iter().map(change))})
    }

    fn describe(&self) -> String {
        if self.params.is_empty() { String::new() } else { format!(" for {}", spell(&self.params)) }
    }

    /// Gives the value that a name has in `--fail-if`, or else why it has none.
    fn lookup(&self, name: &str) -> std::result::Result<Value, String> {
        let end = |suffix: &str| self.metrics.get(name.strip_suffix(suffix)?);
        let (change, number) = match (self.params.get(name), self.metrics.get(name), end("_low"), end("_high")) {
            (Some(value), ..) => return Ok(Value::param(value)),
            (_, Some(change), ..) => (change, change.ratio),
            (.., Some(change), _) => (change, change.low),
            (.., Some(change)) => (change, change.high),
            _ => {
                let near = suggest(name, self.metrics.keys().map(String::as_str));
                return Err(near.map_or("there is no such metric".to_owned(), |near| format!("did you mean `{near}`?")));
            }
        };
        let cause = match change {
            _ if number.is_some() => return Ok(Value::metric(number)),
            Change { base: None, .. } => "the base has no value",
            Change { new: None, .. } => "the new side has no value",
            Change { ratio: None, .. } => "the base is 0",
            Change { p: None, .. } => "an interval takes repeats on both sides",
            Change { .. } => "the base varies too much for an interval",
        };
        Err(cause.to_owned())
    }
}

#[derive(Default)]
pub struct Comparison {
    pub pairs: Vec<Pair>,
    /// Each names a setting that is in no pair, and why.
    pub unpaired: IndexSet<String>,
    pub warnings: IndexSet<String>,
}

impl Comparison {
    pub fn of(base: &Side, new: &Side) -> Comparison {
        let mut comparison = Comparison::default();
        let [of_base, of_new] = [base, new].map(|side| settings(side.rows.iter(), &[]));
        comparison.pair_up(of_base, of_new, [&base.name, &new.name]);
        for (name, unit) in &base.units {
            if let Some(other) = new.units.get(name).filter(|other| *other != unit) {
                comparison
                    .warnings
                    .insert(format!("`{name}` was printed in other units, `{unit}` and `{other}`, and has no ratio"));
                for change in comparison.pairs.iter_mut().filter_map(|pair| pair.metrics.get_mut(name)) {
                    *change = Change { base: change.base, new: change.new, ..Change::default() };
                }
            }
        }
        comparison
    }

    /// Compares each value of the parameter with its first. Those in `derived` follow others, and don't part settings.
    pub fn by(side: &Side, name: &str, derived: &[&str]) -> Result<Comparison> {
        let values = IndexSet::<&String>::from_iter(side.rows.iter().filter_map(|row| row.params.get(name)));
        let mut values = values.into_iter();
        let (Some(first), 1..) = (values.next(), values.len()) else {
            let known = IndexSet::<&String>::from_iter(side.rows.iter().flat_map(|row| row.params.keys()));
            let message =
                format!("--by needs a parameter with several values; {} has: {}", side.name, joined(known, ", "));
            return Err(BadQuery::Flag(message));
        };
        let ignored = [&[name], derived].concat();
        let with = |value| settings(side.rows.iter().filter(|row| row.params.get(name) == Some(value)), &ignored);
        let of_first = with(first);
        let mut comparison = Comparison::default();
        for value in values {
            comparison.pair_up(of_first.clone(), with(value), [&format!("{name}={first}"), &format!("{name}={value}")]);
        }
        Ok(comparison)
    }

    fn pair_up(&mut self, mut base: IndexMap<Key, Setting<'_>>, new: IndexMap<Key, Setting<'_>>, names: [&str; 2]) {
        // To a program, 3.1 and 3.10 may differ. So numbers pair by value only if that leaves no doubt.
        let by_value = |settings: &IndexMap<Key, Setting<'_>>| {
            let mut keys = BTreeMap::<Key, Vec<Key>>::new();
            for key in settings.keys() {
                keys.entry(as_numbers(key)).or_default().push(key.clone());
            }
            keys
        };
        let (base_by_value, new_by_value) = (by_value(&base), by_value(&new));
        for (key, setting) in &new {
            let numbers = as_numbers(key);
            let partner = match (base_by_value.get(&numbers).map(Vec::as_slice), new_by_value[&numbers].len()) {
                (Some([only]), 1) => only,
                _ => key,
            };
            match base.swap_remove(partner) {
                Some(partner) => self.add_pair([&partner, setting], names),
                None => _ = self.unpaired.insert(format!("{} has no partner in {}", setting.describe(), names[0])),
            }
        }
        base.sort_keys();
        self.unpaired
            .extend(base.values().map(|setting| format!("{} has no partner in {}", setting.describe(), names[1])));
    }

    fn add_pair(&mut self, sides: [&Setting<'_>; 2], names: [&str; 2]) {
        let [base, new] = sides;
        for (setting, name) in sides.into_iter().zip(names) {
            let left_out = setting.rows.len() - setting.succeeded().count();
            if left_out == setting.rows.len() {
                self.unpaired.insert(format!("{} in {name} hasn't succeeded", setting.describe()));
                return;
            } else if left_out > 0 {
                self.warnings.insert(format!(
                    "{} in {name}: {} didn't succeed",
                    setting.describe(),
                    plural(left_out, "repeat")
                ));
            }
        }
        self.compare_hardware("GPU models", sides, |row| row.gpu_model.as_ref());
        self.compare_hardware("drivers", sides, |row| row.driver.as_ref());
        let measured =
            base.succeeded().chain(new.succeeded()).flat_map(|row| &row.metrics).filter(|(_, it)| it.is_some());
        let names = IndexSet::<&String>::from_iter(measured.map(|(name, _)| name));
        let metrics =
            names.into_iter().map(|name| (name.clone(), Change::between(&base.values(name), &new.values(name))));
        self.pairs.push(Pair { params: new.params.clone(), metrics: metrics.collect() });
    }

    fn compare_hardware(&mut self, what: &str, sides: [&Setting<'_>; 2], of: fn(&Observation) -> Option<&String>) {
        let [base, new] = sides.map(|setting| BTreeSet::from_iter(setting.succeeded().filter_map(of)));
        if base != new || base.len() > 1 {
            let [base, new] =
                [base, new].map(|all| if all.is_empty() { "none".to_owned() } else { joined(all, " and ") });
            self.warnings.insert(format!("different hardware: the {what} are {base}, against {new}"));
        }
    }

    /// Gives each reason for which `--fail-if` fails.
    pub fn failures(&self, condition: &str) -> Result<Vec<String>> {
        let mut sources = Sources::default();
        let span = sources.add("--fail-if", condition);
        let metrics = IndexSet::<&String>::from_iter(self.pairs.iter().flat_map(|pair| pair.metrics.keys()));
        let known =
            Vec::from_iter(metrics.iter().flat_map(|name| ["", "_low", "_high"].map(|end| format!("{name}{end}"))));
        let expr = Expr::parse_among(condition, span, &Vec::from_iter(known.iter().map(String::as_str)))
            .or_else(|_| Expr::parse(condition, span))
            .map_err(|error| BadQuery::in_expression(&sources, &error))?;
        let mut failures = Vec::from_iter(self.unpaired.iter().cloned());
        for pair in &self.pairs {
            let names = expr.names();
            if let Some((name, cause)) = names.iter().find_map(|name| Some((name, pair.lookup(name).err()?))) {
                failures.push(format!("`{name}` is missing{}: {cause}", pair.describe()));
                continue;
            }
            let lookup = |name: &str| pair.lookup(name).unwrap_or_default();
            if expr.eval(&lookup).map_err(|cause| BadQuery::Flag(format!("in --fail-if: {cause}")))?.holds() {
                let shown = |name: &&str| {
                    let value = lookup(name);
                    format!(
                        "{name} = {}",
                        value.number().map(|it| format!("{it:.4}")).or(value.spelled()).unwrap_or_default()
                    )
                };
                failures.push(format!(
                    "`{}` holds{}, with {}",
                    expr.text,
                    pair.describe(),
                    joined(names.iter().map(shown), ", ")
                ));
            }
        }
        Ok(failures)
    }
}
