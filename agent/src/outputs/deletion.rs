//! Deletes output directories: those of removed jobs, and those that `--retain` lets go.

use super::is_empty;
use crate::files::file_op;
use crate::host::account::Account;
use crate::node::Node;
use berth_model::LogId;
use berth_model::{AllocationId, AttemptId};
use berth_proto::v1::{self, agents_client::AgentsClient, find_prunable_request::Directory, report};
use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use walkdir::WalkDir;

const PRUNING: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(3600);
const ASKED_AT_ONCE: usize = 500;
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// By attempt. It blocks.
fn output_directories(node: &Node) -> BTreeMap<AttemptId, (Directory, PathBuf)> {
    let describe = |path: PathBuf| {
        let job = path.parent()?.file_name()?.to_str()?.parse().ok()?;
        let (point, attempt) = path.file_name()?.to_str()?.split_once('-')?;
        let directory = Directory { job, point: point.parse().ok()?, attempt: attempt.parse().ok()?, is_empty: false };
        Some((AttemptId(directory.attempt), (directory, path)))
    };
    let entries = WalkDir::new(node.directory.outputs()).min_depth(2).max_depth(2).into_iter().flatten();
    entries.map(walkdir::DirEntry::into_path).filter_map(describe).collect()
}

/// It blocks.
fn remove(directory: &Path) {
    if fs::remove_dir(directory).is_err() {
        file_op::remove(directory, Account::owner_of(directory).as_ref());
    }
}

/// The job's folder goes with its last one. It blocks.
fn remove_outputs(directory: &Path) {
    remove(directory);
    let checkpoint = crate::files::checkpoint::beside(directory);
    if checkpoint.exists() {
        remove(&checkpoint);
    }
    let _ = fs::remove_dir(directory.parent().unwrap_or(directory));
}

/// Answers once nothing of those attempts runs, is sent or is on the disk.
pub async fn purge(node: Arc<Node>, v1::Purge { key, attempts, allocations }: v1::Purge) {
    if !node.purging.lock().insert(key.clone()) {
        return;
    }
    let attempts = Vec::from_iter(attempts.into_iter().map(AttemptId));
    let runs = attempts.iter().copied().map(LogId::Run);
    let logs = HashSet::from_iter(runs.chain(allocations.into_iter().map(AllocationId).map(LogId::Server)));
    loop {
        // One that was given up for lost may still be stopping.
        let is_held = {
            let entries = node.state.lock();
            entries.handles.keys().any(|allocation| logs.contains(&LogId::Server(*allocation)))
        };
        if node.shipping.withdraw(&logs) && !is_held {
            break;
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
    node.snapshots.forget_all().await;
    let own = node.clone();
    let removed = tokio::task::spawn_blocking(move || {
        let directories = output_directories(&own);
        let mut is_gone = true;
        for attempt in attempts {
            let link = own.directory.kept_scratch(attempt);
            if let Ok(scratch) = fs::read_link(&link) {
                remove(&scratch);
                let _ = fs::remove_file(link);
            }
            if let Some((_, path)) = directories.get(&attempt) {
                remove_outputs(path);
                is_gone &= !path.exists();
            }
        }
        is_gone
    });
    if removed.await.unwrap_or(false) {
        node.state.send(report::Kind::Purged(key.clone()));
    }
    node.purging.lock().remove(&key);
}

pub async fn prune_forever(node: Arc<Node>) {
    let mut changes = node.retain.subscribe();
    loop {
        let period = node.config.retain.or(*changes.borrow_and_update());
        if let Some(period) = period {
            let _ = prune(&node, period).await;
        }
        let pause = period.map_or(PRUNING.end, |period| (period / 10).clamp(PRUNING.start, PRUNING.end));
        let _ = tokio::time::timeout(pause, changes.changed()).await;
    }
}

/// Those that are old enough by this node's own clock, and that it has no more use for. It blocks.
fn old_directories(node: &Node, period: Duration) -> BTreeMap<AttemptId, (Directory, PathBuf)> {
    let mut directories = output_directories(node);
    let mut in_use = node.state.lock().ledger.attempts();
    in_use.extend(node.state.lock().handles.keys().map(|allocation| allocation.first_attempt()));
    directories.retain(|attempt, (directory, path)| {
        let age = path.symlink_metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
        directory.is_empty = is_empty(path);
        age > Some(period) && !in_use.contains(attempt) && !node.directory.shipment(*attempt).exists()
    });
    directories
}

/// Only the controller knows whether a job has ended, and whether it has a whole copy.
async fn prune(node: &Arc<Node>, period: Duration) -> anyhow::Result<()> {
    let own = node.clone();
    let old = tokio::task::spawn_blocking(move || old_directories(&own, period)).await?;
    for some in Vec::from_iter(old.values().map(|(directory, _)| *directory)).chunks(ASKED_AT_ONCE) {
        let request = v1::FindPrunableRequest { directories: some.to_vec(), retain_ms: period.as_millis() as u64 };
        let ask = |connection| {
            let request = request.clone();
            async move { Ok(AgentsClient::new(connection).find_prunable(request).await?.into_inner().attempts) }
        };
        let attempts = node.shipping.deliver(ask).await;
        for (_, path) in attempts.iter().filter_map(|attempt| old.get(&AttemptId(*attempt))) {
            // A shared server may have added to it after its attempt's report.
            let survey = super::survey(path.clone(), node.config.output_cap_bytes).await;
            if survey.is_ok_and(|survey| survey.left_out.is_empty()) {
                let path = path.clone();
                tokio::task::spawn_blocking(move || remove_outputs(&path)).await?;
            }
        }
    }
    Ok(())
}
