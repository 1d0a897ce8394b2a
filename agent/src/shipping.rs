//! Sends logs to the controller, on a connection of their own, so that a flood can't delay a heartbeat.

use crate::Node;
use crate::supervisor::{HAND_OVER, LogReader, Task};
use anyhow::{Context, Result, ensure};
use berth_proto::v1::{LogId, LogUpload, agents_client::AgentsClient, log_id::Kind};
use berth_proto::{Connection, Dialer};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{OnceCell, mpsc, oneshot, watch};
use tokio_stream::wrappers::ReceiverStream;

const RETRY: Duration = Duration::from_millis(500);

/// A connection to the controller that the control stream is on, dialled when it is first needed.
struct Route {
    dialer: Dialer,
    connection: OnceCell<Connection>,
}

#[derive(Default)]
pub struct Shipping(watch::Sender<Option<Arc<Route>>>);

/// While this lives, the task's directory stays. After it, the directory goes once the controller has the log.
pub struct Keep(#[expect(dead_code, reason = "dropping it is the signal")] oneshot::Sender<()>);

impl Shipping {
    pub fn connect(&self, dialer: Dialer) {
        self.0.send_replace(Some(Arc::new(Route { dialer, connection: OnceCell::new() })));
    }

    pub fn disconnect(&self) {
        self.0.send_replace(None);
    }

    async fn ship(&self, log: LogId, task: &Task) {
        // The report of a run says that its log is empty, which saves quick jobs a file and an fsync each.
        if log.kind() == Kind::Run && !task.has_output().await {
            return;
        }
        let mut routes = self.0.subscribe();
        loop {
            let Some(route) = routes.wait_for(Option::is_some).await.ok().and_then(|route| route.clone()) else {
                return;
            };
            tokio::select! {
                _ = routes.changed() => {}
                result = upload(&route, log, task) => {
                    let Err(error) = result else { return };
                    tracing::debug!("a log upload broke off: {error:#}");
                    tokio::time::sleep(RETRY).await;
                    let is_broken = error.downcast_ref::<tonic::Status>().is_some_and(|status| std::error::Error::source(status).is_some());
                    if is_broken && self.0.borrow().as_ref().is_some_and(|current| Arc::ptr_eq(current, &route)) {
                        self.connect(route.dialer.clone());
                    }
                }
            }
        }
    }
}

pub fn ship(node: &Arc<Node>, log: LogId, task: Task) -> Keep {
    let (node, (keep, released)) = (node.clone(), oneshot::channel());
    tokio::spawn(async move {
        node.shipping.ship(log, &task).await;
        let _ = released.await;
        let _ = tokio::fs::remove_dir_all(node.directory.task(log)).await;
    });
    Keep(keep)
}

async fn upload(route: &Route, log: LogId, task: &Task) -> Result<()> {
    let connection = route.connection.get_or_try_init(|| async { route.dialer.clone().dial().await }).await?;
    let (parts, to_send) = mpsc::channel(1);
    parts.send(LogUpload { log: Some(log), ..Default::default() }).await?;
    let mut receipts =
        AgentsClient::new(connection.clone()).upload_log(ReceiverStream::new(to_send)).await?.into_inner();
    let first = receipts.message().await?.context("no receipt")?;
    if first.complete {
        return Ok(());
    }
    let send_all = async {
        let mut reader = LogReader::new(task, first.offset);
        while let Some(data) = reader.next().await? {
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
