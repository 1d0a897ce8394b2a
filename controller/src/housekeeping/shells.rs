//! Cancels the shells whose users have gone without a word.

use super::TICK;
use crate::Shared;
use crate::api::{ask, inspect};
use crate::auth::Role;
use crate::leader::{Command, Leader};
use anyhow::Result;
use berth_proto::{SHELL_TIMEOUT, v1};
use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

/// A client that has lost only its connection is back at once. One that lost the last leader may take long to find this one.
pub(super) async fn cancel_abandoned(shared: Arc<Shared>, leader: mpsc::Sender<Command>) -> Result<()> {
    let inherited = inspect(&leader, Leader::interactive_jobs).await?;
    let deadline = |(job, has_begun)| (job, Instant::now() + if has_begun { SHELL_TIMEOUT } else { 2 * TICK });
    let mut deadlines = BTreeMap::from_iter(inherited.into_iter().map(deadline));
    loop {
        sleep(TICK).await;
        let visited = std::mem::take(&mut *shared.tunnels.visited.lock().unwrap_or_else(PoisonError::into_inner));
        let mut earlier = std::mem::take(&mut deadlines);
        for (job, _) in inspect(&leader, Leader::interactive_jobs).await? {
            if shared.tunnels.attached.get(&job).is_some() {
                continue;
            }
            let known = earlier.remove(&job).filter(|_| !visited.contains(&job));
            if known.is_some_and(|deadline| deadline <= Instant::now()) {
                let _ =
                    ask(&leader, |reply| Command::Cancel(Role::Admin, v1::Target { job, point: None }, reply)).await;
            }
            deadlines.insert(job, known.unwrap_or(Instant::now() + TICK));
        }
    }
}
