//! One job: its points, which of them may start next, and what its attempts so far have shown.

mod all;
mod guide;
mod lanes;
mod needs;
mod retries;
mod rounds;
mod servers;
mod suspects;

pub use all::Jobs;
pub use needs::hardware;
pub use servers::ServerHistory;
pub use suspects::{AT_ONCE, Suspects};

use crate::types::{Effect, JobSettings, PointStatus};
use berth_model::{AllocationId, Counts, Halt, JobId, NodeName, Owner, Progress, Reason, Site, State, WARMUP_POINT};
use berth_spec::{Plan, Request};
use guide::Guide;
use lanes::Lane;
use retries::RetryState;
use rounds::Rounds;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

pub struct Job {
    id: JobId,
    plan: Arc<Plan>,
    settings: JobSettings,
    was_updated: bool,
    /// The first is that of point 1.
    states: Vec<State>,
    counts: Counts,
    halt: Option<Box<Halt>>,
    gpu_model: Option<String>,
    pin: Option<Site>,
    lanes: Vec<Lane>,
    rounds: Rounds,
    /// The request of the warm-up that each node gets, if there is one.
    warmup: Option<Arc<Request>>,
    warmth: BTreeMap<NodeName, Warmth>,
    allocations: BTreeSet<AllocationId>,
    waits_for: BTreeSet<JobId>,
    retries: BTreeMap<u32, RetryState>,
    guide: Guide,
    /// Whether its lanes were last queued with leave to start something.
    was_open: bool,
    pub servers: ServerHistory,
    pub suspects: Suspects,
}

/// How far a node is with a job's warm-up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Warmth {
    Cold,
    Warming,
    Warm,
}

/// What follows from a point's new state.
pub struct PointChange {
    pub effect: Effect,
    /// The lanes whose first point may now be another.
    pub lanes: Vec<usize>,
}

/// What `ctl retry` comes to.
pub struct Retry {
    /// The caller must make these pending.
    pub points: Vec<u32>,
    /// For a search, this is how many of them are sure to run.
    pub demanded: u32,
    /// They give a record to each point that only the halt had spoken for, and that stays as it is.
    pub effects: Vec<Effect>,
}

impl Job {
    pub fn new(id: JobId, plan: Arc<Plan>, settings: JobSettings, progress: Progress) -> Job {
        let warmup = if plan.warms_nodes() { plan.point(WARMUP_POINT).ok() } else { None };
        Job {
            id,
            settings,
            was_updated: false,
            states: vec![State::Pending; plan.total() as usize],
            counts: Counts::all_pending(plan.total()),
            halt: progress.halt,
            gpu_model: progress.gpu_model,
            pin: progress.pin,
            lanes: (0..plan.lanes().len()).map(|lane| Lane::new(plan.lane_len(lane))).collect(),
            rounds: Rounds::new(&plan),
            warmup: warmup.map(|point| Arc::new(point.request)),
            warmth: BTreeMap::new(),
            allocations: BTreeSet::new(),
            waits_for: BTreeSet::new(),
            retries: BTreeMap::new(),
            guide: Guide::new(&plan, &progress.demanded),
            was_open: false,
            servers: ServerHistory::default(),
            suspects: Suspects::new(progress.suspects),
            plan,
        }
    }

    /// Takes in what the store has of a point.
    pub fn restore(&mut self, point: u32, status: PointStatus) {
        if !self.points().contains(&point) {
            return;
        }
        self.set_state(point, status.state);
        self.guide.note_state(point, status.state);
        self.guide.set_series_end(point, status.ends_series);
        if status.failures > 0 && !status.state.has_ended() {
            self.retries.entry(point).or_default().failures = status.failures;
            self.offer(point);
        }
    }

    pub fn id(&self) -> JobId {
        self.id
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn settings(&self) -> &JobSettings {
        &self.settings
    }

    pub fn owner(&self) -> &Owner {
        &self.settings.owner
    }

    pub fn update(&mut self, settings: JobSettings) {
        self.settings = settings;
        self.was_updated = true;
    }

    pub fn progress(&self) -> Progress {
        Progress {
            counts: self.counts,
            halt: self.halt.clone(),
            gpu_model: self.gpu_model.clone(),
            pin: self.pin.clone(),
            suspects: self.suspects.to_store(),
            demanded: self.guide.demanded(),
            answer: self.answer().map(Box::new),
        }
    }

    pub fn points(&self) -> RangeInclusive<u32> {
        1..=self.plan.total()
    }

    /// The job must have that point.
    pub fn state(&self, point: u32) -> State {
        self.states[point as usize - 1]
    }

    pub fn is_pending(&self, point: u32) -> bool {
        self.points().contains(&point) && self.state(point) == State::Pending
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    fn status(&self, point: u32) -> PointStatus {
        let failures = self.retries.get(&point).map_or(0, |retry| retry.failures);
        let ends_series = self.guide.cutoff().is_some_and(|cutoff| cutoff.ends().contains(&point));
        PointStatus { state: self.state(point), failures, ends_series }
    }

    fn set_state(&mut self, point: u32, state: State) {
        let old = std::mem::replace(&mut self.states[point as usize - 1], state);
        self.counts[old] -= 1;
        self.counts[state] += 1;
        let lane = &mut self.lanes[self.plan.lane_of(point)];
        lane.pending = lane.pending + u32::from(state == State::Pending) - u32::from(old == State::Pending);
    }

    /// In a job that is halted, a point that would wait again ends as the others did.
    pub fn set_point(&mut self, point: u32, mut state: State, mut reason: Option<Reason>) -> PointChange {
        if let Some(halt) = &self.halt
            && state == State::Pending
        {
            state = halt.state;
            reason = Some(halt.reason.clone());
        }
        self.set_state(point, state);
        self.guide.note_state(point, state);
        let effect = Effect::PointChanged(self.id.point(point), self.status(point), reason);
        let next = match state {
            State::Pending => Some(point),
            State::Running => None,
            _ => self.later_in_series(point).find(|later| self.is_pending(*later)),
        };
        if let Some(next) = next {
            self.offer(next);
        }
        let lanes = next.into_iter().chain([point]).map(|point| self.plan.lane_of(point)).collect();
        PointChange { effect, lanes }
    }

    /// The caller must set the point's last state next.
    pub fn conclude(&mut self, point: u32, ends_series: bool) {
        self.retries.remove(&point);
        self.guide.set_series_end(point, ends_series);
    }

    pub fn halt(&self) -> Option<&Halt> {
        self.halt.as_deref()
    }

    /// Ends every point that hasn't started. An earlier halt stands, since points without a record are read through it.
    pub fn stop_pending(&mut self, halt: Halt) {
        let state = self.halt.get_or_insert(Box::new(halt)).state;
        for point in self.points() {
            if self.is_pending(point) {
                self.set_state(point, state);
            }
        }
    }

    /// Gives `None` if no point is to run again. What a successful point has cut off stays so, unless it is named.
    pub fn begin_retry(&mut self, only: Option<u32>) -> Option<Retry> {
        let is_kept = |end| only.is_none() && self.state(end) == State::Succeeded;
        let cut_off = self.guide.cutoff().map(|cutoff| cutoff.beyond(is_kept)).unwrap_or_default();
        let is_chosen = |point: &u32| {
            let state = self.state(*point);
            let stays_cut_off = state == State::Skipped && cut_off.contains(point);
            only.is_none_or(|only| only == *point) && state.has_ended() && state != State::Succeeded && !stays_cut_off
        };
        let (mut points, mut others): (Vec<u32>, Vec<u32>) = self.points().partition(is_chosen);
        if points.is_empty() {
            return None;
        }
        let mut demanded = 0;
        if self.is_search() {
            for point in &points {
                demanded += u32::from((only.is_some() || self.state(*point).is_failure()) && self.demand(*point));
            }
            // One new result may send it to other points that it had left.
            let has_concluded = self.halt.as_ref().is_some_and(|halt| halt.state == State::Skipped);
            points.extend(others.extract_if(.., |point| has_concluded && self.state(*point) == State::Skipped));
        }
        let mut effects = Vec::new();
        if let Some(halt) = self.halt.take() {
            others.retain(|point| self.state(*point) == halt.state);
            for point in others {
                self.guide.note_state(point, halt.state);
                effects.push(Effect::PointChanged(self.id.point(point), self.status(point), Some(halt.reason.clone())));
            }
        }
        for point in &points {
            self.retries.remove(point);
            self.guide.set_series_end(*point, false);
        }
        self.servers = ServerHistory::default();
        // GPUs have cooled since the job ended, so it warms up again.
        if self.allocations.is_empty() {
            self.warmth.retain(|_, warmth| *warmth == Warmth::Warming);
        }
        Some(Retry { points, demanded, effects })
    }

    pub fn allocations(&self) -> &BTreeSet<AllocationId> {
        &self.allocations
    }

    pub fn add_allocation(&mut self, id: AllocationId) {
        self.allocations.insert(id);
    }

    pub fn remove_allocation(&mut self, id: AllocationId) {
        self.allocations.remove(&id);
    }

    /// The live jobs that must end before it starts.
    pub fn waits_for(&self) -> &BTreeSet<JobId> {
        &self.waits_for
    }

    pub fn warmth(&self, node: &NodeName) -> Warmth {
        self.warmth.get(node).copied().unwrap_or(Warmth::Cold)
    }

    pub fn set_warmth(&mut self, node: &NodeName, warmth: Warmth) {
        if warmth == Warmth::Cold {
            self.warmth.remove(node);
        } else {
            self.warmth.insert(node.clone(), warmth);
        }
    }

    pub fn warming_nodes(&self) -> impl Iterator<Item = &NodeName> + Clone {
        self.warmth.iter().filter(|(_, warmth)| **warmth == Warmth::Warming).map(|(node, _)| node)
    }

    pub fn is_cold_everywhere(&self) -> bool {
        self.warmth.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.settings.max_parallel.is_some_and(|most| self.allocations.len() >= most as usize)
    }

    /// That can be so once `max_parallel` has been lowered.
    pub fn has_too_many(&self) -> bool {
        self.settings.max_parallel.is_some_and(|most| self.allocations.len() > most as usize)
    }

    /// Whether its points run strictly in order. Those of a search have none.
    pub fn is_serial(&self) -> bool {
        self.settings.max_parallel == Some(1) && !self.is_search()
    }

    pub fn is_finished(&self) -> bool {
        self.counts.unfinished() == 0 && self.allocations.is_empty()
    }

    fn cut_off_points(&self) -> usize {
        let later = self.guide.cutoff().map(|cutoff| cutoff.beyond(|_| true)).unwrap_or_default();
        later.into_iter().filter(|point| self.state(*point) == State::Skipped).count()
    }

    pub fn final_state(&self) -> State {
        if !self.plan.spec.is_sweep {
            return self.state(1);
        }
        if let Some(answer) = self.answer() {
            return match &self.halt {
                Some(halt) if halt.state == State::Cancelled || self.counts[halt.state] == self.counts.total() => {
                    halt.state
                }
                _ if answer.points.is_empty() => State::Failed,
                _ => State::Succeeded,
            };
        }
        let caught = self.series_ends().filter(|point| self.state(*point).is_failure()).count() as u32;
        match &self.halt {
            Some(halt) if halt.state == State::Cancelled => State::Cancelled,
            _ if self.counts.failures() > caught => State::Failed,
            Some(halt) => halt.state,
            None if self.counts[State::Cancelled] > 0 => State::Cancelled,
            // `cutoff` may have caught every failure, but then nothing was measured.
            None if self.counts[State::Succeeded] == 0 => State::Failed,
            // Retrying one point of a stopped sweep leaves the rest unrun.
            None if self.counts[State::Skipped] as usize > self.cut_off_points() => State::Failed,
            None => State::Succeeded,
        }
    }

    /// # Panics
    /// If its counts contradict its points, or it holds more than it may.
    pub fn check_invariants(&self) {
        assert_eq!(self.counts.total(), self.plan.total());
        assert_eq!(self.lanes.iter().map(|lane| lane.pending).sum::<u32>(), self.counts[State::Pending]);
        let is_as_planned = !self.was_updated && self.settings.max_parallel == self.plan.spec.max_parallel;
        assert!(!is_as_planned || !self.has_too_many());
        assert!(!self.is_finished(), "job {} should have ended", self.id);
    }
}
