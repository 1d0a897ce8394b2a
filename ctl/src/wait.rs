//! `ctl wait`, and what every command that stays attached to a job shares.

use crate::client::Client;
use crate::jobs::progress;
use crate::output::note;
use anyhow::Result;
use berth_proto::v1::{self, State, Target};
use std::time::{Duration, Instant};
use tokio::signal::unix::{SignalKind, signal};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(900);
/// As a shell reports a command that SIGINT ended.
const INTERRUPTED: u8 = 130;

pub async fn wait(target: Target) -> Result<u8> {
    let client = Client::connect().await?;
    until_interrupted(target, async { Ok(conclude(target, &with_progress(&client, target).await?)) }).await
}

pub async fn until_interrupted(target: Target, attached: impl Future<Output = Result<u8>>) -> Result<u8> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        status = attached => status,
        _ = interrupt.recv() => {
            note(format!("\ndetached; job {target} goes on. To stop it: ctl cancel {target}"));
            Ok(INTERRUPTED)
        }
    }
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
        let is_stalled =
            !job.reason.is_empty() && job.points.is_some_and(|points| points.running == 0 || !job.is_sweep);
        let line = match job.attempts.last() {
            _ if is_stalled => format!("job {}: {}", job.id, job.reason),
            _ if self.only_waits => return,
            Some(attempt) => format!("job {} is running on node {}", job.id, attempt.node),
            None => format!("job {}: {}", job.id, progress(job)),
        };
        if line != self.said && self.said_at.elapsed() >= PROGRESS_INTERVAL {
            note(&line);
            (self.said, self.said_at) = (line, Instant::now());
        }
    }
}

pub async fn with_progress(client: &Client, target: Target) -> Result<v1::JobUpdate> {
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
    job.warnings.iter().for_each(|warning| note(format!("warning: {warning}")));
    let word = state.word().replace('_', " ");
    note(if reason.starts_with(&word) || reason.is_empty() {
        format!("job {target} {}", reason.as_str().max(&word))
    } else {
        format!("job {target} {word}: {reason}")
    });
    let own_status = attempts.last().filter(|attempt| attempt.state() == state).and_then(|attempt| attempt.exit_code);
    own_status.and_then(|status| u8::try_from(status).ok()).filter(|status| *status != 0).unwrap_or(1)
}
