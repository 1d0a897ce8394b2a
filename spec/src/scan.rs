//! Finds metrics in a stream of output, in bounded memory.

use regex::bytes::Regex;
use std::borrow::Cow;
use std::sync::LazyLock;

/// A match may span lines, and this many bytes.
const MAX_MATCH: usize = 64 << 10;

/// Colour and cursor codes, window titles, character sets, and carriage returns.
static TERMINAL_CODES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~]|[=>78])|\r+\n?")
        .expect("the pattern is constant")
});

/// Output without terminal codes, and with each redrawn line as a line of its own.
pub fn plain_text(output: &[u8]) -> Cow<'_, [u8]> {
    TERMINAL_CODES.replace_all(output, |code: &regex::bytes::Captures<'_>| if code[0][0] == b'\r' { "\n" } else { "" })
}

/// Reads `1,234.5` and `1e3`, and overlooks a full stop, comma or percent sign after the number.
pub fn parse_number(text: &str) -> Option<f64> {
    let text = text.trim().trim_end_matches(['.', ',', ';', '%', ')']);
    // A decimal comma must not pass for a separator: `1,5` isn't 15.
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if whole.split(',').skip(1).any(|group| group.len() != 3) || fraction.contains(',') || whole.starts_with("0,") {
        return None;
    }
    text.replace(',', "").parse().ok().filter(|number: &f64| number.is_finite())
}

pub struct MetricScanner {
    metrics: Vec<Scanned>,
    /// Raw output after the last line end, where a code or a number may still be incomplete.
    unfinished: Vec<u8>,
    /// The end of the plain text, for matches that reach back.
    window: Vec<u8>,
}

struct Scanned {
    name: String,
    regex: Regex,
    /// The start of the last match, or of the window: the search resumes here, so that a match can still grow.
    resume: usize,
    last: Option<String>,
}

impl MetricScanner {
    pub fn new(regexes: impl IntoIterator<Item = (String, Regex)>) -> Self {
        let metrics = regexes.into_iter().map(|(name, regex)| Scanned { name, regex, resume: 0, last: None }).collect();
        Self { metrics, unfinished: Vec::new(), window: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.metrics.is_empty()
    }

    pub fn feed(&mut self, output: &[u8]) {
        if self.metrics.is_empty() {
            return;
        }
        self.unfinished.extend_from_slice(output);
        // A final `\r` may be half of a `\r\n`.
        let settled = self.unfinished.iter().rposition(|byte| *byte != b'\r').map_or(0, |last| last + 1);
        let line_end = self.unfinished[..settled].iter().rposition(|byte| matches!(byte, b'\n' | b'\r'));
        match line_end {
            Some(end) => self.scan(end + 1),
            None if self.unfinished.len() > 16 * MAX_MATCH => {
                let after_word = self.unfinished.iter().rposition(|byte| *byte == b' ');
                self.scan(after_word.map_or(self.unfinished.len(), |space| space + 1));
            }
            None => {}
        }
    }

    pub fn finish(&mut self) {
        self.scan(self.unfinished.len());
    }

    fn scan(&mut self, length: usize) {
        self.window.extend_from_slice(&plain_text(&self.unfinished[..length]));
        self.unfinished.drain(..length);
        let stale = self.window.len().saturating_sub(MAX_MATCH);
        // One byte stays in front of where searches resume, so that `^` and `\b` see what came before.
        let dropped = stale.saturating_sub(1);
        for metric in &mut self.metrics {
            let mut from = metric.resume;
            let mut last = None;
            while let Some(found) = metric.regex.find_at(&self.window, from) {
                last = Some(found.start());
                from = found.end().max(found.start() + 1);
                if from > self.window.len() {
                    break;
                }
            }
            if let Some(groups) = last.and_then(|start| metric.regex.captures_at(&self.window, start)) {
                let text = groups.iter().skip(1).flatten().next().map_or(&[][..], |group| group.as_bytes());
                metric.last = Some(String::from_utf8_lossy(&text[..text.len().min(400)]).into_owned());
            }
            let resume = match last {
                Some(start) if start < stale => from.min(self.window.len()),
                start => start.unwrap_or(metric.resume),
            };
            metric.resume = resume.max(stale) - dropped;
        }
        self.window.drain(..dropped);
    }

    /// Each metric's value so far, or the warning that says why it has none.
    pub fn values(&self) -> impl Iterator<Item = (&str, Result<f64, String>)> {
        self.metrics.iter().map(|Scanned { name, regex, last, .. }| {
            let value = match last {
                Some(text) => parse_number(text).ok_or_else(|| {
                    let shown: String = text.chars().take(40).collect();
                    format!("metric `{name}`: its regex captured `{shown}`, which isn't a number")
                }),
                None => Err(format!("metric `{name}`: its regex `{regex}` never matched")),
            };
            (name.as_str(), value)
        })
    }
}
