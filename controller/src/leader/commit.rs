//! Changes to the store, each with the events that tell of it.

use crate::storage::kv::{Unit, Write};
use crate::storage::records::{EVENTS, padded, put};
use berth_model::Event;

/// Changes that are joined take no more than this together, which leaves room in a transaction.
const JOINED_BYTES: usize = 256 << 10;

/// Its writes and its events land together or not at all.
#[derive(Default)]
pub struct Change {
    pub writes: Unit,
    pub events: Vec<Event>,
}

impl From<Unit> for Change {
    fn from(writes: Unit) -> Change {
        Change { writes, events: Vec::new() }
    }
}

impl Change {
    pub fn new(write: Write, events: Vec<Event>) -> Change {
        Change { writes: vec![write], events }
    }

    fn bytes(&self) -> usize {
        self.writes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, |value| value.len())).sum()
    }
}

/// Gives how many numbers [`into_units`] may use for records of events.
pub fn numbers_needed(changes: &[Change]) -> u64 {
    changes.iter().filter(|change| !change.events.is_empty()).count() as u64
}

/// Keeps the order. Neighbours are joined, up to `most_writes`, so that one record holds the events of many.
pub fn into_units(changes: Vec<Change>, mut number: u64, most_writes: usize) -> Vec<Unit> {
    let mut units = Vec::new();
    let mut changes = changes.into_iter().peekable();
    while let Some(mut joined) = changes.next() {
        if !joined.events.is_empty() {
            let mut bytes = joined.bytes();
            while let Some(mut next) = changes.next_if(|next| {
                joined.writes.len() + next.writes.len() <= most_writes && bytes + next.bytes() <= JOINED_BYTES
            }) {
                bytes += next.bytes();
                joined.writes.append(&mut next.writes);
                joined.events.append(&mut next.events);
            }
            joined.writes.push(put(format!("{EVENTS}{}", padded(number)), &joined.events));
            number += 1;
        }
        units.push(joined.writes);
    }
    units
}

#[test]
fn an_event_lands_with_its_change_and_neighbours_share_a_record() {
    use berth_model::{Action, Actor, JobId};
    let change = |job: u64| {
        let event = Event { time_ms: 0, actor: Actor::Controller, action: Action::Removed(JobId(job)) };
        Change::new((job.to_string(), None), if job % 2 == 1 { vec![event] } else { Vec::new() })
    };
    let units = into_units((0..6).map(change).collect(), 7, 3);
    let keys =
        Vec::from_iter(units.iter().map(|unit| berth_model::text::joined(unit.iter().map(|write| &write.0), " ")));
    assert_eq!(keys, ["0", "1 2 3 events/000000000007", "4", "5 events/000000000008"]);
}
