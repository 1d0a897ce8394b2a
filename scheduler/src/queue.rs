//! Waiting work, queued by shape, so that a decision costs by shapes and not by jobs or points.

use crate::Scheduler;
use crate::fit::Need;
use crate::job::Job;
use crate::types::*;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// A lane's place in line, held by its first point that can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    rank: Reverse<i32>,
    priority: Reverse<i32>,
    pub point: PointId,
    pub lane: usize,
}

impl Ticket {
    /// Its place among the next tickets of all users. A user's own priorities count for nothing here.
    pub fn among_users(self, share: u64) -> (Reverse<i32>, u64, PointId) {
        (self.rank, share, self.point)
    }
}

/// If the first ticket of a shape doesn't fit, none does.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    need: Need,
    user: Owner,
    /// Set where more than the need decides, so that the lane blocks only itself.
    owner: Option<(JobId, usize)>,
}

#[derive(Default)]
pub(crate) struct Queues {
    shapes: BTreeMap<Arc<Shape>, BTreeSet<Ticket>>,
    /// For each user, the first ticket of each shape.
    fronts: BTreeMap<Owner, BTreeSet<Ticket>>,
}

impl Queues {
    pub fn users(&self) -> impl Iterator<Item = &Owner> {
        self.fronts.keys()
    }

    pub fn next_after(&self, user: &Owner, last: Option<Ticket>) -> Option<Ticket> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.fronts.get(user)?.range((last.map_or(Unbounded, Excluded), Unbounded)).next().copied()
    }

    fn change(&mut self, shape: &Arc<Shape>, change: impl FnOnce(&mut BTreeSet<Ticket>) -> bool) {
        let (tickets, fronts) =
            (self.shapes.entry(shape.clone()).or_default(), self.fronts.entry(shape.user.clone()).or_default());
        tickets.first().map(|front| fronts.remove(front));
        change(tickets);
        match tickets.first() {
            Some(front) => _ = fronts.insert(*front),
            None => _ = self.shapes.remove(shape),
        }
        if fronts.is_empty() {
            self.fronts.remove(&shape.user);
        }
    }

    fn set(&mut self, job: &mut Job, lane: usize, front: Option<u32>) {
        if let Some((shape, ticket)) = job.lanes[lane].queued.take() {
            self.change(&shape, |tickets| tickets.remove(&ticket));
        }
        let Some(point) = front else { return };
        let spec = &job.plan.spec;
        let is_particular = spec.server.is_some()
            || spec.has_warmup()
            || job.suspects.shunned().next().is_some()
            || (spec.pin && job.pin.is_none())
            || (job.lanes.len() > 1 && job.model.is_none())
            || job.setbacks.get(&point).is_some_and(|setbacks| !setbacks.refused_by.is_empty());
        let (need, Settings { owner, rank, priority, .. }) = (job.point_need(point, false), &job.settings);
        let shape = Arc::new(Shape { need, user: owner.clone(), owner: is_particular.then_some((job.id, lane)) });
        let ticket =
            Ticket { rank: Reverse(*rank), priority: Reverse(*priority), point: PointId { job: job.id, point }, lane };
        self.change(&shape, |tickets| tickets.insert(ticket));
        job.lanes[lane].queued = Some((shape, ticket));
    }
}

impl Scheduler {
    /// Brings tickets up to date: those of `changed` lanes, or of all if the job as a whole has changed.
    pub(crate) fn requeue(&mut self, id: JobId, changed: impl IntoIterator<Item = usize>) {
        self.changed_jobs.insert(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let has_room = !job.is_full() || job.allocations.iter().any(|id| self.idle.contains(id));
        let is_open = job.waits_for.is_empty() && job.halt.is_none() && !job.settings.is_held && has_room;
        let whole = std::mem::replace(&mut job.was_open, is_open) != is_open || (is_open && job.is_serial());
        let lanes: Vec<usize> = if whole { (0..job.lanes.len()).collect() } else { changed.into_iter().collect() };
        let fronts: Vec<Option<u32>> = lanes.iter().map(|lane| is_open.then(|| job.front(*lane)).flatten()).collect();
        let only = fronts.iter().flatten().min().copied().filter(|_| job.is_serial());
        for (lane, front) in lanes.into_iter().zip(fronts) {
            self.queues.set(job, lane, front.filter(|point| only.is_none_or(|only| only == *point)));
        }
    }

    /// From 1, among the jobs that wait for room.
    pub fn queue_position(&self, id: JobId) -> Option<u32> {
        let first = |job: &Job| job.lanes.iter().filter_map(|lane| Some(lane.queued.as_ref()?.1)).min();
        let own = self.jobs.get(&id)?;
        let (ticket, user) = (first(own)?, &own.settings.owner);
        let place = ticket.among_users(self.share(user));
        let is_ahead = |job: &&Job| match first(job) {
            Some(other) if job.settings.owner == *user => other < ticket,
            other => other.is_some_and(|other| other.among_users(self.share(&job.settings.owner)) < place),
        };
        Some(self.jobs.values().filter(is_ahead).count() as u32 + 1)
    }

    pub(crate) fn requeue_all(&mut self, id: JobId) {
        self.requeue(id, 0..self.jobs.get(&id).map_or(0, |job| job.lanes.len()));
    }

    pub(crate) fn touch(&mut self, id: JobId) {
        self.requeue(id, None);
    }
}
