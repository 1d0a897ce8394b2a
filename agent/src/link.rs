//! The control stream to the controller.

use crate::attempt::Allocations;
use crate::control::pace::{Pace, TICK};
use crate::node::Node;
use crate::outputs;
use anyhow::{Result, anyhow};
use berth_client::{ConnectError, Dialer};
use berth_host::time_since_boot;
use berth_model::Enforced;
use berth_proto::MAX_MESSAGE_BYTES;
use berth_proto::v1::{self, agents_client::AgentsClient, order, report};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

/// Short, since a frozen leader has been replaced by then, and leases run out meanwhile.
const SILENCE_LIMIT: Duration = Duration::from_secs(4);
/// Longer than a controller takes to notice that this agent's predecessor has gone.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(12);
const RETRY: std::ops::Range<Duration> = Duration::from_millis(20)..Duration::from_secs(1);

/// It grows fast, since a thousand nodes that all dial keep a starting controller from loading its jobs.
pub fn pause_before_dialling(out_of_contact: Duration) -> Duration {
    (out_of_contact / 4).clamp(RETRY.start, RETRY.end)
}

pub async fn stay_connected(
    node: &Arc<Node>,
    allocations: &Allocations,
    mut dialer: Dialer,
    token_file: Option<&Path>,
    connected: &watch::Sender<bool>,
) -> Result<()> {
    let process = berth_host::random_id()?;
    let mut last_contact = Instant::now();
    let mut last_complaint = String::new();
    let mut was_ever_admitted = false;
    let mut rival_since = None;
    loop {
        let Err(status) = attend(node, allocations, &process, &mut dialer, connected).await;
        node.shipping.disconnect();
        if connected.send_replace(false) {
            last_contact = Instant::now();
            was_ever_admitted = true;
            last_complaint.clear();
        }
        // At first these mean a mistake in the flags. Later on they are the controller's, which may be put right.
        let is_refusal = match status.code() {
            Code::Unauthenticated | Code::PermissionDenied | Code::AlreadyExists => true,
            Code::Aborted => rival_since.get_or_insert_with(Instant::now).elapsed() > RIVAL_TIMEOUT,
            _ => {
                rival_since = None;
                false
            }
        };
        // The token may have been rotated, and its file replaced.
        if status.code() == Code::Unauthenticated
            && let Some(Ok(token)) = token_file.map(std::fs::read_to_string)
        {
            dialer = dialer.with_token(&token).unwrap_or(dialer);
        }
        if is_refusal && !was_ever_admitted {
            return Err(anyhow!("{}", status.message()));
        }
        if last_complaint != status.message() {
            last_complaint = status.message().to_owned();
            tracing::warn!("{last_complaint}; trying again");
        }
        sleep(pause_before_dialling(last_contact.elapsed())).await;
    }
}

fn status(node: &Node) -> v1::NodeStatus {
    let mut status = v1::NodeStatus { obstacle: node.directory.obstacle().unwrap_or_default(), ..node.gpus.status() };
    let runtime = &node.runtimes.default;
    // A Pod is given only its own.
    let is_isolated = node.isolates(true) || (node.config.pods.is_some() && node.gpus.can_be_filtered());
    let gpus = is_isolated.then_some(Enforced::Gpus);
    let accounts = crate::host::account::is_root().then_some(Enforced::Accounts);
    let enforced = accounts
        .into_iter()
        .chain(node.runtimes.enforcer.enforced())
        .chain(runtime.enforced().iter().copied())
        .chain(gpus);
    status.inventory.get_or_insert_default().enforced = enforced.map(|what| what.word().to_owned()).collect();
    runtime.add_to(&mut status);
    status
}

fn heartbeat_of(node: &Node, readings: Vec<v1::GpuReading>) -> v1::Heartbeat {
    let attempts = node.state.lock().progress.values().cloned().collect();
    v1::Heartbeat {
        readings,
        attempts,
        retain_ms: node.config.retain.map(|period| period.as_millis() as u64),
        now_ms: time_since_boot().as_millis() as u64,
    }
}

async fn attend(
    node: &Arc<Node>,
    allocations: &Allocations,
    process: &str,
    dialer: &mut Dialer,
    connected: &watch::Sender<bool>,
) -> Result<Infallible, Status> {
    let connection = dialer.dial().await.map_err(|error| match error {
        ConnectError::OtherCluster(_) => Status::unauthenticated(format!("{error}: use that controller's join.token")),
        ConnectError::Unreachable(_) => Status::unavailable(error.to_string()),
    })?;
    let silent = || Status::unavailable(format!("the controller at {} has gone silent", dialer.address()));
    let (outbox, reports) = mpsc::channel(256);
    let send = async |report| {
        let sent_at_ms = time_since_boot().as_millis() as u64;
        let sent = timeout(SILENCE_LIMIT, outbox.send(v1::Report { kind: Some(report), sent_at_ms })).await;
        sent.ok().and_then(Result::ok).ok_or_else(silent)
    };
    let held = node.state.lock().ledger.begin_connection(time_since_boot());
    let mut told = status(node);
    send(report::Kind::Hello(v1::Hello {
        name: node.config.name.clone(),
        instance: node.directory.instance.clone(),
        boot_id: node.directory.boot_id.clone(),
        status: Some(told.clone()),
        process: process.to_owned(),
        ..held
    }))
    .await?;
    let mut client = AgentsClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut orders =
        timeout(SILENCE_LIMIT, client.attend(ReceiverStream::new(reports))).await.map_err(|_| silent())??.into_inner();
    let mut heartbeat = tokio::time::interval(TICK);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut heard = Instant::now();
    let mut pace = Pace::default();
    loop {
        // The GPUs' state goes first, so that the controller never acts on a report with an older one.
        let reports = node.state.lock().ledger.take_unsent(time_since_boot());
        let status = status(node);
        if (&status.inventory, &status.conditions, &status.obstacle)
            != (&told.inventory, &told.conditions, &told.obstacle)
        {
            if status.obstacle != told.obstacle && !status.obstacle.is_empty() {
                tracing::error!("this node {}, and starts nothing meanwhile", status.obstacle);
            }
            told = status.clone();
            send(report::Kind::Status(status)).await?;
        }
        for report in reports {
            send(report).await?;
        }
        let renew_in = node.state.lock().ledger.next_deadline().map(|at| at.saturating_sub(time_since_boot()));
        tokio::select! {
            biased;
            order = orders.message() => {
                heard = Instant::now();
                let lost = || Status::unavailable(format!("lost the controller at {}", dialer.address()));
                let order = order.ok().flatten().ok_or_else(lost)?;
                if !*connected.borrow() {
                    tracing::info!("connected to {} as {}", dialer.address(), node.config.name);
                    node.shipping.connect(dialer.same_controller());
                    *node.controller.lock() = dialer.address().to_owned();
                    connected.send_replace(true);
                }
                match order.kind {
                    Some(order::Kind::HeartbeatAck(v1::HeartbeatAck { retain_ms, interval_s })) => {
                        pace.set_interval(interval_s);
                        let period = retain_ms.map(Duration::from_millis);
                        node.retain.send_if_modified(|known| std::mem::replace(known, period) != period);
                    }
                    Some(order::Kind::Drained(drained)) => node.gpus.set_drained(drained.gpus.into_iter().collect()),
                    Some(order::Kind::ClearFaults(index)) => node.gpus.clear_faults(index),
                    Some(order::Kind::OpenTunnel(order)) => allocations.open_tunnel(dialer.same_controller(), order),
                    Some(order::Kind::Purge(purge)) => drop(tokio::spawn(outputs::purge(node.clone(), purge))),
                    Some(order) => allocations.obey(order),
                    None => {}
                }
            }
            _ = heartbeat.tick() => {
                // Renewals of leases are answered every second, at any pace.
                let pause = if renew_in.is_some() { Duration::ZERO } else { pace.pause() };
                if heard.elapsed() > SILENCE_LIMIT + pause {
                    return Err(silent());
                } else if let Some(readings) = pace.tick(node.gpus.status().readings) {
                    send(report::Kind::Heartbeat(heartbeat_of(node, readings))).await?;
                }
            }
            () = node.state.news.notified() => {}
            () = sleep(renew_in.unwrap_or_default()), if renew_in.is_some() => {}
        }
    }
}
