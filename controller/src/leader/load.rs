//! Builds the leader's state from the store.

use super::nodes::NodeEntry;
use super::{Leader, LiveJob};
use crate::keys::Keys;
use crate::records::{self, CLUSTER, FORMAT, LIVE, NODES, Pages};
use crate::store::{Store, Term};
use crate::{Shared, convert};
use anyhow::Result;
use berth_proto::store::v1::{ClusterRecord, JobRecord, NodeRecord, PointRecord};
use berth_proto::v1::{self, State};
use berth_scheduler::{AllocationId, AttemptId, Event, JobEntry, JobId, Placement, PointId, Scheduler};
use berth_spec::{Plan, WARMUP_POINT};
use std::collections::HashMap;
use std::sync::Arc;

const MAX_NODES: usize = 1_000_000;

/// Trying again won't help.
#[derive(Debug, thiserror::Error)]
pub(super) enum WrongStore {
    #[error("the store has format {0}, which is newer than this Berth's {FORMAT}: upgrade this controller")]
    Newer(u32),
    #[error(
        "the store was made with another key file: pass that cluster's with --key-file, or for a second cluster in one etcd, set --etcd-prefix"
    )]
    OtherKey,
}

pub(crate) async fn check_store(store: &dyn Store, keys: &Keys) -> Result<Option<ClusterRecord>> {
    match records::get::<ClusterRecord>(store, CLUSTER).await? {
        Some(cluster) if cluster.format > FORMAT => Err(WrongStore::Newer(cluster.format).into()),
        Some(cluster) if cluster.ca_fingerprint != keys.ca_fingerprint[..] => Err(WrongStore::OtherKey.into()),
        cluster => Ok(cluster),
    }
}

impl Leader {
    pub(super) async fn load(shared: Arc<Shared>, mut term: Box<dyn Term>) -> Result<Leader> {
        let cluster = match check_store(&*shared.store, &shared.keys).await? {
            Some(cluster) => cluster,
            None => {
                // Above the ids of any earlier cluster, whose attempts an agent may still hold.
                let next_attempt = berth_proto::unix_time_ms() * 1000;
                let ca_fingerprint = shared.keys.ca_fingerprint.to_vec().into();
                let cluster = ClusterRecord { format: FORMAT, ca_fingerprint, next_job: 1, next_attempt };
                term.commit(vec![vec![records::put(CLUSTER.to_owned(), &cluster)]]).await?;
                cluster
            }
        };
        let mut leader = Leader {
            shared: shared.clone(),
            term,
            began: tokio::time::Instant::now(),
            scheduler: Scheduler::new(cluster.next_attempt),
            cluster,
            jobs: Default::default(),
            nodes: Default::default(),
            running: Default::default(),
            environments: Default::default(),
            batch: Default::default(),
        };
        for (name, value) in shared.store.scan(NODES, "", MAX_NODES).await? {
            let record: NodeRecord = records::decode(&name, value)?;
            leader.apply(Event::Inventory(
                name.as_str().into(),
                convert::node_info(&record.inventory.clone().unwrap_or_default()),
            ));
            leader.nodes.insert(name.into(), NodeEntry { record, ..Default::default() });
        }
        let mut pages = Pages::new(&*shared.store, LIVE, 0);
        while let Some(page) = pages.next::<JobRecord>().await? {
            for (_, record) in page {
                leader.load_job(record).await?;
            }
        }
        Ok(leader)
    }

    pub(super) async fn stored_points(&self, job: JobId) -> Result<Vec<(u32, PointRecord)>> {
        let (mut pages, mut points) = (Pages::new(&*self.shared.store, records::points_prefix(job.0), 0), Vec::new());
        while let Some(page) = pages.next().await? {
            points.extend(page.into_iter().map(|(number, record)| (number as u32, record)));
        }
        Ok(points)
    }

    pub(super) async fn load_job(&mut self, record: JobRecord) -> Result<()> {
        let plan = self.shared.plan(&record.definition).await?;
        let environment = match self.environments.get(&record.environment) {
            Some(environment) => environment,
            None => Arc::new(self.shared.blob(&record.environment).await?),
        };
        let points = self.stored_points(JobId(record.id)).await?;
        self.add_job(record, plan, environment, points, None);
        Ok(())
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
                entry.running.push((number, Placement { attempt: AttemptId(attempt.id), allocation, node, gpus }));
                self.running.insert(AttemptId(attempt.id), PointId { job: id, point: number });
            } else if number == WARMUP_POINT && !matches!(attempt.state(), State::Cancelled | State::Lost) {
                entry.warmed_nodes.push(node);
            }
        }
        self.apply(Event::Add(Box::new(entry)));
        for (number, _) in points.iter().filter(|(number, point)| point.cancelling && *number != WARMUP_POINT) {
            self.apply(Event::Cancel(id, Some(*number)));
        }
        let environment = self.environments.share(record.environment.clone(), || environment);
        self.jobs.insert(id, LiveJob { record, plan, environment, points: HashMap::from_iter(points) });
    }
}
