//! Writes the store's file anew after a removal, since redb leaves deleted records readable in its free pages.
//!
//! Commits go on meanwhile, and are held up only while the copy catches up with them.

use super::{File, RECORDS, commit, create, lock, sequence_of};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use redb::{ReadableDatabase, ReadableTable};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

const BATCH_BYTES: usize = 4 << 20;
/// After a rewrite, the store rests for this many times as long.
const REST: u32 = 4;

impl File {
    /// It is there from a removal until the rewrite, whatever happens in between.
    fn request_file(&self) -> PathBuf {
        self.path.with_extension("stale")
    }

    fn sync_directory(&self) -> Result<()> {
        let directory = self.path.parent().filter(|parent| !parent.as_os_str().is_empty());
        Ok(fs::File::open(directory.unwrap_or(Path::new(".")))?.sync_all()?)
    }

    pub(super) fn ask_for_a_rewrite(&self) -> Result<()> {
        fs::File::create(self.request_file())?;
        self.sync_directory()
    }

    pub(super) fn rewrite_if_asked(&self) -> Result<()> {
        let began = Instant::now();
        if !self.request_file().exists() || began < *lock(&self.resting_until) {
            return Ok(());
        }
        let staged = self.path.with_extension("new");
        let _ = fs::remove_file(&staged);
        let result = self.rewrite(&staged);
        *lock(&self.journal) = None;
        let _ = fs::remove_file(&staged);
        *lock(&self.resting_until) = Instant::now() + began.elapsed() * REST;
        result.with_context(|| format!("can't write {} anew, to erase the removed jobs in it", self.path.display()))?;
        Ok(fs::remove_file(self.request_file())?)
    }

    fn rewrite(&self, staged: &Path) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.path)?;
        ensure!(disk.f_bavail * disk.f_frsize > self.path.metadata()?.len(), "its disk has no room for a copy");
        let old = self.database()?;
        let new = create(staged)?;
        let reading = {
            let mut journal = lock(&self.journal);
            *journal = Some(Vec::new());
            old.begin_read()?
        };
        let mut batch = Vec::new();
        let mut bytes = 0;
        for entry in reading.open_table(RECORDS)?.iter()? {
            let (key, value) = entry?;
            bytes += key.value().len() + value.value().len();
            batch.push((key.value().to_owned(), Some(Bytes::copy_from_slice(value.value()))));
            if bytes >= BATCH_BYTES {
                commit(&new, 0, &std::mem::take(&mut batch))?;
                bytes = 0;
            }
        }
        commit(&new, 0, &batch)?;

        let mut journal = lock(&self.journal);
        commit(&new, sequence_of(&old)?, &journal.take().context("a write failed meanwhile")?)?;
        let mut slot = lock(&self.database);
        fs::rename(staged, &self.path)?;
        *slot = Some(Arc::new(new));
        drop(slot);
        self.sync_directory()
    }
}

#[cfg(test)]
mod tests {
    use crate::storage::kv::{RedbStore, Store};
    use bytes::Bytes;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_rewrite_erases_what_was_deleted_and_keeps_every_commit_that_came_meanwhile() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store.redb");
        let store = RedbStore::open(&path).unwrap();
        let mut term = store.lead(&|_| {}).await.unwrap();
        let put = |key: String, value: Vec<u8>| vec![(key, Some(Bytes::from(value)))];
        term.commit((0..600).map(|n| put(format!("old/{n}"), vec![1; 10_000])).collect()).await.unwrap();
        term.commit(vec![put("secret".into(), b"hunter2".repeat(100_000))]).await.unwrap();
        term.commit(vec![vec![("secret".into(), None)]]).await.unwrap();
        let holds_it = || std::fs::read(&path).unwrap().windows(7).any(|bytes| bytes == b"hunter2");
        assert!(holds_it());

        store.erase_deleted().await.unwrap();
        let rewriting = tokio::spawn({
            let store = store.clone();
            async move { store.compact().await.unwrap() }
        });
        let mut commits = 0;
        while !rewriting.is_finished() || commits == 0 {
            term.commit(vec![put(format!("new/{commits}"), vec![2])]).await.unwrap();
            commits += 1;
        }
        rewriting.await.unwrap();
        assert!(!holds_it());
        drop((term, store));
        let store = RedbStore::open(&path).unwrap();
        assert_eq!(store.scan("old/", "", usize::MAX).await.unwrap().len(), 600);
        assert_eq!(store.scan("new/", "", usize::MAX).await.unwrap().len(), commits);
    }
}
