//! `sync`: fetches a job's directory, once for all its points.

use super::shipping::Shipping;
use crate::failure::Failure;
use anyhow::Result;
use berth_client::Connection;
use berth_model::Outcome;
use berth_proto::v1::{ReadSnapshotRequest, agents_client::AgentsClient};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;

use std::time::{Duration, Instant};

const UNUSED_FOR: Duration = Duration::from_secs(600);

/// Archives by name, each with when it was last used. They may hold secrets, so they are files without a name, and go
/// with the agent. The lock is held while one is fetched.
#[derive(Default)]
pub struct Snapshots(tokio::sync::Mutex<BTreeMap<String, (File, Instant)>>);

impl Snapshots {
    pub async fn forget_all(&self) {
        // A fetch may wait long for the controller, and what it brings expires anyway.
        if let Ok(mut archives) = tokio::time::timeout(Duration::from_secs(1), self.0.lock()).await {
            archives.clear();
        }
    }

    pub async fn fetch(&self, name: &str, shipping: &Shipping, directory: &Path) -> Result<File, Failure> {
        let mut archives = self.0.lock().await;

        let archive = match archives.remove(name) {
            Some((archive, _)) => archive,
            None => shipping.deliver(|connection| download(connection, name, directory)).await?,
        };
        // Opened anew, it has an offset of its own.
        let opened = File::open(format!("/proc/self/fd/{}", archive.as_raw_fd()));
        archives.insert(name.to_owned(), (archive, Instant::now()));
        opened.map_err(|error| Failure::io("read its synced directory", error))
    }

    pub async fn forget_unused(&self) {
        loop {
            tokio::time::sleep(UNUSED_FOR / 10).await;
            self.0.lock().await.retain(|_, (_, used_at)| used_at.elapsed() < UNUSED_FOR);
        }
    }
}

/// The outer error is worth another try.
async fn download(connection: Connection, name: &str, directory: &Path) -> Result<Result<File, Failure>> {
    let unwritable = |error| Ok(Err(Failure::io("store its synced directory", error)));
    let mut archive = match tempfile::tempfile_in(directory) {
        Ok(archive) => archive,
        Err(error) => return unwritable(error),
    };
    let mut chunks =
        AgentsClient::new(connection).read_snapshot(ReadSnapshotRequest { name: name.to_owned() }).await?.into_inner();
    loop {
        let written = match chunks.message().await {
            Err(status) if status.code() == tonic::Code::NotFound => {
                return Ok(Err(Failure::new(Outcome::Failed, status.message())));
            }
            Ok(None) => return Ok(Ok(archive)),
            chunk => archive.write_all(&chunk?.unwrap_or_default().data),
        };
        if let Err(error) = written {
            return unwritable(error);
        }
    }
}
