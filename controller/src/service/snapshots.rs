//! Synced directories: stored once for each owner and contents, and handed to the nodes.

use super::{Answer, Service, Sink, store_failed};
use crate::access::Role;
use crate::logs::snapshot_name;
use berth_proto::{MAX_SNAPSHOT_ARCHIVE_BYTES, v1};
use ring::digest;
use tonic::{Status, Streaming};

impl Service {
    pub(super) async fn receive_snapshot(
        self,
        mut parts: Streaming<v1::SnapshotUpload>,
        role: Role,
        sink: Sink<v1::SnapshotReceipt>,
    ) -> Answer<()> {
        let mut next = async || parts.message().await?.ok_or_else(super::uploads::broke_off);
        let (sha256, logs) = (next().await?.sha256, &self.0.logs);
        let name = snapshot_name(&self.0.storage.keys.snapshot_name(role.owner(), &sha256));
        // With `--retain` it is stored anew, or it could be pruned before its job is known.
        if self.0.retain.is_some() || !logs.view_archive(name.clone()).await.map_err(store_failed)?.is_complete {
            sink.send(v1::SnapshotReceipt { stored: false }).await?;
            let (mut upload, mut hash) =
                (logs.upload_archive().map_err(store_failed)?, digest::Context::new(&digest::SHA256));
            let mut is_last = false;
            while !is_last {
                let part = next().await?;
                hash.update(&part.data);
                is_last = part.last;
                upload.append(part.data).await.map_err(store_failed)?;
                if upload.offset > MAX_SNAPSHOT_ARCHIVE_BYTES {
                    return Err(Status::invalid_argument("the synced directory is larger than the limit of 256 MiB"));
                }
            }
            if hash.finish().as_ref() != sha256 {
                return Err(Status::invalid_argument("the archive doesn't have the hash that was given"));
            }
            logs.complete_archive(&name, upload).await.map_err(store_failed)?;
        }
        sink.send(v1::SnapshotReceipt { stored: true }).await
    }

    pub(super) async fn send_snapshot(self, name: String, sink: Sink<v1::SnapshotChunk>) -> Answer<()> {
        let (view, mut offset) = (self.0.logs.view_archive(snapshot_name(&name)).await.map_err(store_failed)?, 0);
        if !view.is_complete {
            return Err(Status::not_found("its synced directory is no longer in the object store"));
        }
        while let Some(data) = view.next(&mut offset).await.map_err(store_failed)? {
            sink.send(v1::SnapshotChunk { data }).await?;
        }
        Ok(())
    }
}
