//! The stretch of a run that is measured: all of it, or what lies between two lines of its output.

use crate::gpu::{Conditions, EnergyCheckpoint, Gauge, Measured, Meter};
use crate::host::directory::{read_json, write_json};
use crate::supervisor::{Exit, HAND_OVER, LogReader, Task, head_bytes};
use berth_host::time_since_boot;
use berth_proto::v1;
use berth_spec::{MarkScanner, Marks};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

/// How often the log's length is noted, which tells how long a line can have lain unread.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A window's ends may be seen this late, and later still by a share of its length.
const LATENESS: Duration = Duration::from_millis(500);
const LATENESS_SHARE: f64 = 0.02;
/// Two lines that come closer together than this were most likely held back in a buffer.
const SHORTEST: Duration = Duration::from_millis(100);

/// `window.json`: the window as it stood after `offset` bytes of the log, for a later agent.
#[derive(Default, Serialize, Deserialize)]
struct Checkpoint {
    offset: u64,
    begin: Option<EnergyCheckpoint>,
    /// Until the last `to`.
    measured: Option<Measured>,
    /// How long the two lines may have lain unread.
    begin_lateness: Duration,
    end_lateness: Duration,
}

pub struct Window {
    meter: Meter,
    /// `None` without `measure`.
    lines: Option<v1::Measure>,
    file: PathBuf,
    state: Checkpoint,
    /// When this agent took it over from an earlier one.
    inherited_at: Option<Duration>,
    /// Until the run's end, with the time at which that was seen.
    to_the_end: Option<(Measured, Duration)>,
}

/// When the log had which length.
#[derive(Default)]
struct Growth(VecDeque<(u64, Duration)>);

impl Growth {
    fn note(&mut self, run: &Task) {
        let at = time_since_boot();
        let length = run.log_bytes();
        self.0.pop_back_if(|(last, _)| *last == length);
        self.0.push_back((length, at));
    }

    /// The longest that the bytes from `offset` on can have been there.
    fn age_of(&mut self, offset: u64) -> Duration {
        while self.0.get(1).is_some_and(|(length, _)| *length <= offset) {
            self.0.pop_front();
        }
        let last_without = self.0.front().filter(|(length, _)| *length <= offset);
        last_without.map_or(Duration::MAX, |(_, at)| time_since_boot().saturating_sub(*at))
    }
}

impl Window {
    /// `task` is the directory that the run has or will have.
    pub fn new(meter: Meter, lines: Option<v1::Measure>, task: PathBuf) -> Window {
        let file = task.join("window.json");
        Window { meter, lines, file, state: Checkpoint::default(), inherited_at: None, to_the_end: None }
    }

    /// For a run that an earlier agent began.
    pub fn inherited(mut self) -> Window {
        self.state = read_json(&self.file).unwrap_or_default();
        if let Some(begin) = self.state.begin.clone() {
            self.meter.resume(begin);
        }
        Window { inherited_at: Some(time_since_boot()), ..self }
    }

    pub fn is_inherited(&self) -> bool {
        self.inherited_at.is_some()
    }

    fn from(&self) -> Option<&str> {
        self.lines.as_ref()?.from.as_deref()
    }

    fn to(&self) -> Option<&str> {
        self.lines.as_ref()?.to.as_deref()
    }

    /// Begins it, unless a line does, or it has begun.
    pub async fn begin_with_the_run(&mut self) {
        if self.from().is_none() && self.state.begin.is_none() && !self.is_inherited() {
            self.state.begin = Some(self.meter.begin().await);
        }
    }

    /// Returns once the command has exited, and any line that matters has been read.
    pub async fn follow(&mut self, run: &Task) {
        let launched_at = time_since_boot();
        run.command_started().await;
        self.begin_with_the_run().await;
        // A run that is over at once needs no file, since a later agent couldn't measure it anyway.
        if self.lines.is_some() || tokio::time::timeout(HAND_OVER, run.command_exited()).await.is_err() {
            let _ = write_json(&self.file, &self.state);
        }
        if self.to().is_some() || (self.from().is_some() && self.state.begin.is_none()) {
            self.follow_lines(run, launched_at).await;
        }
        run.command_exited().await;
        if self.to().is_some() {
            self.meter.look_once_more().await;
        } else {
            let seen_at = time_since_boot();
            self.to_the_end = self.meter.measure_to_the_end().await.map(|measured| (measured, seen_at));
        }
    }

    async fn follow_lines(&mut self, run: &Task, launched_at: Duration) {
        let Ok(scanner) = MarkScanner::new(self.from(), self.to()) else { return };
        let mut scanner = scanner.beginning_anew(self.lines.as_ref().is_some_and(|lines| lines.begins_anew));
        let mut log = LogReader::new(run, 0);
        let mut growth = Growth::default();
        if !self.is_inherited() {
            growth.0.push_back((0, launched_at));
        }
        let dealt_with = self.state.offset;
        let mut offset = 0;
        let mut last_offset = 0;
        while self.to().is_some() || self.state.begin.is_none() {
            growth.note(run);
            let Ok(next) = tokio::time::timeout(LOOK_INTERVAL, log.next()).await else { continue };
            let Ok(Some(mut output)) = next else { break };
            let old = output.split_to(dealt_with.saturating_sub(offset).min(output.len() as u64) as usize);
            scanner.feed(&old);
            let marks = scanner.feed(&output);
            last_offset = offset + old.len() as u64;
            offset = last_offset + output.len() as u64;
            self.note(marks, growth.age_of(last_offset), offset).await;
        }
        self.note(scanner.finish(), growth.age_of(last_offset), offset).await;
    }

    async fn note(&mut self, marks: Marks, lateness: Duration, offset: u64) {
        let is_worth_saving = marks.begins || (marks.ends && self.meter.is_rested());
        if marks.begins {
            self.state.begin = Some(self.meter.begin().await);
            self.state.begin_lateness = lateness;
        }
        if marks.ends {
            self.state.measured = self.meter.measure().await;
            self.state.end_lateness = lateness;
        }
        if is_worth_saving {
            self.state.offset = offset;
            let _ = write_json(&self.file, &self.state);
        }
    }

    /// Gives its two ends on the clock that counts from boot, if lines have set any of them.
    pub fn span(&self) -> Option<std::ops::Range<Duration>> {
        let begin = self.state.begin.as_ref().filter(|_| self.lines.is_some())?.at;
        let measured = self.state.measured.as_ref().or(self.to_the_end.as_ref().map(|(measured, _)| measured))?;
        Some(begin..begin + measured.length)
    }

    pub fn gauge(&self) -> Gauge {
        self.meter.gauge()
    }

    pub fn conditions(&self) -> Conditions {
        self.meter.conditions()
    }

    /// What was measured, or the warning that says why nothing was.
    pub fn conclude(&self, run: &Task, exit: &Exit, log_cap_bytes: u64) -> Result<Measured, String> {
        let away = || {
            if self.is_inherited() {
                "the agent restarted during the run, so energy and peaks weren't measured".to_owned()
            } else {
                "the agent was held up during the run, so energy and peaks weren't measured".to_owned()
            }
        };
        let never =
            |field: &str, regex: &str| format!("`measure`: no line matched `{regex}`{field}, so nothing was measured");
        let (mut measured, end_lateness) = match (self.from(), self.to()) {
            (Some(from), _) if self.state.begin.is_none() => return Err(never("", from)),
            (None, _) if self.state.begin.is_none() => return Err(away()),
            (from, Some(to)) => {
                let missing = || never(if from.is_some() { " after `from`" } else { "" }, to);
                (self.state.measured.clone().ok_or_else(missing)?, self.state.end_lateness)
            }
            (_, None) => {
                let (measured, seen_at) = self.to_the_end.clone().ok_or_else(away)?;
                // The counters have gone on, at a power that nobody saw.
                if self.inherited_at.is_some_and(|at| at > exit.ended_at) {
                    return Err(away());
                }
                (measured, seen_at.saturating_sub(exit.ended_at))
            }
        };
        let head = head_bytes(log_cap_bytes);
        let is_past_the_head = if self.to().is_some() { run.log_bytes() > head } else { self.state.offset > head };
        if is_past_the_head || (self.to().is_some() && !exit.warnings.is_empty()) {
            return Err("`measure`: some of the output was held back or left out, so nothing was measured".to_owned());
        }
        if self.state.begin_lateness.max(end_lateness) > LATENESS + measured.length.mul_f64(LATENESS_SHARE) {
            return Err(away());
        }
        if self.from().or(self.to()).is_some() {
            return if measured.length < SHORTEST {
                Err("`measure`: its two ends came at once, so nothing was measured; if the output is buffered, \
                             flush it after each line"
                    .to_owned())
            } else {
                Ok(measured)
            };
        }
        // The supervisor knows the run's length exactly, and the meter has seen a moment more.
        let duration = exit.duration.ok_or_else(away)?;
        if measured.length.abs_diff(duration) > 2 * LATENESS + duration.mul_f64(LATENESS_SHARE) {
            return Err(away());
        }
        measured.energy_j = measured.energy_j.map(|joules| joules * duration.div_duration_f64(measured.length));
        Ok(Measured { length: duration, ..measured })
    }
}
