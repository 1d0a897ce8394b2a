//! Errors and warnings that point at a place in a job file or a flag.

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use berth_model::text::shortened;
use std::fmt;

/// A message may quote any value, and must fit in a gRPC status.
const MAX_MESSAGE_BYTES: usize = 1000;

/// A range of bytes in one of the [`Sources`]. The default points nowhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    source: u32,
    start: u32,
    end: u32,
}

impl Span {
    pub(crate) fn part(self, start: usize, end: usize) -> Span {
        Span { source: self.source, start: self.start + start as u32, end: self.start + end as u32 }
    }

    pub(crate) fn to(self, last: Span) -> Span {
        Span { end: last.end.max(self.end), ..self }
    }
}

pub(crate) const COMMAND_LINE: &str = "command line";

/// The texts that a job was put together from: its file, and each flag.
#[derive(Debug, Default)]
pub struct Sources(Vec<(String, String)>);

impl Sources {
    pub fn add(&mut self, name: &str, text: &str) -> Span {
        self.0.push((name.to_owned(), text.to_owned()));
        Span { source: self.0.len() as u32, start: 0, end: text.len() as u32 }
    }

    /// The file, with the flags after it as comments, and a Slurm script after those.
    pub fn as_written(&self) -> String {
        let part = |(name, text): &(String, String)| match name.as_str() {
            COMMAND_LINE => text.lines().map(|line| format!("# {line}\n")).collect(),
            _ => format!("{}\n", text.trim_end()),
        };
        self.0.iter().map(part).collect()
    }

    pub fn error(&self, diagnostic: &Diagnostic) -> String {
        self.render(Level::ERROR, diagnostic)
    }

    pub fn warning(&self, diagnostic: &Diagnostic) -> String {
        self.render(Level::WARNING, diagnostic)
    }

    pub fn note(&self, diagnostic: &Diagnostic) -> String {
        self.render(Level::NOTE, diagnostic)
    }

    fn render(&self, level: Level<'_>, diagnostic: &Diagnostic) -> String {
        let title = level.primary_title(diagnostic.message.as_str());
        let group = match self.locate(diagnostic) {
            Some((name, text, range)) => {
                title.element(Snippet::source(text).path(name).annotation(AnnotationKind::Primary.span(range)))
            }
            None => annotate_snippets::Group::with_title(title),
        };
        let rendered = Renderer::plain().render(&[group]);
        match &diagnostic.hint {
            Some(hint) => format!("{rendered}\nhint: {hint}"),
            None => rendered,
        }
    }

    fn locate(&self, diagnostic: &Diagnostic) -> Option<(&str, &str, std::ops::Range<usize>)> {
        let span = diagnostic.span;
        let (name, text) = self.0.get((span.source as usize).checked_sub(1)?)?;
        let start = text.floor_char_boundary(span.start as usize);
        let covered = text[start..text.floor_char_boundary(span.end as usize).max(start)].trim_end();
        let focus = diagnostic.focus.as_deref().and_then(|focus| Some((covered.find(focus)?, focus.len())));
        let (offset, length) = focus.unwrap_or((0, covered.find('\n').unwrap_or(covered.len())));
        Some((name, text, start + offset..start + offset + length))
    }
}

/// What is wrong, where, and the way out.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub message: String,
    pub hint: Option<String>,
    span: Span,
    focus: Option<String>,
}

pub(crate) type Result<T> = std::result::Result<T, Diagnostic>;

impl Diagnostic {
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self { message: shortened(&message.into(), MAX_MESSAGE_BYTES), hint: None, span, focus: None }
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(shortened(&hint.into(), MAX_MESSAGE_BYTES));
        self
    }

    /// Narrows the place to this text. Quoting and folding make offsets within a YAML scalar useless.
    pub(crate) fn focus(mut self, text: impl Into<String>) -> Self {
        self.focus = Some(text.into());
        self
    }

    /// Hints at the nearest of `known`, or else lists them.
    pub(crate) fn suggesting<'a>(self, word: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<&str> = known.into_iter().collect();
        match suggest(word, known.iter().copied()) {
            Some(near) => self.hint(format!("did you mean `{near}`?")),
            None if known.is_empty() => self,
            None => self.hint(format!("use one of: {}", known[..known.len().min(50)].join(", "))),
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, " ({hint})"))
    }
}

impl std::error::Error for Diagnostic {}

/// The known word that `word` is most likely a slip for, or a part of, as `p99` is of `p99_ms`.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.chars().take(100).collect::<String>().to_lowercase().replace('-', "_");
    let likeness = |candidate: &'a str| {
        let lower = candidate.to_lowercase();
        let distance = strsim::damerau_levenshtein(&word, &lower);
        let is_slip = distance <= word.len().div_ceil(3);
        let is_part = format!("_{lower}_").replace(['.', ',', '/'], "_").contains(&format!("_{word}_"));
        (is_slip || is_part).then_some((!is_slip, distance, candidate))
    };
    let likely = known.into_iter().filter(|candidate| candidate.len() <= 200).filter_map(likeness);
    likely.min_by_key(|(is_only_a_part, distance, _)| (*is_only_a_part, *distance)).map(|(.., candidate)| candidate)
}
