//! The default store: one redb file.

mod rewrite;

use super::{Store, Term, Unit, Write, superseded};
use anyhow::{Context, Result};
use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;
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
    /// Held during each write. While the file is being written anew, it collects what the copy has yet to get.
    journal: Mutex<Option<Vec<Write>>>,
    /// No rewrite begins before then.
    resting_until: Mutex<Instant>,
}

struct RedbTerm {
    store: RedbStore,
    sequence: u64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock()
}

fn create(path: &Path) -> Result<Database> {
    Database::builder()
        .set_cache_size(CACHE_BYTES)
        .create(path)
        .with_context(|| format!("can't open the store {}", path.display()))
}

fn sequence_of(database: &Database) -> Result<u64> {
    match database.begin_read()?.open_table(SEQUENCE) {
        Err(redb::TableError::TableDoesNotExist(_)) => Ok(0),
        table => Ok(table?.get(())?.map_or(0, |number| number.value())),
    }
}

fn commit(database: &Database, sequence: u64, writes: &[Write]) -> Result<()> {
    let transaction = database.begin_write()?;
    transaction.open_table(SEQUENCE)?.insert((), sequence)?;
    let mut records = transaction.open_table(RECORDS)?;
    for (key, value) in writes {
        match value {
            Some(value) => records.insert(&**key, &**value)?,
            None => records.remove(&**key)?,
        };
    }
    drop(records);
    Ok(transaction.commit()?)
}

impl File {
    fn database(&self) -> Result<Arc<Database>> {
        let mut slot = lock(&self.database);
        match &*slot {
            Some(database) => Ok(database.clone()),
            None => Ok(slot.insert(Arc::new(create(&self.path)?)).clone()),
        }
    }

    /// Gives the new sequence number, or `None` if it wasn't at `expected`.
    fn write(&self, expected: Option<u64>, units: Vec<Unit>) -> Result<Option<u64>> {
        let mut journal = lock(&self.journal);
        // All land together, so only the last write to each key matters.
        let mut writes = Vec::from_iter(units.into_iter().flatten().rev());
        writes.sort_by(|a, b| a.0.cmp(&b.0));
        writes.dedup_by(|earlier, later| earlier.0 == later.0);
        let write = || -> Result<_> {
            let database = self.database()?;
            let current = sequence_of(&database)?;
            if expected.is_some_and(|expected| expected != current) {
                return Ok(None);
            }
            commit(&database, current + 1, &writes).map(|()| Some(current + 1))
        };
        let result = write();
        match (&result, journal.as_mut()) {
            (Ok(Some(_)), Some(journal)) => journal.extend(writes),
            (Ok(_), _) => {}
            (Err(_), _) => {
                *journal = None;
                lock(&self.database).take();
            }
        }
        result.with_context(|| format!("can't write to {}", self.path.display()))
    }
}

impl RedbStore {
    pub fn open(path: &Path) -> Result<RedbStore> {
        let file = File {
            path: path.to_owned(),
            database: Mutex::new(None),
            journal: Mutex::new(None),
            resting_until: Mutex::new(Instant::now()),
        };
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

    async fn get_many(&self, keys: &[String]) -> Result<Vec<Option<Bytes>>> {
        let keys = keys.to_vec();
        self.blocking(move |file| {
            let records = file.database()?.begin_read()?.open_table(RECORDS)?;
            keys.iter().map(|key| Ok(records.get(&**key)?.map(|value| Bytes::copy_from_slice(value.value())))).collect()
        })
        .await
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

    async fn erase_deleted(&self) -> Result<()> {
        self.blocking(File::ask_for_a_rewrite).await
    }

    async fn compact(&self) -> Result<()> {
        self.blocking(File::rewrite_if_asked).await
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
