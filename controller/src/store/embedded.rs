//! The default store: one redb file.

use super::{Store, Term, Unit, superseded};
use anyhow::{Context, Result};
use bytes::Bytes;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use tokio::sync::mpsc;

const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
const SEQUENCE: TableDefinition<(), u64> = TableDefinition::new("sequence");
const CACHE_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct RedbStore(Arc<File>);

struct File {
    path: PathBuf,
    /// Dropped after a failed write, since redb refuses all further work until it is opened again.
    database: Mutex<Option<Arc<Database>>>,
}

struct RedbTerm {
    store: RedbStore,
    sequence: u64,
}

impl File {
    fn database(&self) -> Result<Arc<Database>> {
        let mut slot = self.database.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(database) = &*slot {
            return Ok(database.clone());
        }
        let database = Database::builder().set_cache_size(CACHE_BYTES).create(&self.path);
        Ok(slot
            .insert(Arc::new(database.with_context(|| format!("can't open the store {}", self.path.display()))?))
            .clone())
    }

    /// Gives the new sequence number, or `None` if it wasn't at `expected`.
    fn write(&self, expected: Option<u64>, units: Vec<Unit>) -> Result<Option<u64>> {
        let write = || -> Result<_> {
            let transaction = self.database()?.begin_write()?;
            let (mut sequence, mut records) = (transaction.open_table(SEQUENCE)?, transaction.open_table(RECORDS)?);
            let current = sequence.get(())?.map_or(0, |number| number.value());
            if expected.is_some_and(|expected| expected != current) {
                return Ok(None);
            }
            sequence.insert((), current + 1)?;
            for (key, value) in units.into_iter().flatten() {
                match value {
                    Some(value) => records.insert(&*key, &*value)?,
                    None => records.remove(&*key)?,
                };
            }
            drop((sequence, records));
            transaction.commit()?;
            Ok(Some(current + 1))
        };
        write().with_context(|| format!("can't write to {}", self.path.display())).inspect_err(|_| {
            self.database.lock().unwrap_or_else(PoisonError::into_inner).take();
        })
    }
}

impl RedbStore {
    pub fn open(path: &Path) -> Result<RedbStore> {
        let file = File { path: path.to_owned(), database: Mutex::new(None) };
        if file.database()?.begin_read()?.open_table(RECORDS).is_err() {
            file.write(None, Vec::new())?;
        }
        Ok(RedbStore(Arc::new(file)))
    }

    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&File) -> Result<T> + Send + 'static) -> Result<T> {
        let file = self.0.clone();
        tokio::task::spawn_blocking(move || work(&file)).await?
    }
}

#[tonic::async_trait]
impl Store for RedbStore {
    /// One key is a few cached pages, which is quicker than a trip to another thread.
    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let records = self.0.database()?.begin_read()?.open_table(RECORDS)?;
        Ok(records.get(key)?.map(|value| Bytes::copy_from_slice(value.value())))
    }

    async fn scan(&self, prefix: &str, from: &str, limit: usize) -> Result<Vec<(String, Bytes)>> {
        let (prefix, start) = (prefix.to_owned(), format!("{prefix}{from}"));
        self.blocking(move |file| {
            let records = file.database()?.begin_read()?.open_table(RECORDS)?;
            let mut entries = Vec::new();
            for entry in records.range(start.as_str()..)?.take(limit) {
                let (key, value) = entry?;
                let Some(key) = key.value().strip_prefix(&prefix) else { break };
                entries.push((key.to_owned(), Bytes::copy_from_slice(value.value())));
            }
            Ok(entries)
        })
        .await
    }

    async fn snapshot(&self, entries: mpsc::Sender<(String, Bytes)>) -> Result<()> {
        self.blocking(move |file| {
            for entry in file.database()?.begin_read()?.open_table(RECORDS)?.iter()? {
                let (key, value) = entry?;
                entries.blocking_send((key.value().to_owned(), Bytes::copy_from_slice(value.value())))?;
            }
            Ok(())
        })
        .await
    }

    async fn lead(&self, _: &(dyn for<'a> Fn(&'a str) + Sync)) -> Result<Box<dyn Term>> {
        let sequence = self.blocking(|file| file.write(None, Vec::new())).await?.ok_or_else(superseded)?;
        Ok(Box::new(RedbTerm { store: self.clone(), sequence }))
    }
}

#[tonic::async_trait]
impl Term for RedbTerm {
    async fn commit(&mut self, units: Vec<Unit>) -> Result<()> {
        let expected = Some(self.sequence);
        self.sequence = self.store.blocking(move |file| file.write(expected, units)).await?.ok_or_else(superseded)?;
        Ok(())
    }

    /// No other process can open the file.
    async fn confirm(&mut self) -> Result<()> {
        Ok(())
    }

    async fn lost(&self) {
        std::future::pending().await
    }
}
