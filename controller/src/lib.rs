//! The controller: carries out the scheduler's decisions through a store, and serves clients and agents.

mod agents;
mod api;
mod auth;
mod housekeeping;
pub mod leader;
mod leadership;
mod shared_values;
mod storage;
mod telemetry;

pub use auth::Role;
pub use storage::backup::{Restored, back_up, restore};
pub use storage::cold::{Database, Move};
pub use storage::keys::{Keys, write_private};
pub use storage::objects::Objects;
pub use storage::{Storage, StorageConfig};
pub use storage::{kv, records};

use anyhow::{Context, Result};
use api::{health, proxy};
use berth_proto::MAX_MESSAGE_BYTES;
use berth_proto::v1::{agents_server::AgentsServer, cluster_server::ClusterServer};
use leader::live;
use leadership::Route;
use std::fs::File;
use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use storage::logs;
use tokio::sync::watch;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;

pub struct Config {
    pub listen: String,
    /// Where the other controllers reach this one.
    pub advertise: Option<String>,
    pub storage: StorageConfig,
    /// How long logs and outputs are kept.
    pub retain: Option<Duration>,
    /// Whether telemetry has what only a job's owner may read. `None` for only while there are no users.
    pub export_job_metrics: Option<bool>,
}

/// What the services and the leader's task share.
struct Shared {
    storage: Arc<Storage>,
    logs: logs::Logs,
    live: Arc<live::Live>,
    route: watch::Sender<Route>,
    retain: Option<Duration>,
    housekeeping: housekeeping::Housekeeping,
    tunnels: api::Tunnels,
    telemetry: telemetry::Telemetry,
    data_dir: PathBuf,
}

impl Shared {
    /// Writes the token files, which follow a rotation through any replica.
    async fn publish_tokens(&self) -> Result<()> {
        let cluster = self.storage.check().await?.unwrap_or_default();
        self.storage.keys.publish(&self.data_dir, &cluster)
    }
}

#[derive(Clone)]
pub struct Handle(Arc<Shared>);

impl Handle {
    /// Whether no job is live, and no client has been served for this long.
    pub async fn is_idle_for(&self, period: Duration) -> bool {
        let no_jobs = || async { self.0.storage.db.scan(records::LIVE, "", 1).await.is_ok_and(|jobs| jobs.is_empty()) };
        self.0.live.quiet_for() >= period && no_jobs().await
    }

    /// Why it can't serve calls, if it can't.
    pub fn obstacle(&self) -> Option<String> {
        health::obstacle(&self.0.route.borrow())
    }

    /// Lets a standby take over at once. The process must exit next.
    pub async fn resign(&self) {
        self.0.storage.db.store.resign().await
    }
}

pub struct Controller {
    shared: Arc<Shared>,
    incoming: TcpIncoming,
    pub address: SocketAddr,
    pub advertised: String,
    _lock: File,
}

/// For one that listens everywhere: the address from which it reaches etcd, or else its host name.
fn own_address(listening: SocketAddr, config: &StorageConfig) -> String {
    let towards = |endpoint: &String| {
        // Connecting a UDP socket only looks up the route.
        let socket = UdpSocket::bind((listening.ip(), 0)).ok()?;
        socket.connect(endpoint.rsplit("://").next()?.trim_end_matches('/')).ok()?;
        Some(socket.local_addr().ok()?.ip().to_canonical()).filter(|ip| !ip.is_loopback())
    };
    if !listening.ip().is_unspecified() {
        listening.to_string()
    } else if let Some(ip) = config.etcd.iter().flat_map(|etcd| &etcd.endpoints).find_map(towards) {
        SocketAddr::new(ip, listening.port()).to_string()
    } else {
        format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), listening.port())
    }
}

impl Controller {
    /// Opens the data directory and the port. Nothing is served before [`Controller::run`].
    pub async fn open(config: Config) -> Result<Controller> {
        let (dir, lock) = (&config.storage.data_dir, config.storage.lock()?);
        let listener = tokio::net::TcpListener::bind(&config.listen).await;
        let listener = listener
            .with_context(|| format!("can't listen on {}; choose another HOST:PORT with --listen", config.listen))?;
        let address = listener.local_addr()?;
        let advertised = config.advertise.unwrap_or_else(|| own_address(address, &config.storage));
        let storage = Arc::new(Storage::open(&config.storage, &advertised).await?);
        let logs = logs::Logs::open(dir, storage.db.objects.clone());
        let logs = logs.with_context(|| format!("can't keep logs in {}", dir.display()))?;
        let shared = Shared {
            storage,
            logs,
            live: Default::default(),
            route: watch::Sender::new(Route::Nowhere("this one has only just started".to_owned())),
            retain: config.retain,
            housekeeping: Default::default(),
            tunnels: Default::default(),
            telemetry: telemetry::Telemetry::new(&advertised, config.export_job_metrics),
            data_dir: dir.clone(),
        };
        shared.publish_tokens().await?;
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(Controller { shared: Arc::new(shared), incoming, address, advertised, _lock: lock })
    }

    pub fn handle(&self) -> Handle {
        Handle(self.shared.clone())
    }

    /// Serves until it is dropped. That is safe at any moment: all that was acknowledged is in the store.
    pub async fn run(self) -> Result<()> {
        let Controller { shared, incoming, _lock, .. } = self;
        let (service, keys) = (api::Service(shared.clone()), &shared.storage.keys);
        let cluster = ClusterServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let agents = AgentsServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        telemetry::observe(&shared);
        let (reporter, health) = tonic_health::server::health_reporter();
        let server = tonic::transport::Server::builder()
            .tls_config(keys.tls())?
            .http2_keepalive_interval(Some(Duration::from_secs(10)))
            .max_concurrent_streams(Some(4096))
            .initial_connection_window_size(16 << 20)
            .max_frame_size(berth_proto::MAX_FRAME_BYTES)
            .layer(proxy::layer(shared.clone()))
            .add_service(InterceptedService::new(cluster, service.gate(false)))
            .add_service(InterceptedService::new(agents, service.gate(true)))
            .add_service(health)
            .add_service(health::reflection().build_v1()?)
            .add_service(health::reflection().build_v1alpha()?)
            .serve_with_incoming(incoming);
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(leadership::lead_forever(shared.clone()));
        tasks.spawn(health::report(reporter, shared.route.subscribe()));
        tasks.spawn(async { server.await.context("the server stopped") });
        tasks.spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                let _ = shared.publish_tokens().await;
                let _ = shared
                    .logs
                    .store_abandoned(&shared.storage.db)
                    .await
                    .inspect_err(|error| tracing::debug!("{error:#}"));
            }
        });
        tasks.join_next().await.context("nothing to run")??
    }
}
