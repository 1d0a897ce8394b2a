//! `ctl rm`: the leader deletes the records, and then the logs and outputs go.

use super::{Answer, Service, store_failed};
use crate::access::Role;
use crate::leader::Command;
use crate::records::{self, POINTS};
use anyhow::Result;
use berth_proto::store::v1::PointRecord;
use berth_proto::v1::{self, LogId};
use std::collections::HashSet;

fn logs_of(attempt: &v1::Attempt) -> [LogId; 2] {
    [LogId::run(attempt.id), LogId::server(attempt.allocation)]
}

impl Service {
    pub(super) async fn remove(
        &self,
        v1::RemoveJobsRequest { jobs, key }: v1::RemoveJobsRequest,
        role: Role,
    ) -> Answer<()> {
        let oldest = jobs.iter().copied().min().unwrap_or_default();
        let attempts = self.ask(|reply| Command::RemoveJobs(role, jobs, key, reply)).await?;
        let oldest = if attempts.iter().all(|attempt| attempt.reused_from.is_empty()) { oldest } else { 0 };
        let service = self.clone();
        // In a task of its own, since a caller that leaves now couldn't ask again.
        let deleted = tokio::spawn(async move { service.delete_logs(oldest, attempts).await }).await;
        deleted.map_err(anyhow::Error::from).flatten().map_err(store_failed)
    }

    /// Spares those that another job shares through `--reuse`.
    async fn delete_logs(&self, oldest: u64, attempts: Vec<v1::Attempt>) -> Result<()> {
        let mut unused: HashSet<LogId> = attempts.iter().flat_map(logs_of).collect();
        let mut from = records::points_prefix(oldest).split_off(POINTS.len());
        while !unused.is_empty()
            && let page = records::next_page::<PointRecord>(&self.0.storage.archive, POINTS, &mut from).await?
            && !page.is_empty()
        {
            for (_, point) in page {
                point.attempts.iter().flat_map(logs_of).for_each(|log| _ = unused.remove(&log));
            }
        }
        for log in unused {
            self.0.logs.delete(log).await?;
        }
        Ok(())
    }
}
