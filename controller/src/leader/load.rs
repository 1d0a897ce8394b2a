//! Builds the leader's state from the store.

use super::commit::Change;
use super::{Batch, Destinations, Jobs, Leader, Live, Nodes, Now, Users};
use crate::storage::blobs::Unreadable;
use crate::storage::kv::{MAX_KEYS_AT_ONCE, Term};
use crate::storage::points::{PointReader, attempt_key, point_key};
use crate::storage::records::{CLUSTER, ENDED, FORMAT, LIVE, Pages, job_key, put};
use crate::storage::{Generation, Storage, migrations};
use anyhow::{Result, anyhow};
use berth_model::{Explanation, Halt, JobId, JobRecord, PointRecord, Reason, State};
use berth_proto::store::v1::ClusterRecord;
use berth_proto::stored::PointHead;
use berth_proto::v1;
use berth_scheduler::Scheduler;
use futures_util::{StreamExt, TryStreamExt, stream};
use std::sync::Arc;

/// etcd walks all the keys that are left for each page, however few it gives.
const JOBS_PER_READ: usize = 25_000;
const PARTS_AT_ONCE: usize = 4;

fn into_parts(page: Vec<(u64, JobRecord)>) -> impl Iterator<Item = Vec<JobRecord>> {
    let mut records = page.into_iter().map(|(_, record)| record);
    std::iter::from_fn(move || {
        Some(Vec::from_iter(records.by_ref().take(MAX_KEYS_AT_ONCE))).filter(|part| !part.is_empty())
    })
}

/// Makes the cluster's record if the store is empty, and converts a store of an earlier format.
async fn open_cluster(storage: &Storage, term: &mut dyn Term, now: Now) -> Result<ClusterRecord> {
    let stored = storage.check().await?;
    let mut cluster = stored.clone().unwrap_or_else(|| ClusterRecord {
        format: FORMAT,
        ca_fingerprint: storage.keys.ca_fingerprint.to_vec().into(),
        next_job: 1,
        // This is above the ids of any earlier cluster, whose attempts an agent may still hold.
        next_attempt: now.unix_ms * 1000,
        ..Default::default()
    });
    cluster.object_store = storage.mark.clone();
    if cluster.lineage.is_empty() {
        cluster.lineage = berth_host::random_id()?;
    }
    if stored.as_ref() != Some(&cluster) {
        term.commit(vec![vec![put(CLUSTER.to_owned(), &cluster)]]).await?;
    }
    migrations::migrate(&storage.db, term, &mut cluster).await?;
    Ok(cluster)
}

impl Leader {
    /// `now` must have been read after the term began.
    pub async fn load(storage: Arc<Storage>, live: Arc<Live>, mut term: Box<dyn Term>, now: Now) -> Result<Leader> {
        let cluster = open_cluster(&storage, &mut *term, now).await?;
        storage.generation.send_replace(Generation::of(&cluster));
        let mut leader = Leader {
            scheduler: Scheduler::new(cluster.next_attempt),
            jobs: Jobs::new(storage.db.deletion().await?),
            nodes: Nodes::load(&storage.db).await?,
            users: Users::load(&storage.db, now.unix_ms).await?,
            destinations: Destinations::load(&storage.db).await?,
            patrol: Default::default(),
            leases: Default::default(),
            requests: Default::default(),
            batch: Batch { have_tokens_changed: true, ..Batch::default() },
            milestones: Vec::new(),
            storage,
            live,
            term,
            now,
            cluster,
        };
        leader.apply_all(leader.nodes.inputs());
        leader.apply_all(leader.users.inputs());
        leader.load_jobs().await?;
        // If another controller has taken over meanwhile, part of what was read may be of its making.
        leader.term.confirm().await?;
        leader.finish_batch().await?;
        Ok(leader)
    }

    /// It makes few calls, since there may be a hundred thousand.
    async fn load_jobs(&mut self) -> Result<()> {
        let storage = self.storage.clone();
        let mut reader = PointReader::from_job(&storage.db, JobId(0));
        let pages = stream::try_unfold(Pages::new(&storage.db, LIVE, 0).of(JOBS_PER_READ), async |mut pages| {
            anyhow::Ok(pages.next::<JobRecord>().await?.map(|page| (page, pages)))
        });
        let parts = pages.map_ok(|page| stream::iter(into_parts(page)).map(anyhow::Ok)).try_flatten();
        let with_plans = async |part: Vec<JobRecord>| {
            let plans = storage.plans(part.iter().map(|record| record.definition.clone()).collect()).await?;
            Ok(part.into_iter().zip(plans))
        };
        let mut parts = parts.map_ok(with_plans).try_buffered(PARTS_AT_ONCE).boxed();
        while let Some(part) = parts.try_next().await? {
            for (mut record, plan) in part {
                let id = record.id;
                let points = reader.points_of(id).await?;
                record.finished_at_ms = None;
                match (plan, self.environment_of(&record).await) {
                    (Ok(plan), Ok(environment)) => {
                        self.jobs.insert(record, plan, environment, points);
                        self.schedule(id, None);
                    }
                    (Err(error), _) | (_, Err(error)) => {
                        let cause = error.downcast::<Unreadable>()?;
                        // Everything is missing from an object store whose mount has gone.
                        storage.check_objects().await.map_err(|error| anyhow!("{error:#}"))?;
                        self.batch.first.extend(fail_unreadable_job(record, points, cause, self.now.unix_ms));
                    }
                }
            }
        }
        Ok(())
    }

    async fn environment_of(&self, record: &JobRecord) -> Result<Arc<v1::Environment>> {
        match self.jobs.known_environment(&record.environment) {
            Some(environment) => Ok(environment),
            None => self.storage.blob(&record.environment).await.map(Arc::new),
        }
    }
}

/// One job mustn't keep the cluster down. What runs of it goes on, as work that the controller doesn't know.
fn fail_unreadable_job(
    mut job: JobRecord,
    points: Vec<(u32, PointRecord)>,
    cause: Unreadable,
    now_ms: u64,
) -> Vec<Change> {
    tracing::error!("job {} has failed, since the controller can't read it", job.id);
    let mut reason = Explanation::from(Reason::Unreadable { cause: cause.to_string() });
    reason.bound();
    let mut changes = Vec::new();
    for (number, mut point) in points.into_iter().filter(|(_, point)| point.attempts.iter().any(|it| it.is_running())) {
        let id = job.id.point(number);
        for attempt in point.attempts.iter_mut().filter(|attempt| attempt.is_running()) {
            attempt.state = State::Lost;
            attempt.finished_at_ms = Some(now_ms);
            changes.push(vec![put(attempt_key(id, attempt.id), attempt)].into());
        }
        point.state = State::Failed;
        point.reason = Some(reason.to_string());
        changes.push(vec![put(point_key(id), &PointHead::of(&point, &point.attempts))].into());
    }
    let counts = &mut job.progress.counts;
    counts[State::Failed] += std::mem::take(&mut counts[State::Pending]) + std::mem::take(&mut counts[State::Running]);
    job.progress.halt = Some(Box::new(Halt { state: State::Failed, reason: Reason::Stated(reason) }));
    job.final_state = Some(State::Failed);
    job.finished_at_ms = Some(now_ms);

    let writes = vec![put(job_key(ENDED, job.id), &job), (job_key(LIVE, job.id), None)];
    changes.push(Change { writes, events: job.ending(State::Failed, now_ms) });
    changes
}
