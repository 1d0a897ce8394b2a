//! One job's points, and which of them may start next.

use crate::fit::Need;
use crate::queue::{Shape, Ticket};
use crate::retries::RetryState;
use crate::rounds::Rounds;
use crate::servers::ServerHistory;
use crate::suspects::Suspects;
use crate::types::*;
use berth_spec::{Plan, Request, WARMUP_POINT};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub(crate) struct Job {
    pub id: JobId,
    pub plan: Arc<Plan>,
    pub settings: JobSettings,
    pub was_updated: bool,
    /// By point, from 1.
    pub states: Vec<State>,
    pub counts: Counts,
    pub halt: Option<Halt>,
    pub model: Option<String>,
    pub pin: Option<(NodeName, Vec<u32>)>,
    pub lanes: Vec<Lane>,
    pub queued_lanes: u32,
    pub rounds: Rounds,
    /// That of the warm-up for each node, if there is one.
    pub warmup: Option<Arc<Request>>,
    /// Nodes where the warm-up has started; true where it has ended.
    pub warm: BTreeMap<NodeName, bool>,
    pub allocations: BTreeSet<AllocationId>,
    pub waits_for: BTreeSet<JobId>,
    pub retry_state: BTreeMap<u32, RetryState>,
    /// The points for which `cutoff` held.
    pub series_ends: BTreeSet<u32>,
    pub servers: ServerHistory,
    pub suspects: Suspects,
    /// Whether its lanes were last queued with leave to start something.
    pub was_open: bool,
}

pub(crate) struct Lane {
    pub request: Arc<Request>,
    pub pending: u32,
    /// No point before this index in the lane can start, except those in `behind` and `retries`.
    cursor: u32,
    behind: BTreeSet<u32>,
    /// Kept apart, since the others may pass one that waits for another GPU.
    retries: BTreeSet<u32>,
    pub queued: Option<(Arc<Shape>, Ticket)>,
}

/// The part of a request that says where it may run.
pub(crate) fn hardware(request: &Request) -> impl Ord + use<> {
    let Request { gpu_model, node, labels, gpu_ids, .. } = request;
    (gpu_model.clone(), node.clone(), labels.clone(), gpu_ids.clone())
}

impl Job {
    pub fn new(
        id: JobId,
        plan: Arc<Plan>,
        settings: JobSettings,
        JobProgress { halt, model, pin, suspects, .. }: JobProgress,
    ) -> Job {
        let lane = |(index, lane): (usize, &berth_spec::Lane)| Lane {
            request: lane.request.clone(),
            pending: plan.lane_len(index),
            cursor: 0,
            behind: BTreeSet::new(),
            retries: BTreeSet::new(),
            queued: None,
        };
        let mut counts = Counts::default();
        counts[State::Pending as usize] = plan.total();
        let warmup = plan.warms_nodes().then(|| plan.point(WARMUP_POINT).ok()).flatten();
        Job {
            id,
            settings,
            was_updated: false,
            states: vec![State::Pending; plan.total() as usize],
            counts,
            halt,
            model,
            pin,
            lanes: plan.lanes().iter().enumerate().map(lane).collect(),
            queued_lanes: 0,
            rounds: Rounds::new(&plan),
            warmup: warmup.map(|point| Arc::new(point.request)),
            warm: BTreeMap::new(),
            allocations: BTreeSet::new(),
            waits_for: BTreeSet::new(),
            retry_state: BTreeMap::new(),
            series_ends: BTreeSet::new(),
            servers: ServerHistory::default(),
            suspects: Suspects::new(suspects),
            was_open: false,
            plan,
        }
    }

    pub fn progress(&self) -> JobProgress {
        JobProgress {
            counts: self.counts,
            halt: self.halt.clone(),
            model: self.model.clone(),
            pin: self.pin.clone(),
            suspects: self.suspects.to_store(),
        }
    }

    pub fn state(&self, point: u32) -> State {
        self.states[point as usize - 1]
    }

    pub fn count(&self, state: State) -> u32 {
        self.counts[state as usize]
    }

    pub fn points(&self) -> std::ops::RangeInclusive<u32> {
        1..=self.plan.total()
    }

    pub fn status(&self, point: u32) -> PointStatus {
        let failures = self.retry_state.get(&point).map_or(0, |retry_state| retry_state.failures);
        PointStatus { state: self.state(point), failures, ends_series: self.series_ends.contains(&point) }
    }

    pub fn set_state(&mut self, point: u32, state: State) {
        let old = std::mem::replace(&mut self.states[point as usize - 1], state);
        self.counts[old as usize] -= 1;
        self.counts[state as usize] += 1;
        let lane = &mut self.lanes[self.plan.lane_of(point)];
        lane.pending = lane.pending + u32::from(state == State::Pending) - u32::from(old == State::Pending);
    }

    pub fn request_of(&self, point: u32) -> Arc<Request> {
        let warmup = self.warmup.as_ref().filter(|_| point == WARMUP_POINT);
        warmup.unwrap_or(&self.lanes[self.plan.lane_of(point)].request).clone()
    }

    /// The pending or running point that this one must wait for in its `cutoff` series.
    pub fn waits_in_series(&self, point: u32) -> Option<u32> {
        let earlier =
            std::iter::successors(self.plan.series_neighbours(point).0, |at| self.plan.series_neighbours(*at).0);
        earlier.take_while(|at| self.state(*at) != State::Succeeded).find(|at| !self.state(*at).has_ended())
    }

    pub fn later_in_series(&self, point: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(self.plan.series_neighbours(point).1, |at| self.plan.series_neighbours(*at).1)
    }

    fn can_start(&self, point: u32) -> bool {
        self.state(point) == State::Pending && self.waits_in_series(point).is_none()
    }

    /// Notes that a point which the cursor may have passed could start now.
    pub fn offer(&mut self, point: u32) {
        let index = self.plan.lane_of(point);
        if self.is_retry(point) {
            self.lanes[index].retries.insert(point);
        } else if self.plan.lane_point(index, self.lanes[index].cursor).is_none_or(|at_cursor| point < at_cursor) {
            self.lanes[index].behind.insert(point);
        }
    }

    /// The lane's first point that can start and is no retry, whatever its round.
    pub fn first_try(&mut self, lane: usize) -> Option<u32> {
        while let Some(&point) = self.lanes[lane].behind.first() {
            if self.can_start(point) && !self.is_retry(point) {
                return Some(point);
            }
            self.lanes[lane].behind.pop_first();
        }
        while let Some(point) = self.plan.lane_point(lane, self.lanes[lane].cursor) {
            if self.can_start(point) && !self.is_retry(point) {
                return Some(point);
            }
            self.lanes[lane].cursor += 1;
        }
        None
    }

    /// The lane's first retries and its first other point, as far as they can start, in order.
    pub fn foremost(&mut self, lane: usize, most_retries: usize) -> Vec<u32> {
        let mut points = Vec::new();
        let mut from = 0;
        while points.len() < most_retries
            && let Some(&point) = self.lanes[lane].retries.range(from..).next()
        {
            from = point + 1;
            if self.can_start(point) {
                points.push(point);
            } else {
                self.lanes[lane].retries.remove(&point);
            }
        }
        let first_try = self.first_try(lane);
        points.extend(first_try.filter(|point| !self.waits_for_a_round(*point)));
        points.sort_unstable();
        points
    }

    pub fn was_refused_by(&self, point: u32, node: &NodeName) -> bool {
        self.retry_state.get(&point).is_some_and(|retry_state| retry_state.refused_by.contains(node))
    }

    pub fn is_full(&self) -> bool {
        self.settings.max_parallel.is_some_and(|most| self.allocations.len() >= most as usize)
    }

    pub fn is_serial(&self) -> bool {
        self.settings.max_parallel == Some(1)
    }

    /// Whether the first placement chooses a GPU model for all. Not if the sweep itself varies where points run.
    pub fn keeps_to_one_model(&self) -> bool {
        let place = |lane: &Lane| hardware(&lane.request);
        let alike = || self.lanes[1..].iter().all(|lane| place(lane) == place(&self.lanes[0]));
        !self.plan.spec.mix_gpu_models && self.plan.total() > 1 && alike()
    }

    pub fn need(&self, request: Arc<Request>) -> Need {
        // Narrower points always get the same part of the pinned GPUs.
        let pin = self
            .pin
            .as_ref()
            .map(|(node, gpus)| (node.clone(), gpus.iter().copied().take(request.gpus as usize).collect()));
        Need {
            model: self.model.clone().filter(|_| pin.is_none()),
            pin,
            preemptible_at: self.plan.spec.preemptible.then_some(self.settings.rank),
            ..request.into()
        }
    }

    pub fn point_need(&self, point: u32, has_server: bool) -> Need {
        Need { lasts: self.longest_run(point, has_server), ..self.need(self.request_of(point)) }
    }

    /// Until all its processes are gone, by its timeouts. `has_server` is whether that is ready already.
    pub fn longest_run(&self, point: u32, has_server: bool) -> Option<Duration> {
        let (spec, changed) = (&self.plan.spec, self.settings.timeout.filter(|_| point != WARMUP_POINT));
        (changed.is_some() || spec.has_timeout() || point == WARMUP_POINT).then_some(())?;
        let limits = self.plan.point(point).ok()?.limits;
        let server = match spec.server.is_some() && spec.run.is_some() {
            true if has_server => limits.stop_grace,
            true => limits.ready_timeout + limits.stop_grace,
            false => Duration::ZERO,
        };
        let warmup = match self.plan.warms_servers() && !has_server && point != WARMUP_POINT {
            true => self.longest_run(WARMUP_POINT, true)?,
            false => Duration::ZERO,
        };
        Some(changed.unwrap_or(limits.timeout)? + limits.stop_grace + server + warmup)
    }

    /// The warm-up's amounts, on the kind of node and GPU that the lane needs.
    pub fn warmup_need(&self, lane: usize) -> Option<Need> {
        let Request { gpu_model, gpu_memory_mib, labels, node, gpu_ids, .. } = (*self.lanes[lane].request).clone();
        let request = Request { gpu_model, gpu_memory_mib, labels, node, gpu_ids, ..(**self.warmup.as_ref()?).clone() };
        Some(self.need(Arc::new(request)))
    }

    pub fn is_finished(&self) -> bool {
        self.count(State::Pending) + self.count(State::Running) == 0 && self.allocations.is_empty()
    }

    fn cut_off_points(&self) -> usize {
        let later: BTreeSet<u32> = self.series_ends.iter().flat_map(|end| self.later_in_series(*end)).collect();
        later.into_iter().filter(|point| self.state(*point) == State::Skipped).count()
    }

    pub fn final_state(&self) -> State {
        let caught = self.series_ends.iter().filter(|point| self.state(**point).is_failure()).count() as u32;
        let failures = self.count(State::Failed) + self.count(State::TimedOut) + self.count(State::Lost);
        match &self.halt {
            _ if !self.plan.spec.is_sweep => self.states[0],
            Some(halt) if halt.state == State::Cancelled => State::Cancelled,
            _ if failures > caught => State::Failed,
            Some(halt) => halt.state,
            None if self.count(State::Cancelled) > 0 => State::Cancelled,
            // `cutoff` may have caught every failure, but then nothing was measured.
            None if self.count(State::Succeeded) == 0 => State::Failed,
            // Retrying one point of a stopped sweep leaves the rest unrun.
            None if self.count(State::Skipped) as usize > self.cut_off_points() => State::Failed,
            None => State::Succeeded,
        }
    }
}
