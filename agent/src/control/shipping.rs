//! Sends logs and outputs to the controller, on a connection of their own, so that a flood can't delay a heartbeat.

use crate::supervisor::{HAND_OVER, LogReader, Task};
use anyhow::{Context, Result, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use berth_client::{Connection, Dialer};
use berth_model::LogId;
use berth_proto::v1::{LogUpload, agents_client::AgentsClient};
use parking_lot::Mutex;
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::sync::{OnceCell, Semaphore, mpsc, oneshot, watch};
use tokio_stream::wrappers::ReceiverStream;

/// It grows, since a controller that can't store what it gets may be sent gigabytes each time.
const RETRY: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_secs(5);

/// A connection to the controller that the control stream is on, dialled when it is first needed.
struct Route {
    dialer: Dialer,
    connection: OnceCell<Connection>,
}

pub struct Shipping {
    route: watch::Sender<Option<Arc<Route>>>,
    /// Each takes a thread.
    pub outputs_at_once: Semaphore,
    /// By the log that they belong to, with whether their job has been removed.
    parcels: Mutex<Vec<(LogId, Weak<AtomicBool>)>>,
}

/// A log or an output directory that may still be sent, for as long as this lives.
#[derive(Clone)]
pub struct Parcel(Arc<AtomicBool>);

impl Parcel {
    pub fn is_withdrawn(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Default for Shipping {
    fn default() -> Shipping {
        Shipping { route: Default::default(), outputs_at_once: Semaphore::new(4), parcels: Mutex::default() }
    }
}

/// While this lives, the task's directory stays. After it, the directory goes once the controller has the log.
pub struct TaskDirGuard(#[expect(dead_code, reason = "dropping it is the signal")] oneshot::Sender<()>);

impl Shipping {
    pub fn connect(&self, dialer: Dialer) {
        self.route.send_replace(Some(Arc::new(Route { dialer, connection: OnceCell::new() })));
    }

    pub fn disconnect(&self) {
        self.route.send_replace(None);
    }

    pub fn parcel(&self, log: LogId) -> Parcel {
        let parcel = Parcel(Arc::default());
        let mut parcels = self.parcels.lock();
        if parcels.len() == parcels.capacity() {
            parcels.retain(|(_, parcel)| parcel.strong_count() > 0);
        }
        parcels.push((log, Arc::downgrade(&parcel.0)));
        parcel
    }

    /// Stops sending these logs and their attempts' outputs. Says whether none is under way any more.
    pub fn withdraw(&self, logs: &HashSet<LogId>) -> bool {
        let mut is_quiet = true;
        for parcel in
            self.parcels.lock().iter().filter(|(log, _)| logs.contains(log)).filter_map(|(_, parcel)| parcel.upgrade())
        {
            parcel.store(true, Ordering::Relaxed);
            is_quiet = false;
        }
        is_quiet
    }

    /// Calls `upload` until it succeeds, through whichever controller the agent is connected to.
    pub async fn deliver<T, F: Future<Output = Result<T>>>(&self, upload: impl Fn(Connection) -> F) -> T {
        let mut routes = self.route.subscribe();
        let pauses = ExponentialBuilder::new().with_min_delay(RETRY.start).with_max_delay(RETRY.end);
        let mut pauses = pauses.with_jitter().without_max_times().build();
        while let Some(route) = routes.wait_for(Option::is_some).await.ok().and_then(|route| route.clone()) {
            let try_once = async {
                let dial = || async { route.dialer.clone().dial().await };
                let result = async { upload(route.connection.get_or_try_init(dial).await?.clone()).await }.await;
                if let Err(error) = &result {
                    tracing::debug!("a transfer broke off: {error:#}");
                    tokio::time::sleep(pauses.next().unwrap_or(RETRY.end).min(RETRY.end)).await;
                }
                result
            };
            let error = tokio::select! {
                _ = routes.changed() => continue,
                result = try_once => match result {
                    Ok(answer) => return answer,
                    Err(error) => error,
                },
            };

            let is_broken =
                error.downcast_ref::<tonic::Status>().is_some_and(|status| std::error::Error::source(status).is_some());
            if is_broken && self.route.borrow().as_ref().is_some_and(|current| Arc::ptr_eq(current, &route)) {
                self.connect(route.dialer.clone());
            }
        }
        std::future::pending().await
    }
}

impl Shipping {
    pub fn ship(self: &Arc<Self>, log: LogId, task: Task) -> TaskDirGuard {
        let (keep, released) = oneshot::channel();
        let shipping = self.clone();
        let parcel = self.parcel(log);
        tokio::spawn(async move {
            // The report of a run says that its log is empty, which saves quick jobs a file and an fsync each.
            if !matches!(log, LogId::Run(_)) || task.has_output().await {
                shipping.deliver(|connection| upload(connection, log, &task, &parcel)).await;
            }
            let _ = released.await;
            // The next job's start goes first.
            tokio::time::sleep(HAND_OVER).await;
            let _ = tokio::fs::remove_dir_all(task.directory()).await;
        });
        TaskDirGuard(keep)
    }
}

async fn upload(connection: Connection, log: LogId, task: &Task, parcel: &Parcel) -> Result<()> {
    if parcel.is_withdrawn() {
        return Ok(());
    }
    let (parts, to_send) = mpsc::channel(1);
    parts.send(LogUpload { log: Some(log.into()), ..Default::default() }).await?;
    let mut receipts = AgentsClient::new(connection).upload_log(ReceiverStream::new(to_send)).await?.into_inner();
    let first = receipts.message().await?.context("no receipt")?;
    if first.complete {
        return Ok(());
    }
    let send_all = async {
        let mut reader = LogReader::new(task, first.offset);
        while let Some(data) = reader.next().await? {
            ensure!(!parcel.is_withdrawn(), "its job has been removed");
            parts.send(LogUpload { data, ..Default::default() }).await?;
        }
        // Readers have every byte by now. This only has the log synced, which would compete with the store.
        tokio::time::sleep(HAND_OVER).await;
        anyhow::Ok(parts.send(LogUpload { last: true, ..Default::default() }).await?)
    };
    let (_, last) = tokio::try_join!(send_all, async { Ok(receipts.message().await?) })?;
    ensure!(last.is_some_and(|receipt| receipt.complete), "no final receipt");
    Ok(())
}
