//! CSV: a key names a column, and the last row has its value.

use crate::{Contents, Field, Known, Lookup, MAX_RECORD_BYTES};
use berth_model::text::plural;
use csv::ByteRecord;
use std::collections::HashMap;
use std::io::{self, Read};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The header is looked for in this much of the file, since a title or comments may come first.
const HEAD_BYTES: u64 = 256 << 10;
/// The reader keeps the place of each cell.
const MAX_SEPARATORS: usize = 1_000_000;

fn reader<R: Read>(text: R, separator: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

fn cells(row: &ByteRecord) -> impl Iterator<Item = String> {
    row.iter().map(|cell| String::from_utf8_lossy(cell).trim().trim_matches('"').to_owned())
}

fn is_blank(row: &ByteRecord) -> bool {
    row.iter().all(|cell| cell.trim_ascii().is_empty())
}

fn column_name(key: &str) -> &str {
    key.strip_prefix("-1.").unwrap_or(key)
}

/// The column of that name or, if there is none, those that have it in another letter case.
fn columns(header: &[String], key: &str) -> Vec<usize> {
    let key = column_name(key);
    let matching = |is_it: &dyn Fn(&str) -> bool| Vec::from_iter((0..header.len()).filter(|at| is_it(&header[*at])));
    let exact = matching(&|name| name == key);
    if exact.is_empty() { matching(&|name| name.eq_ignore_ascii_case(key)) } else { exact }
}

struct Header {
    separator: u8,
    names: Vec<String>,
}

/// The row that names the most keys, and of those the widest, and of those the first.
fn find_header(head: &[u8], keys: &[&str]) -> Option<Header> {
    let mut asked = HashMap::<String, usize>::new();
    for key in keys.iter() {
        *asked.entry(column_name(key).to_ascii_lowercase()).or_default() += 1;
    }
    let mut best: Option<((usize, usize), Header)> = None;
    for separator in SEPARATORS {
        for row in reader(head, separator).into_byte_records().map_while(Result::ok).filter(|row| !is_blank(row)) {
            let names = Vec::from_iter(cells(&row));
            let found = names.iter().filter_map(|name| asked.get_key_value(&name.to_ascii_lowercase()));
            let named: usize = HashMap::<_, _>::from_iter(found).into_values().sum();
            let score = (named, names.iter().filter(|name| !name.is_empty()).count());
            if best.as_ref().is_none_or(|(highest, _)| score > *highest) {
                best = Some((score, Header { separator, names }));
            }
        }
    }
    best.map(|(_, header)| header)
}

/// Fails once a row is too large. It reads a little ahead, which makes the limits that much less exact.
struct Metered<R> {
    text: R,
    separator: u8,
    bytes: u64,
    separators: usize,
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes > MAX_RECORD_BYTES || self.separators > MAX_SEPARATORS {
            return Err(io::Error::other("a row is over the limit of 16 MiB or 1,000,000 cells"));
        }
        let length = self.text.read(buffer)?;
        self.bytes += length as u64;
        self.separators += buffer[..length].iter().filter(|byte| **byte == self.separator).count();
        Ok(length)
    }
}

fn last_row(contents: Contents<'_>, separator: u8) -> Result<ByteRecord, String> {
    let mut rows = reader(Metered { text: contents.text(), separator, bytes: 0, separators: 0 }, separator);
    let mut last = ByteRecord::new();
    let mut row = ByteRecord::new();
    while rows.read_byte_record(&mut row).map_err(|error| format!("can't be read: {error}"))? {
        rows.get_mut().bytes = 0;
        rows.get_mut().separators = 0;
        if !is_blank(&row) && !row.as_slice().starts_with(b"# ") {
            std::mem::swap(&mut last, &mut row);
        }
    }
    Ok(last)
}

pub fn look_up(contents: Contents<'_>, keys: &[&str]) -> Result<Vec<Lookup>, String> {
    let mut head = Vec::new();
    contents.text().take(HEAD_BYTES).read_to_end(&mut head).map_err(|error| format!("can't be read: {error}"))?;
    let Header { separator, names } = find_header(&head, keys).ok_or("is empty")?;
    let last = last_row(contents, separator)?;
    let row = Vec::from_iter(cells(&last).take(names.len()));
    let is_the_header = last.len() == names.len() && row == names;
    // A decimal comma, or a row that is cut short, would put another column's number here.
    let is_askew = cells(&last).skip(names.len()).any(|cell| !cell.is_empty())
        || names[row.len()..].iter().any(|name| !name.is_empty());
    let mut known = Known::new("column", names.iter().map(String::as_str));
    let field = |key: &&str| match columns(&names, key)[..] {
        [] => Err(known.lacks(key)),
        _ if is_the_header => Err("has no row after its header".to_owned()),
        _ if is_askew => {
            Err(format!("has {} in its last row, but {} in its header", plural(last.len(), "cell"), names.len()))
        }
        [column] => Ok(row.get(column).map_or(Field::Other, |cell| Field::text(cell))),
        _ => Err(format!("has several columns named `{key}`")),
    };
    Ok(keys.iter().map(field).collect())
}
