//! An attempt's record and its start order.

use super::{Leader, Reached};
use crate::leader::{orders, slurm};
use anyhow::{Context, Result};
use berth_proto::store::v1::PointRecord;
use berth_proto::v1::{self, State, order};
use berth_scheduler::{AllocationId, AttemptId, Event, JobId, Placement, PointId, Reasons};
use berth_spec::WARMUP_POINT;
use berth_spec::units::show_duration;
use prost::Message;

/// Past this size, a point's older attempts give up their details, so that its record fits the store.
const MAX_RECORD_BYTES: usize = crate::storage::kv::MAX_VALUE_BYTES / 2;

/// Even without their details, no more fit.
const MAX_ATTEMPTS: usize = 2000;

/// All of a job's warm-ups share one record, which keeps the latest of them.
const MAX_WARMUPS: usize = 1000;

/// Or a user could keep GPUs through a timeout, a preemption and the admin's cancel.
const LONGEST_USERS_GRACE_MS: u64 = 15 * 60 * 1000;

/// Whether the point can have no further attempt.
pub(super) fn is_full(point: &PointRecord) -> bool {
    point.attempts.len() >= MAX_ATTEMPTS || point.encoded_len() > MAX_RECORD_BYTES * 3 / 2
}

impl Leader {
    pub(super) fn change_point(&mut self, point: PointId, change: impl FnOnce(&mut PointRecord)) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        change(job.points.entry(point.point).or_default());
        self.batch.touch(point);
    }

    pub(super) fn change_attempt(&mut self, point: PointId, id: AttemptId, change: impl FnOnce(&mut v1::Attempt)) {
        self.change_point(point, |record| {
            if let Some(attempt) = record.attempts.iter_mut().find(|attempt| attempt.id == id.0) {
                change(attempt);
                attempt.bound();
            }
            if record.encoded_len() > MAX_RECORD_BYTES {
                for older in record.attempts.iter_mut().filter(|attempt| attempt.id != id.0) {
                    older.drop_details();
                }
            }
        });
    }

    pub(super) fn attempt(&self, point: PointId, id: AttemptId) -> Option<(u32, &v1::Attempt)> {
        let attempts = &self.jobs.get(&point.job)?.points.get(&point.point)?.attempts;
        (1..).zip(attempts).find(|(_, attempt)| attempt.id == id.0)
    }

    pub(crate) fn running_attempts(&self, job: JobId) -> Vec<(u32, v1::Attempt)> {
        let points = self.jobs.get(&job).into_iter().flat_map(|job| &job.points);
        let all = points.flat_map(|(number, record)| record.attempts.iter().map(|attempt| (*number, attempt)));
        let running = all.filter(|(_, attempt)| attempt.state() == State::Running);
        let mut attempts: Vec<_> = running.map(|(number, attempt)| (number, attempt.clone())).collect();
        attempts.sort_by_key(|(point, attempt)| (*point, attempt.id));
        attempts
    }

    /// Why a live job or point isn't getting on.
    pub fn reason(&self, id: JobId, point: Option<u32>, known: &mut Reasons) -> Option<String> {
        let job = self.jobs.get(&id)?;
        let chosen = job.points.iter().filter(|(number, _)| point.is_none_or(|point| point == **number));
        let running: Vec<&v1::Attempt> = chosen
            .flat_map(|(_, record)| &record.attempts)
            .filter(|attempt| attempt.state() == State::Running)
            .collect();
        let is_cut_off =
            |attempt: &&&v1::Attempt| self.nodes.get(attempt.node.as_str()).is_none_or(|node| node.session.is_none());
        let fault = |attempt: &&v1::Attempt| {
            let fault = self.nodes.get(attempt.node.as_str())?.fault_among(&attempt.gpu_ids)?;
            Some(format!("on node {}, {fault}", attempt.node))
        };
        let delay = |attempt: &&v1::Attempt| {
            let heartbeat = self.live.heartbeat(&attempt.node);
            heartbeat
                .attempts
                .iter()
                .find(|it| it.attempt == attempt.id && !it.delay.is_empty())
                .map(|it| it.delay.clone())
        };
        match running.iter().filter(is_cut_off).map(|attempt| &attempt.node).min() {
            Some(node) => Some(match job.plan.spec.requeue_after.map(show_duration) {
                Some(period) => format!("node {node} is unreachable; after {period}, what runs there is run elsewhere"),
                None => format!("node {node} is unreachable; what runs there goes on, and reports when it is back"),
            }),
            None if let Some(fault) = running.iter().filter_map(fault).min() => Some(fault),
            None if let Some(delay) = running.iter().filter_map(delay).min() => Some(delay),
            None if job.record.has_server
                && !running.is_empty()
                && running.iter().all(|attempt| attempt.address.is_empty()) =>
            {
                Some(format!("its server isn't ready yet; `ctl logs {id} --server` shows its output"))
            }
            None if self.is_orphan(&job.record) && self.scheduler.pending_points(id) > 0 => {
                Some(format!("its user has been removed, so nothing more of it starts; `ctl cancel {id}` ends it"))
            }
            None => self.scheduler.why_waiting(id, point, known),
        }
    }

    pub(super) fn begin_attempt(&mut self, point: PointId, placement: Placement) -> Result<()> {
        let Placement { attempt: id, allocation, node, gpus, warms_for } = placement;
        let inventory = self.nodes.get(&node).and_then(|node| node.record.inventory.as_ref());
        let granted = inventory.iter().flat_map(|inventory| &inventory.gpus).filter(|gpu| gpus.contains(&gpu.index));
        let models: std::collections::BTreeSet<&str> = granted.map(|gpu| gpu.model.as_str()).collect();
        let holding = self.scheduler.holding(allocation);
        let attempt = v1::Attempt {
            node_gpus: holding.as_ref().and_then(|held| held.node_gpus).unwrap_or(0),
            id: id.0,
            allocation: allocation.0,
            node: node.to_string(),
            gpu_model: Vec::from_iter(models).join(" + "),
            gpu_ids: gpus,
            state: State::Running.into(),
            started_at_ms: self.now.unix_ms,
            warms_for,
            ..Default::default()
        };
        if let Some(job) = self.jobs.get_mut(&point.job).filter(|job| job.record.started_at_ms == 0) {
            job.record.started_at_ms = attempt.started_at_ms;
        }
        self.cluster.next_attempt = self.cluster.next_attempt.max(id.0 + 1);
        self.running.insert(id, point);
        self.batch.begun.insert(id.0);
        self.extend_lease(point.job, allocation);
        let fills_in = holding.is_some_and(|held| held.fills_in);
        self.change_point(point, |record| {
            // Most points have one attempt, and a vector would make room for four.
            record.attempts.reserve_exact(1);
            record.attempts.push(attempt);
            record.fills_in = fills_in;
            let is_spare = |older: &v1::Attempt| older.warms_for.is_some() && older.state() != State::Running;
            if let Some(oldest) =
                record.attempts.iter().position(is_spare).filter(|_| record.attempts.len() > MAX_WARMUPS)
            {
                record.attempts.remove(oldest);
            }
        });
        self.stake_claims(point, id);
        self.meet_rivals(id);
        self.batch.orders.push((node, self.start_order(point, id)?));
        if let Some((number, attempt)) = self.attempt(point, id) {
            let placed = Reached::Placed { point: point.point, attempt: attempt.clone(), is_first: number == 1 };
            self.note_milestone(point.job, placed);
        }
        Ok(())
    }

    pub(super) fn start_order(&self, point: PointId, id: AttemptId) -> Result<order::Kind> {
        let (attempt_number, attempt) = self.attempt(point, id).context("a running attempt has no record")?;
        let job = &self.jobs[&point.job];
        let (record, spelled) = (&job.record, orders::point_of(&job.plan, point.point, attempt)?);
        let claims = job.claims(point.point, attempt_number, attempt);
        let mut planned = orders::start(&job.plan, point.point, &spelled, &claims);
        if let Some((slurm, work)) = job.plan.spec.slurm.as_ref().zip(planned.work.as_mut()) {
            let directory = (!job.plan.spec.sync).then(|| job.directory());
            let run = slurm::Run { job: record, number: point.point, point: &spelled, node: &attempt.node };
            run.wrap(slurm, directory.as_deref(), work);
        }
        if let Some(timeout_ms) = record.timeout_ms.filter(|_| point.point != WARMUP_POINT) {
            planned.limits.get_or_insert_default().timeout_ms = Some(timeout_ms).filter(|ms| *ms > 0);
        }
        if let Some(limits) = planned.limits.as_mut().filter(|_| !record.owner.is_empty()) {
            limits.stop_grace_ms = limits.stop_grace_ms.min(LONGEST_USERS_GRACE_MS);
        }
        let owner = || v1::Owner { user: record.owner.clone(), unix_account: record.unix_account.clone() };
        Ok(order::Kind::Start(v1::Start {
            owner: (!record.owner.is_empty()).then(owner),
            snapshot: record.snapshot.clone(),
            interactive: record.is_interactive,
            traceparent: record.traceparent.clone(),
            attempt: id.0,
            allocation: attempt.allocation,
            job: point.job.0,
            attempt_number,
            gpu_ids: attempt.gpu_ids.clone(),
            environment: Some((*job.environment).clone()),
            ..planned
        }))
    }

    /// The attempt's point, if it is running on this node. Any other report is a repeat, or another cluster's.
    pub(super) fn running_on(&self, node: &str, id: AttemptId) -> Option<(PointId, &v1::Attempt)> {
        let point = *self.running.get(&id)?;
        Some((point, self.attempt(point, id).filter(|(_, attempt)| attempt.node == node)?.1))
    }

    pub(super) fn server_ready(&mut self, node: &str, v1::ServerReady { attempt, address }: v1::ServerReady) {
        let Some((point, known)) = self.running_on(node, AttemptId(attempt)) else { return };
        let (allocation, is_news) = (AllocationId(known.allocation), known.address != address);
        self.apply(Event::ServerReady(allocation));
        if is_news {
            self.change_attempt(point, AttemptId(attempt), |attempt| attempt.address = address);
        }
    }
}
