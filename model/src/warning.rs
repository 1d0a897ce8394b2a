//! What a reader of a row should know, though the run may have succeeded.

use crate::Explanation;
use crate::text::shorten_lines;
use std::fmt;

/// The variant says what a warning is about, and so when it no longer holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Warning {
    /// It no longer holds once the metric is read anew.
    Metric {
        name: String,
        text: String,
    },
    /// A reused row's code may not be today's. The next reuse judges that anew.
    OtherCode(String),
    Other(String),
}

impl Warning {
    pub fn of_metric(name: &str, cause: &str) -> Warning {
        Warning::Metric { name: name.to_owned(), text: format!("metric `{name}`: {cause}") }
    }

    pub fn failed_warmup(node: &str, reason: Option<&Explanation>) -> Warning {
        Warning::Other(format!("the warm-up on node {node} failed: {}", reason.map_or("", |reason| &reason.summary)))
    }

    pub fn unhealthy_gpu(gpu: u32, why: &str) -> Warning {
        Warning::Other(format!("GPU {gpu} is unhealthy: {why}"))
    }

    pub fn last_attempt() -> Warning {
        Warning::Other("the point has had its limit of attempts".to_owned())
    }

    /// Gives `None` if the two commits are sure to be the same code.
    pub fn other_commit(old: Option<&str>, today: Option<&str>) -> Option<Warning> {
        let shown = |commit: Option<&str>| match commit {
            None => "no known commit".to_owned(),
            Some(commit) if let Some(hash) = commit.strip_suffix("-dirty") => format!("{hash:.12}-dirty"),
            Some(commit) => format!("{commit:.12}"),
        };
        if old != today {
            Some(Warning::reused_from(&format!("{}, and the code is now at {}", shown(old), shown(today))))
        } else if old?.ends_with("-dirty") {
            Some(Warning::reused_from(&format!("{}, whose edits may not be today's", shown(old))))
        } else {
            None
        }
    }

    pub fn other_synced_directory() -> Warning {
        Warning::reused_from("another synced directory, whose code may not be today's")
    }

    fn reused_from(code: &str) -> Warning {
        Warning::OtherCode(format!("this row is reused from a run of {code}"))
    }

    pub fn metric(&self) -> Option<&str> {
        match self {
            Warning::Metric { name, .. } => Some(name),
            Warning::OtherCode(_) | Warning::Other(_) => None,
        }
    }

    pub fn text(&self) -> &str {
        let (Warning::Metric { text, .. } | Warning::OtherCode(text) | Warning::Other(text)) = self;
        text
    }

    pub fn text_mut(&mut self) -> &mut String {
        let (Warning::Metric { text, .. } | Warning::OtherCode(text) | Warning::Other(text)) = self;
        text
    }

    pub fn bound_all(warnings: &mut Vec<Warning>) {
        shorten_lines(warnings, Warning::text_mut, Warning::Other);
    }
}

impl From<String> for Warning {
    fn from(text: String) -> Warning {
        Warning::Other(text)
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}
