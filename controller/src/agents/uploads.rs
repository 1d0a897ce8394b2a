//! Takes in logs and outputs. What can't be stored stays on its node, which sends it again.

use crate::grpc::{Rpc, Sink, broke_off};
use crate::leader::LeaderHandle;
use crate::storage::logs::{Logs, history_name, outputs_name};
use berth_model::{AttemptId, LogId};
use berth_proto::v1;
use std::sync::Arc;
use tonic::{Status, Streaming};

#[derive(Clone)]
pub(super) struct Uploads {
    pub logs: Arc<Logs>,
    pub leader: LeaderHandle,
}

impl Uploads {
    /// Reports a cause once, and not for each of the agents' tries.
    fn unwritable(&self, error: anyhow::Error) -> Status {
        let problem = format!("the controller can't store logs and outputs, so they wait on their nodes: {error:#}");
        if self.logs.problem.send_replace(Some(problem.clone())).is_none() {
            tracing::error!("{problem}");
        }
        Status::unavailable(problem)
    }

    pub(super) async fn receive_log(self, mut parts: Streaming<v1::LogUpload>, sink: Sink<v1::LogReceipt>) -> Rpc<()> {
        let log = parts.message().await?.and_then(|first| first.log).map(LogId::from);
        let log = log.ok_or_else(|| Status::invalid_argument("name the log first"))?;
        self.leader.inbox()?;
        let mut upload = self.logs.upload(log).map_err(|error| self.unwritable(error))?;
        sink.send(v1::LogReceipt { offset: upload.offset, complete: false }).await?;
        let mut is_last = false;
        while !is_last {
            let part = parts.message().await?.ok_or_else(broke_off)?;
            is_last = part.last;
            upload.append(part.data).await.map_err(|error| self.unwritable(error))?;
        }
        self.store_in_any_case(|logs| async move { logs.complete(log, upload).await }).await?;
        sink.send(v1::LogReceipt { offset: 0, complete: true }).await
    }

    pub(super) async fn receive_outputs(&self, mut parts: Streaming<v1::OutputsUpload>) -> Rpc<()> {
        self.leader.inbox()?;
        let mut part = parts.message().await?.ok_or_else(broke_off)?;
        let receiving = self.logs.outputs.share(AttemptId(part.attempt), Arc::default);
        let name = if part.is_history { history_name } else { outputs_name }(AttemptId(part.attempt));
        let mut upload = self.logs.upload_archive().map_err(|error| self.unwritable(error))?;
        upload.expect(part.expected_bytes).map_err(|error| self.unwritable(error))?;
        loop {
            upload.append(part.data).await.map_err(|error| self.unwritable(error))?;
            if part.last {
                break;
            }
            part = parts.message().await?.ok_or_else(broke_off)?;
        }
        self.store_in_any_case(|logs| async move {
            let _receiving = receiving;
            logs.complete_archive(&name, upload).await
        })
        .await
    }

    /// A write can land after its caller has left. It is seen to its end, so that a removal can wait for it.
    async fn store_in_any_case<F>(&self, store: impl FnOnce(Arc<Logs>) -> F) -> Rpc<()>
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let stored = tokio::spawn(store(self.logs.clone())).await.map_err(anyhow::Error::from).flatten();
        stored.map_err(|error| self.unwritable(error))?;
        self.logs.problem.send_if_modified(|problem| problem.take().is_some());
        Ok(())
    }
}
