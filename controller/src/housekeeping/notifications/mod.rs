//! Sends notifications. Each destination has a courier, which reads the log of events at its own pace.
//!
//! A courier notes how far it has come only after a message has gone, so each is sent at least once.

mod message;
mod sending;

use super::Housekeeping;
use crate::leader::{Command, Inbox};
use crate::storage::Storage;
use crate::storage::records::{self, EVENTS, Pages};
use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use berth_host::unix_time_ms;
use berth_model::Event;
use berth_proto::store::v1::{DestinationRecord, DestinationSecrets};
use berth_proto::v1;
use message::Message;
use parking_lot::Mutex;
use sending::Sender;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

const LOOK_AGAIN: Duration = Duration::from_secs(1);
const RETRY: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(300);
const GIVE_UP_AFTER_MS: u64 = 3 * 24 * 3_600_000;
/// Without a message, the place is noted after this many records, so that a new leader has few to read again.
const NOTE_EVERY: u64 = 10_000;

/// How each destination has fared, by the name of its secrets, which is new whenever it is replaced.
#[derive(Default)]
pub(crate) struct Deliveries(Mutex<BTreeMap<String, v1::Destination>>);

impl Deliveries {
    pub fn describe(&self, name: &str, record: &DestinationRecord) -> v1::Destination {
        let kind = v1::destination::Kind::from_str_name(record.kind().as_str_name()).unwrap_or_default();
        let known = self.0.lock().get(&record.secrets_name).cloned().unwrap_or_default();
        v1::Destination { name: name.to_owned(), kind: kind.into(), gets_faults: record.gets_faults, ..known }
    }
}

struct Courier {
    name: Arc<str>,
    record: DestinationRecord,
    housekeeping: Arc<Housekeeping>,
    storage: Arc<Storage>,
    leader: Inbox,
    /// The number of the first events that are yet to be committed.
    end: watch::Receiver<u64>,
}

pub(super) async fn deliver_forever(
    housekeeping: Arc<Housekeeping>,
    storage: Arc<Storage>,
    leader: Inbox,
) -> Result<()> {
    let mut tasks = JoinSet::new();
    let mut couriers = BTreeMap::<String, AbortHandle>::new();
    let end = watch::Sender::new(0);
    loop {
        let (records, number) = leader.inspect(|it| (it.destinations().all().clone(), it.next_events())).await?;
        end.send_if_modified(|end| std::mem::replace(end, number) != number);
        let mut earlier = std::mem::take(&mut couriers);
        for (name, record) in records {
            let key = record.secrets_name.clone();
            let task = earlier.remove(&key).unwrap_or_else(|| {
                let (housekeeping, storage, leader) = (housekeeping.clone(), storage.clone(), leader.clone());
                tasks.spawn(Courier { name, record, housekeeping, storage, leader, end: end.subscribe() }.run())
            });
            couriers.insert(key, task);
        }
        earlier.values().for_each(AbortHandle::abort);
        while tasks.try_join_next().is_some() {}
        sleep(LOOK_AGAIN).await;
    }
}

impl Courier {
    fn note(&self, change: impl FnOnce(&mut v1::Destination)) {
        change(self.housekeeping.deliveries.0.lock().entry(self.record.secrets_name.clone()).or_default());
    }

    async fn run(mut self) {
        loop {
            let Err(error) = self.follow_events().await;
            self.note(|status| status.problem = format!("the controller can't make its messages: {error}"));
            sleep(10 * LOOK_AGAIN).await;
        }
    }

    async fn follow_events(&mut self) -> Result<std::convert::Infallible> {
        let storage = self.storage.clone();
        let secrets = storage.keys.unseal(&self.record.secrets_name, self.record.secrets.to_vec())?;
        let secrets: DestinationSecrets = records::decode(&self.name, secrets.into())?;
        let sender = Sender::new(self.record.kind(), secrets)?;
        let mut noted = self.record.next_events;
        loop {
            let next = self.record.next_events;
            let end = *self.end.wait_for(|end| *end > next).await?;
            let page = Pages::new(&storage.db, EVENTS, next).next::<Vec<Event>>().await?.unwrap_or_default();
            self.record.next_events = if page.is_empty() { end } else { next };
            for (number, events) in page {
                let messages = message::compose(&storage, &self.name, self.record.gets_faults, &events).await?;
                for (position, message) in messages.iter().enumerate() {
                    let id = format!("msg_{}_{number}_{position}", message.time_ms);
                    self.deliver(&sender, &id, message).await;
                }
                self.record.next_events = number + 1;
                if !messages.is_empty() || number >= noted + NOTE_EVERY {
                    noted = number + 1;
                    self.leader.send(Command::NoteDelivered(self.name.clone(), noted)).await?;
                }
            }
        }
    }

    /// Later messages wait behind this one, so that they come in order.
    async fn deliver(&self, sender: &Sender, id: &str, message: &Message) {
        let pauses = ExponentialBuilder::new().with_min_delay(RETRY.start).with_max_delay(RETRY.end);
        for pause in pauses.without_max_times().build() {
            let Err(failure) = sender.send(id, message).await else {
                return self.note(|status| (status.last_sent_at_ms, status.problem) = (unix_time_ms(), String::new()));
            };
            let gives_up = failure.is_final || unix_time_ms() > message.time_ms + GIVE_UP_AFTER_MS;
            let sequel = if gives_up { "that message was dropped" } else { "it is tried again" };
            self.note(|status| status.problem = format!("{}; {sequel}", failure.cause));
            if gives_up {
                return tracing::warn!("destination {}: {}; {sequel}", self.name, failure.cause);
            }
            sleep(pause.max(failure.retry_after.min(RETRY.end))).await;
        }
    }
}
