//! What an exit means, in words and as an outcome.

use crate::supervisor::{End, Exit, StopCause, Task};
use berth_proto::v1::attempt_ended::Outcome;
use berth_spec::units::{show_duration, show_signal};
use std::io::ErrorKind;
use std::time::Duration;

const SERVER_LINES: usize = 10;
/// What a shell makes of SIGPIPE.
const BROKEN_PIPE: i32 = 141;

/// Any end of an attempt but success.
pub struct Failure {
    pub outcome: Outcome,
    pub reason: String,
    pub exit_code: Option<i32>,
}

impl Failure {
    pub fn new(outcome: Outcome, reason: impl Into<String>) -> Failure {
        Failure { outcome, reason: reason.into(), exit_code: None }
    }

    pub fn declined() -> Failure {
        Failure::new(Outcome::Declined, "")
    }

    pub fn cancelled() -> Failure {
        Failure::new(Outcome::Cancelled, "cancelled")
    }

    pub fn rebooted() -> Failure {
        Failure::new(Outcome::Rebooted, "the node restarted")
    }

    pub fn fenced() -> Failure {
        Failure::new(Outcome::Fenced, "stopped, since its node was out of contact for most of `requeue_after`")
    }

    /// A full disk is no fault of the point, which is declined with a reason.
    pub fn io(action: &str, error: std::io::Error) -> Failure {
        let is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        Failure::new(
            if is_full { Outcome::Declined } else { Outcome::Failed },
            format!("the agent couldn't {action}: {error}"),
        )
    }

    /// For a server or a reset, whose log isn't the one that a user looks at first.
    pub fn with_last_lines(outcome: Outcome, what_happened: &str, task: &Task) -> Failure {
        match task.last_lines(SERVER_LINES) {
            lines if lines.is_empty() => Failure::new(outcome, format!("{what_happened}, and printed nothing")),
            lines => Failure::new(outcome, format!("{what_happened}; its last lines:\n{lines}")),
        }
    }

    /// For a server or a reset that has ended when, or how, it shouldn't have.
    pub fn of_helper(outcome: Outcome, what_happened: &str, task: &Task, exit: &Exit) -> Failure {
        match (&exit.end, exit.stopped) {
            (End::Rebooted, _) => Failure::rebooted(),
            (_, Some(StopCause::Fenced)) => Failure::fenced(),
            (End::Lost(reason), None) => Failure::new(Outcome::Lost, format!("{what_happened}: {reason}")),
            (_, Some(StopCause::Timeout)) => {
                Failure::with_last_lines(outcome, &format!("{what_happened} (timed out)"), task)
            }
            (End::Exited(0), None) => {
                let what = format!("{what_happened} (exit status 0: a server must stay in the foreground)");
                Failure::with_last_lines(outcome, &what, task)
            }
            (end, _) => Failure::with_last_lines(outcome, &format!("{what_happened} ({})", describe(end)), task),
        }
    }
}

fn describe(end: &End) -> String {
    match end {
        End::Exited(BROKEN_PIPE) => format!(
            "exit status {BROKEN_PIPE}: a broken pipe. A reader such as `head` left early, which under `pipefail` fails \
             the script: add `|| true` to that pipeline, or `set +o pipefail` before it"
        ),
        End::Exited(code) => format!("exit status {code}"),
        End::Killed(signal) => format!("killed by {}", show_signal(*signal)),
        End::NotStarted { reason, .. } | End::Lost(reason) => reason.clone(),
        End::SupervisorDied => "its supervisor was killed".to_owned(),
        End::Rebooted => "the node restarted".to_owned(),
    }
}

/// Judges the task whose status is the attempt's.
pub fn judge(task: &Task, exit: &Exit, timeout: Option<Duration>) -> Result<(), Failure> {
    let exit_code = match exit.end {
        End::Exited(code) => Some(code),
        End::Killed(signal) => Some(128 + signal),
        End::NotStarted { exit_code, .. } => exit_code,
        End::Lost(_) | End::SupervisorDied | End::Rebooted => None,
    };
    let failure = |outcome, reason| Err(Failure { outcome, reason, exit_code });
    match (exit.stopped, &exit.end) {
        (Some(StopCause::Timeout), _) => {
            let reason = format!("timed out after {}", show_duration(timeout.unwrap_or_default()));
            Err(Failure { outcome: Outcome::TimedOut, reason, exit_code: Some(124) })
        }
        (Some(StopCause::Fenced), _) => Err(Failure::fenced()),
        (Some(StopCause::Evicted), _) => failure(Outcome::Lost, "Kubernetes stopped its Pod".to_owned()),
        (Some(StopCause::Asked), _) => failure(Outcome::Cancelled, "cancelled".to_owned()),
        (None, End::Exited(0)) => Ok(()),
        // The shell's own statuses for a command that it can't run. Its last line says which.
        (None, end @ End::Exited(126 | 127)) => failure(
            Outcome::Failed,
            format!("{}: {}", describe(end), task.last_lines(1)).trim_end_matches(": ").to_owned(),
        ),
        (None, End::Rebooted) => Err(Failure::rebooted()),
        (None, end @ (End::SupervisorDied | End::Lost(_))) => failure(Outcome::Lost, describe(end)),
        (None, end) => failure(Outcome::Failed, describe(end)),
    }
}
