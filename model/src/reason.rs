//! Why a point or an attempt has ended as it has.

use crate::text::{joined, shorten, show_duration};
use crate::{JobId, NodeName, PointId};
use std::fmt;
use std::time::Duration;

const REASON_BYTES: usize = 8 << 10;
const DETAIL_BYTES: usize = 6 << 10;

/// A reason in words, as it is sent and stored. What a program needs to know of it is beside the words.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Explanation {
    /// The cause in brief, which other messages quote.
    pub summary: String,
    /// Advice, or the last lines of a log.
    pub detail: Option<String>,
    pub is_out_of_memory: bool,
}

impl Explanation {
    pub fn new(summary: impl Into<String>) -> Explanation {
        Explanation { summary: summary.into(), ..Explanation::default() }
    }

    /// Adds to the detail that it has.
    pub fn with_detail(self, more: impl fmt::Display) -> Explanation {
        let detail = match self.detail {
            Some(detail) => format!("{detail}; {more}"),
            None => more.to_string(),
        };
        Explanation { detail: Some(detail), ..self }
    }

    pub fn size(&self) -> usize {
        self.summary.len() + self.detail.as_ref().map_or(0, |detail| detail.len() + "; ".len())
    }

    pub fn bound(&mut self) {
        if let Some(detail) = &mut self.detail {
            shorten(detail, DETAIL_BYTES);
        }
        let room = REASON_BYTES - (self.size() - self.summary.len());
        shorten(&mut self.summary, room);
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.detail {
            Some(detail) => write!(f, "{}; {detail}", self.summary),
            None => f.write_str(&self.summary),
        }
    }
}

impl From<String> for Explanation {
    fn from(summary: String) -> Explanation {
        Explanation::new(summary)
    }
}

impl From<&str> for Explanation {
    fn from(summary: &str) -> Explanation {
        Explanation::new(summary)
    }
}

/// The reasons that Berth itself concludes. What a command, Docker or Kubernetes said comes as [`Reason::Stated`].
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    /// It was put in words earlier, by an agent or by another leader.
    Stated(Explanation),
    Cancelled,
    Preempted {
        by: JobId,
    },
    TimedOut {
        after: Duration,
    },
    Idle {
        limit: Duration,
    },
    /// It is a shell, whose client has gone without a word.
    Abandoned,
    Reused {
        from: crate::Target,
    },
    CutOff {
        at: PointId,
        why: Option<String>,
    },
    NotChosen,
    StoppedOnFailure {
        of: PointId,
    },
    DependencyFailed {
        job: JobId,
    },
    ServerWarmupFailed(Explanation),
    ServerGoneAfterWarmups {
        times: u32,
    },
    ServerDidNotStartFor {
        point: PointId,
        cause: String,
    },
    /// Another attempt may have written the file, as one of the job `other` or else of this job.
    ContestedFile {
        name: String,
        metrics: Vec<String>,
        other: Option<JobId>,
    },
    /// The node says so itself, and so needs no name.
    Rebooted,
    /// The node stopped it, since its lease was running out.
    Fenced,
    NodeRestarted(NodeName),
    NodeRemoved(NodeName),
    NodeForgot(NodeName),
    NodeSilent {
        node: NodeName,
        requeue_after: Duration,
    },
    NotInBackup,
    /// A member was declined after others had been told to start.
    DeclinedLate,
    Unreadable {
        cause: String,
    },
}

impl From<Reason> for Explanation {
    fn from(reason: Reason) -> Explanation {
        Explanation::new(match reason {
            Reason::Stated(explanation) => return explanation,
            Reason::Cancelled => "cancelled".to_owned(),
            Reason::Preempted { by } => format!("preempted by job {by}"),
            Reason::TimedOut { after } => format!("timed out after {}", show_duration(after)),
            Reason::Idle { limit } => format!("its GPUs did nothing for the idle timeout of {}", show_duration(limit)),
            Reason::Abandoned => "its terminal had gone".to_owned(),
            Reason::Reused { from } => format!("reused from {from}"),
            Reason::CutOff { at, why: Some(why) } => format!("cut off at {at}: {why}"),
            Reason::CutOff { at, why: None } => format!("cut off at {at}"),
            Reason::NotChosen => "the search didn't choose it".to_owned(),
            Reason::StoppedOnFailure { of } => format!("point {of} failed, and `on_failure` is `stop`"),
            Reason::DependencyFailed { job } => format!("job {job}, which it comes after, didn't succeed"),
            Reason::ServerWarmupFailed(cause) => {
                let summary = format!("not run, since the warm-up of its server failed: {}", cause.summary);
                return Explanation { summary, ..cause };
            }
            Reason::ServerGoneAfterWarmups { times } => {
                format!("not run, since its server was gone after its warm-up, {times} times in a row")
            }
            Reason::ServerDidNotStartFor { point, cause } => {
                format!("not run, since its server didn't start for {point}: {cause}")
            }
            Reason::ContestedFile { name, metrics, other } => format!(
                "can't tell whose {name} is, so `{}` is null: {} ran at the same time, and its `file` matches that too. \
                 Write it to $BERTH_OUTPUT_DIR, or put $BERTH_POINT in its name and in `file`",
                joined(metrics, "`, `"),
                other.map_or("another point".to_owned(), |job| format!("job {job}")),
            ),
            Reason::Rebooted => "the node restarted".to_owned(),
            Reason::Fenced => "stopped, since its node was out of contact for most of `requeue_after`".to_owned(),
            Reason::NodeRestarted(node) => format!("node {node} restarted"),
            Reason::NodeRemoved(node) => format!("node {node} was removed"),
            Reason::NodeForgot(node) => {
                let summary = format!("node {node} came back with another data directory");
                return Explanation::new(summary).with_detail("its processes may still run");
            }
            Reason::NodeSilent { node, requeue_after } => {
                format!("node {node} was out of contact for its `requeue_after` of {}", show_duration(requeue_after))
            }
            Reason::DeclinedLate => "it couldn't start after all, so the attempt is made anew".to_owned(),
            Reason::NotInBackup => "its result isn't in the backup that was restored".to_owned(),
            Reason::Unreadable { cause } => format!("the controller can't read this job any more: {cause}"),
        })
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Explanation::from(self.clone()).fmt(f)
    }
}
