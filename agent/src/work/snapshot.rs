//! `sync`: fetches the job's directory, once for all its points, and unpacks a fresh copy for each allocation.

use super::environment::Setting;
use super::verdict::Failure;
use crate::Node;
use crate::errand::Errand;
use anyhow::Result;
use berth_proto::Connection;
use berth_proto::v1::{ReadSnapshotRequest, agents_client::AgentsClient, attempt_ended::Outcome};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

const UNUSED_FOR: Duration = Duration::from_secs(3600);

/// The outer error is worth another try.
async fn download(connection: Connection, name: &str, path: &Path) -> Result<Result<(), Failure>> {
    let unwritable = |error| Ok(Err(Failure::io("store its synced directory", error)));
    let mut staged = match tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path)) {
        Ok(staged) => staged,
        Err(error) => return unwritable(error),
    };
    let mut chunks =
        AgentsClient::new(connection).read_snapshot(ReadSnapshotRequest { name: name.to_owned() }).await?.into_inner();
    loop {
        let written = match chunks.message().await {
            Err(status) if status.code() == tonic::Code::NotFound => {
                return Ok(Err(Failure::new(Outcome::Failed, status.message())));
            }
            Ok(None) => break,
            chunk => staged.write_all(&chunk?.unwrap_or_default().data),
        };
        if let Err(error) = written {
            return unwritable(error);
        }
    }
    staged.as_file().sync_data().and_then(|()| Ok(staged.persist(path)?)).map_or_else(unwritable, |_| Ok(Ok(())))
}

async fn fetch(node: &Node, name: &str) -> Result<File, Failure> {
    let (_turn, path) = (node.snapshots.lock().await, node.directory.snapshots().join(name));
    if !path.exists() {
        let is_unused = |entry: &fs::DirEntry| {
            entry
                .metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|at| at.elapsed().is_ok_and(|age| age > UNUSED_FOR))
        };
        fs::read_dir(node.directory.snapshots())
            .into_iter()
            .flatten()
            .flatten()
            .filter(is_unused)
            .for_each(|entry| _ = fs::remove_file(entry.path()));
        node.shipping.deliver(|connection| download(connection, name, &path)).await?;
    }
    let file = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()).map(|()| file));
    file.map_err(|error| Failure::io("read its synced directory", error))
}

pub fn directory(scratch: &Path) -> PathBuf {
    scratch.join("workdir")
}

/// The result unpacks it, which mustn't be broken off.
pub async fn prepare(
    node: &Node,
    setting: &Setting,
) -> Result<impl Future<Output = Result<(), Failure>> + use<>, Failure> {
    let archive = fetch(node, &setting.start.snapshot).await?;
    let (account, directory) = (setting.account.clone(), directory(&setting.scratch));
    Ok(async move {
        let unpack = move || Errand::Unpack(directory).run(account.as_ref(), Some(archive), io::sink());
        let unpacked = tokio::task::spawn_blocking(unpack).await.map_err(io::Error::from).flatten();
        unpacked.map_err(|error| Failure::io("unpack its synced directory", error))
    })
}
