//! Waiting work, queued by shape, so that a decision costs by shapes and not by jobs or points.

mod accounts;
mod positions;

pub use accounts::{Accounts, decayed};

use crate::cluster::Need;
use crate::job::Job;
use berth_model::{JobId, Owner, PointId};
use positions::{Class, Positions};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

/// Work of several nodes that has waited this long moves up, since narrower work keeps finding room before it.
const OVERDUE_AFTER: Duration = Duration::from_secs(12 * 3600);

/// A lane's place in line, held by its first point that can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    class: Class,
    pub point: PointId,
    pub lane: usize,
    /// The longest that the point can take, if it has a timeout.
    pub lasts: Option<Duration>,
}

impl Ticket {
    pub fn new(job: &Job, lane: usize, point: u32) -> Ticket {
        let class = Class { rank: Reverse(job.settings().rank), priority: Reverse(job.settings().priority) };
        Ticket { class, point: job.id().point(point), lane, lasts: job.longest_run(point, false) }
    }
}

/// The next ticket of one user.
#[derive(Clone, Copy)]
pub struct Turn {
    pub ticket: Ticket,
    is_wide: bool,
    is_overdue: bool,
}

impl Turn {
    /// Orders it among those of all users. A user's own priorities count for nothing here.
    ///
    /// No wait counts for more than half, so that a heavy user's backlog can't keep out a light user.
    pub fn among_users(self, share: u64) -> impl Ord {
        (self.ticket.class.rank, if self.is_overdue { share / 2 } else { share }, self.ticket.point)
    }
}

/// The last tickets of one user that a pass has found blocked: that of one node, and that of several.
#[derive(Clone, Copy, Default)]
pub struct Passed([Option<Ticket>; 2]);

impl Passed {
    pub fn add(&mut self, turn: Turn) {
        self.0[usize::from(turn.is_wide)] = Some(turn.ticket);
    }
}

/// If the first ticket of a shape doesn't fit, only one with a shorter timeout may.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    need: Need,
    owner: Owner,
    /// Where more than the need decides, the shape is one lane's own, so that the lane blocks only itself.
    lane: Option<(JobId, usize)>,
    may_need_no_gpu: bool,
}

impl Shape {
    fn of(job: &Job, lane: usize, point: u32) -> Shape {
        let spec = &job.plan().spec;
        let is_particular = spec.has_server()
            || spec.has_warmup()
            || job.suspects.has_shunned()
            || job.will_pin()
            || (job.lane_count() > 1 && !job.has_gpu_model())
            || job.is_retry(point)
            || job.was_refused(point);
        let need = job.need_of(point);
        let may_need_no_gpu = need.request.gpus == 0 || job.warmup_request().is_some_and(|warmup| warmup.gpus == 0);
        Shape { need, owner: job.owner().clone(), lane: is_particular.then_some((job.id(), lane)), may_need_no_gpu }
    }
}

#[derive(Default)]
struct Line {
    tickets: BTreeSet<Ticket>,
    /// It holds those with a timeout.
    shortest_first: BTreeSet<(Duration, Ticket)>,
}

struct Entry {
    shape: Arc<Shape>,
    ticket: Ticket,
    since: Duration,
}

#[derive(Default)]
pub struct Queue {
    entries: BTreeMap<(JobId, usize), Entry>,
    lines: BTreeMap<Arc<Shape>, Line>,
    /// For each user, it holds the first ticket of each shape: those of one node, and those of several.
    fronts: BTreeMap<Owner, [BTreeSet<Ticket>; 2]>,
    shapes_without_gpus: usize,
    positions: Positions,
}

impl Queue {
    pub fn owners(&self) -> impl Iterator<Item = &Owner> {
        self.fronts.keys()
    }

    pub fn next_turn(&self, owner: &Owner, passed: Passed, now: Duration) -> Option<Turn> {
        let fronts = self.fronts.get(owner)?;
        let next = |is_wide: bool| {
            let after = passed.0[usize::from(is_wide)].map_or(Unbounded, Excluded);
            let ticket = *fronts[usize::from(is_wide)].range((after, Unbounded)).next()?;
            let is_overdue = is_wide && now >= self.entries[&(ticket.point.job, ticket.lane)].since + OVERDUE_AFTER;
            Some(Turn { ticket, is_wide, is_overdue })
        };
        [false, true].into_iter().filter_map(next).min_by_key(|turn| (turn.ticket.class, !turn.is_overdue, turn.ticket))
    }

    pub fn tickets_of(&self, job: JobId) -> impl Iterator<Item = Ticket> {
        self.entries.range((job, 0)..=(job, usize::MAX)).map(|(_, entry)| entry.ticket)
    }

    pub fn has_lane(&self, job: JobId, lane: usize) -> bool {
        self.entries.contains_key(&(job, lane))
    }

    /// Gives the ticket with the shortest timeout among those of that lane's shape.
    pub fn shortest_beside(&self, job: JobId, lane: usize) -> Option<Ticket> {
        let line = self.lines.get(&self.entries.get(&(job, lane))?.shape)?;
        line.shortest_first.first().map(|(_, ticket)| *ticket)
    }

    pub fn has_work_without_gpus(&self) -> bool {
        self.shapes_without_gpus > 0
    }

    /// Counts from 1, among the jobs that wait for room. `share` is what each user has had lately.
    pub fn position(&self, job: &Job, share: impl Fn(&Owner) -> u64) -> Option<u32> {
        let own = self.tickets_of(job.id()).next()?.class;
        let ahead = self.positions.count_ahead(job.id(), |other, class| {
            if other == job.owner() {
                class.cmp(&own)
            } else {
                (class.rank, share(other)).cmp(&(own.rank, share(job.owner())))
            }
        });
        Some(ahead + 1)
    }

    /// Has the lane stand in line with that point, or not at all.
    pub fn set(&mut self, job: &Job, lane: usize, front: Option<u32>, now: Duration) {
        let earlier = self.entries.get(&(job.id(), lane)).filter(|entry| Some(entry.ticket.point.point) == front);
        let since = earlier.map_or(now, |entry| entry.since);
        self.remove(job.id(), lane);
        if let Some(point) = front {
            self.insert(Shape::of(job, lane, point), Ticket::new(job, lane, point), since);
        }
    }

    fn insert(&mut self, shape: Shape, ticket: Ticket, since: Duration) {
        self.positions.set(&shape.owner, ticket.class, ticket.point.job, true);
        let shape = self.change_line(Arc::new(shape), |line| {
            line.tickets.insert(ticket);
            line.shortest_first.extend(ticket.lasts.map(|lasts| (lasts, ticket)));
        });
        self.entries.insert((ticket.point.job, ticket.lane), Entry { shape, ticket, since });
    }

    fn remove(&mut self, job: JobId, lane: usize) {
        let Some(Entry { shape, ticket, .. }) = self.entries.remove(&(job, lane)) else { return };
        if self.tickets_of(job).next().is_none() {
            self.positions.set(&shape.owner, ticket.class, job, false);
        }
        self.change_line(shape, |line| {
            line.tickets.remove(&ticket);
            if let Some(lasts) = ticket.lasts {
                line.shortest_first.remove(&(lasts, ticket));
            }
        });
    }

    /// Gives the one copy of the shape that all its tickets share.
    fn change_line(&mut self, shape: Arc<Shape>, change: impl FnOnce(&mut Line)) -> Arc<Shape> {
        let entry = self.lines.entry(shape);
        let shape = entry.key().clone();
        let line = entry.or_default();
        let both = self.fronts.entry(shape.owner.clone()).or_default();
        let fronts = &mut both[usize::from(shape.need.request.is_wide())];
        if let Some(front) = line.tickets.first() {
            fronts.remove(front);
            self.shapes_without_gpus -= usize::from(shape.may_need_no_gpu);
        }
        change(line);
        if let Some(front) = line.tickets.first() {
            fronts.insert(*front);
            self.shapes_without_gpus += usize::from(shape.may_need_no_gpu);
        } else {
            self.lines.remove(&shape);
        }
        if both.iter().all(BTreeSet::is_empty) {
            self.fronts.remove(&shape.owner);
        }
        shape
    }
}

#[test]
fn jobs_of_one_shape_have_one_front_and_leave_nothing_behind() {
    let job = |id, json| {
        let plan = Arc::new(berth_spec::Plan::from_json(json).unwrap());
        Job::new(JobId(id), plan.clone(), crate::types::JobSettings::of(&plan), Default::default())
    };
    let jobs = [job(1, r#"{"run": "x"}"#), job(2, r#"{"run": "y"}"#), job(3, r#"{"run": "x", "gpus": "0"}"#)];
    let mut queue = Queue::default();
    for job in &jobs {
        queue.set(job, 0, Some(1), Duration::ZERO);
    }
    let mut passed = Passed::default();
    let turns =
        std::iter::from_fn(|| queue.next_turn(&Owner::Admin, passed, Duration::ZERO).inspect(|it| passed.add(*it)));
    assert_eq!(Vec::from_iter(turns.map(|turn| turn.ticket.point.job.0)), [1, 3]);
    assert!(queue.has_work_without_gpus() && queue.position(&jobs[1], |_| 0) == Some(2));
    for job in &jobs {
        queue.set(job, 0, None, Duration::ZERO);
    }
    assert!(queue.lines.is_empty() && queue.fronts.is_empty() && !queue.has_work_without_gpus());
}
