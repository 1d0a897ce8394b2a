//! Takes in new jobs, their synced directories, and retries.

use super::JobReader;
use super::reuse::reuse_points;
use crate::auth::Role;
use crate::grpc::{Rpc, Sink, broke_off, store_failed};
use crate::leader::Command;
use crate::leader::submission::{check_key, prepare, prepare_retry};
use crate::storage::logs::{Logs, snapshot_name};
use crate::storage::sealing::Sealer;
use berth_model::{JobId, Target};
use berth_proto::{MAX_SNAPSHOT_ARCHIVE_BYTES, v1};
use ring::digest;
use std::sync::Arc;
use tonic::{Status, Streaming};

#[derive(Clone)]
pub(super) struct Submits {
    pub jobs: JobReader,
    pub logs: Arc<Logs>,
}

impl Submits {
    pub async fn submit(&self, request: v1::SubmitRequest, role: Role) -> Rpc<v1::SubmitResponse> {
        let storage = &self.jobs.storage;
        // What is recalled stays right only within one term, so the leader is chosen before anything is read.
        let leader = self.jobs.leader.inbox_for_client()?;
        let reuse = request.reuse.map(JobId);
        let mut job = prepare(storage, request, &role).await?;
        let mut why_none_reused = None;
        if let Some(old) = reuse {
            job.reused_from = Some((old, storage.recall(old).await.map_err(store_failed)?));
            let old = self.jobs.own_job(&role, old.into()).await?;
            why_none_reused = reuse_points(storage, &self.logs, &old, &mut job).await.map_err(store_failed)?;
        }
        let response = leader.ask(|reply| Command::Submit(Box::new(job), reply)).await?;
        if response.refusal.is_none() {
            tracing::info!("job {} is queued", response.job);
        }
        Ok(v1::SubmitResponse { why_none_reused: why_none_reused.unwrap_or_default(), ..response })
    }

    pub async fn retry(
        &self,
        v1::RetryRequest { target, key }: v1::RetryRequest,
        role: Role,
    ) -> Rpc<v1::RetryResponse> {
        check_key(&key)?;
        let target = Target::from(target.unwrap_or_default());
        let leader = self.jobs.leader.inbox()?;
        self.jobs.own_job(&role, target).await?;
        let retry = prepare_retry(&self.jobs.storage, role, target, key).await?;
        Ok(leader.ask(|reply| Command::Retry(Box::new(retry), reply)).await?)
    }

    /// A synced directory is stored encrypted, once for each owner and contents.
    pub(super) async fn receive_snapshot(
        self,
        mut parts: Streaming<v1::SnapshotUpload>,
        role: Role,
        sink: Sink<v1::SnapshotReceipt>,
    ) -> Rpc<()> {
        let mut next = async || parts.message().await?.ok_or_else(broke_off);
        let sha256 = next().await?.sha256;
        let storage = &self.jobs.storage;
        let logs = &self.logs;
        let name = || snapshot_name(&role.snapshot_name(&storage.keys, storage.generation.borrow().snapshots, &sha256));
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
}
