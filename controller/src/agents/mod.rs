//! The agents' service: one control stream for each node, and one stream for each log.

mod pruning;
mod sessions;
mod snapshots;
mod tunnels;
mod uploads;

pub(crate) use tunnels::{NodeEnd, Tunnels};

use crate::auth::Caller;
use crate::grpc::{Rpc, Stream, store_failed, stream};
use crate::housekeeping::Housekeeping;
use crate::leader::LeaderHandle;
use crate::storage::Storage;
use crate::storage::logs::Logs;
use berth_proto::v1::{self, agents_server::Agents};
use sessions::Sessions;
use snapshots::Snapshots;
use std::pin::Pin;
use std::sync::Arc;
use tokio_stream::StreamExt;
use tonic::{Request, Response, Streaming};
use uploads::Uploads;

pub(crate) struct AgentService {
    storage: Arc<Storage>,
    sessions: Sessions,
    uploads: Uploads,
    snapshots: Snapshots,
    tunnels: Arc<Tunnels>,
}

impl AgentService {
    pub fn new(
        storage: &Arc<Storage>,
        logs: &Arc<Logs>,
        leader: &LeaderHandle,
        housekeeping: &Arc<Housekeeping>,
    ) -> AgentService {
        AgentService {
            storage: storage.clone(),
            sessions: Sessions { leader: leader.clone(), housekeeping: housekeeping.clone(), open: Arc::default() },
            uploads: Uploads { logs: logs.clone(), leader: leader.clone() },
            snapshots: Snapshots { keys: storage.keys.clone(), logs: logs.clone(), housekeeping: housekeeping.clone() },
            tunnels: Arc::default(),
        }
    }

    pub fn tunnels(&self) -> Arc<Tunnels> {
        self.tunnels.clone()
    }
}

#[tonic::async_trait]
impl Agents for AgentService {
    type AttendStream = Pin<Box<dyn tokio_stream::Stream<Item = Rpc<v1::Order>> + Send>>;

    async fn attend(&self, request: Request<Streaming<v1::Report>>) -> Rpc<Response<Self::AttendStream>> {
        Ok(Response::new(Box::pin(self.sessions.open(request).await?.map(|order| Ok(*order)))))
    }

    type UploadLogStream = Stream<v1::LogReceipt>;

    async fn upload_log(&self, request: Request<Streaming<v1::LogUpload>>) -> Rpc<Response<Self::UploadLogStream>> {
        stream(request, |parts, _, sink| self.uploads.clone().receive_log(parts, sink))
    }

    type ReadSnapshotStream = Stream<v1::SnapshotChunk>;

    async fn read_snapshot(
        &self,
        request: Request<v1::ReadSnapshotRequest>,
    ) -> Rpc<Response<Self::ReadSnapshotStream>> {
        stream(request, |request, _, sink| self.snapshots.clone().send_snapshot(request.name, sink))
    }

    type ReadCheckpointStream = Stream<v1::SnapshotChunk>;

    async fn read_checkpoint(&self, request: Request<v1::Checkpoint>) -> Rpc<Response<Self::ReadCheckpointStream>> {
        stream(request, |request, _, sink| self.snapshots.clone().send_checkpoint(request, sink))
    }

    async fn find_prunable(
        &self,
        request: Request<v1::FindPrunableRequest>,
    ) -> Rpc<Response<v1::FindPrunableResponse>> {
        let attempts = pruning::find_prunable(&self.storage.db, request.into_inner()).await.map_err(store_failed)?;
        Ok(Response::new(v1::FindPrunableResponse { attempts }))
    }

    type TunnelStream = Stream<v1::Frame>;

    async fn tunnel(&self, request: Request<Streaming<v1::Frame>>) -> Rpc<Response<Self::TunnelStream>> {
        let tunnels = self.tunnels();
        stream(request, |frames, _, sink| async move { tunnels.attach_node(frames, sink).await })
    }

    async fn upload_outputs(
        &self,
        request: Request<Streaming<v1::OutputsUpload>>,
    ) -> Rpc<Response<v1::OutputsReceipt>> {
        let caller = Caller::of(&request)?;
        tokio::select! {
            stored = self.uploads.receive_outputs(request.into_inner()) => stored.map(|()| Response::new(v1::OutputsReceipt {})),
            status = caller.revoked() => Err(status),
        }
    }
}
