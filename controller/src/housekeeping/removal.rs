//! Carries out `ctl rm`. Each step leaves a record of what remains before it deletes what it has read.
//!
//! A removal's points become purges, one for each node. A purge stays until its node has deleted its files, and the logs
//! and outputs are deleted after that, since until then the node may still be sending some.

use super::Chores;
use crate::leader::Command;
use crate::storage::points::{PointReader, drop_logs_in_use};
use crate::storage::records::{self, PURGES, Pages, REMOVALS, put};
use anyhow::{Result, bail};
use berth_model::{AllocationId, AttemptId, JobId, LogId, NodeName, WARMUP_POINT};
use berth_proto::store::v1::{PurgeRecord, RemovalRecord};
use berth_proto::v1::{self, order};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

const REMOVALS_AT_ONCE: usize = 10_000;
const LOGS_PER_PURGE: usize = 10_000;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

fn logs_of(purge: &PurgeRecord) -> impl Iterator<Item = LogId> {
    let runs = purge.attempts.iter().copied().map(|id| LogId::Run(AttemptId(id)));
    runs.chain(purge.allocations.iter().copied().map(|id| LogId::Server(AllocationId(id))))
}

fn into_purges(logs: impl Iterator<Item = (LogId, NodeName)>) -> Vec<PurgeRecord> {
    let mut by_node = BTreeMap::<NodeName, Vec<LogId>>::new();
    for (log, node) in logs {
        by_node.entry(node).or_default().push(log);
    }
    let mut purges = Vec::new();
    for (node, mut logs) in by_node {
        logs.sort_by_key(|log| log.number());
        for some in logs.chunks(LOGS_PER_PURGE) {
            let mut purge = PurgeRecord { node: node.to_string(), ..PurgeRecord::default() };
            for log in some {
                match log {
                    LogId::Run(attempt) => purge.attempts.push(attempt.0),
                    LogId::Server(allocation) => purge.allocations.push(allocation.0),
                }
            }
            purges.push(purge);
        }
    }
    purges
}

impl Chores {
    pub(super) async fn carry_out_removals(&mut self) -> Result<()> {
        let storage = self.storage.clone();
        let mut pages = Pages::new(&storage.db, REMOVALS, 0).of(REMOVALS_AT_ONCE);
        let removals = pages.next::<RemovalRecord>().await?.unwrap_or_default();
        if removals.is_empty() {
            return self.carry_out_purges().await;
        }
        self.turn_points_into_purges(&removals.iter().map(|(job, _)| JobId(*job)).collect()).await?;
        let purged = self.carry_out_purges().await;
        self.collect_garbage(&removals).await?;
        storage.db.store.erase_deleted().await?;
        self.write(removals.iter().map(|(job, _)| (records::job_key(REMOVALS, JobId(*job)), None)).collect()).await?;
        purged
    }

    async fn turn_points_into_purges(&mut self, jobs: &BTreeSet<JobId>) -> Result<()> {
        let storage = self.storage.clone();
        let db = &storage.db;
        let deletion = db.deletion().await?;
        let mut deletions = Vec::new();
        let mut nodes = HashMap::new();
        // Only a later job can have reused these, unless they are reused themselves.
        let mut first_sharer = jobs.first().copied().unwrap_or_default();
        for job in jobs {
            let mut reader = PointReader::within_job(db, job.point(WARMUP_POINT));
            while let Some(part) = reader.next_part().await? {
                deletions.push((part.key, deletion.clone()));
                if let Some(attempt) = part.attempt {
                    nodes.extend(attempt.logs_by_member().map(|(log, member)| (log, member.node.clone())));
                    if attempt.reused_from.is_some() {
                        first_sharer = JobId(0);
                    }
                }
            }
        }
        let mut unused = HashSet::from_iter(nodes.keys().copied());
        drop_logs_in_use(db, &mut unused, first_sharer, jobs).await?;
        let mut writes = Vec::new();
        for purge in into_purges(nodes.into_iter().filter(|(log, _)| unused.contains(log))) {
            writes.push(put(format!("{PURGES}{}", berth_host::random_id()?), &purge));
        }
        self.purges = None;
        writes.extend(deletions);
        self.write(writes).await
    }

    async fn read_purges(&self) -> Result<BTreeMap<String, PurgeRecord>> {
        let mut purges = BTreeMap::new();
        let mut from = String::new();
        while let page = records::next_page(&self.storage.db, PURGES, &mut from).await?
            && !page.is_empty()
        {
            purges.extend(page);
        }
        Ok(purges)
    }

    /// Gives the keys of the purges whose nodes were there to be asked.
    async fn ask_nodes(&self, purges: &BTreeMap<String, PurgeRecord>) -> Result<BTreeSet<String>> {
        let purged = &self.housekeeping.purged;
        purged.send_modify(|keys| keys.retain(|key| purges.contains_key(key)));
        let mut orders = Vec::new();
        for (key, purge) in purges.iter().filter(|(key, _)| !purged.borrow().contains(*key)) {
            let order = v1::Purge {
                key: key.clone(),
                attempts: purge.attempts.clone(),
                allocations: purge.allocations.clone(),
            };
            orders.push((purge.node.clone(), order));
        }
        let asked = self.leader.inspect(|leader| {
            let send = |(node, order): (String, v1::Purge)| {
                let key = order.key.clone();
                leader.nodes().send_now(&node, order::Kind::Purge(order)).then_some(key)
            };
            BTreeSet::from_iter(orders.into_iter().filter_map(send))
        });
        let asked = asked.await?;
        let _ = tokio::time::timeout(ANSWER_TIMEOUT, purged.subscribe().wait_for(|keys| asked.is_subset(keys))).await;
        Ok(asked)
    }

    async fn carry_out_purges(&mut self) -> Result<()> {
        let mut purges = match self.purges.take() {
            Some(purges) => purges,
            None => self.read_purges().await?,
        };
        let mut slow_nodes = BTreeSet::new();
        if !purges.is_empty() {
            let asked = self.ask_nodes(&purges).await?;
            let mut done = self.housekeeping.purged.borrow().clone();
            slow_nodes.extend(asked.difference(&done).map(|key| purges[key].node.clone()));
            let logs = &self.logs;
            done.retain(|key| purges.get(key).is_some_and(|purge| !logs_of(purge).any(|log| logs.is_receiving(log))));
            let mut unwanted = HashSet::new();
            let mut writes = Vec::new();
            for (key, purge) in
                purges.iter_mut().filter(|(key, purge)| done.contains(*key) || !purge.are_objects_deleted)
            {
                unwanted.extend(logs_of(purge));
                purge.are_objects_deleted = true;
                let (store_key, value) = put(format!("{PURGES}{key}"), purge);
                writes.push((store_key, if done.contains(key) { None } else { value }));
            }
            if !writes.is_empty() {
                // A deposed leader can't see what its successor is receiving.
                self.ask(Command::Confirm).await?;
                logs.delete(&unwanted).await?;
                self.write(writes).await?;
            }
            purges.retain(|key, _| !done.contains(key));
        }
        self.purges = Some(purges);
        if let Some(node) = slow_nodes.first() {
            bail!("node {node} hasn't deleted all files of removed jobs; if that lasts, its agent's log says why");
        }
        Ok(())
    }
}
