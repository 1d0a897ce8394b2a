//! Walks a JSON file once, and keeps only what was asked for. Of JSON Lines, the last line counts.

use crate::python::WithNulls;
use crate::{Contents, Field, Lookup, MAX_RECORD_BYTES, no_such_key};
use berth_spec::MAX_NAME_BYTES;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use std::collections::VecDeque;
use std::fmt;
use std::io::{BufReader, Read};

/// How many of a file's numbers are searched for the one that a wrong key may mean.
const KEYS_FOR_A_HINT: usize = 2000;
const MAX_TEXT_CHARS: usize = 400;

/// What the seed makes of the text's last value.
fn last_value<S, T>(text: impl Read, seed: &S) -> serde_json::Result<T>
where
    S: for<'de> DeserializeSeed<'de, Value = T> + Clone,
{
    let mut parser = serde_json::Deserializer::from_reader(BufReader::with_capacity(64 << 10, WithNulls::new(text)));
    loop {
        let value = seed.clone().deserialize(&mut parser)?;
        if parser.end().is_ok() {
            return Ok(value);
        }
    }
}

fn last_line(contents: Contents<'_>) -> Option<Vec<u8>> {
    let mut tail = Vec::new();
    let start = contents.start.max(contents.end.saturating_sub(MAX_RECORD_BYTES));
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
    let mut wanted = Vec::new();
    for (position, key) in keys.iter().enumerate() {
        wanted.push((position, Some(*key)));
    }
    let mut fields = vec![None; keys.len()];
    for (position, field) in read(contents, &Pick { wanted, is_root: true })? {
        fields[position] = Some(field);
    }
    let known = match fields.iter().all(Option::is_some) {
        true => Vec::new(),
        false => numbers(contents, KEYS_FOR_A_HINT)?.into_list(),
    };
    let known: Vec<&str> = known.iter().map(|(path, _)| path.as_str()).collect();
    Ok(keys.iter().zip(fields).map(|(key, field)| field.ok_or_else(|| no_such_key("key", key, &known))).collect())
}

/// Finds the fields at dotted keys such as `a.b.0` and `runs.-1.x`. A name with dots of its own is found too.
#[derive(Clone)]
struct Pick<'a> {
    /// Each key's position, and what is left of it below this value; `None` if this is its value.
    wanted: Vec<(usize, Option<&'a str>)>,
    is_root: bool,
}

type Picked = Vec<(usize, Field)>;

fn first_step(key: &str) -> (&str, Option<&str>) {
    key.split_once('.').map_or((key, None), |(step, rest)| (step, Some(rest)))
}

impl<'a> Pick<'a> {
    fn here(&self, field: &Field) -> Picked {
        let ending_here = self.wanted.iter().filter(|(_, rest)| rest.is_none());
        ending_here.map(|(position, _)| (*position, field.clone())).collect()
    }

    fn below(&self, name: &str) -> Pick<'a> {
        let mut wanted = Vec::new();
        for (position, key) in &self.wanted {
            let Some(key) = *key else { continue };
            // This object is the last line, which is what `-1` means in JSON Lines.
            let in_last_line = key.strip_prefix("-1.").filter(|_| self.is_root);
            for rest in [Some(key), in_last_line].into_iter().flatten().filter_map(|key| key.strip_prefix(name)) {
                if rest.is_empty() || rest.starts_with('.') {
                    wanted.push((*position, rest.strip_prefix('.')));
                }
            }
        }
        Pick { wanted, is_root: false }
    }
}

impl<'de> DeserializeSeed<'de> for Pick<'_> {
    type Value = Picked;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Picked, D::Error> {
        if self.wanted.is_empty() {
            parser.deserialize_ignored_any(IgnoredAny).map(|_| Vec::new())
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
        Ok(self.here(&if text.len() > MAX_TEXT_CHARS { Field::Other } else { Field::Text(text.to_owned()) }))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Picked, A::Error> {
        let mut picked = self.here(&Field::Other);
        while let Some(name) = entries.next_key::<String>()? {
            for (position, field) in entries.next_value_seed(self.below(&name))? {
                picked.retain(|(earlier, _)| *earlier != position);
                picked.push((position, field));
            }
        }
        Ok(picked)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Picked, A::Error> {
        /// A key that goes on into this array, and what it has found in the latest items that may be its own.
        struct Step<'a> {
            position: usize,
            index: i64,
            rest: Option<&'a str>,
            latest: VecDeque<Option<Field>>,
        }
        let mut steps = Vec::new();
        for (position, key) in &self.wanted {
            if let Some((step, rest)) = key.map(first_step)
                && let Ok(index) = step.parse()
            {
                steps.push(Step { position: *position, index, rest, latest: VecDeque::new() });
            }
        }
        let needed = |step: &Step<'_>| if step.index < 0 { step.index.unsigned_abs() } else { 1 };
        for index in 0.. {
            let may_be_it = |step: &Step<'_>| step.index < 0 || step.index == index;
            let wanted = steps.iter().filter(|step| may_be_it(step)).map(|step| (step.position, step.rest)).collect();
            let Some(found) = items.next_element_seed(Pick { wanted, is_root: false })? else { break };
            for step in steps.iter_mut().filter(|step| may_be_it(step)) {
                let field = found.iter().find(|(position, _)| *position == step.position);
                step.latest.push_back(field.map(|(_, field)| field.clone()));
                if step.latest.len() as u64 > needed(step) {
                    step.latest.pop_front();
                }
            }
        }
        let mut picked = self.here(&Field::Other);
        for mut step in steps.into_iter().filter(|step| step.latest.len() as u64 == needed(step)) {
            picked.extend(step.latest.pop_front().flatten().map(|field| (step.position, field)));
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
