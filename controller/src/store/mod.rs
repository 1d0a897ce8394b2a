//! An ordered key-value store with one writer at a time.

mod embedded;
mod etcd;
mod etcd_leases;

pub use embedded::RedbStore;
pub use etcd::EtcdStore;

use anyhow::Result;
use bytes::Bytes;

/// No value may be larger. It leaves room in one etcd transaction.
pub const MAX_VALUE_BYTES: usize = 1 << 20;

/// A value for a key, or its deletion.
pub type Write = (String, Option<Bytes>);

/// A few writes that land together or not at all.
pub type Unit = Vec<Write>;

#[tonic::async_trait]
pub trait Store: Send + Sync {
    async fn get(&self, key: &str) -> Result<Option<Bytes>>;

    /// In key order, up to `limit` entries under `prefix`, from `prefix + from` on. Keys come without the prefix.
    async fn scan(&self, prefix: &str, from: &str, limit: usize) -> Result<Vec<(String, Bytes)>>;

    /// Waits until this process may write. No earlier commit, whoever sent it, can land after this returns.
    async fn lead(&self) -> Result<Box<dyn Term>>;
}

/// The right to write, until a commit fails or it is lost.
#[tonic::async_trait]
pub trait Term: Send + Sync {
    /// Durable when it returns. After an error, some first part of `units` may have landed, and the term is over.
    async fn commit(&mut self, units: Vec<Unit>) -> Result<()>;

    /// Resolves when another process may have taken over.
    async fn lost(&self);

    /// Shows outside tools which nodes are alive. No decision rests on it.
    fn show_nodes(&self, _names: Vec<String>) {}
}

fn superseded() -> anyhow::Error {
    anyhow::anyhow!("this controller no longer leads")
}
