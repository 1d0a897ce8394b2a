//! What a task's exit means, in words and as an outcome.

use crate::failure::Failure;
use crate::supervisor::{End, Exit, StopCause};
use berth_model::{Outcome, Reason};
use berth_spec::units::show_signal;
use std::time::Duration;

/// A shell makes this status of SIGPIPE.
const BROKEN_PIPE: i32 = 141;

/// A task whose processes are all gone.
#[derive(Clone, Debug)]
pub struct TaskEnd {
    pub exit: Exit,
    pub last_lines: String,
    /// The one that it had in the end.
    pub timeout: Option<Duration>,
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
        End::Rebooted => Reason::Rebooted.to_string(),
    }
}

impl TaskEnd {
    /// Judges the task whose status is the attempt's.
    pub(super) fn judge(&self) -> Result<(), Failure> {
        let exit_code = match self.exit.end {
            End::Exited(code) => Some(code),
            End::Killed(signal) => Some(128 + signal),
            End::NotStarted { exit_code, .. } => exit_code,
            End::Lost(_) | End::SupervisorDied | End::Rebooted => None,
        };
        let failure = match (self.exit.stopped, &self.exit.end) {
            (None, End::Exited(0)) => return Ok(()),
            (None, End::Rebooted) => return Err(Failure::rebooted()),
            (Some(StopCause::Fenced), _) => return Err(Failure::fenced()),
            (Some(StopCause::Timeout), _) => {
                let reason = Reason::TimedOut { after: self.timeout.unwrap_or_default() };
                return Err(Failure { exit_code: Some(124), ..Failure::new(Outcome::TimedOut, reason) });
            }
            (Some(StopCause::Evicted), _) => Failure::new(Outcome::Lost, "Kubernetes stopped its Pod"),
            (Some(StopCause::Asked), _) => Failure::cancelled(),
            // These are the shell's own statuses for a command that it can't run. Its last line says which.
            (None, end @ End::Exited(126 | 127)) if let Some(line) = self.last_lines.lines().last() => {
                Failure::new(Outcome::Failed, format!("{}: {line}", describe(end)))
            }
            (None, end @ (End::SupervisorDied | End::Lost(_))) => Failure::new(Outcome::Lost, describe(end)),
            (None, end) => Failure::new(Outcome::Failed, describe(end)),
        };
        Err(Failure { exit_code, ..failure })
    }

    /// Blames a server or a reset that has ended when, or how, it shouldn't have.
    pub(super) fn blame(&self, outcome: Outcome, what_happened: &str) -> Failure {
        let how = match (&self.exit.end, self.exit.stopped) {
            (End::Rebooted, _) => return Failure::rebooted(),
            (_, Some(StopCause::Fenced)) => return Failure::fenced(),
            (End::Lost(reason), None) => return Failure::new(Outcome::Lost, format!("{what_happened}: {reason}")),
            (_, Some(StopCause::Timeout)) => "timed out".to_owned(),
            (End::Exited(0), None) => "exit status 0: a server must stay in the foreground".to_owned(),
            (end, _) => describe(end),
        };
        Failure::with_last_lines(outcome, &format!("{what_happened} ({how})"), &self.last_lines)
    }
}
