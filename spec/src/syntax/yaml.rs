//! Reads YAML into a [`YamlNode`] tree, within the limits on size and depth.

use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::fields::{TOP_LEVEL, names};
use crate::syntax::node::{Entry, Kind, YamlNode};
use regex::{Captures, Regex};
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};
use std::collections::{HashMap, HashSet};

pub const MAX_FILE_BYTES: usize = 1 << 20;

const MAX_DEPTH: usize = 32;
/// Aliases may multiply a file, but not without bound.
pub(crate) const MAX_EXPANDED_BYTES: usize = 64 << 20;

/// Parses `text`, which lies at `origin`.
pub(crate) fn parse(text: &str, origin: Span) -> Result<YamlNode> {
    if text.len() > MAX_FILE_BYTES {
        return Err(Diagnostic::new(Span::default(), "the job file is larger than the limit of 1 MiB")
            .hint("move long lists of values to a file, and name it with `{lines: FILE}`"));
    }
    if let Some(at) = text.find('\0') {
        return Err(Diagnostic::new(origin.part(at, at + 1), "the job file has a NUL").hint("save it as UTF-8 text"));
    }
    read(text, origin).or_else(|error| {
        if Parser::new_from_str(text.strip_prefix('\u{feff}').unwrap_or(text)).all(|event| event.is_ok()) {
            return Err(error);
        }
        let mended = read_tabs(text, origin).or_else(|| read_json(text));
        mended.ok_or_else(|| pasted_text(text, &error).unwrap_or(error))
    })
}

/// Reads a file that is indented with tabs throughout. One space for each keeps the spans true.
fn read_tabs(text: &str, origin: Span) -> Option<YamlNode> {
    let mut spaced = String::new();
    for line in text.split_inclusive('\n') {
        let rest = line.trim_start_matches('\t');
        if line.starts_with(' ') && !line.trim().is_empty() {
            return None;
        }
        spaced.extend(std::iter::repeat_n(" ", line.len() - rest.len()).chain([rest]));
    }
    // A tab that indents within a script would reach it changed.
    fn has_indented_text(node: &YamlNode) -> bool {
        match &node.kind {
            Kind::Empty | Kind::Rows(_) | Kind::Cell(_) => false,
            Kind::Text(text) => text.contains("\n "),
            Kind::List(items) => items.iter().any(has_indented_text),
            Kind::Map(entries) => entries.iter().any(|entry| has_indented_text(&entry.value)),
        }
    }
    read(&spaced, origin).ok().filter(|node| !has_indented_text(node))
}

/// JSON escapes a character beyond the first 65,536 as a pair, which YAML doesn't know. The spans are lost.
fn read_json(text: &str) -> Option<YamlNode> {
    serde_json::from_str::<serde_json::Value>(text).ok()?;
    let pair_or_backslash = Regex::new(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..").ok()?;
    let decode = |found: &Captures| match serde_json::from_str::<String>(&format!("\"{}\"", &found[0])) {
        Ok(character) if character != "\\" => character,
        _ => found[0].to_owned(),
    };
    read(&pair_or_backslash.replace_all(text, decode), Span::default()).ok()
}

/// What copying from a web page or a chat leaves in a file, where that is the likely cause of a syntax error.
fn pasted_text(text: &str, error: &Diagnostic) -> Option<Diagnostic> {
    let causes = [
        ("```", "a Markdown fence", "remove the lines with ```"),
        ("\u{a0}", "a no-break space", "type an ordinary space in its place"),
        ("\n\t", "a tab as indentation, whose width would matter here", "indent with spaces"),
    ];
    let found = causes
        .into_iter()
        .find_map(|cause| Some((text.find(cause.0)? + usize::from(cause.0.starts_with('\n')), cause)));
    let (at, (_, cause, way_out)) = found?;
    Some(error.clone().hint(format!("line {} has {cause}: {way_out}", text[..at].matches('\n').count() + 1)))
}

fn read(text: &str, origin: Span) -> Result<YamlNode> {
    let body = text.strip_prefix('\u{feff}').unwrap_or(text);
    let mut reader = Reader {
        parser: Parser::new_from_str(body),
        origin: origin.part(text.len() - body.len(), text.len()),
        offsets: body.char_indices().map(|(offset, _)| offset).chain([body.len()]).collect(),
        anchors: HashMap::new(),
        expanded_bytes: 0,
    };
    let mut document = None;
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => return Ok(document.unwrap_or_default()),
            (Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd, _) => {}
            (event, span) => match reader.node(event, span, 1)? {
                YamlNode { kind: Kind::Empty, .. } => {}
                node if document.is_none() => document = Some(node),
                _ => {
                    return Err(Diagnostic::new(span, "the file holds a second YAML document")
                        .hint("a file is one job: submit each from its own file"));
                }
            },
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    origin: Span,
    /// The parser counts characters; spans count bytes.
    offsets: Vec<usize>,
    anchors: HashMap<usize, YamlNode>,
    expanded_bytes: usize,
}

impl<'a> Reader<'a> {
    fn span(&self, start: usize, end: usize) -> Span {
        let offset = |index: usize| self.offsets[index.min(self.offsets.len() - 1)];
        self.origin.part(offset(start), offset(end))
    }

    fn next(&mut self) -> Result<(Event<'a>, Span)> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, self.span(span.start.index(), span.end.index()))),
            Some(Err(error)) => {
                let span = self.span(error.marker().index(), error.marker().index() + 1);
                if error.info().contains("recursion limit") {
                    return Err(too_deep(span));
                }
                Err(Diagnostic::new(span, format!("this isn't valid YAML: {}", error.info()))
                    .hint("indent with spaces, and put text that has `: `, `#`, `{` or `\\` in single quotes"))
            }
            None => Ok((Event::StreamEnd, self.origin)),
        }
    }

    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<YamlNode> {
        let (node, anchor) = match event {
            Event::Scalar(_, _, _, Some(_)) | Event::SequenceStart(_, Some(_)) | Event::MappingStart(_, Some(_)) => {
                return Err(Diagnostic::new(
                    span,
                    "YAML takes the `!…` before this for a tag, which has no meaning here",
                )
                .hint("quote a value that starts with `!`"));
            }
            Event::Scalar(text, ScalarStyle::Plain, anchor, _) if text.is_empty() || text == "~" && is_empty(span) => {
                (YamlNode { span, kind: Kind::Empty }, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (YamlNode::text_at(span, text), anchor),
            Event::SequenceStart(..) | Event::MappingStart(..) if depth > MAX_DEPTH => return Err(too_deep(span)),
            Event::SequenceStart(anchor, _) => (self.list(span, depth)?, anchor),
            Event::MappingStart(anchor, _) => (self.map(span, depth)?, anchor),
            Event::Alias(anchor) => return self.alias(anchor, span, depth),
            _ => return Err(Diagnostic::new(span, "the file ends in the middle of a value")),
        };
        if anchor != 0 {
            self.charge(node.measure().0, span)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn alias(&mut self, anchor: usize, span: Span, depth: usize) -> Result<YamlNode> {
        let circular = || Diagnostic::new(span, "this alias stands inside its own anchor").hint("write the value out");
        let node = self.anchors.get(&anchor).ok_or_else(circular)?.clone();
        let (bytes, height) = node.measure();
        self.charge(bytes, span)?;
        if depth + height > MAX_DEPTH + 1 { Err(too_deep(span)) } else { Ok(node) }
    }

    fn charge(&mut self, bytes: usize, span: Span) -> Result<()> {
        self.expanded_bytes += bytes;
        if self.expanded_bytes > MAX_EXPANDED_BYTES {
            return Err(Diagnostic::new(span, "aliases expand this file past the limit of 64 MiB")
                .hint("use fewer aliases inside anchors"));
        }
        Ok(())
    }

    fn list(&mut self, start: Span, depth: usize) -> Result<YamlNode> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, end) => return Ok(YamlNode { span: start.to(end), kind: Kind::List(items) }),
                (event, span) => items.push(self.node(event, span, depth + 1)?),
            }
        }
    }

    fn map(&mut self, start: Span, depth: usize) -> Result<YamlNode> {
        let mut entries = Vec::new();
        let mut seen = HashSet::new();
        let mut merge = None;
        loop {
            let (key, key_span) = match self.next()? {
                (Event::MappingEnd, end) => {
                    merge.map_or(Ok(()), |(position, sources)| merge_into(&mut entries, position, &sources, seen))?;
                    return Ok(YamlNode { span: start.to(end), kind: Kind::Map(entries) });
                }
                (event, span) => (self.node(event, span, depth + 1)?.text("a key")?.to_owned(), span),
            };
            if !seen.insert(key.clone()) {
                return Err(
                    Diagnostic::new(key_span, format!("duplicate key `{key}`")).hint("join the two, or remove one")
                );
            }
            let (event, span) = self.next()?;
            // As a program that writes a job file leaves a field unset. A parameter may well be `null`.
            let is_unset = depth == 1
                && matches!(&event, Event::Scalar(text, ScalarStyle::Plain, ..) if text == "null")
                && names(&TOP_LEVEL).contains(&key.as_str());
            let mut value = self.node(event, span, depth + 1)?;
            if matches!(value.kind, Kind::Empty) {
                value.span = key_span;
            }
            if key == "<<" {
                merge = Some((entries.len(), value));
            } else if !is_unset {
                entries.push(Entry { key, key_span, value });
            }
        }
    }
}

/// `<<`. A mapping's own keys win, and then the earlier of the merged ones. They take its place, since order matters in a sweep.
fn merge_into(entries: &mut Vec<Entry>, position: usize, sources: &YamlNode, mut seen: HashSet<String>) -> Result<()> {
    let mut merged = Vec::new();
    for source in sources.items() {
        let found = source.entries("what `<<` merges").map_err(|error| error.hint("write `<<: *ANCHOR`"))?;
        merged.extend(found.iter().filter(|entry| seen.insert(entry.key.clone())).cloned());
    }
    entries.splice(position..position, merged);
    Ok(())
}

fn is_empty(span: Span) -> bool {
    span == span.part(0, 0)
}

fn too_deep(span: Span) -> Diagnostic {
    Diagnostic::new(span, format!("the job file is nested deeper than the limit of {MAX_DEPTH}")).hint("flatten it")
}

/// Reads a flag's value, which is YAML if it starts with a brace. No regex does.
pub(crate) fn flag_value(text: &str, span: Span) -> Result<YamlNode> {
    if text.starts_with('{') { parse(text, span) } else { Ok(YamlNode::text_at(span, text)) }
}
