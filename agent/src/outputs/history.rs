//! Sends a run's readings over time to the controller. A file holds them until they are stored there.

use super::CHUNK_BYTES;
use crate::host::directory::replace;
use crate::node::Node;
use berth_model::{AttemptId, LogId};
use berth_proto::v1::{OutputsUpload, agents_client::AgentsClient};
use bytes::Bytes;
use std::sync::Arc;

pub fn ship_history(node: &Arc<Node>, attempt: AttemptId, history: Vec<u8>) {
    let file = node.directory.history(attempt);
    // Without the file, on a full disk, they are still sent unless the agent restarts first.
    let _ = replace(&file, &history);
    let part = |data: &[u8], last| OutputsUpload {
        attempt: attempt.0,
        data: Bytes::copy_from_slice(data),
        last,
        expected_bytes: history.len() as u64,
        is_history: true,
    };
    let parts = Vec::from_iter(history.chunks(CHUNK_BYTES).map(|data| part(data, false)).chain([part(&[], true)]));
    let parcel = node.shipping.parcel(LogId::Run(attempt));
    let node = node.clone();
    tokio::spawn(async move {
        let upload = async |connection| {
            if !parcel.is_withdrawn() {
                AgentsClient::new(connection).upload_outputs(tokio_stream::iter(parts.clone())).await?;
            }
            Ok(())
        };
        node.shipping.deliver(&upload).await;
        let _ = std::fs::remove_file(file);
    });
}
