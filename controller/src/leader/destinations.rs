//! Where notifications go, and how far each destination has come in the log of events.

use super::commit::Change;
use crate::storage::cold::Database;
use crate::storage::records::{self, DESTINATIONS, put};
use berth_model::Event;
use berth_proto::store::v1::DestinationRecord;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Each reads all events.
pub const MAX_DESTINATIONS: usize = 200;

#[derive(Default)]
pub struct Destinations {
    by_name: BTreeMap<Arc<str>, DestinationRecord>,
    changes: Vec<Change>,
}

impl Destinations {
    pub async fn load(db: &Database) -> anyhow::Result<Destinations> {
        let mut destinations = Destinations::default();
        for (name, value) in db.scan(DESTINATIONS, "", MAX_DESTINATIONS).await? {
            destinations.by_name.insert(name.as_str().into(), records::decode(&name, value)?);
        }
        Ok(destinations)
    }

    pub fn all(&self) -> &BTreeMap<Arc<str>, DestinationRecord> {
        &self.by_name
    }

    pub fn replace(&mut self, name: Arc<str>, record: DestinationRecord, events: Vec<Event>) {
        self.changes.push(Change::new(put(format!("{DESTINATIONS}{name}"), &record), events));
        self.by_name.insert(name, record);
    }

    pub fn remove(&mut self, name: &str, event: Event) {
        self.changes.push(Change::new((format!("{DESTINATIONS}{name}"), None), vec![event]));
        self.by_name.remove(name);
    }

    pub fn note_delivered(&mut self, name: &Arc<str>, next_events: u64) {
        if let Some(record) = self.by_name.get(name).filter(|record| record.next_events < next_events) {
            self.replace(name.clone(), DestinationRecord { next_events, ..record.clone() }, Vec::new());
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}
