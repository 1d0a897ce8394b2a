//! Walks a JSON file once, and keeps only what was asked for. Of JSON Lines, the last line counts.

use crate::tamed::Tamed;
use crate::{Contents, Field, Known, Lookup, MAX_RECORD_BYTES};
use berth_spec::MAX_NAME_BYTES;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::io::{BufReader, Read};

/// What is found in that many of the latest items is kept, until a list ends.
const MAX_FROM_THE_END: u64 = 1000;

/// What the seed makes of the text's last value.
fn last_value<S, T>(text: impl Read, seed: &S) -> serde_json::Result<T>
where
    S: for<'de> DeserializeSeed<'de, Value = T> + Clone,
{
    let mut parser = serde_json::Deserializer::from_reader(BufReader::with_capacity(64 << 10, Tamed::new(text)));
    loop {
        let value = seed.clone().deserialize(&mut parser)?;
        if parser.end().is_ok() {
            return Ok(value);
        }
    }
}

fn last_line(contents: Contents<'_>) -> Option<Vec<u8>> {
    let start = contents.start.max(contents.end.saturating_sub(MAX_RECORD_BYTES));
    let mut tail = Vec::with_capacity((contents.end - start) as usize);
    Contents { start, ..contents }.read_to_end(&mut tail).ok()?;
    let tail = tail.trim_ascii_end();
    let line = &tail[tail.iter().rposition(|byte| *byte == b'\n')? + 1..];
    (line.starts_with(b"{") || line.starts_with(b"[")).then(|| line.to_vec())
}

fn read<S, T>(contents: Contents<'_>, seed: &S) -> Result<T, String>
where
    S: for<'de> DeserializeSeed<'de, Value = T> + Clone,
{
    let error = match last_value(contents.text(), seed) {
        Ok(value) => return Ok(value),
        Err(error) if error.is_io() => return Err(format!("can't be read: {error}")),
        Err(error) => error,
    };
    // Earlier lines may be a program's chatter. But in a file that is cut short, the last line is only a part.
    let line = if error.is_eof() { None } else { last_line(contents) };
    line.and_then(|line| last_value(&line[..], seed).ok()).ok_or_else(|| format!("isn't valid JSON: {error}"))
}

pub fn look_up(contents: Contents<'_>, keys: &[&str]) -> Result<Vec<Lookup>, String> {
    let mut wanted = Vec::from_iter(keys.iter().enumerate().map(|(position, key)| (Some(*key), position)));
    wanted.sort();
    let mut fields = vec![None; keys.len()];
    for (position, field) in read(contents, &Pick { wanted: &wanted, is_root: true })? {
        fields[position] = Some(field);
    }
    let known =
        if fields.iter().all(Option::is_some) { Vec::new() } else { numbers(contents, Known::MOST)?.into_list() };
    let mut known = Known::new("key", known.iter().map(|(path, _)| path.as_str()));
    let is_too_far = |step: &str| step.parse::<i64>().is_ok_and(|index| index < -(MAX_FROM_THE_END as i64));
    let mut missing = |key: &str| {
        if key.split('.').any(is_too_far) {
            format!("isn't searched for `{key}`, which counts past the limit of 1,000 from the end of a list")
        } else {
            known.lacks(key)
        }
    };
    Ok(keys.iter().zip(fields).map(|(key, field)| field.ok_or_else(|| missing(key))).collect())
}

/// What is left of a key below a value, or `None` if this is its value; and the number by which it is asked for.
type Wanted<'a> = (Option<&'a str>, usize);

/// Finds the fields at dotted keys such as `a.b.0` and `runs.-1.x`. A name with dots of its own is found too.
#[derive(Clone, Copy)]
struct Pick<'a> {
    /// Sorted, so that a value which no key concerns costs about the same however many there are.
    wanted: &'a [Wanted<'a>],
    is_root: bool,
}

type Picked = BTreeMap<usize, Field>;

fn first_step(key: &str) -> (&str, Option<&str>) {
    key.split_once('.').map_or((key, None), |(step, rest)| (step, Some(rest)))
}

impl<'a> Pick<'a> {
    fn here(&self, field: &Field) -> Picked {
        let ending_here = self.wanted.iter().take_while(|(rest, _)| rest.is_none());
        ending_here.map(|(_, position)| (*position, field.clone())).collect()
    }

    /// What is left of the keys that start with `prefix`.
    fn after(&self, prefix: &str) -> impl Iterator<Item = Wanted<'a>> {
        let first = self.wanted.partition_point(|(key, _)| *key < Some(prefix));
        self.wanted[first..]
            .iter()
            .map_while(move |(key, position)| Some((Some((*key)?.strip_prefix(prefix)?), *position)))
    }

    fn below(&self, mut name: String) -> Vec<Wanted<'a>> {
        // This object is the last line, which is what `-1` means in JSON Lines.
        let mut in_last_line = self.is_root.then(|| format!("-1.{name}"));
        let mut wanted = Vec::new();
        for name in [&mut name].into_iter().chain(&mut in_last_line) {
            wanted
                .extend(self.after(name).map_while(|(rest, position)| (rest == Some("")).then_some((None, position))));
            name.push('.');
            wanted.extend(self.after(name));
        }
        wanted.sort();
        wanted
    }
}

impl<'de> DeserializeSeed<'de> for Pick<'_> {
    type Value = Picked;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Picked, D::Error> {
        if self.wanted.is_empty() {
            parser.deserialize_ignored_any(IgnoredAny).map(|_| Picked::new())
        } else {
            parser.deserialize_any(self)
        }
    }
}

impl<'de> Visitor<'de> for Pick<'_> {
    type Value = Picked;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Picked, E> {
        Ok(self.here(&Field::Other))
    }

    fn visit_bool<E>(self, holds: bool) -> Result<Picked, E> {
        Ok(self.here(&Field::Number(u8::from(holds).into())))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Picked, E> {
        Ok(self.here(&Field::Number(number as f64)))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Picked, E> {
        Ok(self.here(&Field::Number(number as f64)))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Picked, E> {
        Ok(self.here(&Field::Number(number)))
    }

    fn visit_str<E>(self, text: &str) -> Result<Picked, E> {
        Ok(self.here(&Field::text(text)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Picked, A::Error> {
        let mut picked = self.here(&Field::Other);
        while let Some(name) = entries.next_key::<String>()? {
            picked.extend(entries.next_value_seed(Pick { wanted: &self.below(name), is_root: false })?);
        }
        Ok(picked)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Picked, A::Error> {
        // Any item may be the one that is counted from the end. It is asked once for each different rest of such
        // a key, under the number of the first that has it.
        let mut rests = BTreeMap::new();
        let mut steps = Vec::new();
        let mut by_index = BTreeMap::<u64, Vec<Wanted<'_>>>::new();
        for (key, position) in self.wanted {
            let Some((Ok(index), rest)) = key.map(first_step).map(|(step, rest)| (step.parse::<i64>(), rest)) else {
                continue;
            };
            if index >= 0 {
                by_index.entry(index.unsigned_abs()).or_default().push((rest, *position));
            } else if index.unsigned_abs() <= MAX_FROM_THE_END {
                steps.push((index.unsigned_abs() as usize, *rests.entry(rest).or_insert(*position), *position));
            }
        }
        let of_any = Vec::from_iter(rests);
        let reach = steps.iter().map(|(from_the_end, ..)| *from_the_end).max().unwrap_or(0);
        let mut picked = self.here(&Field::Other);
        let mut latest = VecDeque::new();
        for index in 0.. {
            let mut own = by_index.remove(&index).unwrap_or_default();
            let positions = Vec::from_iter(own.iter().map(|(_, position)| *position));
            if !own.is_empty() {
                own.extend(&of_any);
                own.sort();
            }
            let wanted = if own.is_empty() { &of_any } else { &own };
            let Some(mut found) = items.next_element_seed(Pick { wanted, is_root: false })? else { break };
            picked.extend(positions.iter().filter_map(|position| found.remove_entry(position)));
            latest.push_front(found);
            latest.truncate(reach);
        }
        for (from_the_end, asked_as, position) in steps {
            let field = latest.get(from_the_end - 1).and_then(|found| found.get(&asked_as));
            picked.extend(field.map(|field| (position, field.clone())));
        }
        Ok(picked)
    }
}

/// Numbers and nulls under their dotted paths. Those in arrays are kept apart, so that a long one crowds nothing out.
#[derive(Clone, Default)]
pub struct Numbers {
    most: usize,
    pub is_object: bool,
    plain: Vec<(String, Option<f64>)>,
    in_arrays: Vec<(String, Option<f64>)>,
}

impl Numbers {
    pub fn into_list(self) -> Vec<(String, Option<f64>)> {
        self.plain.into_iter().chain(self.in_arrays).take(self.most).collect()
    }
}

pub fn numbers(contents: Contents<'_>, most: usize) -> Result<Numbers, String> {
    read(contents, &Numbers { most, ..Numbers::default() })
}

impl<'de> DeserializeSeed<'de> for Numbers {
    type Value = Numbers;

    fn deserialize<D: Deserializer<'de>>(mut self, parser: D) -> Result<Numbers, D::Error> {
        Collect { numbers: &mut self, path: String::new(), is_in_an_array: false }.deserialize(parser)?;
        Ok(self)
    }
}

struct Collect<'a> {
    numbers: &'a mut Numbers,
    path: String,
    is_in_an_array: bool,
}

impl Collect<'_> {
    fn list(&mut self) -> &mut Vec<(String, Option<f64>)> {
        if self.is_in_an_array { &mut self.numbers.in_arrays } else { &mut self.numbers.plain }
    }

    fn keep<E>(mut self, number: Option<f64>) -> Result<(), E> {
        let path = std::mem::take(&mut self.path);
        self.list().push((path, number));
        Ok(())
    }

    fn below(&mut self, name: impl fmt::Display, is_an_item: bool) -> Collect<'_> {
        let path = if self.path.is_empty() { name.to_string() } else { format!("{}.{name}", self.path) };
        Collect { numbers: self.numbers, path, is_in_an_array: self.is_in_an_array || is_an_item }
    }
}

impl<'de> DeserializeSeed<'de> for Collect<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, parser: D) -> Result<(), D::Error> {
        if self.list().len() >= self.numbers.most || self.path.len() > MAX_NAME_BYTES {
            parser.deserialize_ignored_any(IgnoredAny).map(drop)
        } else {
            parser.deserialize_any(self)
        }
    }
}

impl<'de> Visitor<'de> for Collect<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.keep(None)
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, number: i64) -> Result<(), E> {
        self.keep(Some(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.keep(Some(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.keep(Some(number))
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        self.numbers.is_object |= self.path.is_empty();
        while let Some(name) = entries.next_key::<String>()? {
            entries.next_value_seed(self.below(name, false))?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        let mut index = 0u64;
        while items.next_element_seed(self.below(index, true))?.is_some() {
            index += 1;
        }
        Ok(())
    }
}
