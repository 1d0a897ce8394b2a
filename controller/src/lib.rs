//! The controller: carries out the scheduler's decisions through a store, and serves clients and agents.

mod blobs;
mod convert;
mod keys;
mod leader;
mod live;
mod logs;
mod orders;
mod records;
mod reuse;
mod service;
mod shared_values;
pub mod store;
mod views;

pub use keys::write_private;

use anyhow::{Context, Result, bail};
use berth_proto::MAX_MESSAGE_BYTES;
use berth_proto::v1::{agents_server::AgentsServer, cluster_server::ClusterServer};
use keys::{Keys, Role};
use std::fs::{DirBuilder, File};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use store::{EtcdStore, RedbStore, Store};
use tokio::sync::{mpsc, watch};
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;

pub struct Config {
    pub listen: String,
    pub data_dir: PathBuf,
    /// With none, the embedded store is used.
    pub etcd: Vec<String>,
    pub etcd_prefix: String,
    pub key_file: Option<PathBuf>,
}

/// What the services and the leader's task share.
struct Shared {
    store: Arc<dyn Store>,
    keys: Keys,
    /// By their definition's name, so that equal jobs and queries share one.
    plans: shared_values::SharedValues<String, berth_spec::Plan>,
    logs: logs::Logs,
    live: live::Live,
    /// The way to the task that owns the state, while this controller leads.
    leader: watch::Sender<Option<mpsc::Sender<leader::Command>>>,
}

#[derive(Clone)]
pub struct Handle(Arc<Shared>);

impl Handle {
    /// Whether no job is live, and no client has been served for this long.
    pub async fn is_idle_for(&self, period: Duration) -> bool {
        let no_jobs = || async { self.0.store.scan(records::LIVE, "", 1).await.is_ok_and(|jobs| jobs.is_empty()) };
        self.0.live.quiet_for() >= period && no_jobs().await
    }
}

pub struct Controller {
    shared: Arc<Shared>,
    incoming: TcpIncoming,
    pub address: SocketAddr,
    _lock: File,
}

impl Controller {
    /// Opens the data directory and the port. Nothing is served before [`Controller::run`].
    pub async fn open(config: Config) -> Result<Controller> {
        let dir = &config.data_dir;
        let lock = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)
            .and_then(|()| File::create(dir.join("controller.lock")));
        let lock = lock.with_context(|| format!("can't use {} as the data directory", dir.display()))?;
        if lock.try_lock().is_err() {
            bail!("another controller is using {}: stop it, or give this one another --data-dir", dir.display());
        }
        let listener = tokio::net::TcpListener::bind(&config.listen).await;
        let listener = listener
            .with_context(|| format!("can't listen on {}; choose another HOST:PORT with --listen", config.listen))?;
        let keys = Keys::load_or_create(&config.key_file.unwrap_or_else(|| dir.join("cluster.key")))?;
        let embedded = dir.join("store.redb");
        let store: Arc<dyn Store> = match config.etcd.is_empty() {
            true if dir.join(EtcdStore::LEASE_FILE).exists() => {
                bail!("{} belongs to a cluster on etcd: pass --etcd, or use another --data-dir", dir.display())
            }
            true => Arc::new(RedbStore::open(&embedded)?),
            false if embedded.exists() => {
                bail!("{} holds an embedded store: leave out --etcd, or use another --data-dir", dir.display())
            }
            false => Arc::new(EtcdStore::connect(&config.etcd, &config.etcd_prefix, dir).await?),
        };
        leader::check_store(&*store, &keys).await?;
        let logs = logs::Logs::open(dir).with_context(|| format!("can't keep logs in {}", dir.display()))?;
        keys.publish(dir)?;
        let shared = Shared {
            store,
            keys,
            plans: Default::default(),
            logs,
            live: Default::default(),
            leader: watch::Sender::new(None),
        };
        let address = listener.local_addr()?;
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(Controller { shared: Arc::new(shared), incoming, address, _lock: lock })
    }

    pub fn handle(&self) -> Handle {
        Handle(self.shared.clone())
    }

    /// Serves until it is dropped. That is safe at any moment: all that was acknowledged is in the store.
    pub async fn run(self) -> Result<()> {
        let Controller { shared, incoming, _lock, .. } = self;
        let service = service::Service(shared.clone());
        let cluster = ClusterServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let agents = AgentsServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let server = tonic::transport::Server::builder()
            .tls_config(shared.keys.tls())?
            .http2_keepalive_interval(Some(Duration::from_secs(30)))
            .max_concurrent_streams(Some(4096))
            .initial_connection_window_size(16 << 20)
            .add_service(InterceptedService::new(cluster, shared.keys.gate(Role::Admin)))
            .add_service(InterceptedService::new(agents, shared.keys.gate(Role::Join)))
            .serve_with_incoming(incoming);
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(leader::lead_forever(shared));
        tasks.spawn(async { server.await.context("the server stopped") });
        tasks.join_next().await.context("nothing to run")??
    }
}
