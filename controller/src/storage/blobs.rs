//! Job definitions and environments: encrypted, and stored once under a keyed hash.

use crate::storage::Storage;
use crate::storage::kv::{MAX_VALUE_BYTES, Unit};
use crate::storage::records::{BLOBS, decode};
use anyhow::Result;
use berth_proto::store::v1::Definition;
use berth_proto::stored::Record;
use berth_spec::{Plan, Request};
use bytes::Bytes;
use std::collections::BTreeSet;
use std::sync::Arc;

const PART_BYTES: usize = MAX_VALUE_BYTES / 2;
const SMALL_BYTES: usize = 4 << 10;
const LARGE_BYTES: usize = 32 << 10;

/// The blob that a key or an object is a part of.
pub(crate) fn blob_of(part: &str) -> Option<&str> {
    let (name, number) = part.strip_prefix(BLOBS)?.split_once('/')?;
    (name.len() == 40 && number.parse::<u32>().is_ok()).then_some(name)
}

/// A blob that was read, and makes no sense. Reading it again won't help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unreadable(String);

fn unreadable(error: impl std::fmt::Display) -> anyhow::Error {
    Unreadable(error.to_string()).into()
}

fn part_key(name: &str, part: usize) -> String {
    format!("{BLOBS}{name}/{part:04}")
}

impl Storage {
    /// The blob's name, and the writes that store it, if it isn't there yet.
    pub(crate) async fn prepare_blob(&self, generation: u64, contents: &impl Record) -> Result<(String, Vec<Unit>)> {
        let contents = contents.to_bytes();
        let name = self.keys.blob_name(generation, &contents);
        let sealed = Bytes::from(self.keys.seal(&name, contents)?);
        let parts: Vec<Bytes> = sealed.chunks(PART_BYTES).map(|part| sealed.slice_ref(part)).collect();
        // One that has moved out is stored again, which spares a submit the wait for the object store.
        if self.db.store.get(&part_key(&name, parts.len() - 1)).await?.is_some() {
            return Ok((name, Vec::new()));
        }
        if self.db.moves && sealed.len() > LARGE_BYTES {
            self.large_blobs.lock().push(name.clone());
        }
        let units =
            parts.into_iter().enumerate().map(|(index, part)| vec![(part_key(&name, index), Some(part))]).collect();
        Ok((name, units))
    }

    pub(crate) async fn blob<R: Record>(&self, name: &str) -> Result<R> {
        let mut sealed = Vec::new();
        while let Some(part) = self.db.get(&part_key(name, sealed.len() / PART_BYTES)).await? {
            sealed.extend_from_slice(&part);
            if part.len() < PART_BYTES {
                break;
            }
        }
        self.keys.unseal(name, sealed).and_then(|opened| decode(name, opened.into())).map_err(unreadable)
    }

    /// As [`Storage::plan`] for each, with one call to the store for all that are small.
    pub(crate) async fn plans(&self, definitions: Vec<String>) -> Result<Vec<Result<Arc<Plan>>>> {
        let known: Vec<_> = definitions.iter().map(|name| self.plans.get(name)).collect();
        let missing = definitions.iter().zip(&known).filter(|(_, known)| known.is_none()).map(|(name, _)| name.clone());
        let missing = BTreeSet::from_iter(missing);
        let found = self.db.store.get_many(&Vec::from_iter(missing.iter().map(|name| part_key(name, 0)))).await?;
        let keys = self.keys.clone();
        let parse = move |(name, sealed): (String, Option<Bytes>)| {
            let sealed = sealed.filter(|sealed| sealed.len() < PART_BYTES)?;
            let Definition { job_json, .. } = decode(&name, keys.unseal(&name, sealed.into()).ok()?.into()).ok()?;
            Some((name, Plan::from_json(&job_json).ok()?))
        };
        let parsed = self.compute(move || Vec::from_iter(missing.into_iter().zip(found).filter_map(parse))).await?;
        let _held = Vec::from_iter(parsed.into_iter().map(|(name, plan)| self.share_plan(name, plan)));
        let mut plans = Vec::new();
        for name in &definitions {
            plans.push(self.plan(name).await);
        }
        Ok(plans)
    }

    /// Single jobs mostly ask for the same, and a hundred thousand of them may wait.
    pub(crate) fn share_plan(&self, definition: String, mut plan: Plan) -> Arc<Plan> {
        if let Some(request) = plan.only_request_mut() {
            *request = self.requests.share(Request::clone(request), || request.clone());
        }
        self.plans.share(definition, || Arc::new(plan))
    }

    pub(crate) fn take_large_blobs(&self) -> Vec<String> {
        std::mem::take(&mut self.large_blobs.lock())
    }

    /// A live job's definition stays in the store, from which a new leader reads many at once.
    pub(crate) fn keeps_in_the_store(&self, part: &str, sealed: &Bytes) -> bool {
        sealed.len() < SMALL_BYTES
            && part.strip_suffix("/0000").is_some_and(|name| self.plans.get(&name.to_owned()).is_some())
    }

    pub(crate) async fn plan(&self, definition: &str) -> Result<Arc<Plan>> {
        let name = definition.to_owned();
        if let Some(plan) = self.plans.get(&name) {
            return Ok(plan);
        }
        let Definition { job_json, .. } = self.blob(definition).await?;
        let plan = self.compute(move || Plan::from_json(&job_json)).await?.map_err(unreadable)?;
        Ok(self.share_plan(name, plan))
    }
}
