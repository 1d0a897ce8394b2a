//! Logs, and the archives of outputs and synced directories. A log grows in a staging directory, and moves to the object store once it is complete.
//!
//! The agent keeps its copy until then, so a new leader with an empty staging directory is simply sent it again.

use crate::objects::Objects;
use crate::shared_values::SharedValues;
use anyhow::{Result, ensure};
use berth_proto::v1::{LogId, log_id::Kind};
use bytes::Bytes;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

pub(crate) const LOGS: &str = "logs/";
pub(crate) const OUTPUTS: &str = "outputs/";
pub(crate) const SNAPSHOTS: &str = "snapshots/";
const CHUNK_BYTES: u64 = 256 << 10;
/// Logs leave this much of the disk to the store, or a tenth of a small disk.
const RESERVE_BYTES: u64 = 64 << 20;
/// How long an upload may be broken off before what has arrived is stored for every controller to read.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct Logs {
    staging: PathBuf,
    objects: Objects,
    growth: SharedValues<LogId, watch::Sender<()>>,
    uploads: SharedValues<LogId, ()>,
    /// Why the last upload couldn't be stored.
    pub problem: watch::Sender<Option<String>>,
}

pub(crate) struct Upload {
    file: Arc<File>,
    pub offset: u64,
    path: PathBuf,
    /// For a log: the signal for its readers, and the sign that it is being sent.
    watchers: Option<(Arc<watch::Sender<()>>, Arc<()>)>,
}

/// As much of a log as there is now.
#[derive(Default)]
pub(crate) struct View {
    source: Option<Source>,
    pub length: u64,
    pub is_complete: bool,
}

enum Source {
    Staged(Arc<File>),
    Object(Objects, String),
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn object_name(log: LogId) -> String {
    format!("{LOGS}{}/{}", log.owner >> 12, log.file_name())
}

fn partial_name(log: LogId) -> String {
    object_name(log) + ".partial"
}

pub(crate) fn outputs_name(attempt: u64) -> String {
    format!("{OUTPUTS}{}/{attempt}.tar", attempt >> 12)
}

pub(crate) fn snapshot_name(name: &str) -> String {
    format!("{SNAPSHOTS}{name}.tar")
}

/// The object store may be a directory in which people keep files of their own.
pub(crate) fn is_berths(name: &str) -> bool {
    let Some((path, extension)) = name.split_once('.') else { return name.starts_with(crate::records::BLOBS) };
    match (&path.split('/').collect::<Vec<_>>()[..], extension) {
        (["logs", shelf, id], "run" | "server" | "run.partial" | "server.partial")
        | (["outputs", shelf, id], "tar") => id.parse::<u64>().is_ok_and(|id| (id >> 12).to_string() == *shelf),
        (["snapshots", hash], "tar") => hash.len() == 40 && hex::decode(hash).is_ok(),
        _ => false,
    }
}

fn staged_archives(staging: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    let paths = fs::read_dir(staging)?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|extension| extension == "tar")))
}

impl Logs {
    pub fn open(data_dir: &Path, objects: Objects) -> io::Result<Logs> {
        // Staged bytes aren't synced, so those from before a reboot can't be trusted. Agents still have them.
        let staging = data_dir.join("staging").join(berth_proto::boot_id()?);
        fs::create_dir_all(&staging)?;
        for entry in fs::read_dir(data_dir.join("staging"))? {
            Some(entry?.path()).filter(|path| *path != staging).map_or(Ok(()), fs::remove_dir_all)?;
        }
        staged_archives(&staging)?.try_for_each(fs::remove_file)?;
        let (growth, uploads, problem) = Default::default();
        Ok(Logs { staging, objects, growth, uploads, problem })
    }

    /// Signals each time that the log grows or is completed, for as long as the caller keeps it.
    pub fn growth(&self, log: LogId) -> Arc<watch::Sender<()>> {
        self.growth.share(log, Arc::default)
    }

    fn stage(&self, name: &str, watchers: Option<(Arc<watch::Sender<()>>, Arc<()>)>) -> Result<Upload> {
        let path = self.staging.join(name);
        let file = File::options().write(true).create(true).truncate(false).open(&path)?;
        Ok(Upload { offset: file.metadata()?.len(), file: Arc::new(file), path, watchers })
    }

    pub fn upload(&self, log: LogId) -> Result<Upload> {
        self.stage(&log.file_name(), Some((self.growth(log), self.uploads.share(log, Arc::default))))
    }

    /// Always from the start, since an archive that is made again may differ.
    pub fn upload_archive(&self) -> Result<Upload> {
        self.stage(&format!("{}.tar", berth_proto::random_id()?), None)
    }

    pub async fn complete(&self, log: LogId, upload: Upload) -> Result<()> {
        let (mut upload, partial) = (upload, self.stored(partial_name(log), false).await?);
        // A power cut has taken the end of the node's own copy.
        while let Some(partial) = partial.as_ref().filter(|partial| partial.length > upload.offset) {
            upload.append(partial.read(upload.offset).await?).await?;
        }
        self.objects.move_in(&object_name(log), &upload.path).await?;
        drop(upload);
        self.growth(log).send_replace(());
        if partial.is_some() {
            let _ = self.objects.delete(&partial_name(log)).await;
        }
        Ok(())
    }

    pub async fn complete_archive(&self, name: &str, upload: Upload) -> Result<()> {
        self.objects.move_in(name, &upload.path).await
    }

    async fn stored(&self, name: String, is_complete: bool) -> Result<Option<View>> {
        let length = self.objects.describe(&name).await?.map(|object| object.size);
        Ok(length.map(|length| View { source: Some(Source::Object(self.objects.clone(), name)), length, is_complete }))
    }

    pub async fn view(&self, log: LogId) -> Result<View> {
        // Opened first, since it may become the complete log at any moment.
        let staged = match File::open(self.staging.join(log.file_name())) {
            Ok(file) => {
                View { length: file.metadata()?.len(), source: Some(Source::Staged(file.into())), is_complete: false }
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => View::default(),
            Err(error) => return Err(error.into()),
        };
        if staged.source.is_some() && self.uploads.get(&log).is_some() {
            return Ok(staged);
        } else if let Some(complete) = self.stored(object_name(log), true).await? {
            return Ok(complete);
        }
        Ok(self
            .stored(partial_name(log), false)
            .await?
            .filter(|partial| partial.length > staged.length)
            .unwrap_or(staged))
    }

    pub async fn view_archive(&self, name: String) -> Result<View> {
        Ok(self.stored(name, true).await?.unwrap_or_default())
    }

    pub async fn delete(&self, log: LogId) -> Result<()> {
        let _ = fs::remove_file(self.staging.join(log.file_name()));
        let outputs = (log.kind() == Kind::Run).then(|| outputs_name(log.owner));
        for name in [object_name(log), partial_name(log)].into_iter().chain(outputs) {
            self.objects.delete(&name).await?;
        }
        Ok(())
    }

    fn staged(&self) -> io::Result<Vec<(LogId, fs::DirEntry)>> {
        let named = |entry: fs::DirEntry| match entry.file_name().to_str()?.split_once('.')? {
            (owner, "run") => Some((LogId::run(owner.parse().ok()?), entry)),
            (owner, "server") => Some((LogId::server(owner.parse().ok()?), entry)),
            _ => None,
        };
        Ok(fs::read_dir(&self.staging)?.flatten().filter_map(named).collect())
    }

    /// As objects: what has arrived of the logs that aren't complete.
    pub async fn unfinished(&self) -> Result<Vec<(String, View)>> {
        let mut views = Vec::new();
        for (log, _) in self.staged()? {
            views.extend(
                Some(self.view(log).await?)
                    .filter(|view| matches!(view.source, Some(Source::Staged(_))))
                    .map(|view| (partial_name(log), view)),
            );
        }
        Ok(views)
    }

    /// Whether no archive has been on its way for a moment, within `patience`.
    pub async fn archives_settle(&self, patience: Duration) -> bool {
        let settled = async {
            let mut quiet_looks = 0;
            while quiet_looks < 5 {
                tokio::time::sleep(Duration::from_millis(100)).await;
                let is_busy = staged_archives(&self.staging).is_ok_and(|mut archives| archives.next().is_some());
                quiet_looks = if is_busy { 0 } else { quiet_looks + 1 };
            }
        };
        tokio::time::timeout(patience, settled).await.is_ok()
    }

    /// Keeps what has arrived of the logs whose nodes have gone silent, which may be for good.
    pub async fn store_abandoned(&self) -> Result<()> {
        for (log, entry) in self.staged()? {
            let Ok(staged) = entry.metadata() else { continue };
            if self.uploads.get(&log).is_some() || staged.modified()?.elapsed().is_ok_and(|age| age < ABANDONED_AFTER) {
                continue;
            }
            let is_best = matches!(self.view(log).await?.source, Some(Source::Staged(_)));
            // Under another name, so that an upload which resumes meanwhile starts a new file.
            let taken = entry.path().with_extension("tar");
            if self.uploads.while_absent(&log, || fs::rename(entry.path(), &taken)).transpose()?.is_none() {
                continue;
            }
            let moved = if is_best { self.objects.move_in(&partial_name(log), &taken).await } else { Ok(()) };
            let _ = moved.as_ref().map_err(|_| fs::hard_link(&taken, entry.path()));
            let _ = fs::remove_file(taken);
            moved?;
        }
        Ok(())
    }
}

impl View {
    /// The next bytes; none at the end.
    pub async fn read(&self, offset: u64) -> Result<Bytes> {
        self.read_until(offset, self.length).await
    }

    async fn read_until(&self, offset: u64, end: u64) -> Result<Bytes> {
        match &self.source {
            None => Ok(Bytes::new()),
            Some(Source::Object(objects, name)) => objects.read(name, offset, end).await,
            Some(Source::Staged(file)) => {
                let (file, mut chunk) = (file.clone(), vec![0; end.saturating_sub(offset).min(CHUNK_BYTES) as usize]);
                blocking(move || Ok(file.read_exact_at(&mut chunk, offset).map(|()| chunk.into())?)).await
            }
        }
    }

    /// Where the last `lines` lines start.
    pub async fn tail_offset(&self, mut lines: u64) -> Result<u64> {
        // A final newline ends the last line, and starts none.
        let mut end = self.length.saturating_sub(1);
        while end > 0 && lines > 0 {
            let start = end.saturating_sub(CHUNK_BYTES);
            let chunk = self.read_until(start, end).await?;
            for (at, _) in chunk.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                lines -= 1;
                if lines == 0 {
                    return Ok(start + at as u64 + 1);
                }
            }
            end = start;
        }
        Ok(if lines == 0 { self.length } else { 0 })
    }
}

impl Upload {
    /// Writes by offset, so that a connection that is dying and its successor can only write the same bytes.
    pub async fn append(&mut self, data: Bytes) -> Result<()> {
        let (file, offset) = (self.file.clone(), self.offset);
        self.offset += data.len() as u64;
        blocking(move || {
            let disk = rustix::fs::fstatvfs(&file)?;
            let reserve = RESERVE_BYTES.min(disk.f_blocks * disk.f_frsize / 10);
            ensure!(
                data.is_empty() || disk.f_bavail * disk.f_frsize >= reserve,
                "the disk of its data directory is full"
            );
            Ok(file.write_all_at(&data, offset)?)
        })
        .await?;
        self.watchers.iter().for_each(|(growth, _)| growth.send_replace(()));
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.watchers.is_none() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
