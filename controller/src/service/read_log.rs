//! Streams a log from the controller's disk, so that a reader's pace never reaches the job.

use super::{Answer, Service, Sink};
use berth_proto::v1::{self, State, log_id::Kind};
use std::time::Duration;
use tonic::Status;

/// How long the end of a log may fail to arrive, after its attempt has ended, before a reader is told.
const PATIENCE: Duration = Duration::from_secs(10);

enum Length {
    Growing,
    Known(u64),
    /// A server's log is as long as it is once its upload has ended.
    Unknown,
}

fn unreadable(error: std::io::Error) -> Status {
    Status::internal(format!("the controller can't read this log: {error}"))
}

impl Service {
    async fn final_length(&self, target: v1::Target, log: v1::LogId) -> Answer<(Length, String)> {
        let job = self.job_record(target).await?;
        let attempts = self.point_record(job.id, target.point.unwrap_or(1)).await?.unwrap_or_default().attempts;
        let owns =
            |attempt: &v1::Attempt| log.owner == if log.kind() == Kind::Run { attempt.id } else { attempt.allocation };
        // An attempt that was declined leaves no record, and no log.
        let Some(attempt) = attempts.into_iter().rfind(owns) else { return Ok((Length::Known(0), String::new())) };
        let length = match log.kind() {
            _ if self.0.logs.is_complete(log) => Length::Known(self.0.logs.length(log).await.map_err(unreadable)?),
            Kind::Run if attempt.state() != State::Running => Length::Known(attempt.log_bytes),
            Kind::Server if job.final_state().has_ended() => Length::Unknown,
            _ => Length::Growing,
        };
        Ok((length, attempt.node))
    }

    pub(super) async fn send_log(self, request: v1::ReadLogRequest, sink: Sink<v1::LogChunk>) -> Answer<()> {
        let (target, log, logs) = (request.target.unwrap_or_default(), request.log.unwrap_or_default(), &self.0.logs);
        let (growth, mut changes) = (logs.growth(log), self.0.live.watch(target.job));
        let mut grown = growth.subscribe();
        let mut offset = request.tail_lines.is_none().then_some(request.offset);
        loop {
            let (length, node) = self.final_length(target, log).await?;
            let arrived = logs.length(log).await.map_err(unreadable)?;
            let is_whole = matches!(length, Length::Known(length) if arrived >= length);
            let is_growing = matches!(length, Length::Growing);
            if offset.is_none() && (is_whole || is_growing) {
                let start = logs.tail_offset(log, request.tail_lines.unwrap_or_default()).await.map_err(unreadable)?;
                // An empty chunk tells the client where to go on from after a broken connection.
                sink.send(v1::LogChunk { offset: *offset.insert(start), data: Default::default() }).await?;
            }
            while let Some(offset) = offset.as_mut().filter(|offset| **offset < arrived) {
                let data = logs.read(log, *offset).await.map_err(unreadable)?;
                if data.is_empty() {
                    return Err(Status::data_loss("the log was removed from the controller's disk"));
                }
                sink.send(v1::LogChunk { offset: std::mem::replace(offset, *offset + data.len() as u64), data })
                    .await?;
            }
            if is_whole || (is_growing && !request.follow) {
                return Ok(());
            }
            tokio::select! {
                _ = grown.changed() => {}
                _ = changes.recv(), if is_growing => changes = self.0.live.watch(target.job),
                () = tokio::time::sleep(PATIENCE), if !is_growing => {
                    return Err(Status::data_loss(format!("the end of this log hasn't arrived from node {node}: try again once its agent is back")));
                }
            }
        }
    }
}
