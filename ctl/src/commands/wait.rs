//! `ctl wait`, and what every command that stays attached to a job shares.

use crate::cluster;
use crate::commands::answer;
use crate::commands::jobs::{progress, time_left};
use crate::output::{Bar, note, plain};
use anyhow::Result;
use berth_client::Client;
use berth_client::Id;
use berth_proto::v1::{self, State, Target};
use std::time::{Duration, Instant};
use tokio::signal::unix::{SignalKind, signal};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(900);
/// As a shell reports a command that SIGINT ended.
const INTERRUPTED: u8 = 130;

pub async fn wait(id: Id) -> Result<u8> {
    let (client, target) = cluster::find(&id).await?;
    let attached = async {
        let end = with_progress(&client, target).await?;
        state_answer(&client, target, &end).await;
        Ok(conclude_unseen(target, &end))
    };
    until_interrupted(target, attached).await
}

pub async fn state_answer(client: &Client, target: Target, end: &v1::JobUpdate) {
    if let Some(job) = end.job.as_ref().filter(|_| target.point.is_none()) {
        for line in answer::fetch(client, job).await {
            note(line);
        }
    }
}

pub async fn until_interrupted(target: Target, attached: impl Future<Output = Result<u8>>) -> Result<u8> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        status = attached => return status,
        _ = interrupt.recv() => {}
    }
    note(format!("\ndetached; job {target} goes on. To stop it: ctl cancel {target}"));
    Ok(INTERRUPTED)
}

/// Says on standard error what has changed, at most about once a second.
pub struct Progress {
    said: String,
    said_at: Instant,
    /// When the job's own output is on the terminal, only the reason for a wait is worth a line.
    only_waits: bool,
}

impl Progress {
    pub fn new(only_waits: bool) -> Progress {
        Progress { said: String::new(), said_at: Instant::now(), only_waits }
    }

    pub fn show(&mut self, update: &v1::JobUpdate) {
        let Some(job) = update.job.as_ref().filter(|job| !job.state().has_ended()) else { return };
        let Some(line) = headline(job, self.only_waits) else { return };
        if line != self.said && self.said_at.elapsed() >= PROGRESS_INTERVAL {
            note(&line);
            self.said = line;
            self.said_at = Instant::now();
        }
    }
}

fn is_stalled(job: &v1::Job) -> bool {
    !job.reason.is_empty() && job.points.is_some_and(|points| points.running == 0 || !job.is_sweep)
}

fn headline(job: &v1::Job, only_waits: bool) -> Option<String> {
    match job.attempts.last() {
        _ if is_stalled(job) => Some(format!("job {}: {}", job.id, job.reason)),
        _ if only_waits => None,
        Some(attempt) => Some(format!("job {} is running on node {}", job.id, attempt.node)),
        None => Some(format!("job {}: {}", job.id, progress(job))),
    }
}

/// For a terminal. A sweep gets a bar, with the controller's estimate.
async fn with_bar(client: &Client, target: Target) -> Result<v1::JobUpdate> {
    let job = client.job(target.job, false).await?;
    // Nobody knows how many points a search will take.
    let is_sweep = target.point.is_none() && job.is_sweep && !job.is_search;
    let bar =
        Bar::new(if is_sweep { "[{bar:16}] {elapsed}{prefix}  {wide_msg}" } else { "{spinner} {elapsed}  {wide_msg}" });
    let show = |update: &v1::JobUpdate| {
        let Some(job) = &update.job else { return Ok(()) };
        let counts = job.points.unwrap_or_default();
        let line = if is_sweep && !is_stalled(job) { Some(progress(job)) } else { headline(job, false) };
        bar.set_length(counts.total().into());
        bar.set_position(counts.ended().into());
        bar.set_message(plain(&line.unwrap_or_default().replace('\n', "; ")));
        Ok(())
    };
    let estimate = async {
        loop {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let left = client.job(target.job, false).await.ok().and_then(|job| time_left(&job));
            bar.set_prefix(left.map(|left| format!(", about {left} left")).unwrap_or_default());
        }
    };
    tokio::select! {
        end = client.watch(target, false, show) => end,
        never = estimate, if is_sweep => never,
    }
}

pub async fn with_progress(client: &Client, target: Target) -> Result<v1::JobUpdate> {
    if !indicatif::ProgressDrawTarget::stderr().is_hidden() {
        return with_bar(client, target).await;
    }
    let mut progress = Progress::new(false);
    client
        .watch(target, false, |update| {
            progress.show(update);
            Ok(())
        })
        .await
}

/// Until the job has ended.
pub async fn show_waits(client: &Client, target: Target) -> Result<()> {
    let mut progress = Progress::new(true);
    let show = |update: &v1::JobUpdate| {
        progress.show(update);
        Ok(())
    };
    client.watch(target, false, show).await.map(drop)
}

/// As `conclude`, for someone who hasn't seen the output.
pub fn conclude_unseen(target: Target, end: &v1::JobUpdate) -> u8 {
    let status = conclude(target, end);
    let job = end.job.clone().unwrap_or_default();
    if target.point.is_none()
        && job.state() == State::Failed
        && job.attempts.last().is_some_and(|attempt| attempt.log_bytes > 0)
    {
        note(format!("hint: `ctl logs {target}` shows its output"));
    }
    status
}

/// Says why, unless it succeeded, and gives the exit status.
pub fn conclude(target: Target, end: &v1::JobUpdate) -> u8 {
    let job = end.job.clone().unwrap_or_default();
    let (state, reason, attempts) = match end.points.first().filter(|_| target.point.is_some()) {
        Some(point) => (point.state(), &point.reason, &point.attempts),
        None => (job.state(), &job.reason, &job.attempts),
    };
    if state == State::Succeeded {
        return 0;
    }
    for warning in &job.warnings {
        note(format!("warning: {warning}"));
    }
    let word = state.word().replace('_', " ");
    note(if reason.is_empty() || *reason == word {
        format!("job {target} {word}")
    } else if state == State::TimedOut {
        // Its reason gives the state, with the limit.
        format!("job {target} {reason}")
    } else {
        format!("job {target} {word}: {reason}")
    });
    let own_status = attempts.last().filter(|attempt| attempt.state() == state).and_then(|attempt| attempt.exit_code);
    own_status.and_then(|status| u8::try_from(status).ok()).filter(|status| *status != 0).unwrap_or(1)
}
