//! A metric's regex: which of its groups holds the number, and whether that is the whole number.

use crate::diagnostic::{Diagnostic, Result, Span};
use regex::bytes::{Captures, Regex, RegexBuilder};
use regex_syntax::hir::{Class, Hir, HirKind};
use std::sync::LazyLock;

/// How far on either side of a capture the rest of its number is looked for.
const CONTEXT_BYTES: usize = 24;
const MAX_CAPTURE_BYTES: usize = 400;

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

pub(crate) fn compile_regex(pattern: &str, span: Span) -> Result<Regex> {
    RegexBuilder::new(pattern).multi_line(true).size_limit(1 << 20).dfa_size_limit(1 << 20).build().map_err(|error| {
        let text = error.to_string();
        let cause = text.rsplit("error: ").next().unwrap_or(&text);
        Diagnostic::new(span, format!("this regex is wrong: {cause}"))
            .hint("put it in single quotes, and a `\\` before any bracket that is meant as text")
    })
}

#[derive(Clone, Debug)]
pub struct MetricRegex {
    pub name: String,
    pub(crate) regex: Regex,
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
    pub fn new(name: &str, pattern: &str, span: Span) -> Result<MetricRegex> {
        let regex = compile_regex(pattern, span)?;
        if regex.captures_len() < 2 {
            return Err(Diagnostic::new(span, "this regex has no group to take the number from")
                .hint(r"put the number in parentheses: 'Throughput: (\S+)'"));
        }
        Ok(MetricRegex { name: name.to_owned(), regex })
    }

    fn has_own_group(&self) -> bool {
        self.regex.capture_names().flatten().any(|group| group == self.name)
    }

    /// Refuses a regex from which the wrong group would be taken.
    pub fn check_groups(&self, span: Span) -> Result<()> {
        if self.has_own_group() || self.regex.captures_len() == 2 {
            return Ok(());
        }
        if self.regex.capture_names().flatten().next().is_some() {
            let message = format!("this regex has several groups, and none is named `{}`", self.name);
            return Err(Diagnostic::new(span, message)
                .hint(format!("write `(?P<{}>…)` for the number, or `(?:…)` for the others", self.name)));
        }
        match self.groups_of_text().first() {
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

    /// The number and the text of each group that can't hold a digit.
    fn groups_of_text(&self) -> Vec<(u32, String)> {
        let Ok(root) = regex_syntax::ParserBuilder::new().utf8(false).build().parse(self.regex.as_str()) else {
            return Vec::new();
        };
        let mut groups = Vec::new();
        let mut pending = vec![&root];
        while let Some(part) = pending.pop() {
            if let HirKind::Capture(group) = part.kind()
                && !can_match_a_digit(&group.sub)
            {
                let text = match group.sub.kind() {
                    HirKind::Literal(literal) => String::from_utf8_lossy(&literal.0).into_owned(),
                    _ => "…".to_owned(),
                };
                groups.push((group.index, text));
            }
            pending.extend(part.kind().subs().iter().rev());
        }
        groups
    }

    pub(crate) fn why_it_never_matched(&self) -> String {
        let said = format!("its regex `{}` never matched", self.regex);
        match self.groups_of_text().first() {
            Some((_, text)) if self.regex.captures_len() > 2 => {
                format!(r"{said}; for parentheses in the output, write `\({text}\)`")
            }
            _ => said,
        }
    }

    /// A regex that goes on past its group has said where the number ends, and is believed.
    pub(crate) fn capture(&self, text: &[u8], groups: &Captures<'_>) -> Capture {
        let group = if self.has_own_group() { groups.name(&self.name) } else { groups.iter().skip(1).flatten().next() };
        let Some(group) = group else { return Capture::Whole(String::new()) };
        let shown = |start: usize, end: usize| {
            String::from_utf8_lossy(&text[start..end.min(start + MAX_CAPTURE_BYTES)]).trim().to_owned()
        };
        let whole = groups.get_match();
        let (mut start, mut end) = (group.start(), group.end());
        // With a comma of its own, the regex is reading a list.
        let is_list = |found: &[u8]| found.contains(&b',') && text[whole.start()..group.start()].contains(&b',');
        let is_open = start == whole.start() || WILDCARD_BEFORE.is_match(self.regex.as_str().as_bytes());
        if is_open && group.as_bytes().first().is_some_and(u8::is_ascii_digit) {
            let from = start.saturating_sub(CONTEXT_BYTES);
            start = START_OF_A_NUMBER.find_at(&text[..start], from).map_or(start, |found| found.start());
        }
        if end == whole.end()
            && group.as_bytes().last().is_some_and(u8::is_ascii_digit)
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
        let part = shown(group.start(), group.end());
        if (start..end) == group.range() {
            // A regex that goes on after its group has said what follows.
            let after = &text[end..text.len().min(end + CONTEXT_BYTES)];
            let is_bare = end == whole.end() && group.as_bytes().last().is_some_and(u8::is_ascii_digit);
            let unit = UNIT_AFTER.captures(after).filter(|_| is_bare).and_then(|found| found.get(1));
            Capture::Whole(shown(start, end + unit.map_or(0, |unit| unit.end())))
        } else {
            Capture::Cut { part, number: shown(start, end) }
        }
    }
}

fn can_match_a_digit(part: &Hir) -> bool {
    match part.kind() {
        HirKind::Literal(literal) => literal.0.iter().any(u8::is_ascii_digit),
        HirKind::Class(Class::Unicode(class)) => class.iter().any(|range| range.start() <= '9' && range.end() >= '0'),
        HirKind::Class(Class::Bytes(class)) => class.iter().any(|range| range.start() <= b'9' && range.end() >= b'0'),
        other => other.subs().iter().any(can_match_a_digit),
    }
}
