//! The agents' service: one control stream for each node, and one stream for each log.

use super::{Answer, Service, Sink, Stream, not_leading, stream};
use crate::leader::{Command, Session};
use berth_proto::PROTOCOL_VERSION;
use berth_proto::v1::{self, agents_server::Agents, order, report};
use berth_scheduler::NodeName;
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
        let mut reports = request.into_inner();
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
        let (name, leader) = (NodeName::from(hello.name.as_str()), self.leader().await?);
        let (id, (orders, to_send)) = (NEXT_SESSION.fetch_add(1, Ordering::Relaxed), mpsc::channel(ORDER_BACKLOG));
        // Weak, so that the stream ends when the leader drops the session.
        let (pulses, (reply, admitted)) = (orders.downgrade(), oneshot::channel());
        let readings = hello.status.as_ref().map(|status| status.readings.clone()).unwrap_or_default();
        leader.send(Command::Connect(hello, Session { id, orders }, reply)).await.map_err(|_| not_leading())?;
        admitted.await.map_err(|_| not_leading())??;
        self.0.live.set_heartbeat(&name, v1::Heartbeat { readings, attempts: Vec::new() });
        let service = self.clone();
        tokio::spawn(async move {
            while let Ok(Ok(Some(report))) = timeout(SILENCE_LIMIT, reports.message()).await
                && let Some(orders) = pulses.upgrade()
            {
                match report.kind {
                    Some(report::Kind::Heartbeat(heartbeat)) => {
                        service.0.live.set_heartbeat(&name, heartbeat);
                        let _ = orders.try_send(v1::Order { kind: Some(order::Kind::Pulse(v1::Pulse {})) });
                    }
                    Some(report) => {
                        if let report::Kind::Status(v1::NodeStatus { readings, .. }) = &report {
                            let attempts = service.0.live.heartbeat(&name).attempts.clone();
                            service.0.live.set_heartbeat(&name, v1::Heartbeat { readings: readings.clone(), attempts });
                        }
                        let _ = leader.send(Command::Report(name.clone(), id, report)).await;
                    }
                    None => {}
                }
            }
            let _ = leader.send(Command::Disconnect(name, id)).await;
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(to_send).map(Ok))))
    }

    type UploadLogStream = Stream<v1::LogReceipt>;

    async fn upload_log(&self, request: Request<Streaming<v1::LogUpload>>) -> Answer<Response<Self::UploadLogStream>> {
        stream(|sink| self.clone().receive_log(request.into_inner(), sink))
    }
}

impl Service {
    async fn receive_log(self, mut parts: Streaming<v1::LogUpload>, sink: Sink<v1::LogReceipt>) -> Answer<()> {
        let unwritable = |error: std::io::Error| {
            tracing::error!("can't store a log: {error}");
            Status::unavailable(format!("the controller can't store this log: {error}"))
        };
        let log = parts
            .message()
            .await?
            .and_then(|first| first.log)
            .ok_or_else(|| Status::invalid_argument("name the log first"))?;
        self.leader().await?;
        if let Some(mut upload) = self.0.logs.upload(log).await.map_err(unwritable)? {
            sink.send(v1::LogReceipt { offset: upload.offset, complete: false }).await?;
            let mut is_last = false;
            while !is_last {
                let part = parts.message().await?.ok_or_else(|| Status::cancelled("the upload broke off"))?;
                is_last = part.last;
                upload.append(part.data).await.map_err(unwritable)?;
            }
            upload.complete().await.map_err(unwritable)?;
        }
        sink.send(v1::LogReceipt { offset: 0, complete: true }).await
    }
}
