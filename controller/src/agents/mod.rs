//! The agents' service: one control stream for each node, and one stream for each log.

pub(crate) mod uploads;

use crate::api::{Answer, Service, Stream, inspect, stream};
use crate::auth::Caller;
use crate::leader::{Command, Session};
use berth_proto::PROTOCOL_VERSION;
use berth_proto::v1::{self, agents_server::Agents, order, report};
use berth_scheduler::NodeName;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

/// Agents send a heartbeat every second.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
const ORDER_BACKLOG: usize = 4096;

static NEXT_SESSION: AtomicU64 = AtomicU64::new(1);

#[tonic::async_trait]
impl Agents for Service {
    type AttendStream = Pin<Box<dyn tokio_stream::Stream<Item = Answer<v1::Order>> + Send>>;

    async fn attend(&self, request: Request<Streaming<v1::Report>>) -> Answer<Response<Self::AttendStream>> {
        let (caller, mut reports) = (Caller::of(&request)?, request.into_inner());
        let Ok(Ok(Some(v1::Report { kind: Some(report::Kind::Hello(hello)) }))) =
            timeout(SILENCE_LIMIT, reports.message()).await
        else {
            return Err(Status::invalid_argument("an agent must start with Hello"));
        };
        if hello.protocol != PROTOCOL_VERSION {
            let message = format!(
                "the agent speaks protocol {}, and the controller {PROTOCOL_VERSION}: upgrade the older one",
                hello.protocol
            );
            return Err(Status::failed_precondition(message));
        }
        let (name, leader) = (NodeName::from(hello.name.as_str()), self.leader()?);
        let (id, (orders, to_send)) = (NEXT_SESSION.fetch_add(1, Ordering::Relaxed), mpsc::channel(ORDER_BACKLOG));
        let hello = inspect(&leader, move |leader| leader.admit(&hello, id).map(|()| hello)).await??;
        let service = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = service.relay(&leader, hello, Session { id, orders }, reports) => {}
                _ = caller.revoked() => {}
            }
            let _ = leader.send(Command::Disconnect(name, id)).await;
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(to_send).map(Ok))))
    }

    type UploadLogStream = Stream<v1::LogReceipt>;

    async fn upload_log(&self, request: Request<Streaming<v1::LogUpload>>) -> Answer<Response<Self::UploadLogStream>> {
        stream(request, |parts, _, sink| self.clone().receive_log(parts, sink))
    }

    type ReadSnapshotStream = Stream<v1::SnapshotChunk>;

    async fn read_snapshot(
        &self,
        request: Request<v1::ReadSnapshotRequest>,
    ) -> Answer<Response<Self::ReadSnapshotStream>> {
        stream(request, |request, _, sink| self.clone().send_snapshot(request.name, sink))
    }

    async fn find_prunable(
        &self,
        request: Request<v1::FindPrunableRequest>,
    ) -> Answer<Response<v1::FindPrunableResponse>> {
        let attempts = self.find_prunable_outputs(request.into_inner()).await?;
        Ok(Response::new(v1::FindPrunableResponse { attempts }))
    }

    type TunnelStream = Stream<v1::Frame>;

    async fn tunnel(&self, request: Request<Streaming<v1::Frame>>) -> Answer<Response<Self::TunnelStream>> {
        stream(request, |frames, _, sink| self.clone().attach_node(frames, sink))
    }

    async fn upload_outputs(
        &self,
        request: Request<Streaming<v1::OutputsUpload>>,
    ) -> Answer<Response<v1::OutputsReceipt>> {
        let caller = Caller::of(&request)?;
        tokio::select! {
            stored = self.receive_outputs(request.into_inner()) => stored.map(|()| Response::new(v1::OutputsReceipt {})),
            status = caller.revoked() => Err(status),
        }
    }
}

impl Service {
    /// A Hello may be long out of date, so the leader gets it only once the agent has spoken after the call's answer.
    async fn relay(
        &self,
        leader: &mpsc::Sender<Command>,
        hello: v1::Hello,
        session: Session,
        mut reports: Streaming<v1::Report>,
    ) -> Option<Infallible> {
        let mut next = async || timeout(SILENCE_LIMIT, reports.message()).await.ok()?.ok()?;
        let (name, id, live) = (NodeName::from(hello.name.as_str()), session.id, &self.0.live);
        // Weak, so that the stream ends when the leader drops the session.
        let (pulses, (reply, admitted)) = (session.orders.downgrade(), oneshot::channel());
        let mut report = next().await?;
        let readings = hello.status.as_ref().map(|status| status.readings.clone()).unwrap_or_default();
        live.set_heartbeat(&name, v1::Heartbeat { readings, ..Default::default() });
        leader.send(Command::Connect(hello, session, reply)).await.ok()?;
        admitted.await.ok()?.ok()?;
        loop {
            let orders = pulses.upgrade()?;
            match report.kind {
                Some(report::Kind::Heartbeat(heartbeat)) => {
                    live.set_heartbeat(&name, heartbeat);
                    let ack = v1::HeartbeatAck { retain_ms: self.0.retain.map(|period| period.as_millis() as u64) };
                    let _ = orders.try_send(v1::Order { kind: Some(order::Kind::HeartbeatAck(ack)) });
                }
                Some(report::Kind::Purged(key)) => self.0.housekeeping.note_purged(key),
                Some(report) => {
                    if let report::Kind::Status(v1::NodeStatus { readings, .. }) = &report {
                        let earlier = v1::Heartbeat::clone(&live.heartbeat(&name));
                        live.set_heartbeat(&name, v1::Heartbeat { readings: readings.clone(), ..earlier });
                    }
                    leader.send(Command::Report(name.clone(), id, report)).await.ok()?;
                }
                None => {}
            }
            drop(orders);
            report = next().await?;
        }
    }
}
