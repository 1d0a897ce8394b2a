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
    priority: Reverse<i32>,
    pub point: PointId,
    pub lane: usize,
}

/// If the first ticket of a shape doesn't fit, none does.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    need: Need,
    /// Set where more than the need decides, so that the lane blocks only itself.
    owner: Option<(JobId, usize)>,
}

#[derive(Default)]
pub(crate) struct Queues {
    shapes: BTreeMap<Arc<Shape>, BTreeSet<Ticket>>,
    /// The first ticket of each shape.
    fronts: BTreeSet<Ticket>,
}

impl Queues {
    pub fn next_after(&self, last: Option<Ticket>) -> Option<Ticket> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.fronts.range((last.map_or(Unbounded, Excluded), Unbounded)).next().copied()
    }

    fn change(&mut self, shape: &Arc<Shape>, change: impl FnOnce(&mut BTreeSet<Ticket>) -> bool) {
        let tickets = self.shapes.entry(shape.clone()).or_default();
        tickets.first().map(|front| self.fronts.remove(front));
        change(tickets);
        match tickets.first() {
            Some(front) => _ = self.fronts.insert(*front),
            None => _ = self.shapes.remove(shape),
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
        let need = job.need(job.lanes[lane].request.clone());
        let shape = Arc::new(Shape { need, owner: is_particular.then_some((job.id, lane)) });
        let ticket = Ticket { priority: Reverse(spec.priority), point: PointId { job: job.id, point }, lane };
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
        let is_open = job.waits_for.is_empty() && job.halt.is_none() && has_room;
        let whole = std::mem::replace(&mut job.was_open, is_open) != is_open || (is_open && job.is_serial());
        let lanes: Vec<usize> = if whole { (0..job.lanes.len()).collect() } else { changed.into_iter().collect() };
        let fronts: Vec<Option<u32>> = lanes.iter().map(|lane| is_open.then(|| job.front(*lane)).flatten()).collect();
        let only = fronts.iter().flatten().min().copied().filter(|_| job.is_serial());
        for (lane, front) in lanes.into_iter().zip(fronts) {
            self.queues.set(job, lane, front.filter(|point| only.is_none_or(|only| only == *point)));
        }
    }

    pub(crate) fn requeue_all(&mut self, id: JobId) {
        self.requeue(id, 0..self.jobs.get(&id).map_or(0, |job| job.lanes.len()));
    }

    pub(crate) fn touch(&mut self, id: JobId) {
        self.requeue(id, None);
    }
}
