//! The controller: carries out the scheduler's decisions through a store, and serves clients and agents.

mod agents;
mod api;
mod auth;
mod error;
mod grpc;
mod housekeeping;
pub mod leader;
mod leadership;
mod shared_values;
mod storage;
mod telemetry;

pub use auth::Role;
pub use error::Error;
pub use storage::backup::{Restored, back_up, restore};
pub use storage::cold::{Database, Move};
pub use storage::keys::Keys;
pub use storage::objects::Objects;
pub use storage::{Storage, StorageConfig};
pub use storage::{kv, points, records};

use anyhow::{Context, Result};
use api::{health, proxy};
use berth_proto::MAX_MESSAGE_BYTES;
use berth_proto::v1::{agents_server::AgentsServer, cluster_server::ClusterServer};
use housekeeping::Housekeeping;
use leader::LeaderHandle;
use leadership::Candidate;
use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use storage::logs::Logs;
use storage::migrations;
use telemetry::Telemetry;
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

#[derive(Clone)]
pub struct Handle {
    storage: Arc<Storage>,
    leader: LeaderHandle,
}

impl Handle {
    /// Whether no job is live, and no client has been served for this long.
    pub async fn is_idle_for(&self, period: Duration) -> bool {
        let no_jobs = || async { self.storage.db.scan(records::LIVE, "", 1).await.is_ok_and(|jobs| jobs.is_empty()) };
        self.leader.live.quiet_for() >= period && no_jobs().await
    }

    /// Why it can't serve calls, if it can't.
    pub fn obstacle(&self) -> Option<String> {
        self.leader.route.borrow().obstacle()
    }

    /// Lets a standby take over at once. The process must exit next.
    pub async fn resign(&self) {
        self.storage.db.store.resign().await
    }
}

pub struct Controller {
    candidate: Candidate,
    data_dir: PathBuf,
    incoming: TcpIncoming,
    pub address: SocketAddr,
    pub advertised: String,
    _lock: File,
}

/// For one that listens everywhere: the address from which it reaches etcd, or else its host name.
fn own_address(listening: SocketAddr, config: &StorageConfig) -> String {
    let towards = |endpoint: &String| {
        let own = berth_host::address_towards(endpoint.rsplit("://").next()?.trim_end_matches('/'))?;
        (own.is_ipv4() || listening.is_ipv6()).then_some(own)
    };
    if !listening.ip().is_unspecified() {
        listening.to_string()
    } else if let Some(ip) = config.etcd.iter().flat_map(|etcd| &etcd.endpoints).find_map(towards) {
        SocketAddr::new(ip, listening.port()).to_string()
    } else {
        format!("{}:{}", berth_host::host_name(), listening.port())
    }
}

impl Controller {
    /// Opens the data directory and the port. Nothing is served before [`Controller::run`].
    pub async fn open(config: Config) -> Result<Controller> {
        let dir = &config.storage.data_dir;
        let lock = config.storage.lock()?;
        let listener = tokio::net::TcpListener::bind(&config.listen).await;
        let listener = listener
            .with_context(|| format!("can't listen on {}; choose another HOST:PORT with --listen", config.listen))?;
        let address = listener.local_addr()?;
        let advertised = config.advertise.unwrap_or_else(|| own_address(address, &config.storage));
        let storage = Arc::new(Storage::open(&config.storage, &advertised).await?);
        let logs = Logs::open(dir, storage.db.objects.clone());
        let logs = logs.with_context(|| format!("can't keep logs in {}", dir.display()))?;
        storage.publish_tokens(dir).await?;
        let candidate = Candidate {
            storage,
            logs: Arc::new(logs),
            leader: LeaderHandle::default(),
            housekeeping: Arc::new(Housekeeping::new(config.retain)),
            telemetry: Arc::new(Telemetry::new(&advertised, config.export_job_metrics)),
        };
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(Controller { candidate, data_dir: dir.clone(), incoming, address, advertised, _lock: lock })
    }

    pub fn handle(&self) -> Handle {
        Handle { storage: self.candidate.storage.clone(), leader: self.candidate.leader.clone() }
    }

    /// Serves until it is dropped. That is safe at any moment: all that was acknowledged is in the store.
    pub async fn run(self) -> Result<()> {
        let Controller { candidate, data_dir, incoming, _lock, .. } = self;
        let Candidate { storage, logs, leader, housekeeping, telemetry } = &candidate;
        let agents = agents::AgentService::new(storage, logs, leader, housekeeping);
        let jobs = api::JobReader::new(storage.clone(), leader.clone(), housekeeping.retain);
        let cluster = api::ClusterService::new(jobs, logs, housekeeping, telemetry, agents.tunnels(), &data_dir);
        let cluster = ClusterServer::new(cluster).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let agents = AgentsServer::new(agents).max_decoding_message_size(MAX_MESSAGE_BYTES);
        telemetry::observe(telemetry, leader);
        let (reporter, health) = tonic_health::server::health_reporter();
        let server = tonic::transport::Server::builder()
            .tls_config(storage.keys.tls())?
            .http2_keepalive_interval(Some(Duration::from_secs(10)))
            .max_concurrent_streams(Some(4096))
            .initial_connection_window_size(16 << 20)
            .max_frame_size(berth_proto::MAX_FRAME_BYTES)
            .layer(proxy::layer(leader, &storage.keys))
            .add_service(InterceptedService::new(cluster, gate(leader, false)))
            .add_service(InterceptedService::new(agents, gate(leader, true)))
            .add_service(health)
            .add_service(health::reflection().build_v1()?)
            .add_service(health::reflection().build_v1alpha()?)
            .serve_with_incoming(incoming);
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(health::report(reporter, leader.route.subscribe()));
        tasks.spawn(async { server.await.context("the server stopped") });
        tasks.spawn(keep_up(storage.clone(), logs.clone(), data_dir));
        tasks.spawn(leadership::lead_forever(candidate));
        tasks.join_next().await.context("nothing to run")??
    }
}

/// Only the leader knows the tokens, so without one every caller is told just that.
fn gate(leader: &LeaderHandle, for_agents: bool) -> impl tonic::service::Interceptor + Clone + use<> {
    let leader = leader.clone();
    move |request| {
        leader.inbox()?;
        leader.live.access.admit(request, for_agents)
    }
}

/// Every replica does this, whether it leads or not.
async fn keep_up(storage: Arc<Storage>, logs: Arc<Logs>, data_dir: PathBuf) -> Result<()> {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        if let Ok(cluster) = storage.publish_tokens(&data_dir).await
            && migrations::is_up_to_date(&cluster)
            && let Err(error) = logs.store_abandoned(&storage.db).await
        {
            tracing::debug!("{error:#}");
        }
    }
}
