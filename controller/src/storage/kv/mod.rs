//! An ordered key-value store with one writer at a time.

mod embedded;
mod etcd;

pub use embedded::RedbStore;
pub use etcd::EtcdStore;
pub use etcd::members::{EtcdConfig, Password};

use anyhow::Result;
use bytes::Bytes;
use std::collections::BTreeSet;
use tokio::sync::mpsc;

/// No value may be larger. It leaves room in one etcd transaction.
pub const MAX_VALUE_BYTES: usize = 1 << 20;
/// For [`Store::get_many`]. etcd's default limit on a transaction is 128.
pub const MAX_KEYS_AT_ONCE: usize = 120;

/// A value for a key, or its deletion.
pub type Write = (String, Option<Bytes>);

/// A few writes that land together or not at all.
pub type Unit = Vec<Write>;

#[tonic::async_trait]
pub trait Store: Send + Sync {
    async fn get(&self, key: &str) -> Result<Option<Bytes>>;

    async fn get_many(&self, keys: &[String]) -> Result<Vec<Option<Bytes>>> {
        let mut values = Vec::new();
        for key in keys {
            values.push(self.get(key).await?);
        }
        Ok(values)
    }

    /// In key order, up to `limit` entries under `prefix`, from `prefix + from` on. Keys come without the prefix.
    async fn scan(&self, prefix: &str, from: &str, limit: usize) -> Result<Vec<(String, Bytes)>>;

    /// As `scan`, but only keys below `prefix + end`. etcd walks a whole range, however few entries it gives.
    async fn scan_below(&self, prefix: &str, from: &str, end: &str, limit: usize) -> Result<Vec<(String, Bytes)>> {
        let entries = self.scan(prefix, from, limit).await?;
        Ok(entries.into_iter().take_while(|(key, _)| key.as_str() < end).collect())
    }

    /// Sends every entry as it was at one moment.
    async fn snapshot(&self, entries: mpsc::Sender<(String, Bytes)>) -> Result<()>;

    /// Waits until this process may write. No earlier commit, whoever sent it, can land after this returns.
    /// Meanwhile `standing_by` is told the address of each controller that leads.
    async fn lead(&self, standing_by: &(dyn for<'a> Fn(&'a str) + Sync)) -> Result<Box<dyn Term>>;

    /// Lets another controller take over at once. This one is about to exit.
    async fn resign(&self) {}

    /// Has the next `compact` leave no trace of what has been deleted, if the store can see to that.
    async fn erase_deleted(&self) -> Result<()> {
        Ok(())
    }

    /// Drops the history from before the last call.
    async fn compact(&self) -> Result<()> {
        Ok(())
    }
}

/// The right to write, until a commit fails or it is lost.
#[tonic::async_trait]
pub trait Term: Send + Sync {
    /// Durable when it returns. After an error, some first part of `units` may have landed, and the term is over.
    async fn commit(&mut self, units: Vec<Unit>) -> Result<()>;

    /// Fails if another process took over before this was called.
    async fn confirm(&mut self) -> Result<()>;

    /// Resolves when another process may have taken over.
    async fn lost(&self);

    /// Units may be joined into one of up to this many writes.
    fn writes_per_unit(&self) -> usize {
        32
    }

    /// Shows outside tools which nodes are alive. No decision rests on it.
    fn show_nodes(&self, _names: BTreeSet<String>) {}
}

fn superseded() -> anyhow::Error {
    anyhow::anyhow!("this controller no longer leads")
}
