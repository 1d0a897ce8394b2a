//! Job definitions and environments: encrypted, and stored once under a keyed hash.

use crate::records::{BLOBS, decode};
use crate::storage::{Storage, off_thread};
use crate::store::{MAX_VALUE_BYTES, Unit};
use anyhow::Result;
use berth_proto::store::v1::Definition;
use berth_spec::Plan;
use bytes::Bytes;
use prost::Message;
use std::sync::Arc;

const PART_BYTES: usize = MAX_VALUE_BYTES / 2;

fn part_key(name: &str, part: usize) -> String {
    format!("{BLOBS}{name}/{part:04}")
}

impl Storage {
    /// The blob's name, and the writes that store it, if it isn't there yet.
    pub(crate) async fn prepare_blob(&self, contents: &impl Message) -> Result<(String, Vec<Unit>)> {
        let contents = contents.encode_to_vec();
        let name = self.keys.blob_name(&contents);
        let sealed = Bytes::from(self.keys.seal(&name, contents)?);
        let parts: Vec<Bytes> = sealed.chunks(PART_BYTES).map(|part| sealed.slice_ref(part)).collect();
        // One that has moved out is stored again, which spares a submit the wait for the object store.
        if self.archive.store.get(&part_key(&name, parts.len() - 1)).await?.is_some() {
            return Ok((name, Vec::new()));
        }
        let units =
            parts.into_iter().enumerate().map(|(index, part)| vec![(part_key(&name, index), Some(part))]).collect();
        Ok((name, units))
    }

    pub(crate) async fn blob<R: Message + Default>(&self, name: &str) -> Result<R> {
        let mut sealed = Vec::new();
        while let Some(part) = self.archive.get(&part_key(name, sealed.len() / PART_BYTES)).await? {
            sealed.extend_from_slice(&part);
            if part.len() < PART_BYTES {
                break;
            }
        }
        decode(name, self.keys.unseal(name, sealed)?.into())
    }

    pub(crate) async fn plan(&self, definition: &str) -> Result<Arc<Plan>> {
        let name = definition.to_owned();
        if let Some(plan) = self.plans.get(&name) {
            return Ok(plan);
        }
        let Definition { job_json, .. } = self.blob(definition).await?;
        let plan = off_thread(move || Plan::from_json(&job_json)).await??;
        Ok(self.plans.share(name, || Arc::new(plan)))
    }
}
