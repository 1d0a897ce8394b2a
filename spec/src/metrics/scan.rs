//! Finds metrics in a stream of output, in bounded memory.

use crate::metrics::metric_regex::{Capture, MetricRegex};
use crate::metrics::number::{Quantity, parse_quantity};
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

/// What a log says where it lacks some of the output.
static GAP: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\n\[berth: [0-9]+ bytes of output were ").expect("the pattern is constant"));

pub struct MetricScanner {
    metrics: Vec<Scanned>,
    /// Raw output after the last line end, where a code or a number may still be incomplete.
    unfinished: Vec<u8>,
    /// The end of the plain text, for matches that reach back.
    window: Vec<u8>,
}

struct Scanned {
    source: MetricRegex,
    /// The start of the last match, or of the window: the search resumes here, so that a match can still grow.
    resume: usize,
    last: Option<Capture>,
    /// Whether output is missing after the last match.
    is_before_a_gap: bool,
}

impl MetricScanner {
    pub fn new(regexes: impl IntoIterator<Item = MetricRegex>) -> Self {
        let scanned = |source| Scanned { source, resume: 0, last: None, is_before_a_gap: false };
        let metrics = regexes.into_iter().map(scanned).collect();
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
        let known = self.window.len();
        self.window.extend_from_slice(&plain_text(&self.unfinished[..length]));
        self.unfinished.drain(..length);
        let stale = self.window.len().saturating_sub(MAX_MATCH);
        // One byte stays in front of where searches resume, so that `^` and `\b` see what came before.
        let dropped = stale.saturating_sub(1);
        let before_news = known.saturating_sub(1);
        let gap = GAP.find_iter(&self.window[before_news..]).last().map(|gap| before_news + gap.start());
        for metric in &mut self.metrics {
            let mut from = metric.resume;
            let mut last = None;
            while let Some(found) = metric.source.find_at(&self.window, from) {
                last = Some(found.start());
                from = found.end().max(found.start() + 1);
                if from > self.window.len() {
                    break;
                }
            }
            if let Some((capture, end)) = last.and_then(|start| metric.source.capture_at(&self.window, start)) {
                metric.last = Some(capture);
                metric.is_before_a_gap &= end <= known;
            }
            metric.is_before_a_gap |= gap > last;
            let resume = match last {
                Some(start) if start < stale => from.min(self.window.len()),
                start => start.unwrap_or(metric.resume),
            };
            metric.resume = resume.max(stale) - dropped;
        }
        self.window.drain(..dropped);
    }

    /// Each metric's value so far, or the warning that says why it has none.
    pub fn values(&self) -> impl Iterator<Item = (&str, Result<Quantity, String>)> {
        self.metrics.iter().map(|metric| {
            let name = metric.source.name.as_str();
            (name, metric.value().map_err(|cause| format!("metric `{name}`: {cause}")))
        })
    }
}

impl Scanned {
    fn value(&self) -> Result<Quantity, String> {
        match &self.last {
            None => Err(self.source.why_it_never_matched()),
            Some(_) if self.is_before_a_gap => Err("its last match may be in the output that the log lacks".to_owned()),
            Some(Capture::Cut { part, number }) => Err(format!(
                r"its regex captured `{part}`, which is only a part of `{number}`: write `(\S+)` for all of it"
            )),
            Some(Capture::Whole(text)) => parse_quantity(&self.source.name, text).map_err(|why| {
                let shown: String = text.chars().take(40).collect();
                format!("its regex captured `{shown}`, which {why}")
            }),
        }
    }
}
