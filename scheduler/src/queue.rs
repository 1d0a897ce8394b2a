//! Waiting work, queued by shape, so that a decision costs by shapes and not by jobs or points.

use crate::Scheduler;
use crate::fit::Need;
use crate::job::Job;
use crate::positions::{Class, Positions};
use crate::types::*;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// A lane's place in line, held by its first point that can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    rank: Reverse<i32>,
    priority: Reverse<i32>,
    pub point: PointId,
    pub lane: usize,
    /// The longest that the point can take, if it has a timeout.
    pub lasts: Option<Duration>,
}

impl Ticket {
    fn class(self) -> Class {
        (self.rank, self.priority)
    }

    /// For another point of the same lane.
    pub fn for_point(self, job: &Job, point: u32) -> Ticket {
        Ticket { point: PointId { point, ..self.point }, lasts: job.longest_run(point, false), ..self }
    }

    /// Its place among the next tickets of all users. A user's own priorities count for nothing here.
    pub fn among_users(self, share: u64) -> (Reverse<i32>, u64, PointId) {
        (self.rank, share, self.point)
    }
}

/// If the first ticket of a shape doesn't fit, only one with a shorter timeout may.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    need: Need,
    user: Owner,
    /// Set where more than the need decides, so that the lane blocks only itself.
    owner: Option<(JobId, usize)>,
    may_need_no_gpu: bool,
}

#[derive(Default)]
pub(crate) struct Line {
    pub tickets: BTreeSet<Ticket>,
    /// Those with a timeout.
    pub shortest_first: BTreeSet<(Duration, Ticket)>,
}

#[derive(Default)]
pub(crate) struct Queues {
    shapes: BTreeMap<Arc<Shape>, Line>,
    /// For each user, the first ticket of each shape.
    fronts: BTreeMap<Owner, BTreeSet<Ticket>>,
    /// Shapes that may start something without a GPU.
    pub shapes_without_gpus: usize,
    positions: Positions,
}

impl Queues {
    /// The line of a lane that is queued.
    pub fn line_of(&self, job: &Job, lane: usize) -> Option<&Line> {
        self.shapes.get(&job.lanes[lane].queued.as_ref()?.0)
    }

    pub fn users(&self) -> impl Iterator<Item = &Owner> {
        self.fronts.keys()
    }

    pub fn next_after(&self, user: &Owner, last: Option<Ticket>) -> Option<Ticket> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.fronts.get(user)?.range((last.map_or(Unbounded, Excluded), Unbounded)).next().copied()
    }

    /// Gives the shape that all its tickets share.
    fn change(&mut self, shape: Arc<Shape>, ticket: Ticket, is_added: bool) -> Arc<Shape> {
        let entry = self.shapes.entry(shape);
        let shape = entry.key().clone();
        let (line, fronts) = (entry.or_default(), self.fronts.entry(shape.user.clone()).or_default());
        let (timed, needs_no_gpu) = (ticket.lasts.map(|lasts| (lasts, ticket)), usize::from(shape.may_need_no_gpu));
        match line.tickets.first() {
            Some(front) => _ = fronts.remove(front),
            None => self.shapes_without_gpus += needs_no_gpu,
        }
        if is_added {
            line.tickets.insert(ticket);
            line.shortest_first.extend(timed);
        } else {
            line.tickets.remove(&ticket);
            timed.map(|timed| line.shortest_first.remove(&timed));
        }
        match line.tickets.first() {
            Some(front) => _ = fronts.insert(*front),
            None => {
                (_, self.shapes_without_gpus) = (self.shapes.remove(&shape), self.shapes_without_gpus - needs_no_gpu)
            }
        }
        if fronts.is_empty() {
            self.fronts.remove(&shape.user);
        }
        shape
    }

    fn set(&mut self, job: &mut Job, lane: usize, front: Option<u32>) {
        if let Some((shape, ticket)) = job.lanes[lane].queued.take() {
            job.queued_lanes -= 1;
            if job.queued_lanes == 0 {
                self.positions.set(&shape.user, ticket.class(), job.id, false);
            }
            self.change(shape, ticket, false);
        }
        let Some(point) = front else { return };
        let spec = &job.plan.spec;
        let is_particular = spec.server.is_some()
            || spec.has_warmup()
            || job.suspects.shunned().next().is_some()
            || (spec.pin && job.pin.is_none())
            || (job.lanes.len() > 1 && job.model.is_none())
            || job.is_retry(point)
            || job.retry_state.get(&point).is_some_and(|retry_state| !retry_state.refused_by.is_empty());
        let (need, JobSettings { owner, rank, priority, .. }) = (job.need(job.request_of(point)), &job.settings);
        let may_need_no_gpu = job.warmup.iter().chain([&need.request]).any(|request| request.gpus == 0);
        let shape =
            Shape { need, user: owner.clone(), owner: is_particular.then_some((job.id, lane)), may_need_no_gpu };
        let (id, lasts) = (PointId { job: job.id, point }, job.longest_run(point, false));
        let ticket = Ticket { rank: Reverse(*rank), priority: Reverse(*priority), point: id, lane, lasts };
        self.positions.set(owner, ticket.class(), job.id, true);
        job.queued_lanes += 1;
        job.lanes[lane].queued = Some((self.change(Arc::new(shape), ticket, true), ticket));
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
        let mut lanes: Vec<usize> = if whole { (0..job.lanes.len()).collect() } else { changed.into_iter().collect() };
        let mut is_another_round = false;
        for lane in &lanes {
            is_another_round |= job.update_round(*lane);
        }
        if is_another_round {
            lanes = (0..job.lanes.len()).collect();
        }
        let mut front = |lane: &usize| if is_open { job.foremost(*lane, 1).first().copied() } else { None };
        let fronts: Vec<Option<u32>> = lanes.iter().map(&mut front).collect();
        let only = fronts.iter().flatten().min().copied().filter(|_| job.is_serial());
        for (lane, front) in lanes.into_iter().zip(fronts) {
            self.queues.set(job, lane, front.filter(|point| only.is_none_or(|only| only == *point)));
        }
    }

    /// From 1, among the jobs that wait for room.
    pub fn queue_position(&self, id: JobId) -> Option<u32> {
        let job = self.jobs.get(&id)?;
        let (ticket, user) = (job.lanes.iter().find_map(|lane| lane.queued.as_ref())?.1, &job.settings.owner);
        let ahead = self.queues.positions.count_ahead(id, |other, class| match other == user {
            true => class.cmp(&ticket.class()),
            false => (class.0, self.share(other)).cmp(&(ticket.rank, self.share(user))),
        });
        Some(ahead + 1)
    }

    pub(crate) fn requeue_all(&mut self, id: JobId) {
        // Its priority may have changed, and its position is kept under the old one until its last lane has left.
        if let Some(job) = self.jobs.get_mut(&id) {
            (0..job.lanes.len()).for_each(|lane| self.queues.set(job, lane, None));
        }
        self.requeue(id, 0..self.jobs.get(&id).map_or(0, |job| job.lanes.len()));
    }

    pub(crate) fn touch(&mut self, id: JobId) {
        self.requeue(id, None);
    }
}
