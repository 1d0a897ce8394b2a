//! Job definitions and environments: encrypted, and stored once under a keyed hash.

use crate::Shared;
use crate::records::decode;
use crate::store::{MAX_VALUE_BYTES, Unit};
use anyhow::Result;
use berth_proto::store::v1::Definition;
use berth_spec::Plan;
use bytes::Bytes;
use prost::Message;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

const PART_BYTES: usize = MAX_VALUE_BYTES / 2;

/// The plans that are in use, by their definition's name, so that equal jobs and queries share one.
#[derive(Default)]
pub(crate) struct Plans(Mutex<HashMap<String, Weak<Plan>>>);

impl Plans {
    pub fn get(&self, name: &str) -> Option<Arc<Plan>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(name)?.upgrade()
    }

    pub fn share(&self, name: &str, plan: Plan) -> Arc<Plan> {
        let plan = Arc::new(plan);
        let mut plans = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if plans.len() == plans.capacity() {
            plans.retain(|_, plan| plan.strong_count() > 0);
        }
        plans.insert(name.to_owned(), Arc::downgrade(&plan));
        plan
    }
}

fn part_key(name: &str, part: usize) -> String {
    format!("blobs/{name}/{part:04}")
}

impl Shared {
    /// The blob's name, and the writes that store it, if it isn't there yet.
    pub(crate) async fn prepare_blob(&self, contents: &impl Message) -> Result<(String, Vec<Unit>)> {
        let contents = contents.encode_to_vec();
        let name = self.keys.blob_name(&contents);
        let sealed = Bytes::from(self.keys.seal(&name, contents)?);
        let parts: Vec<Bytes> = sealed.chunks(PART_BYTES).map(|part| sealed.slice_ref(part)).collect();
        if self.store.get(&part_key(&name, parts.len() - 1)).await?.is_some() {
            return Ok((name, Vec::new()));
        }
        let units =
            parts.into_iter().enumerate().map(|(index, part)| vec![(part_key(&name, index), Some(part))]).collect();
        Ok((name, units))
    }

    pub(crate) async fn blob<R: Message + Default>(&self, name: &str) -> Result<R> {
        let mut sealed = Vec::new();
        while let Some(part) = self.store.get(&part_key(name, sealed.len() / PART_BYTES)).await? {
            sealed.extend_from_slice(&part);
            if part.len() < PART_BYTES {
                break;
            }
        }
        decode(name, self.keys.unseal(name, sealed)?.into())
    }

    pub(crate) async fn plan(&self, definition: &str) -> Result<Arc<Plan>> {
        if let Some(plan) = self.plans.get(definition) {
            return Ok(plan);
        }
        let Definition { job_json, .. } = self.blob(definition).await?;
        Ok(self.plans.share(definition, tokio::task::spawn_blocking(move || Plan::from_json(&job_json)).await??))
    }
}
