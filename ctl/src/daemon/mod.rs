//! `ctl controller` and `ctl agent`.

mod local;
pub(crate) mod storage_flags;
pub(crate) mod telemetry;

use crate::node_flags::{NodeFlags, duration};
use crate::output::failure::misuse;
use anyhow::{Context, Result};
use berth_agent::{PodConfig, Standing};
use berth_client::Dialer;
use berth_controller::Controller;
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use storage_flags::StorageFlags;
use telemetry::Telemetry;
use tokio::signal::unix::{SignalKind, signal};

const MAX_WORKER_THREADS: usize = 4;

#[derive(Args)]
pub struct ControllerFlags {
    /// Where clients and agents reach it
    #[arg(long, env = "BERTH_LISTEN", value_name = "HOST:PORT")]
    listen: String,
    /// Holds the store, the logs, admin.token and join.token
    #[arg(long, env = "BERTH_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// Where the other controllers reach it [default: from --listen]
    #[arg(long, env = "BERTH_ADVERTISE", value_name = "HOST:PORT", value_parser = address)]
    advertise: Option<String>,
    /// Delete logs and outputs this long after their job has ended, such as 30d. Results stay [default: never]
    #[arg(long, env = "BERTH_RETAIN", value_name = "DURATION", value_parser = duration)]
    retain: Option<Duration>,
    /// Put jobs' own metrics and energy in telemetry, which asks for no token [default: while the cluster has no users]
    #[arg(long, env = "BERTH_EXPORT_JOB_METRICS", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    export_job_metrics: Option<bool>,
    #[command(flatten)]
    storage: StorageFlags,
    #[command(flatten)]
    telemetry: telemetry::Flags,
}

#[derive(Args)]
pub struct AgentFlags {
    /// The controllers' addresses
    #[arg(long, env = "BERTH_CONTROLLER", value_name = "HOST:PORT,…")]
    controller: String,
    /// A copy of the controller's join.token. Without one, the token is in BERTH_JOIN_TOKEN
    #[arg(long, env = "BERTH_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Holds running jobs' records, and their output directories
    #[arg(long, env = "BERTH_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// On Kubernetes: run each task as a Pod that is made from this PodTemplate. --name must be the node's
    #[arg(long, env = "BERTH_JOB_POD_TEMPLATE", value_name = "NAME")]
    job_pod_template: Option<String>,
    /// The PodTemplate of the Pod that claims the node's GPUs from the device plugin while jobs run
    #[arg(long, env = "BERTH_CLAIM_POD_TEMPLATE", value_name = "NAME", requires = "job_pod_template")]
    claim_pod_template: Option<String>,
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    telemetry: telemetry::Flags,
}

fn address(text: &str) -> Result<String, &'static str> {
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    (has_port && !text.contains(['/', ','])).then(|| text.to_owned()).ok_or("write HOST:PORT")
}

/// Ends when the daemon fails or is told to stop. It needs no orderly shutdown, since it must survive `kill -9`.
async fn until_stopped(telemetry: Telemetry, daemon: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let result = tokio::select! {
        result = tokio::spawn(daemon) => result?,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    telemetry.flush().await;
    result
}

pub fn run(daemon: impl Future<Output = Result<()>>) -> Result<u8> {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: files.maximum.map(|most| most.min(65_536)).max(files.current), ..files },
    );

    let workers = std::thread::available_parallelism().map_or(1, usize::from).clamp(2, MAX_WORKER_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(128)
        .enable_all()
        .build()?;
    let result = runtime.block_on(daemon);
    // Dropping tasks one by one would run their clean-up, such as deleting logs, on work that isn't done.
    std::mem::forget(runtime);
    result.map(|()| 0)
}

pub async fn controller(flags: ControllerFlags) -> Result<()> {
    let ControllerFlags { listen, data_dir, advertise, retain, export_job_metrics, storage, telemetry } = flags;
    let telemetry = Telemetry::start("berth-controller", telemetry).await?;
    let readiness = telemetry.readiness.clone();
    let is_json = telemetry.is_json;
    let config = berth_controller::Config {
        listen,
        advertise,
        retain,
        export_job_metrics,
        storage: storage.config(data_dir.clone())?,
    };
    let (opened, mut handle) = tokio::sync::oneshot::channel();
    let result = until_stopped(telemetry, async move {
        let controller = Controller::open(config).await?;
        if !is_json {
            say_how_to_add_a_node(&controller.advertised, &data_dir)?;
        }
        tracing::info!("listening on {}; admin.token and join.token are in {}", controller.address, data_dir.display());
        let _ = opened.send(controller.handle());
        let handle = controller.handle();
        readiness.follow(move || handle.obstacle());
        controller.run().await
    })
    .await;
    if let Ok(handle) = handle.try_recv() {
        handle.resign().await;
    }
    result
}

pub async fn local_cluster() -> Result<()> {
    until_stopped(Telemetry::start("berth", Default::default()).await?, local::serve()).await
}

pub async fn agent(flags: AgentFlags) -> Result<()> {
    let telemetry = Telemetry::start("berth-agent", flags.telemetry).await?;
    let (source, token) = match &flags.token_file {
        Some(path) => (path.display().to_string(), read_token(path)?),
        None => {
            let missing =
                |_| misuse("give --token-file, with a copy of the controller's join.token, or set BERTH_JOIN_TOKEN");
            ("BERTH_JOIN_TOKEN".to_owned(), std::env::var("BERTH_JOIN_TOKEN").map_err(missing)?)
        }
    };
    let dialer = Dialer::new(&flags.controller, &token)
        .map_err(|cause| misuse(format!("--controller or {source} is wrong: {cause}")))?;
    let readiness = telemetry.readiness.clone();
    until_stopped(telemetry, async move {
        let pods = flags
            .job_pod_template
            .map(|job_template| PodConfig { job_template, claim_template: flags.claim_pod_template });
        let agent = flags.node.open_agent(flags.data_dir, pods, Standing::Shared).await?;
        let connected = agent.connected();
        readiness.follow(move || (!*connected.borrow()).then(|| "not connected to a controller".to_owned()));
        agent.run(dialer, flags.token_file).await
    })
    .await
}

fn read_token(path: &Path) -> Result<String> {
    if path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o004 != 0) {
        tracing::warn!("every account can read {0}, and so join as a node: chmod 600 {0}", path.display());
    }
    std::fs::read_to_string(path)
        .with_context(|| format!("can't read {}, which should be the controller's join.token", path.display()))
}

/// The token itself goes only to a terminal, and never into a log.
fn say_how_to_add_a_node(address: &str, data_dir: &Path) -> Result<()> {
    let token_file = std::path::absolute(data_dir.join("join.token"))?;
    let command = format!("ctl agent --controller {address} --data-dir /var/lib/berth-agent");
    crate::output::note(if std::io::stderr().is_terminal() {
        format!(
            "To add a node, run this there as root:\n  BERTH_JOIN_TOKEN={} {command}",
            read_token(&token_file)?.trim()
        )
    } else {
        format!(
            "To add a node, run this there as root, with a copy of the file:\n  {command} --token-file '{}'",
            token_file.display().to_string().replace('\'', r"'\''")
        )
    });
    Ok(())
}
