//! A stretch of the log of events.

use super::jobs::{read_place, store_place};
use super::{Damaged, Record, read_owner, read_state, store_owner, store_state};
use crate::store::v1::event::message_due::News as StoredNews;
use crate::store::v1::{self as store, event};
use berth_model::{Action, Actor, AttemptId, Event, JobId, News, Owner, PointId, State, Target, Usage};
use bytes::Bytes;
use prost::Message;

fn store_action(action: &Action) -> event::Action {
    use event::Action as Stored;
    let target = |target: &Target| store::Target { job: target.job.0, point: target.point };
    let of = |point: &PointId, attempt: &AttemptId| event::Attempt {
        job: point.job.0,
        point: point.point,
        id: attempt.0,
        ..Default::default()
    };
    let end = |job: &JobId, state: &State| event::JobEnd { job: job.0, state: store_state(*state) };
    match action {
        Action::Submitted(job) => Stored::Submitted(job.0),
        Action::Updated(job) => Stored::Updated(job.0),
        Action::Cancelled(which) => Stored::Cancelled(target(which)),
        Action::Retried(which) => Stored::Retried(target(which)),
        Action::Removed(job) => Stored::Removed(job.0),
        Action::AttemptBegan(point, attempt) => Stored::AttemptBegan(of(point, attempt)),
        Action::AttemptEnded { point, attempt, state, usage } => Stored::AttemptEnded(event::Attempt {
            state: store_state(*state),
            owner: store_owner(&usage.owner),
            gpu_seconds: usage.gpu_seconds,
            energy_j: usage.energy_j,
            started_at_ms: usage.period_ms.start,
            finished_at_ms: usage.period_ms.end,
            ..of(point, attempt)
        }),
        Action::JobEnded(job, state) => Stored::JobEnded(end(job, state)),
        Action::UserAdded(name) => Stored::UserAdded(name.to_string()),
        Action::UserUpdated(name) => Stored::UserUpdated(name.to_string()),
        Action::UserRemoved(name) => Stored::UserRemoved(name.to_string()),
        Action::TokenRotated(whose) => Stored::TokenRotated(person(whose)),
        Action::JoinTokenRotated => Stored::JoinTokenRotated(true),
        Action::NodeJoined(node) => Stored::NodeJoined(node.to_string()),
        Action::NodeRemoved(node) => Stored::NodeRemoved(node.to_string()),
        Action::Drained(place) => Stored::Drained(store_place(place)),
        Action::Undrained(place) => Stored::Undrained(store_place(place)),
        Action::PolicyChanged => Stored::PolicyChanged(true),
        Action::DestinationAdded(name) => Stored::DestinationAdded(name.to_string()),
        Action::DestinationRemoved(name) => Stored::DestinationRemoved(name.to_string()),
        Action::IdleWarned(job) => Stored::IdleWarned(job.0),
        Action::Faulted(place, why) => {
            Stored::Faulted(event::Fault { place: Some(store_place(place)), why: why.clone() })
        }
        Action::Recovered(place) => Stored::Recovered(store_place(place)),
        Action::MessageDue { to, news } => Stored::MessageDue(event::MessageDue {
            to: to.to_string(),
            news: match news {
                News::JobEnded(job, state) => Some(StoredNews::JobEnded(end(job, state))),
                News::JobIdles(job) => Some(StoredNews::JobIdles(job.0)),
                News::Test => None,
            },
        }),
    }
}

fn read_action(action: event::Action) -> Action {
    use event::Action as Stored;
    let target = |target: store::Target| Target { job: JobId(target.job), point: target.point };
    match action {
        Stored::Submitted(job) => Action::Submitted(JobId(job)),
        Stored::Updated(job) => Action::Updated(JobId(job)),
        Stored::Cancelled(which) => Action::Cancelled(target(which)),
        Stored::Retried(which) => Action::Retried(target(which)),
        Stored::Removed(job) => Action::Removed(JobId(job)),
        Stored::AttemptBegan(it) => Action::AttemptBegan(JobId(it.job).point(it.point), AttemptId(it.id)),
        Stored::AttemptEnded(it) => Action::AttemptEnded {
            point: JobId(it.job).point(it.point),
            attempt: AttemptId(it.id),
            state: read_state(it.state),
            usage: Usage {
                owner: read_owner(it.owner),
                gpu_seconds: it.gpu_seconds,
                energy_j: it.energy_j,
                period_ms: it.started_at_ms..it.finished_at_ms,
            },
        },
        Stored::JobEnded(end) => Action::JobEnded(JobId(end.job), read_state(end.state)),
        Stored::UserAdded(name) => Action::UserAdded(name.into()),
        Stored::UserUpdated(name) => Action::UserUpdated(name.into()),
        Stored::UserRemoved(name) => Action::UserRemoved(name.into()),
        Stored::TokenRotated(whose) => Action::TokenRotated(read_owner(whose.user)),
        Stored::JoinTokenRotated(_) => Action::JoinTokenRotated,
        Stored::NodeJoined(node) => Action::NodeJoined(node.into()),
        Stored::NodeRemoved(node) => Action::NodeRemoved(node.into()),
        Stored::Drained(place) => Action::Drained(read_place(place)),
        Stored::Undrained(place) => Action::Undrained(read_place(place)),
        Stored::PolicyChanged(_) => Action::PolicyChanged,
        Stored::DestinationAdded(name) => Action::DestinationAdded(name.into()),
        Stored::DestinationRemoved(name) => Action::DestinationRemoved(name.into()),
        Stored::IdleWarned(job) => Action::IdleWarned(JobId(job)),
        Stored::Faulted(fault) => Action::Faulted(read_place(fault.place.unwrap_or_default()), fault.why),
        Stored::Recovered(place) => Action::Recovered(read_place(place)),
        Stored::MessageDue(due) => Action::MessageDue {
            to: due.to.into(),
            news: match due.news {
                Some(StoredNews::JobEnded(end)) => News::JobEnded(JobId(end.job), read_state(end.state)),
                Some(StoredNews::JobIdles(job)) => News::JobIdles(JobId(job)),
                None => News::Test,
            },
        },
    }
}

fn person(who: &Owner) -> event::Person {
    event::Person { user: store_owner(who) }
}

impl Record for Vec<Event> {
    fn to_bytes(&self) -> Vec<u8> {
        let stored = |event: &Event| store::Event {
            time_ms: event.time_ms,
            actor: match &event.actor {
                Actor::Controller => None,
                Actor::Person(who) => Some(event::Actor::Person(person(who))),
                Actor::Node(node) => Some(event::Actor::Node(node.to_string())),
            },
            action: Some(store_action(&event.action)),
        };
        store::Events { events: self.iter().map(stored).collect() }.encode_to_vec()
    }

    fn from_bytes(bytes: Bytes) -> Result<Vec<Event>, Damaged> {
        let read = |stored: store::Event| {
            let actor = match stored.actor {
                None => Actor::Controller,
                Some(event::Actor::Person(who)) => Actor::Person(read_owner(who.user)),
                Some(event::Actor::Node(node)) => Actor::Node(node.into()),
            };
            let action = read_action(stored.action.ok_or(Damaged::Lacks("action"))?);
            Ok(Event { time_ms: stored.time_ms, actor, action })
        };
        store::Events::decode(bytes)?.events.into_iter().map(read).collect()
    }
}
