//! The `measure` field, and finding its two lines in a stream of output.

use crate::metrics::scan::plain_text;
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::fields::{MEASURE, names};
use crate::syntax::node::YamlNode;
use crate::syntax::regexes::{Compiled, Compiler};
use std::sync::Arc;

/// Of a longer line, only the end is kept while the rest is awaited.
const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Measure {
    pub from: Option<String>,
    pub to: Option<String>,
    spans: [Span; 2],
}

impl Measure {
    pub(crate) fn parse(node: &YamlNode) -> Result<Measure> {
        node.only_keys("`measure`", &names(&[MEASURE]))?;
        let pattern = |key: &str| node.get(key).map(|node| Ok(node.text(&format!("`{key}`"))?.to_owned())).transpose();
        let spans = ["from", "to"].map(|key| node.get(key).map_or(node.span, |pattern| pattern.span));
        Ok(Measure { from: pattern("from")?, to: pattern("to")?, spans })
    }

    /// What a new one may not do.
    pub(crate) fn check<'a>(&'a self, compiler: &mut Compiler<'a>) -> Result<()> {
        for (key, pattern, span) in [("from", &self.from, self.spans[0]), ("to", &self.to, self.spans[1])] {
            if let Some(pattern) = pattern
                && compiler.compile(pattern, span)?.regex.is_match("")
            {
                return Err(Diagnostic::new(span, format!("`{key}` matches even an empty line"))
                    .hint("give it words that the line has, with a `\\` before any `|`, `*` or `?` among them"));
            }
        }
        Ok(())
    }
}

/// Which ends of the window a piece of output has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Marks {
    pub begins: bool,
    pub ends: bool,
}

pub struct MarkScanner {
    /// It is there for as long as it counts.
    from: Option<Arc<Compiled>>,
    to: Option<Arc<Compiled>>,
    /// Whether each match of `from` begins the window anew.
    begins_anew: bool,
    unfinished: Vec<u8>,
    /// Whether the unfinished line has made a mark. A line makes one at most.
    is_line_used: bool,
}

impl MarkScanner {
    pub fn new(from: Option<&str>, to: Option<&str>) -> Result<MarkScanner> {
        let compile =
            |pattern: Option<&str>| pattern.map(|text| Compiler::new(2).compile(text, Span::default())).transpose();
        Ok(MarkScanner {
            from: compile(from)?,
            to: compile(to)?,
            begins_anew: false,
            unfinished: Vec::new(),
            is_line_used: false,
        })
    }

    pub fn beginning_anew(self, begins_anew: bool) -> MarkScanner {
        MarkScanner { begins_anew, ..self }
    }

    /// A line counts as soon as it matches, since a progress bar ends its line only when it draws the next.
    pub fn feed(&mut self, output: &[u8]) -> Marks {
        let mut marks = Marks::default();
        if self.from.is_none() && self.to.is_none() {
            return marks;
        }
        let mut text = std::mem::take(&mut self.unfinished);
        text.extend_from_slice(output);
        let complete = text.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')).map_or(0, |end| end + 1);
        let lines = plain_text(&text[..complete]);
        // Most output has no mark, which one search of it all shows far sooner.
        if self.from.iter().chain(&self.to).any(|mark| mark.regex.is_match(&*lines)) {
            for line in lines.split_inclusive(|byte| *byte == b'\n') {
                self.try_line(line, &mut marks);
                self.is_line_used = false;
            }
        }
        self.is_line_used &= complete == 0;
        if complete < text.len() {
            // The NUL keeps `$` from matching where the line only seems to end.
            self.try_line(&[&plain_text(&text[complete..]), &b"\0"[..]].concat(), &mut marks);
        }
        text.drain(..complete.max(text.len().saturating_sub(MAX_LINE_BYTES)));
        self.unfinished = text;
        marks
    }

    pub fn finish(&mut self) -> Marks {
        self.feed(b"\n")
    }

    fn try_line(&mut self, line: &[u8], marks: &mut Marks) {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let matches = |mark: &Option<Arc<Compiled>>| mark.as_ref().is_some_and(|mark| mark.regex.is_match(line));
        if self.is_line_used {
            return;
        } else if matches(&self.from) {
            marks.begins = true;
            if !self.begins_anew {
                self.from = None;
            }
        } else if (self.from.is_none() || self.begins_anew) && matches(&self.to) {
            marks.ends = true;
        } else {
            return;
        }
        self.is_line_used = true;
    }
}
