//! `ctl rm`: the leader commits the removal, and the caller waits a while for housekeeping to carry it out.

use super::JobReader;
use crate::auth::Role;
use crate::grpc::{Rpc, store_failed};
use crate::housekeeping::Housekeeping;
use crate::leader::{Command, JobName};
use crate::storage::records::{self, REMOVALS};
use crate::telemetry::Telemetry;
use berth_model::JobId;
use berth_proto::v1;
use std::sync::Arc;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Removals {
    pub jobs: JobReader,
    pub housekeeping: Arc<Housekeeping>,
    pub telemetry: Arc<Telemetry>,
}

impl Removals {
    /// Gives a note if the jobs' data hasn't all gone yet.
    pub(super) async fn remove(&self, request: v1::RemoveJobsRequest, role: Role) -> Rpc<String> {
        let v1::RemoveJobsRequest { jobs, key } = request;
        let jobs = Vec::from_iter(jobs.into_iter().map(JobId));
        let store = &self.jobs.storage.db.store;
        if store.get(&records::request_key(&key)).await.map_err(store_failed)?.is_none() {
            let mut records = Vec::new();
            for job in &jobs {
                records.push(self.jobs.own_job(&role, (*job).into()).await?);
            }
            let names = Vec::from_iter(records.iter().map(JobName::of));
            self.jobs.leader.ask(|reply| Command::RemoveJobs { role, jobs: records, key, reply }).await?;
            self.telemetry.forget(&names);
        }
        if tokio::time::timeout(TIMEOUT, self.until_carried_out(&jobs)).await.is_ok_and(|result| result.is_ok()) {
            return Ok(String::new());
        }
        let cause = self.housekeeping.removal_complaint.borrow().clone();
        let cause = cause.map_or("that takes a while".to_owned(), |cause| format!("so far {cause}"));
        Ok(format!("the controller goes on deleting their data until it has all gone; {cause}"))
    }

    async fn until_carried_out(&self, jobs: &[JobId]) -> anyhow::Result<()> {
        let housekeeping = &self.housekeeping;
        let mut rounds = housekeeping.complaints.subscribe();
        housekeeping.wake.notify_one();
        let mut left = jobs.to_vec();
        loop {
            rounds.changed().await?;
            while let Some(job) = left.last()
                && self.jobs.storage.db.store.get(&records::job_key(REMOVALS, *job)).await?.is_none()
            {
                left.pop();
            }
            if left.is_empty() && housekeeping.removal_complaint.borrow().is_none() {
                return Ok(());
            }
        }
    }
}
