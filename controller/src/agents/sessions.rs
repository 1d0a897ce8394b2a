//! A node's control stream: reports go to the leader's task, and heartbeats pass it by.

use crate::auth::Caller;
use crate::grpc::Rpc;
use crate::housekeeping::Housekeeping;
use crate::leader::{Command, Inbox, LeaderHandle, Session};
use berth_host::time_since_boot;
use berth_model::NodeName;
use berth_proto::PROTOCOL_VERSION;
use berth_proto::v1::{self, order, report};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, Streaming};

/// Up to this many nodes each send a heartbeat every second. More of them do so less often.
const HEARTBEATS_PER_S: u32 = 400;
const LONGEST_INTERVAL_S: u32 = 3;
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// After a slower first exchange, it takes several heartbeats to know the node's clock.
const QUICK_ROUND_TRIP: Duration = Duration::from_millis(200);
const ORDER_BACKLOG: usize = 4096;

static NEXT_SESSION: AtomicU64 = AtomicU64::new(1);

#[derive(Clone)]
pub(super) struct Sessions {
    pub leader: LeaderHandle,
    pub housekeeping: Arc<Housekeeping>,
    pub open: Arc<AtomicU32>,
}

impl Sessions {
    pub async fn open(&self, request: Request<Streaming<v1::Report>>) -> Rpc<ReceiverStream<Box<v1::Order>>> {
        let caller = Caller::of(&request)?;
        let mut reports = request.into_inner();
        let Ok(Ok(Some(v1::Report { kind: Some(report::Kind::Hello(hello)), .. }))) =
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
        let name = NodeName::from(hello.name.as_str());
        let leader = self.leader.inbox()?;
        let id = NEXT_SESSION.fetch_add(1, Ordering::Relaxed);
        let (orders, to_send) = mpsc::channel(ORDER_BACKLOG);
        let hello = leader.inspect(move |leader| leader.admit(&hello, id).map(|()| hello)).await??;
        let service = self.clone();
        tokio::spawn(async move {
            service.open.fetch_add(1, Ordering::Relaxed);
            tokio::select! {
                _ = service.relay(&leader, hello, Session { id, orders }, reports) => {}
                _ = caller.revoked() => {}
            }
            service.open.fetch_sub(1, Ordering::Relaxed);
            let _ = leader.send(Command::Disconnect { node: name, session: id }).await;
        });
        Ok(ReceiverStream::new(to_send))
    }

    /// A Hello may be long out of date, so the leader gets it only once the agent has spoken after the call's answer.
    async fn relay(
        &self,
        leader: &Inbox,
        hello: v1::Hello,
        session: Session,
        mut reports: Streaming<v1::Report>,
    ) -> Option<Infallible> {
        let mut next = async || timeout(SILENCE_LIMIT, reports.message()).await.ok()?.ok()?;
        let name = NodeName::from(hello.name.as_str());
        let id = session.id;
        let live = &self.leader.live;
        // Weak, so that the stream ends when the leader drops the session.
        let acks = session.orders.downgrade();
        let (reply, admitted) = oneshot::channel();
        let answered_at = time_since_boot();
        let mut report = next().await?;
        let was_quick = time_since_boot() - answered_at < QUICK_ROUND_TRIP;
        let note_clock = |report: &v1::Report| {
            let now = time_since_boot();
            let is_sure = was_quick || now - answered_at > SILENCE_LIMIT;
            live.note_clock(&name, Duration::from_millis(report.sent_at_ms), now, is_sure);
        };
        live.forget_clock(&name);
        note_clock(&report);
        let readings = hello.status.as_ref().map(|status| status.readings.clone()).unwrap_or_default();
        live.set_heartbeat(&name, v1::Heartbeat { readings, ..Default::default() });
        leader.send(Command::Connect(Box::new(hello), session, reply)).await.ok()?;
        admitted.await.ok()?.ok()?;
        loop {
            let orders = acks.upgrade()?;
            match report.kind {
                Some(report::Kind::Heartbeat(heartbeat)) => {
                    live.note_activity(&name, &heartbeat.readings, time_since_boot());
                    live.set_heartbeat(&name, heartbeat);
                    let ack = v1::HeartbeatAck {
                        retain_ms: self.housekeeping.retain.map(|period| period.as_millis() as u64),
                        interval_s: self
                            .open
                            .load(Ordering::Relaxed)
                            .div_ceil(HEARTBEATS_PER_S)
                            .min(LONGEST_INTERVAL_S),
                    };
                    let _ = orders.try_send(Box::new(v1::Order { kind: Some(order::Kind::HeartbeatAck(ack)) }));
                }
                Some(report::Kind::Purged(key)) => self.housekeeping.note_purged(key),
                Some(report) => {
                    if let report::Kind::Status(v1::NodeStatus { readings, .. }) = &report {
                        let earlier = v1::Heartbeat::clone(&live.heartbeat(&name));
                        live.set_heartbeat(&name, v1::Heartbeat { readings: readings.clone(), ..earlier });
                    }
                    leader
                        .send(Command::Report { node: name.clone(), session: id, report: Box::new(report) })
                        .await
                        .ok()?;
                }
                None => {}
            }
            drop(orders);
            report = next().await?;
            note_clock(&report);
        }
    }
}
