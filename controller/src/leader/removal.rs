//! The leader's part of `ctl rm`: one commit that ends the jobs' existence, and notes what housekeeping must delete.

use super::jobs::Answer;
use super::{Leader, Reply};
use crate::api::store_failed;
use crate::storage::Generation;
use crate::storage::records::{CLUSTER, ENDED, REMOVALS, job_key, put};
use anyhow::Result;
use berth_proto::store::v1::{JobRecord, RemovalRecord};
use berth_scheduler::JobId;
use tonic::Status;

impl Leader {
    pub(super) async fn remove_jobs(&mut self, jobs: Vec<JobRecord>, key: String, reply: Reply<()>) -> Result<()> {
        let answer = self.note_removals(&jobs, key).await;
        let removed = if answer.is_ok() { &jobs[..] } else { &[] };
        self.batch.reply(reply, answer);
        // Later commands mustn't find these jobs.
        self.finish_batch().await?;
        for job in removed {
            self.storage.note_change(job.id, |changes| changes.is_removed = true);
        }
        Ok(())
    }

    async fn note_removals(&mut self, jobs: &[JobRecord], key: String) -> Answer<()> {
        if let Some(JobRecord { id, .. }) = jobs.iter().find(|job| self.jobs.contains_key(&JobId(job.id))) {
            return Err(Status::failed_precondition(format!("job {id} hasn't ended: `ctl cancel {id}` first")));
        }
        let deletion = self.storage.db.deletion().await.map_err(store_failed)?;
        for job in jobs {
            let removal = RemovalRecord {
                definition: job.definition.clone(),
                environment: job.environment.clone(),
                snapshot: job.snapshot.clone(),
            };
            self.batch
                .first
                .push(vec![(job_key(ENDED, job.id), deletion.clone()), put(job_key(REMOVALS, job.id), &removal)]);
        }
        self.note_answer(key, 0, 0);
        Ok(())
    }

    /// From here on, no new job can use a blob that is stored already.
    pub(super) fn next_generation(&mut self, of_snapshots: bool) {
        self.cluster.blob_generation += 1;
        self.cluster.snapshot_generation += u64::from(of_snapshots);
        self.storage.generation.send_replace(Generation::of(&self.cluster));
        self.batch.first.push(vec![put(CLUSTER.to_owned(), &self.cluster)]);
    }
}
