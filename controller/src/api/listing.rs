//! Lists the jobs that match a filter, the oldest or the newest first.

use super::queries::Listed;
use super::{JobReader, pages, views};
use crate::auth::Role;
use crate::grpc::{Rpc, Sink, store_failed};
use crate::leader::jobs::LiveJob;
use crate::leader::{Command, Leader};
use crate::storage::points::PointReader;
use crate::storage::records::{ENDED, Pages};
use berth_model::{JobId, JobRecord, WARMUP_POINT};
use berth_proto::v1;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

const PAGE: usize = 500;

struct Filter(v1::ListJobsRequest);

impl Filter {
    fn wants_ended(&self) -> bool {
        if self.0.states.is_empty() { self.0.with_ended } else { self.0.states().any(v1::State::has_ended) }
    }

    /// It looks at all but the node.
    fn passes(&self, job: &JobRecord) -> bool {
        let v1::ListJobsRequest { user, states, name, .. } = &self.0;
        (user.is_empty() || job.submitter == *user)
            && (states.is_empty() || states.contains(&v1::State::from(views::state(job)).into()))
            && (name.is_empty() || job.name.to_lowercase().contains(name))
    }

    fn passes_live(&self, job: &LiveJob) -> bool {
        let node = &self.0.node;
        self.passes(&job.record)
            && (node.is_empty() || job.running_attempts().iter().any(|(_, it)| it.members.on(node).is_some()))
    }
}

impl JobReader {
    async fn has_run_on(&self, job: JobId, node: &str) -> anyhow::Result<bool> {
        let mut reader = PointReader::within_job(&self.storage.db, job.point(WARMUP_POINT));
        while let Some(part) = reader.next_part().await? {
            if part.attempt.is_some_and(|attempt| attempt.members.on(node).is_some()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Gives the first `most` that match among these ids, or for the newest the last, in the order of their ids.
    async fn matches(&self, filter: &Arc<Filter>, ids: Range<u64>, most: usize) -> Rpc<Vec<Listed>> {
        let newest_first = filter.0.newest_first;
        // Live jobs are read first: one that ends meanwhile is then seen twice, and not never.
        let (own, live_ids) = (filter.clone(), ids.clone());
        let live = self.leader.inspect(move |leader| {
            let mut matching = leader.jobs().within(live_ids).filter(|job| own.passes_live(job));
            let next = || if newest_first { matching.next_back() } else { matching.next() };
            Vec::from_iter(std::iter::from_fn(next).take(most).map(Listed::from))
        });
        let live = live.await?;
        let mut found = BTreeMap::new();
        let size = ids.end.saturating_sub(ids.start).clamp(1, if newest_first { PAGE } else { most } as u64) as usize;
        let mut pages = Pages::new(&self.storage.db, ENDED, ids.start).of(size);
        while filter.wants_ended()
            && (newest_first || found.len() < most)
            && let Some(page) = pages.next::<JobRecord>().await.map_err(store_failed)?
        {
            let is_last = page.last().is_some_and(|(id, _)| id + 1 >= ids.end);
            for (id, job) in page.into_iter().filter(|(id, job)| *id < ids.end && filter.passes(job)) {
                if filter.0.node.is_empty() || self.has_run_on(job.id, &filter.0.node).await.map_err(store_failed)? {
                    found.insert(id, Listed::from(job));
                }
            }
            if is_last {
                break;
            }
            pages = pages.of(PAGE);
        }
        found.extend(live.into_iter().map(|job| (job.record.id.0, job)));
        let older = if newest_first { found.len().saturating_sub(most) } else { 0 };
        Ok(found.into_values().skip(older).take(most).collect())
    }

    pub(super) async fn send_jobs(self, request: v1::ListJobsRequest, role: Role, sink: Sink<v1::JobPage>) -> Rpc<()> {
        // Live jobs come from this controller's memory.
        self.leader.ask(Command::Confirm).await?;
        let mut ids = request.after.saturating_add(1)..request.before.unwrap_or(u64::MAX);
        let mut left = request.limit.map_or(usize::MAX, |limit| limit as usize);
        let newest_first = request.newest_first;
        if newest_first {
            ids.end = ids.end.min(self.leader.inspect(Leader::next_job).await?.0);
        }
        let filter = Arc::new(Filter(v1::ListJobsRequest { name: request.name.to_lowercase(), ..request }));
        // The store is read only upwards, so the newest come in windows, which widen while they hold too few.
        let mut width = left.min(PAGE) as u64;
        while left > 0 && !ids.is_empty() {
            let size = left.min(PAGE);
            let listed = if newest_first {
                let window = ids.end.saturating_sub(width).max(ids.start)..ids.end;
                let listed = self.matches(&filter, window.clone(), size).await?;
                ids.end = listed.first().filter(|_| listed.len() == size).map_or(window.start, |it| it.record.id.0);
                width = if listed.len() == size { size as u64 } else { width.saturating_mul(2) };
                listed
            } else {
                let listed = self.matches(&filter, ids.clone(), size).await?;
                ids.start = listed.last().filter(|_| listed.len() == size).map_or(ids.end, |it| it.record.id.0 + 1);
                listed
            };
            left -= listed.len();
            let mut jobs = self.job_views(listed, &role).await?;
            if newest_first {
                jobs.reverse();
            }
            for jobs in pages::by_size(jobs) {
                sink.send(v1::JobPage { jobs }).await?;
            }
        }
        Ok(())
    }
}
