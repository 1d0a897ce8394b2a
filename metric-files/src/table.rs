//! CSV: a key names a column, and the last row has its value.

use crate::{Contents, Field, Lookup, MAX_RECORD_BYTES, no_such_key};
use berth_spec::units::plural;
use csv::ByteRecord;
use std::io::Read;

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The header is looked for in this much of the file, since a title or comments may come first.
const HEAD_BYTES: u64 = 256 << 10;

fn reader<R: Read>(text: R, separator: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

fn cells(row: &ByteRecord) -> Vec<String> {
    row.iter().map(|cell| String::from_utf8_lossy(cell).trim().trim_matches('"').to_owned()).collect()
}

fn is_blank(row: &ByteRecord) -> bool {
    row.iter().all(|cell| cell.trim_ascii().is_empty())
}

/// The column of that name or, if there is none, those that have it in another letter case.
fn columns(header: &[String], key: &str) -> Vec<usize> {
    let key = key.strip_prefix("-1.").unwrap_or(key);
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
    let mut best: Option<((usize, usize), Header)> = None;
    for separator in SEPARATORS {
        for row in reader(head, separator).into_byte_records().map_while(Result::ok).filter(|row| !is_blank(row)) {
            let names = cells(&row);
            let named = keys.iter().filter(|key| !columns(&names, key).is_empty()).count();
            let score = (named, names.iter().filter(|name| !name.is_empty()).count());
            if best.as_ref().is_none_or(|(highest, _)| score > *highest) {
                best = Some((score, Header { separator, names }));
            }
        }
    }
    best.map(|(_, header)| header)
}

fn last_row(contents: Contents<'_>, separator: u8) -> Result<ByteRecord, String> {
    let mut rows = reader(contents.text().take(MAX_RECORD_BYTES), separator);
    let mut last = ByteRecord::new();
    let mut row = ByteRecord::new();
    while rows.read_byte_record(&mut row).map_err(|error| format!("can't be read: {error}"))? {
        if rows.get_ref().limit() == 0 {
            return Err("has a row over the limit of 16 MiB".to_owned());
        }
        rows.get_mut().set_limit(MAX_RECORD_BYTES);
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
    let row = cells(&last_row(contents, separator)?);
    let width = |cells: &[String]| cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
    let known: Vec<&str> = names.iter().map(String::as_str).filter(|name| !name.is_empty()).collect();
    let field = |key: &&str| match columns(&names, key)[..] {
        [] => Err(no_such_key("column", key, &known)),
        _ if row == names => Err("has no row after its header".to_owned()),
        // A decimal comma, or a row that is cut short, would put another column's number here.
        _ if width(&row) > names.len() || row.len() < width(&names) => {
            Err(format!("has {} in its last row, but {} in its header", plural(row.len(), "cell"), names.len()))
        }
        [column] => Ok(Field::Text(row[column].clone())),
        _ => Err(format!("has several columns named `{key}`")),
    };
    Ok(keys.iter().map(field).collect())
}
