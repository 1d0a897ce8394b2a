//! Reads jobs for the leader, outside its task, since that may mean waiting for the object store.
//!
//! A job may change between the read and the command that it is for. So the leader notes each change that it commits to
//! a job which someone has recalled. A command must therefore go to the term that was leading when its read began.

use crate::storage::{Storage, points, records};
use anyhow::Result;
use berth_model::{JobId, JobRecord, PointRecord};
use berth_proto::v1;
use berth_spec::Plan;
use parking_lot::{Mutex, MutexGuard};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Changes {
    pub record: Option<JobRecord>,
    pub points: BTreeMap<u32, PointRecord>,
    pub is_removed: bool,
}

pub struct Recalled {
    record: Option<JobRecord>,
    changes: Arc<Mutex<Changes>>,
}

/// All that is needed to run a job again.
pub struct WholeJob {
    pub(crate) recalled: Recalled,
    pub(crate) plan: Arc<Plan>,
    pub(crate) environment: Arc<v1::Environment>,
    points: Vec<(u32, PointRecord)>,
}

fn lock(changes: &Mutex<Changes>) -> MutexGuard<'_, Changes> {
    changes.lock()
}

impl Recalled {
    /// As the last commit left it.
    pub fn record(&self) -> Option<JobRecord> {
        let changes = lock(&self.changes);
        if changes.is_removed { None } else { changes.record.as_ref().or(self.record.as_ref()).cloned() }
    }
}

impl WholeJob {
    /// As the last commit left them.
    pub(crate) fn take_points(&mut self) -> Vec<(u32, PointRecord)> {
        let mut points = BTreeMap::from_iter(std::mem::take(&mut self.points));
        points.extend(lock(&self.recalled.changes).points.clone());
        points.into_iter().collect()
    }
}

impl Storage {
    pub async fn recall(&self, job: JobId) -> Result<Recalled> {
        let changes = self.recalled.share(job, Arc::default);
        Ok(Recalled { record: records::get_job(&self.db, job).await?, changes })
    }

    /// `None` if there is no such job.
    pub async fn recall_whole(&self, job: JobId) -> Result<Option<WholeJob>> {
        let recalled = self.recall(job).await?;
        let Some(record) = &recalled.record else { return Ok(None) };
        let plan = self.plan(&record.definition).await?;
        let environment = Arc::new(self.blob(&record.environment).await?);
        let points = points::get_points(&self.db, job).await?;
        Ok(Some(WholeJob { recalled, plan, environment, points }))
    }

    /// For the leader, after the commit.
    pub(crate) fn note_change(&self, job: JobId, note: impl FnOnce(&mut Changes)) {
        if let Some(changes) = self.recalled.get(&job) {
            note(&mut lock(&changes));
        }
    }
}
