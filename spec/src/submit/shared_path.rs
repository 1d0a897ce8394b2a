//! A command that passes its result through one fixed path, which points side by side would all write.

use crate::job::command::Command;
use crate::job::spec::Spec;
use crate::metrics::metric::MetricSource;
use regex::Regex;
use std::sync::LazyLock;

/// Each is compared with the rest of the script, or with every metric.
const MAX_CANDIDATES: usize = 1000;

/// A path with no variable in it, after `>` or `tee`.
static OVERWRITTEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?:[^>]>\s*|\btee\s+)"?([\w.][\w./-]*|/tmp/[\w./-]+)"?(?:[\s;|&)]|$)"#)
        .expect("the pattern is constant")
});

/// The same as the source of a `cp` or an `mv`, and the destination.
static COPIED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\b(?:cp|mv)\s+(?:-\w+\s+)*"?([\w./][\w./-]*)"?[ \t]+([^\s;|&)]+)"#).expect("the pattern is constant")
});

static CHANGES_DIRECTORY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\b(?:cd|pushd)\s+\S*\$").expect("the pattern is constant"));

fn file_name(path: &str) -> &str {
    path.trim_matches('"').rsplit('/').next().unwrap_or(path)
}

impl Spec {
    /// As `log` in `bench > log; cat log`, or `r.json` in `bench; cp r.json $BERTH_OUTPUT_DIR`.
    pub(crate) fn path_that_points_share(&self) -> Option<&str> {
        let script = self.slurm.as_ref().and_then(|slurm| slurm.script.as_deref());
        let text = match &self.run {
            Some(Command::Shell(text)) => script.unwrap_or(text),
            _ => script?,
        };
        // Compiling the regexes takes longer than the rest of a submit.
        let writes = [">", "tee", "cp", "mv"].iter().any(|sign| text.contains(sign));
        if !writes || self.sync || self.workdir_varies() || CHANGES_DIRECTORY.is_match(text) {
            return None;
        }
        let is_read_back = |path: &regex::Match<'_>| {
            // In quotes or a here-document, it is another language's comparison.
            let before = &text[..path.start()];
            if before.matches('\'').count() % 2 == 1 || before.contains("<<") || path.as_str().parse::<f64>().is_ok() {
                return false;
            }
            let later = text[path.end()..].split(|c: char| c.is_whitespace() || "\"';|&()<=".contains(c));
            let later: Vec<&str> = later.filter(|word| !word.is_empty()).collect();
            later.windows(2).any(|pair| pair[1] == path.as_str() && !pair[0].ends_with('>'))
        };
        let is_a_metrics_file = |path: &str| {
            self.metrics.iter().any(|metric| {
                let MetricSource::File { glob, .. } = &metric.source else { return false };
                let glob = glob.to_string().replace(['{', '}'], "");
                crate::job::claim::may_match(file_name(&glob), &file_name(path).replace(['{', '}', '"'], ""))
            }) || file_name(path) == "metrics.json"
        };
        let overwritten =
            OVERWRITTEN.captures_iter(text).take(MAX_CANDIDATES).filter_map(|found| found.get(1)).find(is_read_back);
        let is_a_result = |found: &regex::Captures<'_>| is_a_metrics_file(&found[1]) || is_a_metrics_file(&found[2]);
        let copied = COPIED.captures_iter(text).take(MAX_CANDIDATES).find(is_a_result).and_then(|found| found.get(1));
        overwritten.or(copied).map(|path| path.as_str())
    }
}
