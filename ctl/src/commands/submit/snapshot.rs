//! `sync`: packs the working directory so that equal contents give equal bytes, and uploads it unless it is there.

use crate::output::Bar;
use crate::output::failure::misuse;
use anyhow::{Context, Result};
use berth_client::{Api, Client};
use berth_model::text::{joined, show_mebibytes};
use berth_proto::v1::SnapshotUpload;
use berth_proto::{MAX_SNAPSHOT_ARCHIVE_BYTES, MAX_SNAPSHOT_BYTES};
use bytes::Bytes;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

const CHUNK_BYTES: usize = 256 << 10;
/// So that a submit from a home directory is refused soon.
const MAX_ENTRIES: usize = 200_000;
const LARGEST_NAMED: usize = 5;
/// 2000-01-01, for every file. Zip files, and so Python's wheels, can't hold a time before 1980.
const MODIFIED: u64 = 946_684_800;

pub struct Snapshot {
    archive: Bytes,
    pub sha256: Bytes,
}

fn list(root: &Path) -> Result<Vec<(PathBuf, Metadata)>> {
    let mut walk = ignore::WalkBuilder::new(root);
    walk.hidden(false).ignore(false).git_global(false).add_custom_ignore_filename(".berthignore");
    // Outside a repository, a `.gitignore` further up is about something else.
    let is_in_a_repository = root.canonicalize()?.ancestors().any(|directory| directory.join(".git").exists());
    walk.parents(is_in_a_repository).require_git(is_in_a_repository);
    walk.filter_entry(|entry| entry.file_name() != ".git").sort_by_file_name(Ord::cmp);
    let describe = |entry: Result<ignore::DirEntry, _>| -> Result<_> {
        let entry = entry?;
        Ok((entry.path().strip_prefix(root)?.to_owned(), entry.metadata()?))
    };
    walk.build().skip(1).take(MAX_ENTRIES + 1).map(describe).collect()
}

fn check_size(root: &Path, entries: &[(PathBuf, Metadata)]) -> Result<()> {
    let mut files: Vec<(u64, &Path)> =
        entries.iter().filter(|(_, found)| found.is_file()).map(|(path, found)| (found.len(), &**path)).collect();
    let total = files.iter().map(|(bytes, _)| bytes).sum::<u64>();
    let size = |bytes: u64| show_mebibytes(bytes.div_ceil(1 << 20));
    let excess = match entries.len() > MAX_ENTRIES {
        true => format!("more than the limit of {MAX_ENTRIES} files"),
        false if total > MAX_SNAPSHOT_BYTES => {
            format!("{}, which is over the limit of {}", size(total), size(MAX_SNAPSHOT_BYTES))
        }
        false => return Ok(()),
    };
    files.sort_by(|a, b| b.cmp(a));
    let largest =
        files.iter().take(LARGEST_NAMED).map(|(bytes, path)| format!("  {:>9}  {}", size(*bytes), path.display()));
    Err(misuse(format!(
        "`sync` would ship {} with {excess}. The largest files:\n{}\n\nhint: list what the job doesn't need in .berthignore",
        root.display(),
        joined(largest, "\n")
    )))
}

fn add(archive: &mut tar::Builder<Vec<u8>>, root: &Path, path: &Path, found: &Metadata) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_metadata_in_mode(found, tar::HeaderMode::Deterministic);
    header.set_mode(found.mode() & 0o777);
    header.set_mtime(MODIFIED);
    if found.is_dir() {
        archive.append_data(&mut header, path, io::empty())
    } else if found.is_symlink() {
        archive.append_link(&mut header, path, root.join(path).read_link()?)
    } else if found.is_file() {
        let mut contents = Vec::new();
        File::open(root.join(path))?.take(found.len()).read_to_end(&mut contents)?;
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, path, &*contents)
    } else {
        Ok(())
    }
}

impl Snapshot {
    pub fn take(root: &Path) -> Result<Snapshot> {
        let entries = root.read_dir().map_err(Into::into).and_then(|_| list(root));
        let entries = entries.map_err(|error| misuse(format!("`sync` can't read {}: {error:#}", root.display())))?;
        check_size(root, &entries)?;
        let mut archive = tar::Builder::new(Vec::new());
        for (path, found) in &entries {
            add(&mut archive, root, path, found)
                .map_err(|error| misuse(format!("`sync` can't read {}: {error}", root.join(path).display())))?;
        }
        let archive = Bytes::from(archive.into_inner()?);
        (archive.len() as u64 <= MAX_SNAPSHOT_ARCHIVE_BYTES)
            .then_some(())
            .context("`sync` would ship too many files")?;
        Ok(Snapshot { sha256: berth_client::fingerprint(&archive).to_vec().into(), archive })
    }

    pub async fn upload(&self, client: &Client) -> Result<()> {
        let upload = async |mut api: Api| {
            let (parts, to_send) = tokio::sync::mpsc::channel(1);
            parts.send(SnapshotUpload { sha256: self.sha256.clone(), ..Default::default() }).await?;
            let mut receipts = api.upload_snapshot(ReceiverStream::new(to_send)).await?.into_inner();
            let mut is_stored = async || {
                Ok::<_, Status>(
                    receipts.message().await?.ok_or_else(|| Status::unavailable("the upload broke off"))?.stored,
                )
            };
            if !is_stored().await? {
                let bar = Bar::of_bytes("syncing", self.archive.len() as u64);
                let chunks = self.archive.chunks(CHUNK_BYTES).map(|chunk| (self.archive.slice_ref(chunk), false));
                for (data, last) in chunks.chain([(Bytes::new(), true)]) {
                    bar.inc(data.len() as u64);
                    // The receipt says why it broke off.
                    let _ = parts.send(SnapshotUpload { data, last, ..Default::default() }).await;
                }
                is_stored().await?;
            }
            Ok(())
        };
        client.call(upload).await
    }
}
