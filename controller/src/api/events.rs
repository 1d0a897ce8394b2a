//! What is read from the log of events: who did what, and what each user has used within a period.

use super::JobReader;
use crate::auth::Role;
use crate::grpc::{Rpc, Sink, store_failed};
use crate::leader::Leader;
use crate::storage::records::{EVENTS, Pages};
use berth_model::{Action, Event, Usage};
use berth_proto::v1::{self, event_page, get_usage_response};
use futures_util::TryStreamExt;
use std::collections::BTreeMap;

/// Times rise with the numbers only as far as the leaders' clocks agree, so a search begins this much earlier.
const CLOCK_MARGIN_MS: u64 = 3_600_000;
/// A record may hold hundreds of events.
const RECORDS_PER_PAGE: usize = 50;

fn show(event: &Event) -> Option<event_page::Event> {
    let (kind, subject) = event.action.in_words()?;
    let detail = event.action.detail().unwrap_or_default().to_owned();
    Some(event_page::Event {
        time_ms: event.time_ms,
        actor: event.actor.to_string(),
        kind: kind.into(),
        subject,
        detail,
    })
}

impl JobReader {
    /// Gives the time of the first event from that number on.
    async fn time_at(&self, number: u64) -> Rpc<Option<u64>> {
        let page = Pages::new(&self.storage.db, EVENTS, number).of(1).next::<Vec<Event>>().await;
        Ok(page.map_err(store_failed)?.and_then(|page| Some(page[0].1.first()?.time_ms)))
    }

    /// Passes the events below the number `end`, a page at a time, beginning a while before `since_ms`.
    async fn read_events(&self, since_ms: u64, end: u64) -> Rpc<impl futures_util::Stream<Item = Rpc<Vec<Event>>>> {
        let mut unsure = 0..end;
        while !unsure.is_empty() {
            let middle = unsure.start.midpoint(unsure.end);
            match self.time_at(middle).await? {
                Some(time_ms) if time_ms + CLOCK_MARGIN_MS < since_ms => unsure.start = middle + 1,
                _ => unsure.end = middle,
            }
        }
        let pages = Pages::new(&self.storage.db, EVENTS, unsure.start).of(RECORDS_PER_PAGE);
        Ok(futures_util::stream::try_unfold(pages, move |mut pages| async move {
            let page = pages.next::<Vec<Event>>().await.map_err(store_failed)?.filter(|page| page[0].0 < end);
            let events =
                |page: Vec<(u64, Vec<Event>)>| page.into_iter().filter(|it| it.0 < end).flat_map(|it| it.1).collect();
            Ok(page.map(|page| (events(page), pages)))
        }))
    }

    pub(super) async fn send_events(self, request: v1::ListEventsRequest, sink: Sink<v1::EventPage>) -> Rpc<()> {
        let period_ms = request.since_ms..request.until_ms.unwrap_or(u64::MAX);
        let end = self.leader.inspect(Leader::next_events).await?;
        let mut pages = std::pin::pin!(self.read_events(period_ms.start, end).await?);
        while let Some(page) = pages.try_next().await? {
            let events = Vec::from_iter(page.iter().filter(|it| period_ms.contains(&it.time_ms)).filter_map(show));
            for events in super::pages::by_size(events) {
                sink.send(v1::EventPage { events }).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn usage(&self, request: v1::GetUsageRequest, role: Role) -> Rpc<v1::GetUsageResponse> {
        let caller = role.owner().to_string();
        let (users, known) = self.leader.inspect(|leader| (leader.list_usage(), leader.users().list())).await?;
        let lacks_account = known.iter().any(|user| user.name == caller && user.unix_account.is_empty());
        let time_ms = berth_host::unix_time_ms();
        let mut response = v1::GetUsageResponse { caller, users, lacks_account, time_ms, records_begin_ms: 0 };
        if request.since_ms.or(request.until_ms).is_none() {
            return Ok(response);
        }

        let period_ms = request.since_ms.unwrap_or(0)..request.until_ms.unwrap_or(u64::MAX);
        let emptied =
            |usage: get_usage_response::Usage| get_usage_response::Usage { gpu_hours: 0.0, energy_j: None, ..usage };
        let mut sums = BTreeMap::from_iter(response.users.into_iter().map(|it| (it.user.clone(), emptied(it))));
        let mut add = |usage: &Usage| {
            if let Some(part) = usage.within(&period_ms) {
                let sum = sums.entry(part.owner.to_string()).or_default();
                sum.user = part.owner.to_string();
                sum.gpu_hours += part.gpu_seconds / 3600.0;
                sum.energy_j = sum.energy_j.into_iter().chain(part.energy_j).reduce(|sum, more| sum + more);
            }
        };
        // The two are of one moment, so that no attempt is counted twice, or not at all.
        let (running, end) = self.leader.inspect(Leader::running_usage).await?;
        running.iter().for_each(&mut add);
        let mut pages = std::pin::pin!(self.read_events(period_ms.start, end).await?);
        while let Some(page) = pages.try_next().await? {
            for event in page {
                if let Action::AttemptEnded { usage, .. } = &event.action {
                    add(usage);
                }
            }
        }
        response.users = sums.into_values().collect();
        response.records_begin_ms = self.time_at(0).await?.unwrap_or(time_ms);
        Ok(response)
    }
}
