//! The leader's lease, and the leases that show which nodes are alive.

use super::members::Members;
use anyhow::{Result, ensure};
use etcd_client::{Compare, PutOptions, Txn, TxnOp};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// Most of the time that a failover takes. Less wouldn't outlast an election among etcd's own members.
const LEADER_TTL: Duration = Duration::from_secs(3);
const NODE_TTL: Duration = Duration::from_secs(60);

/// Kept alive until it is dropped.
pub(super) struct Lease {
    pub id: i64,
    /// Closed when the lease may have run out.
    alive: watch::Receiver<()>,
    _keeper: JoinSet<()>,
}

async fn grant(members: &Members, ttl: Duration) -> Result<i64> {
    Ok(members.ask(|mut etcd| async move { etcd.lease_grant(ttl.as_secs() as i64, None).await }).await?.id())
}

async fn renew(members: &Members, id: i64) -> Result<()> {
    // Opening the stream renews once, and fails if the lease is gone.
    members.ask(|mut etcd| async move { etcd.lease_keep_alive(id).await }).await.map(drop)
}

/// One that can't be revoked runs out.
pub(super) async fn revoke(members: &Members, id: i64) {
    let _ = members.ask(|mut etcd| async move { etcd.lease_revoke(id).await }).await;
}

impl Lease {
    pub async fn new(members: Arc<Members>) -> Result<Lease> {
        let id = grant(&members, LEADER_TTL).await?;
        // No write rests on this: it only says when to stop trying.
        let mut expires = Instant::now() + LEADER_TTL;
        let (held, alive) = watch::channel(());
        let mut keeper = JoinSet::new();
        keeper.spawn(async move {
            let _held = held;
            while Instant::now() < expires {
                sleep(LEADER_TTL / 6).await;
                let sent = Instant::now();
                if let Ok(Ok(())) = timeout_at(expires, renew(&members, id)).await {
                    expires = sent + LEADER_TTL;
                }
            }
        });
        Ok(Lease { id, alive, _keeper: keeper })
    }

    pub async fn expired(&self) {
        let _ = self.alive.clone().changed().await;
    }
}

/// Keeps a leased key under `prefix` for each of `nodes`.
pub(super) async fn mirror_nodes(
    members: Arc<Members>,
    prefix: String,
    is_leader: Compare,
    mut nodes: watch::Receiver<BTreeSet<String>>,
) {
    let mut leases = BTreeMap::<String, (i64, Instant)>::new();
    while !matches!(timeout(NODE_TTL / 6, nodes.changed()).await, Ok(Err(_))) {
        let names = nodes.borrow_and_update().clone();
        for (_, (id, _)) in leases.extract_if(.., |name, _| !names.contains(name)).collect::<Vec<_>>() {
            revoke(&members, id).await;
        }
        for name in names {
            let lease = match leases.get(&name) {
                Some((_, renewed)) if renewed.elapsed() < NODE_TTL / 3 => continue,
                Some((id, _)) => renew(&members, *id).await.map(|()| *id),
                None => announce(&members, format!("{prefix}{name}"), is_leader.clone()).await,
            };
            match lease {
                Ok(id) => leases.insert(name, (id, Instant::now())),
                Err(_) => leases.remove(&name),
            };
        }
    }
}

async fn announce(members: &Members, key: String, is_leader: Compare) -> Result<i64> {
    let id = grant(members, NODE_TTL).await?;
    let txn = &Txn::new().when([is_leader]).and_then([TxnOp::put(key, "", Some(PutOptions::new().with_lease(id)))]);
    ensure!(
        members.ask(|mut etcd| async move { etcd.txn(txn.clone()).await }).await?.succeeded(),
        "no longer the leader"
    );
    Ok(id)
}
