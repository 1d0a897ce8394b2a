//! `{csv: FILE}`: a header of parameter names, and a case for each row.

use crate::sweep::{MAX_PARAMS, too_many_params};
use crate::sweep::{MAX_POINTS, too_many_points};
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::node::{Entry, Kind, YamlNode};
use crate::syntax::rows::Packer;
use crate::syntax::template::is_name;

/// No name can hold one of these, so the header shows which is meant.
const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];

/// The file's name, if the node is `{csv: FILE}`.
pub(crate) fn source(node: &YamlNode) -> Option<&YamlNode> {
    let is_alone = matches!(&node.kind, Kind::Map(entries) if entries.len() == 1);
    node.get("csv").filter(|name| is_alone && matches!(name.kind, Kind::Text(_)))
}

/// `span` is where the job names the file.
pub(crate) fn cases(path: &str, text: &str, span: Span) -> Result<YamlNode> {
    let error = |start: usize, message: String| {
        Diagnostic::new(span, format!("line {} of `{path}` {message}", text[..start].matches('\n').count() + 1))
    };
    let is_blank = |line: &str| line.chars().all(|c| c.is_whitespace() || c == '"' || SEPARATORS.contains(&c));
    // A first line such as Excel's `sep=;` shows it too.
    let first_line = text.split(['\r', '\n']).find(|line| !is_blank(line)).unwrap_or_default();
    let separator = first_line.chars().find(|c| SEPARATORS.contains(c)).unwrap_or(',');
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(separator as u8).has_headers(false).flexible(true);
    let mut header = Vec::<String>::new();
    let mut rows = Packer::default();
    let mut count = 0;
    let mut records = reader.from_reader(text.as_bytes()).into_records();
    while let Some(record) = records.next() {
        let record = record.map_err(|cause| Diagnostic::new(span, format!("can't read `{path}`: {cause}")))?;
        // A record's position is before the line breaks that lead up to it.
        let rest = text
            .get(record.position().map_or(0, |at| at.byte() as usize)..)
            .unwrap_or_default()
            .trim_start_matches(['\r', '\n']);
        let start = text.len() - rest.len();
        let mut cells: Vec<&str> = record.iter().take(MAX_PARAMS).map(str::trim).collect();
        let filled = record.len() - record.iter().rev().take_while(|cell| cell.trim().is_empty()).count();
        if filled == 0 || (header.is_empty() && cells[0].starts_with("sep=")) {
            continue;
        } else if header.is_empty() && filled > MAX_PARAMS {
            return Err(too_many_params(span));
        } else if header.is_empty() {
            cells.truncate(filled);
            check_header(&cells).map_err(|(message, hint)| error(start, message).hint(hint))?;
            header = cells.into_iter().map(str::to_owned).collect();
            continue;
        } else if filled > header.len() || cells.len() < header.len() {
            let message = format!("has {} cells, but the header has {}", record.len(), header.len());
            return Err(error(start, message)
                .hint(format!("separate cells with {separator:?}, and put one that holds it in double quotes")));
        }
        let raw = text.get(start..records.reader().position().byte() as usize).unwrap_or_default();
        // The reader would take all later rows for the rest of such a cell.
        if raw.matches('"').count() % 2 == 1 && record.iter().any(|cell| cell.contains('\n')) {
            return Err(error(start, "has a double quote that is never closed".to_owned())
                .hint("within a cell that is in double quotes, write each as two"));
        } else if record.iter().any(|cell| {
            cell.starts_with(' ') && cell.trim().starts_with('"') && raw.contains(&format!("{separator}{cell}"))
        }) {
            return Err(error(start, "has a space before an opening double quote".to_owned()).hint("remove the space"));
        }
        if let Some(cell) = cells.iter().find(|cell| has_decimal_comma(cell) && !raw.contains(&format!("\"{cell}\""))) {
            return Err(error(start, format!("has `{cell}`, which may be a number with a decimal comma"))
                .hint(format!("write `{}`, or put it in double quotes to keep it as text", cell.replace(',', "."))));
        } else if count == MAX_POINTS {
            return Err(too_many_points(span));
        }
        let entry = |(key, cell): (&String, &str)| Entry {
            key: key.clone(),
            key_span: span,
            value: YamlNode::text_at(span, cell),
        };
        rows.push(YamlNode { span, kind: Kind::Map(header.iter().zip(cells).map(entry).collect()) });
        count += 1;
    }
    if count == 0 {
        return Err(Diagnostic::new(span, format!("`{path}` has no points"))
            .hint("give it a row of parameter names, and then a row for each point"));
    }
    Ok(YamlNode { span, kind: Kind::List(rows.finish()) })
}

/// The values of `--sweep`. Without quotes they are trimmed, as cells are.
pub(crate) fn row(text: &str, span: Span) -> Result<YamlNode> {
    let error = |message: String| {
        Diagnostic::new(span, message)
            .hint(r#"put each value that has a comma in double quotes: 'v="[8,16]","[32,64]"'"#)
    };
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).terminator(csv::Terminator::Any(0));
    reader.trim(if text.contains('"') { csv::Trim::None } else { csv::Trim::All });
    let record = reader.from_reader(text.as_bytes()).into_records().next().transpose();
    let record = record.map_err(|cause| error(cause.to_string()))?.unwrap_or_default();
    if (text.starts_with('"') || text.contains(",\"")) && text.matches('"').count() % 2 == 1 {
        return Err(error("a double quote is never closed".to_owned()));
    }
    for (position, value) in record.iter().enumerate() {
        if value.starts_with(' ') && value.trim_start().starts_with('"') {
            return Err(error("there is a space before an opening double quote".to_owned()));
        }
        let is_cut = |[open, close]: [char; 2]| {
            let is_closed_later = || record.iter().skip(position + 1).any(|later| later.contains(close));
            value.contains(open) && !value.contains(close) && is_closed_later()
        };
        if !text.contains('"') && [['[', ']'], ['(', ')'], ['{', '}']].into_iter().any(is_cut) {
            return Err(error(format!("a comma between brackets would cut off `{value}` as a value")));
        }
    }
    Ok(YamlNode { span, kind: Kind::List(record.iter().map(|value| YamlNode::text_at(span, value)).collect()) })
}

fn check_header(names: &[&str]) -> std::result::Result<(), (String, &'static str)> {
    for (column, name) in names.iter().enumerate() {
        if !is_name(name) {
            let message = format!("is the header, but `{name}` in column {} can't be a parameter's name", column + 1);
            return Err((message, "start the file with a row of names, made of letters, digits and `_`"));
        } else if names[..column].contains(name) {
            return Err((format!("names `{name}` twice"), "rename or remove one of the two columns"));
        }
    }
    Ok(())
}

fn has_decimal_comma(cell: &str) -> bool {
    cell.matches(',').count() == 1 && cell.replace('.', "").replace(',', ".").parse::<f64>().is_ok()
}
