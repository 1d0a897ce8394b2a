//! Stands for election, and drives the leader for as long as this controller is it.

use crate::leader::{Command, Leader, Now};
use crate::storage::WrongStore;
use crate::storage::kv::Term;
use crate::{Shared, housekeeping};
use anyhow::{Result, bail};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

/// Commands that one commit may cover. Senders wait when as many again are queued.
const BATCH_COMMANDS: usize = 1024;
const RETRY: std::ops::Range<Duration> = Duration::from_millis(50)..Duration::from_secs(1);

/// Where calls go.
pub(crate) enum Route {
    Here(mpsc::Sender<Command>),
    /// To the controller at this address.
    There(String),
    /// With the cause.
    Nowhere(String),
}

/// Ends only if the store can't be used at all.
pub(crate) async fn lead_forever(shared: Arc<Shared>) -> Result<()> {
    let (mut pause, mut last_complaint) = (RETRY.start, String::new());
    loop {
        let began = Instant::now();
        let Err(error) = async { lead(&shared, stand_by(&shared).await?).await }.await;
        let complaint = format!("{error:#}");
        shared.route.send_replace(Route::Nowhere(complaint.clone()));
        shared.live.end_watches();
        if error.is::<WrongStore>() {
            return Err(error);
        } else if began.elapsed() > RETRY.end * 10 {
            (pause, last_complaint) = (RETRY.start, String::new());
        }
        if std::mem::replace(&mut last_complaint, complaint) != last_complaint {
            tracing::warn!("not leading: {last_complaint}");
        }
        sleep(pause).await;
        pause = (pause * 2).min(RETRY.end);
    }
}

async fn stand_by(shared: &Shared) -> Result<Box<dyn Term>> {
    let follow = |address: &str| {
        shared.route.send_if_modified(|route| {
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
            match shared.storage.check().await {
                Err(error) if error.is::<WrongStore>() => return error,
                Ok(Some(cluster)) if cluster.object_store == shared.storage.mark => std::future::pending().await,
                _ => {}
            }
        }
    };
    tokio::select! {
        term = shared.storage.db.store.lead(&follow) => term,
        error = mismatch => Err(error),
    }
}

async fn lead(shared: &Arc<Shared>, term: Box<dyn Term>) -> Result<Infallible> {
    let elected = Instant::now();
    let now = || Now { since_election: elected.elapsed(), unix_ms: berth_proto::unix_time_ms() };
    shared.route.send_if_modified(|route| {
        matches!(route, Route::There(_))
            .then(|| *route = Route::Nowhere("this one is taking over".to_owned()))
            .is_some()
    });
    let term = shared.telemetry.begin_term(term);
    let mut leader = Leader::load(shared.storage.clone(), shared.live.clone(), term, now()).await?;
    shared.telemetry.note(&leader, elected.into_std());
    tracing::info!("leading");
    let (sender, mut inbox) = mpsc::channel(BATCH_COMMANDS);
    let mut chores = JoinSet::new();
    chores.spawn(housekeeping::keep_house(shared.clone(), sender.clone()));
    shared.route.send_replace(Route::Here(sender));
    loop {
        let (mut commands, deadline) = (Vec::new(), leader.next_deadline().map(|deadline| elected + deadline));
        tokio::select! {
            biased;
            () = leader.deposed() => bail!("etcd has no quorum, or can't be reached (its lease there ran out)"),
            _ = inbox.recv_many(&mut commands, BATCH_COMMANDS) => {}
            () = sleep_until(deadline.unwrap_or(elected)), if deadline.is_some() => {}
        }
        let began = std::time::Instant::now();
        leader.step(commands, now()).await?;
        shared.telemetry.note(&leader, began);
    }
}
