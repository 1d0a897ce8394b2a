//! Any end of an attempt but success.

use berth_model::{Explanation, Outcome, Reason};
use std::io::ErrorKind;

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub outcome: Outcome,
    /// An attempt that is declined has one only if the disk is full.
    pub reason: Option<Explanation>,
    pub exit_code: Option<i32>,
}

impl Failure {
    pub fn new(outcome: Outcome, reason: impl Into<Explanation>) -> Failure {
        Failure { outcome, reason: Some(reason.into()), exit_code: None }
    }

    pub fn declined() -> Failure {
        Failure { outcome: Outcome::Declined, reason: None, exit_code: None }
    }

    pub fn cancelled() -> Failure {
        Failure::new(Outcome::Cancelled, Reason::Cancelled)
    }

    pub fn rebooted() -> Failure {
        Failure::new(Outcome::NodeLost, Reason::Rebooted)
    }

    pub fn fenced() -> Failure {
        Failure::new(Outcome::Fenced, Reason::Fenced)
    }

    /// A full disk is no fault of the point, which is declined with a reason.
    pub fn io(action: &str, error: std::io::Error) -> Failure {
        let is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        let outcome = if is_full { Outcome::Declined } else { Outcome::Failed };
        Failure::new(outcome, format!("the agent couldn't {action}: {error}"))
    }

    /// It is for a server or a reset, whose log isn't the one that a user looks at first.
    pub fn with_last_lines(outcome: Outcome, what_happened: &str, last_lines: &str) -> Failure {
        if last_lines.is_empty() {
            Failure::new(outcome, format!("{what_happened}, and printed nothing"))
        } else {
            Failure::new(outcome, Explanation::new(what_happened).with_detail(format!("its last lines:\n{last_lines}")))
        }
    }
}
