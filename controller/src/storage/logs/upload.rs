//! A staged file that is being written.

use super::{View, blocking};
use anyhow::{Result, ensure};
use bytes::Bytes;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::watch;

/// Logs leave this much of the disk to the store, or a tenth of a small disk.
const RESERVE_BYTES: u64 = 64 << 20;

pub(crate) struct Upload {
    pub(super) file: Arc<File>,
    pub offset: u64,
    pub(super) path: PathBuf,
    /// For a log: the signal for its readers, and the sign that it is being sent.
    pub(super) watchers: Option<(Arc<watch::Sender<()>>, Arc<()>)>,
}

fn check_room(file: &File, bytes: u64) -> Result<()> {
    let disk = rustix::fs::fstatvfs(file)?;
    let reserve = RESERVE_BYTES.min(disk.f_blocks * disk.f_frsize / 10);
    ensure!(disk.f_bavail * disk.f_frsize >= reserve.saturating_add(bytes), "the disk of its data directory is full");
    Ok(())
}

impl Upload {
    /// So that an archive which can't fit doesn't first take the room of all that can.
    pub fn expect(&self, bytes: u64) -> Result<()> {
        check_room(&self.file, bytes)
    }

    /// Replaces its beginning, and adds what is longer.
    pub(super) async fn overwrite_with(&mut self, earlier: &View) -> Result<()> {
        let length = std::mem::take(&mut self.offset);
        let mut offset = 0;
        while let Some(chunk) = earlier.next(&mut offset).await? {
            self.append(chunk).await?;
        }
        self.offset = self.offset.max(length);
        Ok(())
    }

    pub fn reopen(&self) -> std::io::Result<File> {
        File::open(&self.path)
    }

    /// Writes by offset, so that a connection that is dying and its successor can only write the same bytes.
    pub async fn append(&mut self, data: Bytes) -> Result<()> {
        let file = self.file.clone();
        let offset = self.offset;
        self.offset += data.len() as u64;
        blocking(move || {
            if !data.is_empty() {
                check_room(&file, 0)?;
            }
            Ok(file.write_all_at(&data, offset)?)
        })
        .await?;
        for (growth, _) in self.watchers.iter() {
            growth.send_replace(());
        }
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
