//! Hands synced directories and checkpoints to the nodes.

use crate::grpc::{Rpc, Sink, store_failed};
use crate::housekeeping::Housekeeping;
use crate::storage::keys::Keys;
use crate::storage::logs::{Logs, outputs_name, snapshot_name};
use crate::storage::migrations::plain_snapshot_name;
use crate::storage::sealing::Opener;
use berth_client::fingerprint;
use berth_model::AttemptId;
use berth_proto::v1;
use std::sync::Arc;
use tonic::Status;

#[derive(Clone)]
pub(super) struct Snapshots {
    pub keys: Arc<Keys>,
    pub logs: Arc<Logs>,
    pub housekeeping: Arc<Housekeeping>,
}

impl Snapshots {
    pub async fn send_checkpoint(self, checkpoint: v1::Checkpoint, sink: Sink<v1::SnapshotChunk>) -> Rpc<()> {
        let attempt = AttemptId(checkpoint.attempt);
        let view = self.logs.view_archive(outputs_name(attempt)).await.map_err(store_failed)?;
        // Comparing hashes keeps the time that it takes from telling anything about the key.
        let has_key =
            fingerprint(checkpoint.key().as_bytes()) == fingerprint(self.keys.checkpoint_key(attempt).as_bytes());
        if !has_key || !view.is_complete {
            return Err(Status::not_found("the checkpoint isn't in the object store"));
        }
        let mut offset = 0;
        while let Some(data) = view.next(&mut offset).await.map_err(store_failed)? {
            sink.send(v1::SnapshotChunk { data }).await?;
        }
        Ok(())
    }

    pub async fn send_snapshot(self, name: String, sink: Sink<v1::SnapshotChunk>) -> Rpc<()> {
        let logs = &self.logs;
        // In this order, one that housekeeping is just encrypting is found.
        if logs.view_archive(plain_snapshot_name(&name)).await.map_err(store_failed)?.is_complete {
            self.housekeeping.wake.notify_one();
            return Err(Status::unavailable("the synced directory is being encrypted"));
        }
        let view = logs.view_archive(snapshot_name(&name)).await.map_err(store_failed)?;
        if !view.is_complete {
            return Err(Status::not_found("its synced directory is no longer in the object store"));
        }
        let mut opener = Opener::new(&self.keys);
        let mut offset = 0;
        while let Some(sealed) = view.next(&mut offset).await.map_err(store_failed)? {
            let data = opener.push(&sealed, offset == view.length);
            let data = data.ok_or_else(|| Status::not_found("its synced directory in the object store is damaged"))?;
            sink.send(v1::SnapshotChunk { data }).await?;
        }
        Ok(())
    }
}
