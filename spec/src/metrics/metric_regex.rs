//! A metric's regex: which of its groups holds the number, and whether that is the whole number.

use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::regexes::{Compiled, Compiler};
use berth_model::text::shortened;
use regex::bytes::Regex;
use regex_automata::util::captures::Captures;
use regex_automata::{Input, Match, PatternID};
use std::sync::{Arc, LazyLock};

/// How far on either side of a capture the rest of its number is looked for.
const CONTEXT_BYTES: usize = 24;
const MAX_CAPTURE_BYTES: usize = 400;
/// How much of a regex a warning quotes.
const QUOTED_BYTES: usize = 200;

/// Decimals, an exponent, groups of digits, or the rest of a clock's time. A list such as `1,2,3` is none of these.
static REST_OF_A_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:\.[0-9]+|[eE][+-]?[0-9]+\b|(?:[,'’_\u{a0}\u{2009}\u{202f}][0-9]{3})+\b|,[0-9]+(?:[^,0-9]|$)|(?::[0-9]{2})+\b)")
        .expect("the pattern is constant")
});

/// As `1min 30s` is. It is taken whole, so that its first part can't pass for the time.
static TIME_IN_PARTS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[0-9]+ ?(?:d|h|min|m)(?: ?[0-9.]+ ?(?:h|min|m|s|sec))+\b").expect("the pattern is constant")
});

/// The units that programs change with the size of a value, and a multiplier such as the `k` of `1.2k`.
static UNIT_AFTER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([kKMG]| ?(?:it/s|s/it|[nuµμm]?s|sec|min|(?:[kKMGT]i?)?B(?:/s)?|[mkM]?(?:W|J|Wh)))(?:[^\w/=:-]|$)")
        .expect("the pattern is constant")
});

/// A wildcard before a group, which can swallow a number's sign or its first digits.
static WILDCARD_BEFORE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:\\[DWS]|[^\\]\.)[*+]\??\(").expect("the pattern is constant"));

/// Digits and a separator, an exponent's start, or a minus sign that is no hyphen.
static START_OF_A_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:[0-9][0-9.,]*(?:[.,'’\u{a0}\u{2009}\u{202f}]|[eE][+-]?)?|(?:^|[\s=:(\[])(?:[-−]\.?|\.))$")
        .expect("the pattern is constant")
});

#[derive(Clone, Debug)]
pub struct MetricRegex {
    pub name: String,
    compiled: Arc<Compiled>,
}

/// What a match has in the metric's group.
pub(crate) enum Capture {
    Whole(String),
    /// The regex takes `part`, and leaves out some of the `number` that was printed.
    Cut {
        part: String,
        number: String,
    },
}

impl MetricRegex {
    /// Each is a name and a pattern. They are compiled together, since the limits are on the whole.
    pub fn compile_all<'a>(metrics: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Vec<MetricRegex>> {
        let metrics = Vec::from_iter(metrics);
        let mut compiler = Compiler::new(metrics.len());
        let compile = |(name, pattern)| Ok(MetricRegex::new(name, compiler.compile(pattern, Span::default())?));
        metrics.into_iter().map(compile).collect()
    }

    pub(crate) fn new(name: &str, compiled: Arc<Compiled>) -> MetricRegex {
        MetricRegex { name: name.to_owned(), compiled }
    }

    fn groups(&self) -> usize {
        self.compiled.regex.captures_len() - 1
    }

    fn group_names(&self) -> impl Iterator<Item = &str> {
        self.compiled.regex.group_info().pattern_names(PatternID::ZERO).flatten()
    }

    fn has_own_group(&self) -> bool {
        self.group_names().any(|group| group == self.name)
    }

    /// Refuses a regex from which no group, or the wrong one, would be taken.
    pub(crate) fn check_groups(&self, span: Span) -> Result<()> {
        if self.groups() == 0 {
            return Err(Diagnostic::new(span, "this regex has no group to take the number from")
                .hint(r"put the number in parentheses: 'Throughput: (\S+)'"));
        }
        if self.has_own_group() || self.groups() == 1 {
            return Ok(());
        }
        if self.group_names().next().is_some() {
            let message = format!("this regex has several groups, and none is named `{}`", self.name);
            return Err(Diagnostic::new(span, message)
                .hint(format!("write `(?P<{}>…)` for the number, or `(?:…)` for the others", self.name)));
        }
        match &self.compiled.group_of_text {
            Some((1, text)) => {
                Err(Diagnostic::new(span, "the number is taken from the first group, which can hold none")
                    .focus(format!("({text})"))
                    .hint(format!(
                        r"for parentheses in the output write `\({text}\)`, and for a mere group `(?:{text})`"
                    )))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn why_it_never_matched(&self) -> String {
        let said = format!("its regex `{}` never matched", shortened(&self.compiled.pattern, QUOTED_BYTES));
        match &self.compiled.group_of_text {
            Some((_, text)) if self.groups() > 1 => {
                format!(r"{said}; for parentheses in the output, write `\({}\)`", shortened(text, QUOTED_BYTES))
            }
            _ => said,
        }
    }

    pub(crate) fn find_at(&self, text: &[u8], from: usize) -> Option<Match> {
        self.compiled.regex.search(&Input::new(text).range(from..))
    }

    /// What the match that starts there has in the metric's group, and where that match ends.
    pub(crate) fn capture_at(&self, text: &[u8], start: usize) -> Option<(Capture, usize)> {
        let mut groups = self.compiled.regex.create_captures();
        self.compiled.regex.search_captures(&Input::new(text).range(start..), &mut groups);
        let whole = groups.get_match()?;
        Some((self.capture(text, whole, &groups), whole.end()))
    }

    /// A regex that goes on past its group has said where the number ends, and is believed.
    fn capture(&self, text: &[u8], whole: Match, groups: &Captures) -> Capture {
        let group = if self.has_own_group() {
            groups.get_group_by_name(&self.name)
        } else {
            groups.iter().skip(1).flatten().next()
        };
        let Some(group) = group else { return Capture::Whole(String::new()) };
        let shown = |start: usize, end: usize| {
            String::from_utf8_lossy(&text[start..end.min(start + MAX_CAPTURE_BYTES)]).trim().to_owned()
        };
        let captured = &text[group.range()];
        let mut start = group.start;
        let mut end = group.end;
        // With a comma of its own, the regex is reading a list.
        let is_list = |found: &[u8]| found.contains(&b',') && text[whole.start()..group.start].contains(&b',');
        let is_open = start == whole.start() || WILDCARD_BEFORE.is_match(self.compiled.pattern.as_bytes());
        if is_open && captured.first().is_some_and(u8::is_ascii_digit) {
            let from = start.saturating_sub(CONTEXT_BYTES);
            start = START_OF_A_NUMBER.find_at(&text[..start], from).map_or(start, |found| found.start());
        }
        if end == whole.end()
            && captured.last().is_some_and(u8::is_ascii_digit)
            && let Some(rest) = REST_OF_A_NUMBER.find(&text[end..text.len().min(end + CONTEXT_BYTES)])
            && !is_list(rest.as_bytes())
        {
            end += rest.end();
        }
        if let Some(time) = TIME_IN_PARTS.find(&text[start..text.len().min(end + CONTEXT_BYTES)])
            && start + time.end() > whole.end()
        {
            return Capture::Whole(shown(start, start + time.end()));
        }
        let part = shown(group.start, group.end);
        if (start..end) == group.range() {
            // A regex that goes on after its group has said what follows.
            let after = &text[end..text.len().min(end + CONTEXT_BYTES)];
            let is_bare = end == whole.end() && captured.last().is_some_and(u8::is_ascii_digit);
            let unit = UNIT_AFTER.captures(after).filter(|_| is_bare).and_then(|found| found.get(1));
            Capture::Whole(shown(start, end + unit.map_or(0, |unit| unit.end())))
        } else {
            Capture::Cut { part, number: shown(start, end) }
        }
    }
}
