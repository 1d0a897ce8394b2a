//! Logs, and the archives of outputs and synced directories. A log grows in a staging directory, and moves to the object store once it is complete.
//!
//! The agent keeps its copy until then, so a new leader with an empty staging directory is simply sent it again.

mod names;
mod upload;
mod view;

pub(crate) use names::{LOGS, OUTPUTS, SNAPSHOTS, is_berths, outputs_name, snapshot_name};
pub(crate) use upload::Upload;
pub(crate) use view::View;

use crate::objects::Objects;
use crate::shared_values::SharedValues;
use anyhow::Result;
use berth_proto::v1::{LogId, log_id::Kind};
use names::{object_name, partial_name};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use view::Source;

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

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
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
        let mut offset = upload.offset;
        while let Some(partial) = &partial
            && let Some(chunk) = partial.next(&mut offset).await?
        {
            upload.append(chunk).await?;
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
