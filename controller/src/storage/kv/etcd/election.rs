//! The election, in the layout of etcd's own: each candidate has a leased key, and the oldest leads.
//!
//! etcd's `campaign` call would block on one member, and wouldn't say who leads meanwhile.

use super::leases::Lease;
use super::members::Members;
use anyhow::{Context, Result, ensure};
use etcd_client::{Compare, CompareOp, GetOptions, PutOptions, WatchOptions};
use std::time::Duration;

/// In case the member that is being watched has stopped.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Waits for this candidate's turn. Gives the condition that holds for as long as it leads.
pub(super) async fn campaign(
    members: &Members,
    prefix: &str,
    lease: &Lease,
    address: &str,
    standing_by: &(dyn for<'a> Fn(&'a str) + Sync),
) -> Result<Compare> {
    let own = &format!("{prefix}{:x}", lease.id);
    let options = || Some(PutOptions::new().with_lease(lease.id));
    members.ask(|mut etcd| async move { etcd.put(own.clone(), address, options()).await }).await?;
    loop {
        let all = members.ask(|mut etcd| async move { etcd.get(prefix, Some(GetOptions::new().with_prefix())).await });
        let all = all.await?;
        ensure!(all.kvs().iter().any(|candidate| candidate.key() == own.as_bytes()), "its lease in etcd ran out");
        let leader = all.kvs().iter().min_by_key(|candidate| candidate.create_revision()).context("no candidate")?;
        if leader.key() == own.as_bytes() {
            return Ok(Compare::create_revision(leader.key(), CompareOp::Equal, leader.create_revision()));
        }
        standing_by(&String::from_utf8_lossy(leader.value()));
        let since = all.header().map_or(0, |header| header.revision()) + 1;
        let changed = async {
            let options = || Some(WatchOptions::new().with_start_revision(since));
            let mut changes = members.ask(|mut etcd| async move { etcd.watch(leader.key(), options()).await }).await?;
            while changes.message().await?.context("the watch ended")?.events().is_empty() {}
            anyhow::Ok(())
        };
        tokio::select! {
            Ok(()) = changed => {}
            () = tokio::time::sleep(LOOK_AGAIN) => {}
        }
    }
}
