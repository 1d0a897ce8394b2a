//! `ctl rm`: the leader commits the removal, and the caller waits a while for housekeeping to carry it out.

use super::{Answer, Service, store_failed};
use crate::auth::Role;
use crate::leader::{Command, JobName};
use crate::storage::records::{self, REMOVALS};
use berth_proto::v1;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);

impl Service {
    /// Gives a note if the jobs' data hasn't all gone yet.
    pub(super) async fn remove(&self, request: v1::RemoveJobsRequest, role: Role) -> Answer<String> {
        let v1::RemoveJobsRequest { jobs, key } = request;
        let store = &self.0.storage.db.store;
        if store.get(&records::request_key(&key)).await.map_err(store_failed)?.is_none() {
            let mut records = Vec::new();
            for job in &jobs {
                records.push(self.own_job(&role, v1::Target { job: *job, point: None }).await?);
            }
            let names = Vec::from_iter(records.iter().map(JobName::of));
            self.ask(|reply| Command::RemoveJobs(records, key, reply)).await?;
            self.0.telemetry.forget(&names);
        }
        if tokio::time::timeout(TIMEOUT, self.until_carried_out(&jobs)).await.is_ok_and(|result| result.is_ok()) {
            return Ok(String::new());
        }
        let cause = self.0.housekeeping.removal_complaint.borrow().clone();
        let cause = cause.map_or("that takes a while".to_owned(), |cause| format!("so far {cause}"));
        Ok(format!("the controller goes on deleting their data until it has all gone; {cause}"))
    }

    async fn until_carried_out(&self, jobs: &[u64]) -> anyhow::Result<()> {
        let housekeeping = &self.0.housekeeping;
        let mut rounds = housekeeping.complaints.subscribe();
        housekeeping.wake.notify_one();
        let mut left = jobs.to_vec();
        loop {
            rounds.changed().await?;
            while let Some(job) = left.last()
                && self.0.storage.db.store.get(&records::job_key(REMOVALS, *job)).await?.is_none()
            {
                left.pop();
            }
            if left.is_empty() && housekeeping.removal_complaint.borrow().is_none() {
                return Ok(());
            }
        }
    }
}
