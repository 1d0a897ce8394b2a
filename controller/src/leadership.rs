//! Stands for election, and drives the leader for as long as this controller is it.

use crate::housekeeping::{self, Housekeeping};
use crate::leader::{Inbox, Leader, LeaderHandle, Now, Route};
use crate::storage::Storage;
use crate::storage::WrongStore;
use crate::storage::kv::Term;
use crate::storage::logs::Logs;
use crate::telemetry::Telemetry;
use anyhow::{Result, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

/// Commands that one commit may cover. Senders wait when as many again are queued.
const BATCH_COMMANDS: usize = 1024;
const RETRY: std::ops::Range<Duration> = Duration::from_millis(50)..Duration::from_secs(1);

/// What one term of leadership needs.
pub(crate) struct Candidate {
    pub storage: Arc<Storage>,
    pub logs: Arc<Logs>,
    pub leader: LeaderHandle,
    pub housekeeping: Arc<Housekeeping>,
    pub telemetry: Arc<Telemetry>,
}

/// Ends only if the store can't be used at all.
pub(crate) async fn lead_forever(candidate: Candidate) -> Result<()> {
    let pauses = || {
        ExponentialBuilder::new()
            .with_min_delay(RETRY.start)
            .with_max_delay(RETRY.end)
            .with_jitter()
            .without_max_times()
            .build()
    };
    let mut next_pauses = pauses();
    let mut last_complaint = String::new();
    loop {
        let began = Instant::now();
        let Err(error) = async {
            let term = stand_by(&candidate).await?;
            // After a failure, callers go on hearing its cause.
            candidate.leader.route.send_if_modified(|route| {
                (last_complaint.is_empty() || matches!(route, Route::There(_)))
                    .then(|| *route = Route::Loading)
                    .is_some()
            });
            lead(&candidate, term).await
        }
        .await;
        let complaint = format!("{error:#}");
        candidate.leader.route.send_replace(Route::Nowhere(complaint.clone()));
        candidate.leader.live.end_watches();
        if error.is::<WrongStore>() {
            return Err(error);
        } else if began.elapsed() > RETRY.end * 10 {
            next_pauses = pauses();
            last_complaint.clear();
        }
        if std::mem::replace(&mut last_complaint, complaint) != last_complaint {
            tracing::warn!("not leading: {last_complaint}");
        }
        sleep(next_pauses.next().unwrap_or(RETRY.end).min(RETRY.end)).await;
    }
}

async fn stand_by(candidate: &Candidate) -> Result<Box<dyn Term>> {
    let follow = |address: &str| {
        candidate.leader.route.send_if_modified(|route| {
            let is_news = !matches!(route, Route::There(known) if known == address);
            if is_news {
                tracing::info!("standing by for {address}");
                *route = Route::There(address.to_owned());
            }
            is_news
        });
    };
    // Controllers that start together all find an empty store, and learn only later whether they belong together.
    let mismatch = async {
        loop {
            sleep(RETRY.end).await;
            match candidate.storage.check().await {
                Err(error) if error.is::<WrongStore>() => return error,
                Ok(Some(cluster)) if cluster.object_store == candidate.storage.mark => std::future::pending().await,
                _ => {}
            }
        }
    };
    tokio::select! {
        term = candidate.storage.db.store.lead(&follow) => term,
        error = mismatch => Err(error),
    }
}

async fn lead(candidate: &Candidate, term: Box<dyn Term>) -> Result<Infallible> {
    let elected = Instant::now();
    let now = || Now { since_election: elected.elapsed(), unix_ms: berth_host::unix_time_ms() };
    let term = candidate.telemetry.begin_term(term);
    let mut leader = Leader::load(candidate.storage.clone(), candidate.leader.live.clone(), term, now()).await?;
    candidate.telemetry.note(&leader, elected.into_std());
    tracing::info!("leading");
    let (commands, mut arrivals) = mpsc::channel(BATCH_COMMANDS);
    let failure = watch::Sender::new(None);
    let inbox = Inbox { commands, failure: failure.subscribe() };
    let mut chores = JoinSet::new();
    chores.spawn(housekeeping::keep_house(
        candidate.housekeeping.clone(),
        candidate.storage.clone(),
        candidate.logs.clone(),
        inbox.clone(),
    ));
    candidate.leader.route.send_replace(Route::Here(inbox));
    loop {
        let mut commands = Vec::new();
        let deadline = leader.next_deadline().map(|deadline| elected + deadline);
        tokio::select! {
            biased;
            () = leader.deposed() => bail!("etcd has no quorum, or can't be reached (its lease there ran out)"),
            _ = arrivals.recv_many(&mut commands, BATCH_COMMANDS) => {}
            () = sleep_until(deadline.unwrap_or(elected)), if deadline.is_some() => {}
        }
        let began = std::time::Instant::now();
        leader.step(commands, now()).await.inspect_err(|error| _ = failure.send_replace(Some(format!("{error:#}"))))?;
        candidate.telemetry.note(&leader, began);
    }
}
