//! Synced directories: stored encrypted, once for each owner and contents, and handed to the nodes.

use super::{Answer, Service, Sink, store_failed};
use crate::auth::Role;
use crate::storage::logs::{plain_snapshot_name, snapshot_name};
use crate::storage::sealing::{Opener, Sealer};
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
        let mut next = async || parts.message().await?.ok_or_else(crate::agents::uploads::broke_off);
        let sha256 = next().await?.sha256;
        let (storage, logs) = (&self.0.storage, &self.0.logs);
        let name = || snapshot_name(&storage.keys.snapshot_name(&role, storage.generation.borrow().snapshots, &sha256));
        if !logs.view_archive(name()).await.map_err(store_failed)?.is_complete {
            sink.send(v1::SnapshotReceipt { stored: false }).await?;
            let mut upload = logs.upload_archive().map_err(store_failed)?;
            let mut sealer = Sealer::new(&storage.keys).map_err(store_failed)?;
            let mut hash = digest::Context::new(&digest::SHA256);
            let mut length = 0;
            let mut is_last = false;
            while !is_last {
                let part = next().await?;
                hash.update(&part.data);
                length += part.data.len() as u64;
                is_last = part.last;
                if length > MAX_SNAPSHOT_ARCHIVE_BYTES {
                    return Err(Status::invalid_argument("the synced directory is larger than the limit of 256 MiB"));
                }
                upload.append(sealer.push(&part.data, is_last).map_err(store_failed)?).await.map_err(store_failed)?;
            }
            if hash.finish().as_ref() != sha256 {
                return Err(Status::invalid_argument("the archive doesn't have the hash that was given"));
            }
            // It is named only now, since the generation may have risen during the upload.
            logs.complete_archive(&name(), upload).await.map_err(store_failed)?;
        }
        sink.send(v1::SnapshotReceipt { stored: true }).await
    }

    pub(crate) async fn send_snapshot(self, name: String, sink: Sink<v1::SnapshotChunk>) -> Answer<()> {
        let logs = &self.0.logs;
        // In this order, one that housekeeping is just encrypting is found.
        if logs.view_archive(plain_snapshot_name(&name)).await.map_err(store_failed)?.is_complete {
            self.0.housekeeping.wake.notify_one();
            return Err(Status::unavailable("the synced directory is being encrypted"));
        }
        let view = logs.view_archive(snapshot_name(&name)).await.map_err(store_failed)?;
        if !view.is_complete {
            return Err(Status::not_found("its synced directory is no longer in the object store"));
        }
        let mut opener = Opener::new(&self.0.storage.keys);
        let mut offset = 0;
        while let Some(sealed) = view.next(&mut offset).await.map_err(store_failed)? {
            let data = opener.push(&sealed, offset == view.length);
            let data = data.ok_or_else(|| Status::not_found("its synced directory in the object store is damaged"))?;
            sink.send(v1::SnapshotChunk { data }).await?;
        }
        Ok(())
    }
}
