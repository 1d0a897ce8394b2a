//! Reads metrics from the files that a run leaves: JSON, JSON Lines and CSV, of any size, in bounded memory.
//!
//! The agent reads them on the node. `--reuse` and `ctl results --metric` read them from the stored outputs.

mod archive;
mod json;
mod python;
mod table;

pub use archive::read_archive;

use berth_spec::{Quantity, parse_quantity};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

/// The most that one row of CSV may have, and the last line of a file that isn't JSON throughout.
const MAX_RECORD_BYTES: u64 = 16 << 20;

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
    (name.to_owned(), Err(format!("metric `{name}`: {cause}")))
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
    Text(String),
    Other,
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

/// Says that there is no such key, and what there is.
fn no_such_key(noun: &str, key: &str, known: &[&str]) -> String {
    const LISTED: usize = 8;
    let known = Vec::from_iter(known.iter().copied().filter(|known| !known.is_empty()));
    let last_part = key.rsplit('.').next().unwrap_or(key);
    let near = [key, last_part].into_iter().find_map(|word| berth_spec::suggest(word, known.iter().copied()));
    match near {
        Some(near) => format!("has no {noun} `{key}`: did you mean `{near}`?"),
        None if known.is_empty() => format!("has no {noun} `{key}`"),
        None if known.len() > LISTED => format!("has no {noun} `{key}`, but {}, …", known[..LISTED].join(", ")),
        None => format!("has no {noun} `{key}`, but {}", known.join(", ")),
    }
}
