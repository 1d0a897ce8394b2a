//! Output directories: sending a copy of each to the controller, and pruning old ones.

use crate::Node;
use crate::account::Account;
use crate::errand::Errand;
use anyhow::Result;
use berth_proto::Connection;
use berth_proto::v1::{AttemptEnded, OutputsUpload, agents_client::AgentsClient};
use berth_spec::units::show_mebibytes;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use walkdir::WalkDir;

const CHUNK_BYTES: usize = 256 << 10;
const PRUNING: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(3600);

/// Notes in the report whether the attempt's outputs follow, and sends them.
pub async fn hand_in(node: &Arc<Node>, report: &mut AttemptEnded) {
    let (directory, cap) = (PathBuf::from(&report.output_dir), node.config.output_cap_bytes);
    // `--retain` counts from here.
    let _ = File::open(&directory).and_then(|directory| directory.set_modified(SystemTime::now()));
    if fs::read_dir(&directory).map_or(true, |mut entries| entries.next().is_none()) {
        return;
    }
    let measure = move || {
        let account = Account::owner_of(&directory);
        Errand::FitsWithin(directory, cap).ask::<bool>(account)
    };
    report.has_outputs = async { tokio::task::spawn_blocking(measure).await?.await }.await.unwrap_or_default();
    if report.has_outputs {
        // Without the link, on a full disk, they are still sent unless the agent restarts first.
        let _ = std::os::unix::fs::symlink(&report.output_dir, node.directory.shipment(report.attempt));
        ship(node, report.attempt, report.output_dir.clone().into());
    } else {
        let cap = show_mebibytes(cap >> 20);
        report
            .warnings
            .push(format!("its output directory is over the `--output-cap` of {cap}, so it is only on its node"));
    }
}

pub fn resume(node: &Arc<Node>) -> Result<()> {
    for attempt in node.directory.shipments()? {
        let _ = fs::read_link(node.directory.shipment(attempt)).map(|directory| ship(node, attempt, directory));
    }
    Ok(())
}

fn ship(node: &Arc<Node>, attempt: u64, directory: PathBuf) {
    let node = node.clone();
    tokio::spawn(async move {
        let _turn = node.shipping.outputs_at_once.acquire().await;
        node.shipping.deliver(|connection| upload(connection, attempt, directory.clone())).await;
        let _ = fs::remove_file(node.directory.shipment(attempt));
    });
}

struct Parts(u64, mpsc::Sender<OutputsUpload>);

impl Parts {
    fn send(&self, data: &[u8], last: bool) -> io::Result<()> {
        let part = OutputsUpload { attempt: self.0, data: data.to_vec().into(), last };
        self.1.blocking_send(part).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for &Parts {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.send(data, false).map(|()| data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn upload(connection: Connection, attempt: u64, directory: PathBuf) -> Result<()> {
    let (parts, to_send) = mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        let parts = Parts(attempt, parts);
        let (account, out) = (Account::owner_of(&directory), BufWriter::with_capacity(CHUNK_BYTES, &parts));
        Errand::Pack(directory).run(account.as_ref(), None, out).and_then(|()| parts.send(&[], true))
    });
    Ok(AgentsClient::new(connection).upload_outputs(ReceiverStream::new(to_send)).await.map(drop)?)
}

pub async fn prune_forever(node: Arc<Node>) {
    let mut changes = node.retain.subscribe();
    loop {
        let period = node.config.retain.or(*changes.borrow_and_update());
        if let Some(period) = period {
            let node = node.clone();
            let _ = tokio::task::spawn_blocking(move || prune(&node, period)).await;
        }
        let pause = period.map_or(PRUNING.end, |period| (period / 10).clamp(PRUNING.start, PRUNING.end));
        let _ = tokio::time::timeout(pause, changes.changed()).await;
    }
}

fn prune(node: &Node, period: Duration) {
    for entry in WalkDir::new(node.directory.outputs()).min_depth(2).max_depth(2).into_iter().flatten() {
        let Some(attempt) = entry.file_name().to_str().and_then(|name| name.split_once('-')?.1.parse().ok()) else {
            continue;
        };
        let is_in_use = || {
            let entries = node.books.lock();
            entries.handles.contains_key(&attempt) || entries.ledger.attempts().contains(&attempt)
        };
        let age = entry.metadata().ok().and_then(|directory| directory.modified().ok()?.elapsed().ok());
        if age > Some(period) && !is_in_use() && !node.directory.shipment(attempt).exists() {
            crate::errand::remove(entry.path(), Account::owner_of(entry.path()).as_ref());
        }
    }
}
