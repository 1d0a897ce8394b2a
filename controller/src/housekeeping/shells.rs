//! Cancels the shells whose users have gone without a word.

use super::{Housekeeping, TICK};

use crate::leader::{Command, Inbox, Leader};
use crate::shared_values::SharedValues;
use anyhow::Result;
use berth_model::JobId;
use berth_proto::SHELL_TIMEOUT;
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tokio::time::{Instant, sleep};

/// It knows which interactive jobs have their client.
#[derive(Default)]
pub(crate) struct Shells {
    attached: SharedValues<JobId, ()>,
    /// These have had one since the last look, however briefly.
    visited: Mutex<BTreeSet<JobId>>,
}

impl Shells {
    /// The job counts as attached for as long as the caller keeps the result.
    pub fn attach(&self, job: JobId) -> Arc<()> {
        self.visited.lock().insert(job);
        self.attached.share(job, Arc::default)
    }

    pub fn is_attached(&self, job: JobId) -> bool {
        self.attached.get(&job).is_some()
    }
}

/// Gives each with whether it has begun.
fn interactive_jobs(leader: &Leader) -> Vec<(JobId, bool)> {
    leader.jobs().records().filter(|job| job.is_interactive).map(|job| (job.id, job.started_at_ms.is_some())).collect()
}

/// A client that has lost only its connection is back at once. One that lost the last leader may take long to find this one.
pub(super) async fn cancel_abandoned(housekeeping: Arc<Housekeeping>, leader: Inbox) -> Result<()> {
    let shells = &housekeeping.shells;
    let deadline = |(job, has_begun)| (job, Instant::now() + if has_begun { SHELL_TIMEOUT } else { 2 * TICK });
    let mut deadlines = BTreeMap::from_iter(leader.inspect(interactive_jobs).await?.into_iter().map(deadline));
    loop {
        sleep(TICK).await;
        let visited = std::mem::take(&mut *shells.visited.lock());
        let mut earlier = std::mem::take(&mut deadlines);
        for (job, _) in leader.inspect(interactive_jobs).await? {
            if shells.is_attached(job) {
                continue;
            }
            let known = if visited.contains(&job) { None } else { earlier.remove(&job) };
            if known.is_some_and(|deadline| deadline <= Instant::now()) {
                leader.send(Command::Abandon(job)).await?;
            }
            deadlines.insert(job, known.unwrap_or(Instant::now() + TICK));
        }
    }
}
