//! Reads metrics from the files that a run leaves: JSON, JSON Lines and CSV, of any size, in bounded memory.
//!
//! The agent reads them on the node. `--reuse` and `ctl results --metric` read them from the stored outputs.

mod archive;
mod json;
mod table;
mod tamed;
mod walk;

pub use archive::read_archive;
pub use walk::{Links, Walker};

use berth_model::text::shortened;
use berth_spec::{MAX_NAME_BYTES, Quantity, parse_quantity};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

/// The most that one row of CSV may have, and the last line of a file that isn't JSON throughout.
const MAX_RECORD_BYTES: u64 = 16 << 20;
/// A longer text is no number.
const MAX_TEXT_BYTES: usize = 400;
/// A warning may quote any key or pattern.
const MAX_CAUSE_BYTES: usize = 600;
/// So many of a file's missing keys are told the nearest one, since that search is slow.
const MAX_SUGGESTIONS: usize = 16;

/// A `file` metric, with its variables filled in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Source {
    pub name: String,
    pub glob: String,
    pub key: String,
}

/// A metric's name, with its value or the warning that says why it has none.
pub type Finding = (String, Result<Quantity, String>);

pub fn without_value(name: &str, cause: &str) -> Finding {
    (name.to_owned(), Err(format!("metric `{name}`: {}", shortened(cause, MAX_CAUSE_BYTES))))
}

/// A file, or the part of an archive that holds one.
#[derive(Clone, Copy)]
pub struct Contents<'a> {
    file: &'a File,
    start: u64,
    end: u64,
}

impl Read for Contents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = buffer.len().min(usize::try_from(self.end - self.start).unwrap_or(usize::MAX));
        let length = self.file.read_at(&mut buffer[..room], self.start)?;
        self.start += length as u64;
        Ok(length)
    }
}

/// What a file has at a key.
#[derive(Clone)]
enum Field {
    Number(f64),
    Text(Rc<str>),
    Other,
}

impl Field {
    fn text(text: &str) -> Field {
        if text.len() > MAX_TEXT_BYTES { Field::Other } else { Field::Text(text.into()) }
    }
}

/// A field, or the end of a sentence that begins with the file's name.
type Lookup = Result<Field, String>;

impl<'a> Contents<'a> {
    pub fn of(file: &'a File) -> io::Result<Contents<'a>> {
        Ok(Contents { file, start: 0, end: file.metadata()?.len() })
    }

    fn text(self) -> impl Read {
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(self)
    }

    /// Reads the file once for all the sources. Its name says whether it is a table.
    pub fn read_metrics(self, file_name: &str, sources: &[&Source]) -> Vec<Finding> {
        let keys: Vec<&str> = sources.iter().map(|source| source.key.as_str()).collect();
        let is_table = [".csv", ".tsv"].iter().any(|ending| file_name.to_lowercase().ends_with(ending));
        let fields = if is_table { table::look_up(self, &keys) } else { json::look_up(self, &keys) };
        let fields = fields.unwrap_or_else(|cause| vec![Err(cause); keys.len()]);
        let finding = |(source, field): (&&Source, Lookup)| {
            let key = &source.key;
            let value = match field {
                Ok(Field::Number(number)) => Ok(number.into()),
                Ok(Field::Text(text)) => {
                    parse_quantity(&source.name, &text).map_err(|why| format!("`{key}` in {file_name} {why}"))
                }
                Ok(Field::Other) => Err(format!("`{key}` in {file_name} isn't a number")),
                Err(cause) => Err(format!("{file_name} {cause}")),
            };
            value.map_or_else(|cause| without_value(&source.name, &cause), |value| (source.name.clone(), Ok(value)))
        };
        sources.iter().zip(fields).map(finding).collect()
    }

    /// The first numbers and nulls of a JSON object, under their dotted paths. The error ends a sentence about the file.
    pub fn read_numbers(self, most: usize) -> Result<Vec<(String, Option<f64>)>, String> {
        let numbers = json::numbers(self, most)?;
        if numbers.is_object { Ok(numbers.into_list()) } else { Err("isn't a JSON object".to_owned()) }
    }
}

/// What a file has, for telling that to a metric whose key it lacks.
struct Known<'a> {
    noun: &'a str,
    names: Vec<&'a str>,
    misses: usize,
}

impl<'a> Known<'a> {
    /// How many of a file's names are searched for the one that a wrong key may mean.
    const MOST: usize = 2000;

    fn new(noun: &'a str, names: impl Iterator<Item = &'a str>) -> Self {
        let names = names.filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len())).take(Self::MOST).collect();
        Known { noun, names, misses: 0 }
    }

    /// Says that there is no such key, and what there is.
    fn lacks(&mut self, key: &str) -> String {
        const LISTED: usize = 8;
        self.misses += 1;
        let Known { noun, names, misses } = self;
        let last_part = key.rsplit('.').next().unwrap_or(key);
        let mut words = [key, last_part].into_iter().filter(|_| *misses <= MAX_SUGGESTIONS);
        match words.find_map(|word| berth_spec::suggest(word, names.iter().copied())) {
            Some(near) => format!("has no {noun} `{key}`: did you mean `{near}`?"),
            None if names.is_empty() => format!("has no {noun} `{key}`"),
            None if names.len() > LISTED => format!("has no {noun} `{key}`, but {}, …", names[..LISTED].join(", ")),
            None => format!("has no {noun} `{key}`, but {}", names.join(", ")),
        }
    }
}
