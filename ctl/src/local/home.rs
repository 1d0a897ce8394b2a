//! `BERTH_HOME`: finding, starting and stopping the cluster that lives there.

use super::{SERVE_COMMAND, logind};
use crate::node_flags::NodeFlags;
use crate::output::failure::misuse;
use crate::output::note;
use anyhow::{Context, Result, anyhow, bail};
use berth_agent::Mask;
use berth_client::Client;
use berth_client::Dialer;
use berth_client::LocalCluster;
use berth_host::host_name;
use berth_host::write_private;
use clap::{Args, FromArgMatches};
use etcetera::BaseStrategy;
use futures_util::future::LocalBoxFuture;
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{self, DirBuilder, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Home(PathBuf);

/// `setup.json`. It stays while jobs are live, so that they go on with the same GPUs after a stop or a crash.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub flags: NodeFlags,
    pub on_demand: bool,
}

/// `running.json`. It counts only while `alive.lock` is held.
#[derive(Serialize, Deserialize)]
pub struct Running {
    pub pid: u32,
    pub address: String,
    pub simulated_gpus: Option<u32>,
}

fn flags_from_variables() -> Result<NodeFlags> {
    let matches = NodeFlags::augment_args(clap::Command::new("ctl up")).try_get_matches_from(["ctl"]);
    let wrong = |error: clap::Error| {
        misuse(format!(
            "in a BERTH_ variable: {}",
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
        ))
    };
    matches.and_then(|matches| NodeFlags::from_arg_matches(&matches)).map_err(wrong)?.absolute()
}

fn gpus_in_words(simulated: Option<u32>) -> String {
    simulated.map_or("this machine's real GPUs".to_owned(), |count| berth_model::text::plural(count, "simulated GPU"))
}

/// Each Slurm allocation has GPUs of its own, and ends with all its processes, so it gets its own cluster.
fn default_name() -> String {
    // Berth gives its Slurm scripts that variable too.
    let is_berths = std::env::var_os("BERTH_SCRIPT").is_some();
    match std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse::<u64>().ok()).filter(|_| !is_berths) {
        Some(allocation) => format!("{}-slurm-{allocation}", host_name()),
        None => host_name(),
    }
}

impl Home {
    pub fn location() -> Result<PathBuf> {
        let path = match std::env::var_os("BERTH_HOME").filter(|path| !path.is_empty()) {
            Some(path) => Some(PathBuf::from(path)),
            None => {
                let state = etcetera::choose_base_strategy().ok().and_then(|directories| directories.state_dir());
                state.map(|state| state.join("berth").join(default_name()))
            }
        };
        Ok(std::path::absolute(path.context("there is no home directory: set BERTH_HOME")?)?)
    }

    /// Makes the directory if need be.
    pub fn find() -> Result<Home> {
        let path = Home::location()?;
        let owner = DirBuilder::new().recursive(true).mode(0o700).create(&path).and_then(|()| path.metadata());
        if owner.with_context(|| format!("can't use {} (set BERTH_HOME to another directory)", path.display()))?.uid()
            != rustix::process::geteuid().as_raw()
        {
            bail!("{} belongs to another user: set BERTH_HOME to a directory of your own", path.display());
        }
        Ok(Home(path))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.path(name)).ok()?).ok()
    }

    fn lock(&self, name: &str) -> Result<File> {
        let path = self.path(name);
        File::create(&path)
            .and_then(|file| file.lock().map(|()| file))
            .with_context(|| format!("can't lock {}", path.display()))
    }

    /// Whoever starts or stops the cluster holds this, so that two first commands start one cluster.
    pub fn take_turn(&self) -> Result<File> {
        self.lock("turn.lock")
    }

    pub fn mark_alive(&self) -> Result<File> {
        self.lock("alive.lock")
    }

    fn is_alive(&self) -> bool {
        File::open(self.path("alive.lock")).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    pub fn setup(&self) -> Option<Setup> {
        self.read("setup.json")
    }

    pub fn running(&self) -> Option<Running> {
        self.read("running.json").filter(|_| self.is_alive())
    }

    pub fn has_cluster(&self) -> bool {
        self.path("controller").exists()
    }

    pub fn simulated_gpus(&self) -> Option<u32> {
        self.running()?.simulated_gpus
    }

    pub fn announce(&self, running: &Running) -> Result<()> {
        Ok(write_private(&self.path("running.json"), &serde_json::to_vec(running)?)?)
    }

    pub fn forget(&self, is_idle: bool) {
        let _ = fs::remove_file(self.path("running.json"));
        if is_idle {
            let _ = fs::remove_file(self.path("setup.json"));
        }
    }

    pub fn dialer_with(&self, running: &Running, token_file: &str) -> Result<Dialer> {
        let path = self.path("controller").join(token_file);
        let token = fs::read_to_string(&path).with_context(|| format!("can't read {}", path.display()))?;
        Dialer::new(&running.address, &token).map_err(|cause| anyhow!("{}: {cause}", path.display()))
    }

    pub fn dialer(&self, running: &Running) -> Result<Dialer> {
        self.dialer_with(running, "admin.token")
    }

    pub fn dialer_if_running(&self) -> Result<Option<Dialer>> {
        self.running().map(|running| self.dialer(&running)).transpose()
    }

    pub async fn ensure_running(&self, simulate_gpus: Option<u32>) -> Result<Dialer> {
        let suits = |running: &Running| simulate_gpus.is_none() || simulate_gpus == running.simulated_gpus;
        if let Some(running) = self.running().filter(suits) {
            return self.dialer(&running);
        }
        let _turn = self.take_turn()?;
        let fresh = || {
            let mut flags = flags_from_variables()?;
            flags.simulate_gpus = simulate_gpus.or(flags.simulate_gpus);
            anyhow::Ok(Setup { flags, on_demand: true })
        };
        let mut running = match self.running() {
            Some(running) => running,
            None => self.start(self.setup().map_or_else(fresh, Ok)?)?,
        };
        if !suits(&running) {
            self.make_way(&running).await?;
            running = self.start(fresh()?)?;
        }
        self.dialer(&running)
    }

    /// A job mustn't get GPUs that its submitter's variables rule out, only because an earlier shell had them.
    pub async fn follow_mask(&self) -> Result<()> {
        let wanted = Mask::of_this_process();
        let differs = |setup: &Setup| setup.on_demand && setup.flags.mask().is_some_and(|mask| *mask != wanted);
        // A job that submits jobs has Berth's own mask.
        if std::env::var_os("BERTH_JOB_ID").is_some() || !self.setup().is_some_and(|setup| differs(&setup)) {
            return Ok(());
        }
        let _turn = self.take_turn()?;
        let Some(setup) = self.setup().filter(differs) else { return Ok(()) };
        let old = setup.flags.mask().cloned().unwrap_or_default();
        let running = self.running().map_or_else(|| self.start(setup), Ok)?;
        if Client::new(self.dialer(&running)?, note).jobs(Default::default()).await?.is_empty() {
            self.stop(&running, true).await
        } else if wanted.is_empty() {
            note(format!("note: until it is idle, this machine's own cluster keeps to {old}"));
            Ok(())
        } else {
            let has = if old.is_empty() { "all GPUs".to_owned() } else { old.to_string() };
            Err(misuse(format!(
                "this shell has {wanted}, but this machine's own cluster has jobs, and was started with {has}: \
                 unset the variable and choose with --gpu-ids, or set BERTH_HOME for a second cluster"
            )))
        }
    }

    pub async fn bring_up(&self, flags: NodeFlags) -> Result<()> {
        let _turn = self.take_turn()?;
        let has_no_flags = flags == flags_from_variables()?;
        let earlier = self.setup().map(|setup| setup.flags);
        let setup = Setup { flags: earlier.clone().filter(|_| has_no_flags).unwrap_or(flags), on_demand: false };
        match self.running() {
            Some(running) if earlier.as_ref() == Some(&setup.flags) => {
                note(format!(
                    "this machine's own cluster is already running, with {}",
                    gpus_in_words(running.simulated_gpus)
                ));
                return Ok(write_private(&self.path("setup.json"), &serde_json::to_vec(&setup)?)?);
            }
            Some(running) => self.make_way(&running).await?,
            None => {}
        }
        self.start(setup).map(drop)
    }

    /// Stops a cluster that has other flags than those wanted, if nobody would miss it.
    async fn make_way(&self, running: &Running) -> Result<()> {
        let is_idle = Client::new(self.dialer(running)?, note).jobs(Default::default()).await?.is_empty();
        if !is_idle || self.setup().is_some_and(|setup| !setup.on_demand) {
            let gpus = gpus_in_words(running.simulated_gpus);
            bail!(
                "this machine's own cluster is running with other flags ({gpus}): stop it with `ctl down`, or set BERTH_HOME for a second one"
            );
        }
        self.stop(running, true).await
    }

    fn start(&self, setup: Setup) -> Result<Running> {
        // One that is starting or exiting has no `running.json`, but holds the lock.
        let began = Instant::now();
        while self.is_alive() && began.elapsed() < STOP_TIMEOUT {
            match self.running() {
                Some(running) => return Ok(running),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        let earlier_setup = fs::read(self.path("setup.json")).ok();
        self.forget(false);
        write_private(&self.path("setup.json"), &serde_json::to_vec(&setup)?)?;
        let log_path = self.path("cluster.log");
        let mut log = File::options()
            .create(true)
            .read(true)
            .append(true)
            .open(&log_path)
            .with_context(|| format!("can't write {}", log_path.display()))?;
        let log_start = log.seek(SeekFrom::End(0))?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(SERVE_COMMAND).env("BERTH_HOME", &self.0).current_dir("/");
        berth_host::sys::detach(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.try_clone()?));
        let mut child = command.spawn().context("can't start this machine's own cluster")?;
        let is_ready = child.stdout.take().and_then(|said| BufReader::new(said).lines().next()).is_some();
        let Some(running) = self.running().filter(|_| is_ready) else {
            let _ = child.wait();
            // Flags that don't work mustn't stick.
            self.forget(true);
            earlier_setup.map_or(Ok(()), |earlier| write_private(&self.path("setup.json"), &earlier))?;
            let mut said = String::new();
            log.seek(SeekFrom::Start(log_start)).and_then(|_| log.read_to_string(&mut said))?;
            let cause = said.lines().last().unwrap_or("it said nothing").trim_start_matches("error: ");
            bail!("can't start this machine's own cluster: {cause}");
        };
        let until = if setup.on_demand { "it exits after ten idle minutes" } else { "`ctl down` stops it" };
        let gpus = match setup.flags.mask().filter(|mask| !mask.is_empty()) {
            Some(mask) => format!("only the GPUs in {mask}"),
            None => gpus_in_words(running.simulated_gpus),
        };
        note(format!("started this machine's own cluster in {}, with {gpus}; {until}", self.0.display()));
        logind::warn_if_logout_kills();
        Ok(running)
    }

    pub async fn stop(&self, running: &Running, is_idle: bool) -> Result<()> {
        self.forget(is_idle);
        let pid = Pid::from_raw(running.pid as i32).context("running.json has no pid")?;
        let began = Instant::now();
        let _ = kill_process(pid, Signal::TERM);
        while self.is_alive() {
            if began.elapsed() > 2 * STOP_TIMEOUT {
                bail!("process {} doesn't end", running.pid);
            } else if began.elapsed() > STOP_TIMEOUT {
                let _ = kill_process(pid, Signal::KILL);
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}

impl LocalCluster for Home {
    fn was_shut_down(&self) -> bool {
        !self.path("running.json").exists()
    }

    fn revive(&self) -> LocalBoxFuture<'_, Result<Dialer>> {
        Box::pin(self.ensure_running(None))
    }
}
