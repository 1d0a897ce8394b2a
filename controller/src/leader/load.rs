//! Builds the leader's state from the store.

use super::nodes::NodeEntry;
use super::{Leader, LiveJob, Now};
use crate::convert;
use crate::live::Live;
use crate::records::{self, CLUSTER, FORMAT, LIVE, NODES, Pages};
use crate::storage::Storage;
use crate::store::Term;
use anyhow::Result;
use berth_proto::store::v1::{ClusterRecord, JobRecord, NodeRecord, PointRecord};
use berth_proto::v1::{self, State};
use berth_scheduler::{AllocationId, AttemptId, Event, JobEntry, JobId, Placement, PointId, Scheduler};
use berth_spec::{Plan, WARMUP_POINT};
use std::collections::HashMap;
use std::sync::Arc;

const MAX_NODES: usize = 1_000_000;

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
        let cluster = ClusterRecord {
            format: FORMAT,
            object_store: storage.mark.clone(),
            ..stored.clone().unwrap_or_else(first)
        };
        if stored.as_ref() != Some(&cluster) {
            term.commit(vec![vec![records::put(CLUSTER.to_owned(), &cluster)]]).await?;
        }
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
            leases: Default::default(),
            environments: Default::default(),
            batch: Default::default(),
        };
        for (name, value) in storage.archive.scan(NODES, "", MAX_NODES).await? {
            let record: NodeRecord = records::decode(&name, value)?;
            if let Some(inventory) = &record.inventory {
                leader.apply(Event::Inventory(name.as_str().into(), convert::node_info(inventory)));
            }
            leader.nodes.insert(name.into(), NodeEntry { record, ..Default::default() });
        }
        let mut pages = Pages::new(&storage.archive, LIVE, 0);
        while let Some(page) = pages.next::<JobRecord>().await? {
            for (_, record) in page {
                leader.load_job(record).await?;
            }
        }
        leader.finish_batch().await?;
        Ok(leader)
    }

    pub(super) async fn load_job(&mut self, record: JobRecord) -> Result<()> {
        let plan = self.storage.plan(&record.definition).await?;
        let environment = match self.environments.get(&record.environment) {
            Some(environment) => environment,
            None => Arc::new(self.storage.blob(&record.environment).await?),
        };
        let points = records::get_points(&self.storage.archive, record.id).await?;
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
        let allocations: Vec<AllocationId> = entry.running.iter().map(|(_, placed)| placed.allocation).collect();
        self.apply(Event::Add(Box::new(entry)));
        for (number, _) in points.iter().filter(|(number, point)| point.cancelling && *number != WARMUP_POINT) {
            self.apply(Event::Cancel(id, Some(*number)));
        }
        let environment = self.environments.share(record.environment.clone(), || environment);
        self.jobs.insert(id, LiveJob { record, plan, environment, points: HashMap::from_iter(points) });
        // An earlier leader may have renewed these just before this one took over.
        allocations.into_iter().for_each(|allocation| self.extend_lease(id, allocation));
    }
}
