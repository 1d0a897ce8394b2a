//! The control stream to the controller.

use crate::{Node, work};
use anyhow::{Result, anyhow};
use berth_proto::v1::{self, agents_client::AgentsClient, order, report};
use berth_proto::{ConnectError, Dialer, MAX_MESSAGE_BYTES, PROTOCOL_VERSION};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
const RETRY: std::ops::Range<Duration> = Duration::from_millis(20)..Duration::from_secs(1);

pub async fn attend_forever(node: &Arc<Node>, mut dialer: Dialer, connected: &watch::Sender<bool>) -> Result<()> {
    let (mut pause, mut last_complaint, mut was_ever_admitted) = (RETRY.start, String::new(), false);
    loop {
        let Err(status) = attend(node, &mut dialer, connected).await;
        node.shipping.disconnect();
        if connected.send_replace(false) {
            (pause, was_ever_admitted) = (RETRY.start, true);
            last_complaint.clear();
        }
        // At first these mean a mistake in the flags. Later on they are the controller's, which may be put right.
        let is_refusal = matches!(
            status.code(),
            Code::Unauthenticated | Code::PermissionDenied | Code::AlreadyExists | Code::FailedPrecondition
        );
        if is_refusal && !was_ever_admitted {
            return Err(anyhow!("{}", status.message()));
        }
        if last_complaint != status.message() {
            last_complaint = status.message().to_owned();
            tracing::warn!("{last_complaint}; trying again");
        }
        sleep(pause).await;
        pause = (pause * 2).min(RETRY.end);
    }
}

async fn attend(node: &Arc<Node>, dialer: &mut Dialer, connected: &watch::Sender<bool>) -> Result<Infallible, Status> {
    let connection = dialer.dial().await.map_err(|error| match error {
        ConnectError::OtherCluster(_) => Status::unauthenticated(format!("{error}: use that controller's join.token")),
        ConnectError::Unreachable(_) => Status::unavailable(error.to_string()),
    })?;
    let silent = || Status::unavailable(format!("the controller at {} has gone silent", dialer.address()));
    let (outbox, reports) = mpsc::channel(256);
    let send = async |report| {
        let sent = timeout(SILENCE_LIMIT, outbox.send(v1::Report { kind: Some(report) })).await;
        sent.ok().and_then(Result::ok).ok_or_else(silent)
    };
    let (allocations, attempts) = node.ledger.begin_connection();
    let mut told = node.gpus.status();
    send(report::Kind::Hello(v1::Hello {
        protocol: PROTOCOL_VERSION,
        name: node.config.name.clone(),
        instance: node.directory.instance.clone(),
        boot_id: node.directory.boot_id.clone(),
        status: Some(told.clone()),
        allocations,
        attempts,
    }))
    .await?;
    let mut client = AgentsClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut orders =
        timeout(SILENCE_LIMIT, client.attend(ReceiverStream::new(reports))).await.map_err(|_| silent())??.into_inner();
    tracing::info!("connected to {} as {}", dialer.address(), node.config.name);
    node.shipping.connect(dialer.same_controller());
    connected.send_replace(true);
    node.ledger.news.notify_one();

    let mut heartbeat = tokio::time::interval(HEARTBEAT);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut heard = Instant::now();
    loop {
        tokio::select! {
            order = orders.message() => {
                heard = Instant::now();
                let lost = || Status::unavailable(format!("lost the controller at {}", dialer.address()));
                match order.ok().flatten().ok_or_else(lost)?.kind {
                    Some(order::Kind::Start(start)) => work::start(node, start),
                    Some(order::Kind::Stop(stop)) => work::stop(node, stop),
                    Some(order::Kind::Acknowledged(attempt)) => work::acknowledge(node, attempt),
                    Some(order::Kind::Pulse(_)) | None => {}
                }
            }
            () = node.ledger.news.notified() => {
                // The GPUs' state goes first, so that the controller never acts on a report with an older one.
                let (reports, status) = (node.ledger.take_unsent(), node.gpus.status());
                if (&status.inventory, &status.conditions) != (&told.inventory, &told.conditions) {
                    told = status.clone();
                    send(report::Kind::Status(status)).await?;
                }
                for report in reports {
                    send(report).await?;
                }
            }
            _ = heartbeat.tick() => {
                if heard.elapsed() > SILENCE_LIMIT {
                    return Err(silent());
                }
                let progress = |(attempt, metrics): (&u64, &Vec<_>)| v1::heartbeat::Progress { attempt: *attempt, metrics: metrics.clone() };
                let attempts = node.ledger.lock().metrics.iter().map(progress).collect();
                send(report::Kind::Heartbeat(v1::Heartbeat { readings: node.gpus.status().readings, attempts })).await?;
            }
        }
    }
}
