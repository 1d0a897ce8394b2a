//! The leader's lease, and the leases that show which nodes are alive.

use super::etcd::request;
use anyhow::{Context, Result, ensure};
use etcd_client::{Client, Compare, PutOptions, Txn, TxnOp};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

const LEADER_TTL: Duration = Duration::from_secs(5);
const NODE_TTL: Duration = Duration::from_secs(60);

/// Kept alive until it is dropped.
pub(super) struct Lease {
    pub id: i64,
    /// Closed when the lease may have run out.
    alive: watch::Receiver<()>,
    _keeper: JoinSet<()>,
}

async fn renew(client: &mut Client, id: i64) -> Result<()> {
    // Opening the stream renews once, and fails if the lease is gone.
    request(client.lease_keep_alive(id)).await.map(drop)
}

impl Lease {
    /// Revokes the lease that `file` names, so that a restarted controller needn't wait for its own to run out.
    pub async fn replace(client: &Client, file: &Path) -> Result<Lease> {
        let mut client = client.clone();
        if let Some(old) = std::fs::read_to_string(file).ok().and_then(|text| text.parse().ok()) {
            let _ = request(client.lease_revoke(old)).await;
        }
        let mut expires = Instant::now() + LEADER_TTL;
        let id = request(client.lease_grant(LEADER_TTL.as_secs() as i64, None)).await?.id();
        std::fs::write(file, id.to_string()).with_context(|| format!("can't write {}", file.display()))?;
        let ((held, alive), mut keeper) = (watch::channel(()), JoinSet::new());
        keeper.spawn(async move {
            let _held = held;
            while Instant::now() < expires {
                sleep(LEADER_TTL / 5).await;
                let sent = Instant::now();
                if let Ok(Ok(())) = timeout_at(expires, renew(&mut client, id)).await {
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
    mut client: Client,
    prefix: String,
    is_leader: Compare,
    mut nodes: watch::Receiver<Vec<String>>,
) {
    let mut leases = BTreeMap::<String, (i64, Instant)>::new();
    while !matches!(timeout(NODE_TTL / 6, nodes.changed()).await, Ok(Err(_))) {
        let names = nodes.borrow_and_update().clone();
        for (_, (id, _)) in leases.extract_if(.., |name, _| !names.contains(name)).collect::<Vec<_>>() {
            let _ = request(client.lease_revoke(id)).await;
        }
        for name in names {
            let lease = match leases.get(&name) {
                Some((_, renewed)) if renewed.elapsed() < NODE_TTL / 3 => continue,
                Some((id, _)) => renew(&mut client, *id).await.map(|()| *id),
                None => announce(&mut client, format!("{prefix}{name}"), is_leader.clone()).await,
            };
            match lease {
                Ok(id) => leases.insert(name, (id, Instant::now())),
                Err(_) => leases.remove(&name),
            };
        }
    }
}

async fn announce(client: &mut Client, key: String, is_leader: Compare) -> Result<i64> {
    let id = request(client.lease_grant(NODE_TTL.as_secs() as i64, None)).await?.id();
    let put = TxnOp::put(key, "", Some(PutOptions::new().with_lease(id)));
    ensure!(
        request(client.txn(Txn::new().when([is_leader]).and_then([put]))).await?.succeeded(),
        "no longer the leader"
    );
    Ok(id)
}
