//! The store in etcd. Every write is conditional on leadership and on a sequence number.

use super::etcd_leases::{self, Lease};
use super::{MAX_VALUE_BYTES, Store, Term, Unit, superseded};
use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use etcd_client::{Client, Compare, CompareOp, ConnectOptions, GetOptions, KvClient, Txn, TxnOp};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::JoinSet;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// etcd's default limit is 128, and the sequence number takes one.
const MAX_TRANSACTION_WRITES: usize = 120;

#[derive(Clone)]
pub struct EtcdStore {
    client: Client,
    prefix: String,
    lease_file: PathBuf,
}

struct EtcdTerm {
    store: EtcdStore,
    lease: Lease,
    is_leader: Compare,
    /// The revision at which the sequence key was last written.
    sequence: i64,
    nodes: watch::Sender<Vec<String>>,
    _mirror: JoinSet<()>,
}

pub(super) async fn request<T>(call: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, call).await {
        Ok(Err(etcd_client::Error::GRpcStatus(status))) => Err(anyhow!("etcd: {}", status.message())),
        Ok(answer) => answer.context("etcd"),
        Err(_) => Err(anyhow!("etcd gave no answer within {} s", REQUEST_TIMEOUT.as_secs())),
    }
}

impl EtcdStore {
    pub(crate) const LEASE_FILE: &str = "etcd.lease";

    /// `data_dir` must be this controller's alone.
    pub async fn connect(endpoints: &[String], prefix: &str, data_dir: &Path) -> Result<EtcdStore> {
        if let Some(endpoint) = endpoints.iter().find(|endpoint| endpoint.starts_with("https:")) {
            bail!("etcd over TLS isn't supported yet: use an http:// endpoint in place of {endpoint}");
        }
        let options = ConnectOptions::new()
            .with_connect_timeout(REQUEST_TIMEOUT)
            .with_keep_alive(2 * REQUEST_TIMEOUT, REQUEST_TIMEOUT);
        let client = request(Client::connect(endpoints, Some(options)))
            .await
            .context("--etcd needs URLs such as http://HOST:2379")?;
        let prefix = format!("{}/", prefix.trim_end_matches('/'));
        let store = EtcdStore { client, prefix, lease_file: data_dir.join(Self::LEASE_FILE) };
        while let Err(error) = store.get(crate::records::CLUSTER).await {
            tracing::warn!("waiting for etcd at {}: {error:#}", endpoints.join(","));
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(store)
    }

    fn kv(&self) -> KvClient {
        self.client.kv_client().max_decoding_message_size(usize::MAX)
    }

    fn record_key(&self, key: &str) -> String {
        format!("{}records/{key}", self.prefix)
    }

    fn sequence_key(&self) -> String {
        format!("{}sequence", self.prefix)
    }

    /// Advances the sequence along with `writes`, and gives its new revision.
    async fn transact(&self, conditions: Vec<Compare>, writes: BTreeMap<String, Option<Bytes>>) -> Result<i64> {
        let operation = |(key, value): (String, Option<Bytes>)| match value {
            Some(value) => TxnOp::put(self.record_key(&key), value, None),
            None => TxnOp::delete(self.record_key(&key), None),
        };
        let operations: Vec<TxnOp> =
            writes.into_iter().map(operation).chain([TxnOp::put(self.sequence_key(), "", None)]).collect();
        let response = request(self.kv().txn(Txn::new().when(conditions).and_then(operations))).await?;
        response.header().filter(|_| response.succeeded()).map(|header| header.revision()).ok_or_else(superseded)
    }
}

#[tonic::async_trait]
impl Store for EtcdStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let response = request(self.kv().get(self.record_key(key), None)).await?;
        Ok(response.kvs().first().map(|entry| Bytes::copy_from_slice(entry.value())))
    }

    async fn scan(&self, prefix: &str, from: &str, limit: usize) -> Result<Vec<(String, Bytes)>> {
        let prefix = self.record_key(prefix);
        // No key has the byte 0xff, since keys are UTF-8.
        let options = GetOptions::new().with_range([prefix.as_bytes(), &[0xff]].concat()).with_limit(limit as i64);
        let response = request(self.kv().get(format!("{prefix}{from}"), Some(options))).await?;
        let entry = |entry: &etcd_client::KeyValue| {
            (String::from_utf8_lossy(&entry.key()[prefix.len()..]).into_owned(), Bytes::copy_from_slice(entry.value()))
        };
        Ok(response.kvs().iter().map(entry).collect())
    }

    async fn lead(&self) -> Result<Box<dyn Term>> {
        let mut client = self.client.clone();
        let lease = Lease::replace(&client, &self.lease_file).await?;
        let campaign =
            client.campaign(format!("{}leader", self.prefix), format!("pid {}", std::process::id()), lease.id);
        let elected = tokio::select! {
            elected = campaign => elected.context("etcd")?,
            () = lease.expired() => bail!("the lease in etcd ran out during the election"),
        };
        let leader = elected.leader().context("etcd named no leader")?;
        let is_leader = Compare::create_revision(leader.key(), CompareOp::Equal, leader.rev());
        let sequence = self.transact(vec![is_leader.clone()], BTreeMap::new()).await?;
        let (nodes, mut mirror) = (watch::Sender::new(Vec::new()), JoinSet::new());
        mirror.spawn(etcd_leases::mirror_nodes(
            client,
            format!("{}alive/", self.prefix),
            is_leader.clone(),
            nodes.subscribe(),
        ));
        Ok(Box::new(EtcdTerm { store: self.clone(), lease, is_leader, sequence, nodes, _mirror: mirror }))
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
            let in_sequence = Compare::mod_revision(self.store.sequence_key(), CompareOp::Equal, self.sequence);
            self.sequence = self.store.transact(vec![self.is_leader.clone(), in_sequence], writes).await?;
        }
        Ok(())
    }

    async fn lost(&self) {
        self.lease.expired().await;
    }

    fn show_nodes(&self, names: Vec<String>) {
        self.nodes.send_replace(names);
    }
}
