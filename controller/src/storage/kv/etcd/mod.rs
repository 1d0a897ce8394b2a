//! The store in etcd. Every write is conditional on leadership and on a sequence number.

pub(crate) mod election;
pub(crate) mod history;
pub(crate) mod leases;
pub(crate) mod members;

use super::{MAX_VALUE_BYTES, Store, Term, Unit, superseded};
use anyhow::{Context, Result, bail};
use bytes::Bytes;
use election::campaign;
use etcd_client::{Compare, CompareOp, GetOptions, GetResponse, Txn, TxnOp, TxnOpResponse};
use history::History;
use leases::Lease;
use members::{EtcdConfig, Members, Refused};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

/// etcd's default limit is 128, and the sequence number takes one.
const MAX_TRANSACTION_WRITES: usize = 120;
const SNAPSHOT_PAGE: i64 = 200;
/// No key has this byte, since keys are UTF-8.
const PAST_ALL: &[u8] = &[0xff];

#[derive(Clone)]
pub struct EtcdStore(Arc<Inner>);

struct Inner {
    members: Arc<Members>,
    prefix: String,
    address: String,
    /// The latest lease, which the next campaign revokes so that it needn't wait for it. The file has it too.
    lease: AtomicI64,
    lease_file: PathBuf,
    history: tokio::sync::Mutex<History>,
}

struct EtcdTerm {
    store: EtcdStore,
    lease: Lease,
    is_leader: Compare,
    /// The revision at which the sequence key was last written.
    sequence: i64,
    nodes: watch::Sender<BTreeSet<String>>,
    _mirror: JoinSet<()>,
}

impl EtcdStore {
    pub(crate) const LEASE_FILE: &str = "etcd.lease";

    /// `data_dir` must be this controller's alone. `address` is where the others reach it while it leads.
    pub async fn connect(config: &EtcdConfig, data_dir: &Path, address: &str) -> Result<EtcdStore> {
        let lease_file = data_dir.join(Self::LEASE_FILE);
        let store = EtcdStore(Arc::new(Inner {
            members: Arc::new(Members::new(config)?),
            prefix: format!("{}/", config.prefix.trim_end_matches('/')),
            address: address.to_owned(),
            lease: std::fs::read_to_string(&lease_file).ok().and_then(|text| text.parse().ok()).unwrap_or(0).into(),
            lease_file,
            history: History::new(config.compact).into(),
        }));
        while let Err(error) = store.get(crate::storage::records::CLUSTER).await {
            if error.is::<Refused>() {
                bail!("{error}: check --etcd (URLs such as http://HOST:2379), --etcd-user and the TLS files");
            }
            tracing::warn!("waiting for etcd: {error:#}");
        }
        Ok(store)
    }

    fn record_key(&self, key: &str) -> String {
        format!("{}records/{key}", self.0.prefix)
    }

    fn sequence_key(&self) -> String {
        format!("{}sequence", self.0.prefix)
    }

    async fn read(&self, key: &str, options: Option<GetOptions>) -> Result<GetResponse> {
        let options = &options;
        let read = |etcd: etcd_client::Client| async move {
            etcd.kv_client().max_decoding_message_size(usize::MAX).get(key, options.clone()).await
        };
        self.0.members.ask(read).await
    }

    /// A `revision` of 0 is the present.
    async fn page(
        &self,
        prefix: &str,
        (from, end): (&str, &[u8]),
        limit: i64,
        revision: i64,
    ) -> Result<Vec<(String, Bytes)>> {
        let prefix = self.record_key(prefix);
        let range = GetOptions::new().with_range([prefix.as_bytes(), end].concat());
        let response =
            self.read(&format!("{prefix}{from}"), Some(range.with_limit(limit).with_revision(revision))).await?;
        let entry = |entry: &etcd_client::KeyValue| {
            (String::from_utf8_lossy(&entry.key()[prefix.len()..]).into_owned(), Bytes::copy_from_slice(entry.value()))
        };
        Ok(response.kvs().iter().map(entry).collect())
    }

    /// etcd's present revision, and the one at which the sequence key was last written.
    async fn revisions(&self) -> Result<(i64, i64)> {
        let response = self.read(&self.sequence_key(), None).await?;
        let present = response.header().context("etcd gave no revision")?.revision();
        Ok((present, response.kvs().first().map_or(0, |sequence| sequence.mod_revision())))
    }
}

#[tonic::async_trait]
impl Store for EtcdStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let response = self.read(&self.record_key(key), None).await?;
        Ok(response.kvs().first().map(|entry| Bytes::copy_from_slice(entry.value())))
    }

    async fn get_many(&self, keys: &[String]) -> Result<Vec<Option<Bytes>>> {
        let txn = &Txn::new().and_then(Vec::from_iter(keys.iter().map(|key| TxnOp::get(self.record_key(key), None))));
        let read = |etcd: etcd_client::Client| async move {
            etcd.kv_client().max_decoding_message_size(usize::MAX).txn(txn.clone()).await
        };
        let value = |response| match response {
            TxnOpResponse::Get(found) => found.kvs().first().map(|entry| Bytes::copy_from_slice(entry.value())),
            _ => None,
        };
        Ok(self.0.members.ask(read).await?.op_responses().into_iter().map(value).collect())
    }

    async fn scan(&self, prefix: &str, from: &str, limit: usize) -> Result<Vec<(String, Bytes)>> {
        self.page(prefix, (from, PAST_ALL), limit as i64, 0).await
    }

    async fn scan_below(&self, prefix: &str, from: &str, end: &str, limit: usize) -> Result<Vec<(String, Bytes)>> {
        self.page(prefix, (from, end.as_bytes()), limit as i64, 0).await
    }

    async fn snapshot(&self, entries: mpsc::Sender<(String, Bytes)>) -> Result<()> {
        let (revision, _) = self.revisions().await?;
        let mut from = String::new();
        while let page = self.page("", (&from, PAST_ALL), SNAPSHOT_PAGE, revision).await?
            && let Some((last, _)) = page.last()
        {
            from = format!("{last}\0");
            for entry in page {
                entries.send(entry).await?;
            }
        }
        Ok(())
    }

    async fn lead(&self, standing_by: &(dyn for<'a> Fn(&'a str) + Sync)) -> Result<Box<dyn Term>> {
        let Inner { members, prefix, address, lease_file, .. } = &*self.0;
        self.resign().await;
        let lease = Lease::new(members.clone()).await?;
        self.0.lease.store(lease.id, Ordering::Relaxed);
        // A full disk is no reason not to lead.
        let _ = std::fs::write(lease_file, lease.id.to_string());
        let candidates = format!("{prefix}leader/");
        let is_leader = tokio::select! {
            elected = campaign(members, &candidates, &lease, address, standing_by) => elected?,
            () = lease.expired() => bail!("etcd has no quorum, or can't be reached (its lease there ran out)"),
        };
        let nodes = watch::Sender::default();
        let mut mirror = JoinSet::new();
        let alive = format!("{prefix}alive/");
        mirror.spawn(leases::mirror_nodes(members.clone(), alive, is_leader.clone(), nodes.subscribe()));
        // Earlier leaders' keys are gone, so none of their commits can land any more.
        let (_, sequence) = self.revisions().await?;
        Ok(Box::new(EtcdTerm { store: self.clone(), lease, is_leader, sequence, nodes, _mirror: mirror }))
    }

    async fn resign(&self) {
        let lease = self.0.lease.load(Ordering::Relaxed);
        if lease != 0 {
            let _ = tokio::time::timeout(Duration::from_secs(1), leases::revoke(&self.0.members, lease)).await;
        }
    }

    async fn compact(&self) -> Result<()> {
        let (present, _) = self.revisions().await?;
        self.0.history.lock().await.trim(&self.0.members, &self.0.prefix, present).await
    }
}

impl EtcdTerm {
    fn conditions(&self) -> Txn {
        let in_sequence = Compare::mod_revision(self.store.sequence_key(), CompareOp::Equal, self.sequence);
        Txn::new().when([self.is_leader.clone(), in_sequence])
    }

    /// Advances the sequence along with `writes`.
    async fn transact(&mut self, writes: BTreeMap<String, Option<Bytes>>) -> Result<()> {
        let operation = |(key, value): (String, Option<Bytes>)| match value {
            Some(value) => TxnOp::put(self.store.record_key(&key), value, None),
            None => TxnOp::delete(self.store.record_key(&key), None),
        };
        // It may be sent to several members. One copy lands, and the others find its stamp.
        let key = self.store.sequence_key();
        let stamp = format!("{:x} {}", self.lease.id, self.sequence);
        let operations: Vec<TxnOp> =
            writes.into_iter().map(operation).chain([TxnOp::put(key.clone(), stamp.clone(), None)]).collect();
        let txn = &self.conditions().and_then(operations).or_else([TxnOp::get(key, None)]);
        let response = self.store.0.members.ask(|mut etcd| async move { etcd.txn(txn.clone()).await }).await?;
        let landed_at = match response.op_responses().first() {
            _ if response.succeeded() => response.header().map(|header| header.revision()),
            Some(TxnOpResponse::Get(found)) => {
                found.kvs().iter().find(|entry| entry.value() == stamp.as_bytes()).map(|entry| entry.mod_revision())
            }
            _ => None,
        };
        self.sequence = landed_at.ok_or_else(superseded)?;
        Ok(())
    }
}

#[tonic::async_trait]
impl Term for EtcdTerm {
    async fn commit(&mut self, units: Vec<Unit>) -> Result<()> {
        let size = |unit: &Unit| {
            unit.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Bytes::len)).sum::<usize>()
        };
        let mut units = units.into_iter().peekable();
        while let Some(first) = units.next() {
            let mut bytes = size(&first);
            // A map, since a transaction may not write a key twice.
            let mut writes = BTreeMap::from_iter(first);
            while let Some(unit) = units.next_if(|unit| {
                writes.len() + unit.len() <= MAX_TRANSACTION_WRITES && bytes + size(unit) <= MAX_VALUE_BYTES
            }) {
                bytes += size(&unit);
                writes.extend(unit);
            }
            self.transact(writes).await?;
        }
        Ok(())
    }

    async fn confirm(&mut self) -> Result<()> {
        // Without a read in it, a member would answer from its own, perhaps old, state.
        let txn = &self.conditions().and_then([TxnOp::get(self.store.sequence_key(), None)]);
        let response = self.store.0.members.ask(|mut etcd| async move { etcd.txn(txn.clone()).await }).await?;
        response.succeeded().then_some(()).ok_or_else(superseded)
    }

    async fn lost(&self) {
        self.lease.expired().await;
    }

    fn show_nodes(&self, names: BTreeSet<String>) {
        self.nodes.send_replace(names);
    }
}
