//! `ctl controller` and `ctl agent`.

use crate::failure::misuse;
use crate::storage::StorageFlags;
use crate::telemetry::{self, Telemetry};
use anyhow::{Context, Result};
use berth_agent::{Agent, Backend, PodConfig, PowerControl, host_name};
use berth_controller::Controller;
use berth_proto::Dialer;
use berth_spec::units;
use clap::{Args, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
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
    /// Delete logs and outputs this long after their job, such as 30d. Results stay [default: never]
    #[arg(long, env = "BERTH_RETAIN", value_name = "DURATION", value_parser = duration)]
    retain: Option<Duration>,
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

/// This machine's own cluster stores these, so a field that is added needs a serde default.
#[derive(Args, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeFlags {
    /// The node's name [default: the host name]
    #[arg(long, env = "BERTH_NAME")]
    name: Option<String>,
    /// Offer only these GPUs
    #[arg(long, env = "BERTH_GPUS", value_name = "0,1,…", value_delimiter = ',')]
    gpus: Vec<u32>,
    /// A label that jobs can ask for
    #[arg(long, env = "BERTH_LABEL", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    label: Vec<(String, String)>,
    /// Offer this many simulated GPUs, and no real ones
    #[arg(long, env = "BERTH_SIMULATE_GPUS", value_name = "N", value_parser = clap::value_parser!(u32).range(0..=64))]
    pub simulate_gpus: Option<u32>,
    /// NVIDIA's library [default: libnvidia-ml.so.1, if there is one]
    #[arg(long, env = "BERTH_NVML_LIB", value_name = "PATH")]
    nvml_lib: Option<PathBuf>,
    /// Where to look for AMD and Hygon GPUs [default: /sys]
    #[arg(long, env = "BERTH_SYSFS_ROOT", value_name = "DIR")]
    sysfs_root: Option<PathBuf>,
    /// A GPU with this much memory in use is busy
    #[arg(long, env = "BERTH_BUSY_THRESHOLD", default_value = "1024MiB", value_name = "SIZE", value_parser = at_least_a_mebibyte)]
    busy_threshold: u64,
    /// A process of this name doesn't make a GPU busy
    #[arg(long, env = "BERTH_IGNORE_PROCESS", value_name = "NAME", value_delimiter = ',')]
    ignore_process: Vec<String>,
    /// How long a GPU stays busy after a stranger has left it
    #[arg(long, env = "BERTH_SETTLE", default_value = "3s", value_name = "DURATION", value_parser = duration)]
    settle: Duration,
    /// Whether the agent may set power limits and clocks. `auto` goes by its privileges
    #[arg(long, env = "BERTH_POWER_CONTROL", default_value = "auto")]
    power_control: Permission,
    /// Jobs on this node at once
    #[arg(long, env = "BERTH_MAX_JOBS", default_value = "256", value_name = "N", value_parser = clap::value_parser!(u64).range(1..=2048))]
    max_jobs: u64,
    /// The most that is kept of one log: its head and its tail
    #[arg(long, env = "BERTH_LOG_CAP", default_value = "1GiB", value_name = "SIZE", value_parser = at_least_a_mebibyte)]
    log_cap: u64,
    /// A larger output directory stays on the node, and isn't copied to the controller
    #[arg(long, env = "BERTH_OUTPUT_CAP", default_value = "1GiB", value_name = "SIZE", value_parser = at_least_a_mebibyte)]
    #[serde(default = "default_output_cap")]
    output_cap: u64,
    /// Delete output directories this long after their job, such as 30d [default: as the controller does]
    #[arg(long, env = "BERTH_RETAIN", value_name = "DURATION", value_parser = duration)]
    pub retain: Option<Duration>,
    /// A directory on which all of this machine's agents lock GPUs and ports. Nothing is written there
    #[arg(long, env = "BERTH_LOCK_DIR", default_value = "/dev", value_name = "DIR")]
    lock_dir: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Permission {
    Auto,
    On,
    Off,
}

fn default_output_cap() -> u64 {
    1024
}

fn address(text: &str) -> Result<String, &'static str> {
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    (has_port && !text.contains(['/', ','])).then(|| text.to_owned()).ok_or("write HOST:PORT")
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write KEY=VALUE")
}

fn duration(text: &str) -> Result<Duration, String> {
    units::duration(text).map_err(|wanted| format!("use {wanted}"))
}

fn at_least_a_mebibyte(text: &str) -> Result<u64, String> {
    units::mebibytes(text).map(|mib| mib.max(1)).map_err(|wanted| format!("use {wanted}"))
}

impl NodeFlags {
    /// Makes the paths mean the same from any directory. A library's bare name is left for the loader to find.
    pub fn absolute(mut self) -> Result<NodeFlags> {
        let library = self.nvml_lib.iter_mut().filter(|path| path.components().count() > 1 || path.exists());
        for path in library.chain(&mut self.sysfs_root).chain([&mut self.lock_dir]) {
            *path = std::path::absolute(&*path)?;
        }
        Ok(self)
    }

    pub fn backend(&self) -> Result<Backend> {
        let flags = self.clone().absolute()?;
        match (flags.simulate_gpus, flags.nvml_lib, flags.sysfs_root) {
            (Some(count), ..) => Ok(Backend::Simulated(count)),
            (_, Some(_), Some(_)) => {
                Err(misuse("an agent has one kind of GPU: give --nvml-lib or --sysfs-root, not both"))
            }
            (_, Some(library), _) => Ok(Backend::Nvml(library)),
            (_, _, Some(root)) => Ok(Backend::Sysfs(root)),
            _ => Ok(Backend::Detect),
        }
    }

    pub fn power_control(&self) -> PowerControl {
        match self.power_control {
            Permission::Auto => PowerControl::Auto,
            Permission::On => PowerControl::On,
            Permission::Off => PowerControl::Off,
        }
    }

    pub async fn open_agent(self, data_dir: PathBuf, pods: Option<PodConfig>) -> Result<Agent> {
        let (backend, power_control, flags) = (self.backend()?, self.power_control(), self.absolute()?);
        Agent::open(berth_agent::Config {
            name: flags.name.unwrap_or_else(host_name),
            data_dir,
            labels: flags.label.into_iter().collect(),
            backend,
            gpus: flags.gpus,
            busy_threshold_mib: flags.busy_threshold,
            ignored_processes: flags.ignore_process,
            settle: flags.settle,
            power_control,
            max_jobs: flags.max_jobs,
            log_cap_bytes: flags.log_cap << 20,
            output_cap_bytes: flags.output_cap << 20,
            retain: flags.retain,
            lock_dir: flags.lock_dir,
            pods,
        })
        .await
    }
}

/// Ends when the daemon fails or is told to stop. It needs no orderly shutdown, since it must survive `kill -9`.
async fn until_stopped(telemetry: Telemetry, daemon: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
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
    let ControllerFlags { listen, data_dir, advertise, retain, storage, telemetry } = flags;
    let telemetry = Telemetry::start("berth-controller", telemetry).await?;
    let (readiness, is_json) = (telemetry.readiness.clone(), telemetry.is_json);
    let config = berth_controller::Config { listen, advertise, retain, storage: storage.config(data_dir.clone())? };
    let (opened, mut handle) = tokio::sync::oneshot::channel();
    let result = until_stopped(telemetry, async move {
        let controller = Controller::open(config).await?;
        if !is_json {
            say_how_to_add_a_node(&controller.advertised, &data_dir)?;
        }
        tracing::info!("listening on {}; admin.token and join.token are in {}", controller.address, data_dir.display());
        let (_, handle) = (opened.send(controller.handle()), controller.handle());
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
    until_stopped(Telemetry::start("berth", Default::default()).await?, crate::local::serve()).await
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
        let agent = flags.node.open_agent(flags.data_dir, pods).await?;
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
    crate::output::note(match std::io::stderr().is_terminal() {
        true => format!(
            "To add a node, run this there as root:\n  BERTH_JOIN_TOKEN={} {command}",
            read_token(&token_file)?.trim()
        ),
        false => format!(
            "To add a node, run this there as root, with a copy of the file:\n  {command} --token-file '{}'",
            token_file.display().to_string().replace('\'', r"'\''")
        ),
    });
    Ok(())
}
