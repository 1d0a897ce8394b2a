//! The answers to requests that change something, kept under their keys for when they come again.

use super::commit::Change;
use crate::storage::cold::Database;
use crate::storage::kv::Write;
use crate::storage::records::{self, put, request_key};
use anyhow::Result;
use berth_proto::store::v1::RequestRecord;
use std::collections::BTreeMap;

/// It holds the answers that aren't committed yet.
#[derive(Default)]
pub struct Requests {
    answers: BTreeMap<String, RequestRecord>,
    /// Their writes go with those of their jobs.
    submits: BTreeMap<String, RequestRecord>,
}

impl Requests {
    pub async fn earlier_answer(&self, db: &Database, key: &str) -> Result<Option<RequestRecord>> {
        match self.submits.get(key).or(self.answers.get(key)) {
            Some(answer) => Ok(Some(*answer)),
            None => records::get(db, &request_key(key)).await,
        }
    }

    pub fn note(&mut self, key: String, answer: RequestRecord) {
        self.answers.insert(key, answer);
    }

    /// Gives the write, which must land together with the job.
    pub fn note_submit(&mut self, key: String, answer: RequestRecord) -> Write {
        let write = put(request_key(&key), &answer);
        self.submits.insert(key, answer);
        write
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        self.submits.clear();
        let answers = std::mem::take(&mut self.answers);
        answers.iter().map(|(key, answer)| vec![put(request_key(key), answer)].into()).collect()
    }
}
