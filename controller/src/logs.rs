//! Logs on the controller's disk. One grows in a staging directory, and is moved into place once it is complete.

use crate::shared_values::SharedValues;
use berth_proto::v1::LogId;
use bytes::Bytes;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::watch;

const CHUNK_BYTES: u64 = 256 << 10;

pub(crate) struct Logs {
    staging: PathBuf,
    complete: PathBuf,
    growth: SharedValues<LogId, watch::Sender<()>>,
}

pub(crate) struct Upload {
    file: Arc<File>,
    pub offset: u64,
    staged: PathBuf,
    complete: PathBuf,
    growth: Arc<watch::Sender<()>>,
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

impl Logs {
    pub fn open(data_dir: &Path) -> io::Result<Logs> {
        // Staged bytes aren't synced, so those from before a reboot can't be trusted. Agents still have them.
        let staging = data_dir.join("staging").join(berth_proto::boot_id()?);
        fs::create_dir_all(&staging)?;
        for entry in fs::read_dir(data_dir.join("staging"))? {
            Some(entry?.path()).filter(|path| *path != staging).map_or(Ok(()), fs::remove_dir_all)?;
        }
        Ok(Logs { staging, complete: data_dir.join("objects/logs"), growth: SharedValues::default() })
    }

    fn paths(&self, log: LogId) -> (PathBuf, PathBuf) {
        let name = log.file_name();
        (self.staging.join(&name), self.complete.join((log.owner >> 12).to_string()).join(name))
    }

    /// Signals each time that the log grows or is completed, for as long as the caller keeps it.
    pub fn growth(&self, log: LogId) -> Arc<watch::Sender<()>> {
        self.growth.share(log, Arc::default)
    }

    pub fn is_complete(&self, log: LogId) -> bool {
        self.paths(log).1.exists()
    }

    /// `None` if the log is complete already.
    pub async fn upload(&self, log: LogId) -> io::Result<Option<Upload>> {
        let ((staged, complete), growth) = (self.paths(log), self.growth(log));
        blocking(move || {
            if complete.exists() {
                return Ok(None);
            }
            let file = File::options().write(true).create(true).truncate(false).open(&staged)?;
            Ok(Some(Upload { offset: file.metadata()?.len(), file: Arc::new(file), staged, complete, growth }))
        })
        .await
    }

    async fn with_file<T: Default + Send + 'static>(
        &self,
        log: LogId,
        work: impl FnOnce(File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (staged, complete) = self.paths(log);
        // The complete file is tried twice, since the staged one may become it in between.
        blocking(move || {
            match File::open(&complete).or_else(|_| File::open(staged)).or_else(|_| File::open(&complete)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
                file => work(file?),
            }
        })
        .await
    }

    /// The next bytes; none at the present end.
    pub async fn read(&self, log: LogId, offset: u64) -> io::Result<Bytes> {
        self.with_file(log, move |file| {
            let mut chunk = vec![0; file.metadata()?.len().saturating_sub(offset).min(CHUNK_BYTES) as usize];
            file.read_exact_at(&mut chunk, offset)?;
            Ok(chunk.into())
        })
        .await
    }

    pub async fn length(&self, log: LogId) -> io::Result<u64> {
        self.with_file(log, |file| Ok(file.metadata()?.len())).await
    }

    /// Where the last `lines` lines start.
    pub async fn tail_offset(&self, log: LogId, mut lines: u64) -> io::Result<u64> {
        self.with_file(log, move |file| {
            let length = file.metadata()?.len();
            // A final newline ends the last line, and starts none.
            let mut end = length.saturating_sub(1);
            while end > 0 && lines > 0 {
                let start = end.saturating_sub(CHUNK_BYTES);
                let mut chunk = vec![0; (end - start) as usize];
                file.read_exact_at(&mut chunk, start)?;
                for (at, _) in chunk.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                    lines -= 1;
                    if lines == 0 {
                        return Ok(start + at as u64 + 1);
                    }
                }
                end = start;
            }
            Ok(if lines == 0 { length } else { 0 })
        })
        .await
    }
}

impl Upload {
    /// Writes by offset, so that a connection that is dying and its successor can only write the same bytes.
    pub async fn append(&mut self, data: Bytes) -> io::Result<()> {
        let (file, offset) = (self.file.clone(), self.offset);
        self.offset += data.len() as u64;
        blocking(move || file.write_all_at(&data, offset)).await?;
        self.growth.send_replace(());
        Ok(())
    }

    pub async fn complete(self) -> io::Result<()> {
        blocking(move || {
            self.file.sync_data()?;
            let directory = self.complete.parent().unwrap_or(&self.complete);
            fs::create_dir_all(directory)?;
            fs::rename(&self.staged, &self.complete)?;
            self.growth.send_replace(());
            File::open(directory)?.sync_all()
        })
        .await
    }
}
