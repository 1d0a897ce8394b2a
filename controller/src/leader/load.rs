//! Builds the leader's state from the store.

use super::nodes::NodeEntry;
use super::{Leader, LiveJob, Now};
use crate::leader::convert;
use crate::leader::live::Live;
use crate::storage::blobs::Unreadable;
use crate::storage::kv::{MAX_KEYS_AT_ONCE, Term};
use crate::storage::records::{self, CLUSTER, ENDED, FORMAT, LIVE, NODES, Pages, PointReader};
use crate::storage::{Generation, Storage};
use anyhow::{Result, anyhow};
use berth_proto::store::v1::{ClusterRecord, JobRecord, NodeRecord, PointRecord, job_record};
use berth_proto::v1::{self, State};
use berth_scheduler::{AllocationId, AttemptId, Event, JobEntry, JobId, Placement, PointId, Scheduler};
use berth_spec::{Plan, WARMUP_POINT};
use futures_util::{StreamExt, TryStreamExt, stream};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

const MAX_NODES: usize = 1_000_000;
/// etcd walks all the keys that are left for each page, however few it gives.
const JOBS_PER_READ: usize = 25_000;
const PARTS_AT_ONCE: usize = 4;

fn into_parts(page: Vec<(u64, JobRecord)>) -> impl Iterator<Item = Vec<JobRecord>> {
    let mut records = page.into_iter().map(|(_, record)| record);
    std::iter::from_fn(move || {
        Some(Vec::from_iter(records.by_ref().take(MAX_KEYS_AT_ONCE))).filter(|part| !part.is_empty())
    })
}

impl Leader {
    /// `now` must have been read after the term began.
    pub async fn load(storage: Arc<Storage>, live: Arc<Live>, mut term: Box<dyn Term>, now: Now) -> Result<Leader> {
        let stored = storage.check().await?;
        let first = || ClusterRecord {
            ca_fingerprint: storage.keys.ca_fingerprint.to_vec().into(),
            next_job: 1,
            // Above the ids of any earlier cluster, whose attempts an agent may still hold.
            next_attempt: now.unix_ms * 1000,
            ..Default::default()
        };
        let mut cluster = ClusterRecord {
            format: FORMAT,
            object_store: storage.mark.clone(),
            ..stored.clone().unwrap_or_else(first)
        };
        if cluster.lineage.is_empty() {
            cluster.lineage = berth_proto::random_id()?;
        }
        if stored.as_ref() != Some(&cluster) {
            term.commit(vec![vec![records::put(CLUSTER.to_owned(), &cluster)]]).await?;
        }
        storage.generation.send_replace(Generation::of(&cluster));
        let mut leader = Leader {
            storage: storage.clone(),
            live,
            term,
            now,
            scheduler: Scheduler::new(cluster.next_attempt),
            cluster,
            jobs: Default::default(),
            nodes: Default::default(),
            running: Default::default(),
            stakes: Default::default(),
            users: Default::default(),
            usage: Default::default(),
            leases: Default::default(),
            environments: Default::default(),
            batch: Default::default(),
            milestones: Vec::new(),
        };
        for (name, value) in storage.db.scan(NODES, "", MAX_NODES).await? {
            let record: NodeRecord = records::decode(&name, value)?;
            if let Some(inventory) = &record.inventory {
                leader.apply(Event::Inventory(name.as_str().into(), convert::node_info(inventory)));
            }
            leader.nodes.insert(name.into(), NodeEntry { record, ..Default::default() });
        }
        leader.load_users().await?;
        leader.load_jobs().await?;
        // Or part of what was read may be a later leader's.
        leader.term.confirm().await?;
        leader.finish_batch().await?;
        Ok(leader)
    }

    /// In few calls, since there may be a hundred thousand.
    async fn load_jobs(&mut self) -> Result<()> {
        let storage = self.storage.clone();
        let (pages, mut points) = (Pages::new(&storage.db, LIVE, 0).of(JOBS_PER_READ), PointReader::new(&storage.db));
        let pages = stream::try_unfold(pages, async |mut pages| {
            anyhow::Ok(pages.next::<JobRecord>().await?.map(|page| (page, pages)))
        });
        let parts = pages.map_ok(|page| stream::iter(into_parts(page)).map(anyhow::Ok)).try_flatten();
        let with_plans = async |part: Vec<JobRecord>| {
            let plans = storage.plans(part.iter().map(|record| record.definition.clone()).collect()).await?;
            Ok(part.into_iter().zip(plans))
        };
        let mut parts = parts.map_ok(with_plans).try_buffered(PARTS_AT_ONCE).boxed();
        while let Some(part) = parts.try_next().await? {
            for (record, plan) in part {
                let points = points.of(record.id).await?;
                match (plan, self.environment_of(&record).await) {
                    (Ok(plan), Ok(environment)) => self.add_job(record, plan, environment, points, None),
                    (Err(error), _) | (_, Err(error)) => {
                        let cause = error.downcast::<Unreadable>()?;
                        // Everything is missing from an object store whose mount has gone.
                        storage.check_objects().await.map_err(|error| anyhow!("{error:#}"))?;
                        self.fail_unreadable_job(record, points, cause);
                    }
                }
            }
        }
        Ok(())
    }

    async fn environment_of(&self, record: &JobRecord) -> Result<Arc<v1::Environment>> {
        match self.environments.get(&record.environment) {
            Some(environment) => Ok(environment),
            None => self.storage.blob(&record.environment).await.map(Arc::new),
        }
    }

    /// One job mustn't keep the cluster down. What runs of it goes on, as work that the controller doesn't know.
    fn fail_unreadable_job(&mut self, mut record: JobRecord, points: Vec<(u32, PointRecord)>, cause: Unreadable) {
        let mut reason = format!("the controller can't read this job any more: {cause}");
        berth_proto::bounds::shorten_reason(&mut reason);
        tracing::error!("job {} has failed, since the controller can't read it", record.id);
        for (number, mut point) in points {
            let mut has_changed = false;
            for attempt in point.attempts.iter_mut().filter(|attempt| attempt.state() == State::Running) {
                attempt.set_state(State::Lost);
                attempt.finished_at_ms = self.now.unix_ms;
                has_changed = true;
            }
            if has_changed {
                point.set_state(State::Failed);
                point.reason = reason.clone();
                self.batch.first.push(vec![records::put(records::point_key(record.id, number), &point)]);
            }
        }
        let counts = record.points.get_or_insert_default();
        counts.failed += std::mem::take(&mut counts.pending) + std::mem::take(&mut counts.running);
        record.halt = Some(job_record::Halt { state: State::Failed.into(), reason });
        record.set_final_state(State::Failed);
        record.finished_at_ms = self.now.unix_ms;
        let ended = records::put(records::job_key(ENDED, record.id), &record);
        self.batch.first.push(vec![ended, (records::job_key(LIVE, record.id), None)]);
    }

    pub(super) fn add_job(
        &mut self,
        mut record: JobRecord,
        plan: Arc<Plan>,
        environment: Arc<v1::Environment>,
        points: Vec<(u32, PointRecord)>,
        failed_dependency: Option<JobId>,
    ) {
        let id = JobId(record.id);
        (record.final_state, record.finished_at_ms) = Default::default();
        let mut entry = JobEntry {
            id,
            plan: plan.clone(),
            settings: self.settings(&record, &plan),
            progress: convert::progress(&record),
            points: points.iter().map(|(number, point)| (*number, convert::point_status(point))).collect(),
            running: Vec::new(),
            warmed_nodes: Vec::new(),
            failed_dependency,
        };
        for (number, attempt) in
            points.iter().flat_map(|(number, point)| point.attempts.iter().map(move |attempt| (*number, attempt)))
        {
            let node = attempt.node.as_str().into();
            if attempt.state() == State::Running {
                let (allocation, gpus) = (AllocationId(attempt.allocation), attempt.gpu_ids.clone());
                let age = Duration::from_millis(self.now.unix_ms.saturating_sub(attempt.started_at_ms));
                let warms_for = attempt.warms_for;
                entry.running.push((
                    number,
                    Placement { attempt: AttemptId(attempt.id), allocation, node, gpus, warms_for },
                    age,
                ));
                self.running.insert(AttemptId(attempt.id), PointId { job: id, point: number });
            } else if number == WARMUP_POINT
                && attempt.warms_for.is_none()
                && !matches!(attempt.state(), State::Cancelled | State::Lost)
            {
                entry.warmed_nodes.push(node);
            }
        }
        let running =
            Vec::from_iter(entry.running.iter().map(|(point, placed, _)| (*point, placed.attempt, placed.allocation)));
        self.apply(Event::Add(Box::new(entry)));
        for (number, _) in points.iter().filter(|(number, point)| point.cancelling && *number != WARMUP_POINT) {
            self.apply(Event::Cancel(id, Some(*number)));
        }
        for (_, point) in points.iter().filter(|(number, point)| point.preempted_by > 0 && *number != WARMUP_POINT) {
            let allocation = AllocationId(point.attempts.last().map_or(0, |attempt| attempt.allocation));
            self.apply(Event::Preempted(allocation, JobId(point.preempted_by)));
        }
        let environment = self.environments.share(record.environment.clone(), || environment);
        self.jobs.insert(id, Box::new(LiveJob { record, plan, environment, points: HashMap::from_iter(points) }));
        self.recall_failures(id);
        for (point, attempt, allocation) in running {
            self.stake_claims(PointId { job: id, point }, attempt);
            // An earlier leader may have renewed it just before this one took over.
            self.extend_lease(id, allocation);
        }
    }

    /// Tells the scheduler on which GPUs a job's points have failed, so that their next attempts go elsewhere.
    pub(super) fn recall_failures(&mut self, id: JobId) {
        let mut failures = Vec::new();
        for (number, record) in self.jobs.get(&id).iter().flat_map(|job| &job.points) {
            let has_failed = |attempt: &&v1::Attempt| matches!(attempt.state(), State::Failed | State::TimedOut);
            // One that never started says nothing about its GPUs.
            for attempt in record.attempts.iter().filter(has_failed).filter(|attempt| attempt.exit_code.is_some()) {
                let point = PointId { job: id, point: *number };
                failures.push(Event::FailedOn(point, attempt.node.as_str().into(), attempt.gpu_ids.clone()));
            }
        }
        failures.into_iter().for_each(|failure| self.apply(failure));
    }
}
