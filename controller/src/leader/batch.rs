//! Turns the scheduler's effects into one commit, and what waited for it into messages.

use super::{Leader, Milestone, Reached, Reply};
use crate::leader::convert;
use crate::leader::live::JobChange;
use crate::storage::kv::Unit;
use crate::storage::records::{self, ENDED, LIVE, NODES, USAGE, put};
use anyhow::Result;
use berth_proto::store::v1::{PointRecord, RequestRecord};
use berth_proto::v1::{self, order};
use berth_scheduler::{Effect, JobId, NodeName, Owner, PointId, State};
use berth_spec::WARMUP_POINT;
use std::collections::{BTreeMap, BTreeSet};
use tonic::Status;

#[derive(Default)]
pub(super) struct Batch {
    /// Blobs and deletions, on which the rest may build.
    pub first: Vec<Unit>,
    /// The jobs that changed, each with its points that did.
    pub jobs: BTreeMap<JobId, BTreeSet<u32>>,
    /// The attempts that began, and the points of which one ended.
    pub begun: BTreeSet<u64>,
    pub vacated: BTreeSet<PointId>,
    pub submits: BTreeMap<JobId, (String, RequestRecord)>,
    /// For the other requests, by key.
    pub answers: BTreeMap<String, RequestRecord>,
    pub nodes: BTreeSet<NodeName>,
    pub charged: BTreeSet<Owner>,
    pub tokens_changed: bool,
    pub sessions_changed: bool,
    pub orders: Vec<(NodeName, order::Kind)>,
    pub milestones: Vec<Milestone>,
    replies: Vec<Box<dyn FnOnce() + Send + Sync>>,
}

impl Batch {
    pub fn reply<T: Send + Sync + 'static>(&mut self, reply: Reply<T>, answer: Result<T, Status>) {
        self.replies.push(Box::new(move || _ = reply.send(answer)));
    }

    pub fn stop(&mut self, node: &NodeName, allocation: u64, when_idle: bool) {
        self.orders.push((node.clone(), order::Kind::Stop(v1::Stop { allocation, when_idle })));
    }

    pub fn touch(&mut self, point: PointId) {
        self.jobs.entry(point.job).or_default().insert(point.point);
    }
}

impl Leader {
    pub(super) async fn finish_batch(&mut self) -> Result<()> {
        for effect in self.scheduler.decide(self.now.since_election) {
            self.carry_out(effect)?;
        }
        let mut batch = std::mem::take(&mut self.batch);
        if !(batch.jobs.is_empty() && batch.nodes.is_empty() && batch.first.is_empty() && batch.answers.is_empty()) {
            let units = self.writes(&mut batch);
            self.term.commit(units).await?;
        } else if !(batch.orders.is_empty() && batch.replies.is_empty()) {
            // A deposed leader would renew leases, and order again what has since been run and forgotten.
            self.term.confirm().await?;
        }
        if batch.tokens_changed {
            self.publish_tokens();
        }
        batch.orders.into_iter().for_each(|(node, order)| self.send(&node, order));
        if batch.sessions_changed {
            self.show_nodes();
        }
        batch.replies.into_iter().for_each(|reply| reply());
        self.milestones.append(&mut batch.milestones);
        batch.jobs.into_iter().for_each(|(id, points)| self.publish_and_forget(id, points));
        Ok(())
    }

    fn carry_out(&mut self, effect: Effect) -> Result<()> {
        match effect {
            Effect::Start(point, placement) => self.begin_attempt(point, placement)?,
            Effect::Stop(node, allocation) => {
                let holding = self.scheduler.holding(allocation);
                if let Some(held) = holding.filter(|held| held.attempt.is_some()) {
                    let preempted_by = held.preempted_by.unwrap_or_default().0;
                    self.change_point(held.point, |record| {
                        (record.cancelling, record.preempted_by) = (preempted_by == 0, preempted_by)
                    });
                }
                self.batch.stop(&node, allocation.0, false);
            }
            // A point without a record is pending anyway, which keeps the retry of a large sweep cheap.
            Effect::PointChanged(point, status, _)
                if status.state == State::Pending
                    && self.jobs.get(&point.job).is_some_and(|job| !job.points.contains_key(&point.point)) => {}
            Effect::PointChanged(point, status, reason) => self.change_point(point, |record| {
                // A retry of other points repeats a halt's reason, which mustn't replace a point's own.
                if record.state != convert::wire_state(status.state) {
                    (record.state, record.reason) = (convert::wire_state(status.state), reason);
                    (record.cancelling, record.preempted_by) = (false, 0);
                }
                (record.failures, record.ends_series) = (status.failures, status.ends_series);
            }),
            Effect::JobChanged(id, progress) => {
                self.batch.jobs.entry(id).or_default();
                self.jobs.entry(id).and_modify(|job| convert::record_progress(&mut job.record, progress));
            }
            Effect::JobEnded(id, state, progress) => {
                self.carry_out(Effect::JobChanged(id, progress))?;
                let Some(job) = self.jobs.get_mut(&id) else { return Ok(()) };
                let attempts = job.points.get(&1).filter(|_| !job.record.is_sweep).map(|point| &point.attempts);
                let finished = attempts.and_then(|attempts| attempts.last()).map(|attempt| attempt.finished_at_ms);
                // A retry that found nothing to run leaves the time as it was.
                if job.record.finished_at_ms == 0 {
                    job.record.finished_at_ms = finished.unwrap_or(self.now.unix_ms);
                }
                job.record.final_state = convert::wire_state(state);
                let ended = Reached::JobEnded(job.record.final_state());
                self.note_milestone(id, ended);
            }
        }
        Ok(())
    }

    /// In an order such that a store which commits in parts is valid after each: a job's halt comes before the
    /// failure that caused it, every attempt's end before any start on its GPUs, and a job's end after its last point.
    fn writes(&self, batch: &mut Batch) -> Vec<Unit> {
        let request = |key: &str, record: &RequestRecord| put(records::request_key(key), record);
        let mut units = vec![vec![put(records::CLUSTER.to_owned(), &self.cluster)]];
        units.append(&mut batch.first);
        let (mut points, mut starts, mut endings) = (Vec::new(), Vec::new(), Vec::new());
        for (id, changed, job) in batch.jobs.iter().filter_map(|(id, changed)| Some((id, changed, self.jobs.get(id)?)))
        {
            let live_key = records::job_key(LIVE, id.0);
            let submit = batch.submits.get(id).map(|(key, record)| request(key, record));
            units.push([put(live_key.clone(), &job.record)].into_iter().chain(submit).collect());
            for (number, record) in changed.iter().filter_map(|number| Some((*number, job.points.get(number)?))) {
                let write = |record: &PointRecord| vec![put(records::point_key(id.0, number), record)];
                if record.attempts.last().is_none_or(|attempt| !batch.begun.contains(&attempt.id)) {
                    points.push(write(record));
                    continue;
                } else if batch.vacated.contains(&PointId { job: *id, point: number }) {
                    let mut in_between = PointRecord {
                        state: v1::State::Pending.into(),
                        cancelling: false,
                        preempted_by: 0,
                        ..record.clone()
                    };
                    in_between.attempts.retain(|attempt| !batch.begun.contains(&attempt.id));
                    points.push(write(&in_between));
                }
                starts.push(write(record));
            }
            if job.record.final_state().has_ended() {
                endings.push(vec![put(records::job_key(ENDED, id.0), &job.record), (live_key, None)]);
            }
        }
        units.extend(points.into_iter().chain(starts).chain(endings));
        units.extend(batch.charged.iter().map(|owner| vec![put(format!("{USAGE}{owner}"), &self.usage[owner])]));
        for (name, record) in batch.nodes.iter().map(|name| (name, &self.nodes[name].record)) {
            let (key, value) = put(format!("{NODES}{name}"), record);
            units.push(vec![(key, value.filter(|_| !record.removed || !record.abandoned.is_empty()))]);
        }
        units.extend(batch.answers.iter().map(|(key, record)| vec![request(key, record)]));
        units
    }

    fn publish_and_forget(&mut self, id: JobId, changed: BTreeSet<u32>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let points = || changed.iter().filter_map(|number| Some((*number, job.points.get(number)?.clone())));
        self.live.publish(id.0, || JobChange { job: job.record.clone(), points: points().collect() });
        self.storage.note_change(id.0, |changes| {
            changes.record = Some(job.record.clone());
            changes.points.extend(points());
        });
        if job.record.final_state().has_ended() {
            self.jobs.remove(&id);
        } else {
            job.points.retain(|number, point| *number == WARMUP_POINT || !point.state().has_ended());
        }
    }
}
