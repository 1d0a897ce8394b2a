//! Logs, and the archives of outputs and synced directories. A log grows in a staging directory, and moves to the object store once it is complete.
//!
//! The agent keeps its copy until then, so a new leader with an empty staging directory is simply sent it again.

mod abandoned;
mod names;
mod upload;
mod view;

pub(crate) use names::{
    LOGS, OUTPUTS, READINGS, SNAPSHOTS, history_name, is_berths, log_of, outputs_name, snapshot_name, snapshot_of,
};
pub(crate) use upload::Upload;
pub(crate) use view::View;

use crate::shared_values::SharedValues;
use crate::storage::objects::Objects;
use anyhow::Result;
use berth_model::{AttemptId, LogId};
use names::{object_name, partial_name};
use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use view::Source;

pub(crate) struct Logs {
    staging: PathBuf,
    objects: Objects,
    growth: SharedValues<LogId, watch::Sender<()>>,
    uploads: SharedValues<LogId, ()>,
    /// By attempt, for as long as its outputs are being received.
    pub outputs: SharedValues<AttemptId, ()>,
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
        let staging = data_dir.join("staging").join(berth_host::boot_id()?);
        fs::create_dir_all(&staging)?;
        for entry in fs::read_dir(data_dir.join("staging"))? {
            Some(entry?.path()).filter(|path| *path != staging).map_or(Ok(()), fs::remove_dir_all)?;
        }
        staged_archives(&staging)?.try_for_each(fs::remove_file)?;
        let (growth, uploads, outputs, problem) = Default::default();
        Ok(Logs { staging, objects, growth, uploads, outputs, problem })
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
        self.stage(&format!("{}.tar", berth_host::random_id()?), None)
    }

    /// A power cut can take the end of the node's copy, or leave zeros in it, so what had arrived before counts first.
    pub async fn complete(&self, log: LogId, mut upload: Upload) -> Result<()> {
        let (complete, partial) =
            tokio::try_join!(self.stored(object_name(log), true), self.stored(partial_name(log), false))?;
        let length = upload.offset.max(partial.as_ref().map_or(0, |partial| partial.length));
        if complete.as_ref().is_some_and(|complete| complete.length >= length) {
            fs::remove_file(&upload.path)?;
        } else {
            for earlier in partial.iter().chain(&complete) {
                upload.overwrite_with(earlier).await?;
            }
            self.objects.move_in(&object_name(log), &upload.path).await?;
        }
        drop(upload);
        self.growth(log).send_replace(());
        if partial.is_some() {
            let _ = self.objects.delete(&partial_name(log)).await;
        }
        Ok(())
    }

    /// One that is there already stays, unless this one has more.
    pub async fn complete_archive(&self, name: &str, upload: Upload) -> Result<()> {
        if self.objects.describe(name).await?.is_some_and(|present| present.size >= upload.offset) {
            return Ok(());
        }
        self.objects.move_in(name, &upload.path).await
    }

    async fn stored(&self, name: String, is_complete: bool) -> Result<Option<View>> {
        let length = self.objects.describe(&name).await?.map(|object| object.size);
        Ok(length.map(|length| View { source: Some(Source::Object(self.objects.clone(), name)), length, is_complete }))
    }

    fn view_staged(&self, log: LogId) -> Result<View> {
        match File::open(self.staging.join(log.file_name())) {
            Ok(file) => Ok(View {
                length: file.metadata()?.len(),
                source: Some(Source::Staged(file.into())),
                is_complete: false,
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(View::default()),
            Err(error) => Err(error.into()),
        }
    }

    /// For an attempt that runs. While its node is sending, this doesn't ask the object store.
    pub async fn view_growing(&self, log: LogId) -> Result<View> {
        let staged = self.view_staged(log)?;
        if staged.source.is_some() && self.uploads.get(&log).is_some() { Ok(staged) } else { self.view(log).await }
    }

    /// The longest copy that there is.
    pub async fn view(&self, log: LogId) -> Result<View> {
        // Opened first, since it may become the complete log at any moment.
        let staged = self.view_staged(log)?;
        let stored = async {
            match self.stored(object_name(log), true).await? {
                None => self.stored(partial_name(log), false).await,
                complete => Ok(complete),
            }
        };
        match stored.await {
            Ok(Some(stored)) if stored.is_complete || stored.length > staged.length => Ok(stored),
            Err(error) if staged.source.is_none() => Err(error),
            _ => Ok(staged),
        }
    }

    pub async fn view_archive(&self, name: String) -> Result<View> {
        Ok(self.stored(name, true).await?.unwrap_or_default())
    }

    pub fn is_receiving(&self, log: LogId) -> bool {
        self.uploads.get(&log).is_some() || matches!(log, LogId::Run(attempt) if self.outputs.get(&attempt).is_some())
    }

    /// With the outputs of their attempts. Listing first spares a call for each object that could exist.
    pub async fn delete(&self, logs: &HashSet<LogId>) -> Result<()> {
        for log in logs {
            let _ = fs::remove_file(self.staging.join(log.file_name()));
        }
        for shelf in BTreeSet::from_iter(logs.iter().copied().flat_map(names::shelves)) {
            let mut names = self.objects.names(&shelf).await?;
            names.retain(|name| log_of(name).is_some_and(|log| logs.contains(&log)));
            self.objects.delete_all(names).await?;
        }
        Ok(())
    }

    /// The logs whose files end in `suffix`, after their kind.
    fn staged(&self, suffix: &str) -> io::Result<Vec<(LogId, fs::DirEntry)>> {
        let named = |entry: fs::DirEntry| {
            Some((LogId::from_file_name(entry.file_name().to_str()?.strip_suffix(suffix)?)?, entry))
        };
        Ok(fs::read_dir(&self.staging)?.flatten().filter_map(named).collect())
    }

    /// As objects: what has arrived of the logs that aren't complete.
    pub async fn unfinished(&self) -> Result<Vec<(String, View)>> {
        let mut views = Vec::new();
        for (log, _) in self.staged("")? {
            views.extend(
                Some(self.view(log).await?)
                    .filter(|view| matches!(view.source, Some(Source::Staged(_))))
                    .map(|view| (partial_name(log), view)),
            );
        }
        Ok(views)
    }

    /// Whether no archive has been on its way for a moment, within `limit`.
    pub async fn archives_settle(&self, limit: Duration) -> bool {
        let settled = async {
            let mut quiet_looks = 0;
            while quiet_looks < 5 {
                tokio::time::sleep(Duration::from_millis(100)).await;
                let is_busy = staged_archives(&self.staging).is_ok_and(|mut archives| archives.next().is_some());
                quiet_looks = if is_busy { 0 } else { quiet_looks + 1 };
            }
        };
        tokio::time::timeout(limit, settled).await.is_ok()
    }
}
