//! The node's GPUs: what is there, who holds each, and whether the others are free.

mod config;
mod device;
mod energy;
mod handle;
mod health;
mod inventory;
mod mask;
mod meter;
mod nvml;
mod nvml_events;
pub mod occupancy;
mod settings;
mod simulated;
mod sysfs;
mod tally;

pub use config::{GpuConfig, Standing};
pub use device::{Backend, Vendor};
pub use handle::Gpu;
pub use mask::Mask;
pub use meter::{Conditions, EnergyCheckpoint, Measured, Meter};
pub use occupancy::GpuVerdict;
pub use settings::restore_settings;
pub use tally::ProcessOwner;

use crate::host::locks::{Locks, gpu_offset, offer_offset};
use crate::host::processes::Process;
use anyhow::{Result, anyhow, bail};
use berth_model::{AllocationId, JobId};
use berth_proto::v1::node_status::{Condition, condition::Kind};
use berth_proto::v1::{GpuReading, NodeStatus};
use device::{GpuProcess, Health, Reading};
use inventory::Offer;
use occupancy::{Departed, GpuSample, Occupancy, Rules};
use parking_lot::Mutex;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Notify;
use tokio::task::JoinSet;

/// Each look lists the processes, which disturbs the jobs on all GPUs.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(20);
/// These hold a GPU without using it.
const RESIDENTS: [&str; 6] =
    ["Xorg", "Xwayland", "gnome-shell", "kwin_wayland", "nvidia-cuda-mps-server", "nv-hostengine"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PowerControl {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, Default)]
pub struct Holder {
    pub allocation: AllocationId,
    pub job: JobId,
    /// The controller doesn't know this allocation, so it must be told that the GPU is busy.
    pub disowned: bool,
    /// Its processes outlast SIGKILL.
    pub is_stuck: bool,
}

#[derive(Default)]
struct State {
    holder: Option<Holder>,
    /// Raised when the holder changes, which makes a look that is under way worthless.
    generation: u64,
    occupancy: Occupancy,
    verdict: Option<GpuVerdict>,
    reading: Option<Reading>,
    odometer: energy::Odometer,
    faults: health::Faults,
    /// Why it is unhealthy, held or not.
    fault: Option<String>,
    unrestored: Option<settings::Earlier>,
}

pub struct Gpus {
    config: Arc<GpuConfig>,
    offer: Mutex<Offer>,
    /// By UUID, so that it survives a new discovery.
    states: Mutex<HashMap<String, State>>,
    locks: Locks,
    news: Arc<Notify>,
}

impl Gpus {
    pub async fn open(config: Arc<GpuConfig>, news: Arc<Notify>) -> Result<Arc<Gpus>> {
        let backend = config.backend.clone();
        let discovery = match tokio::time::timeout(
            DISCOVERY_TIMEOUT,
            tokio::task::spawn_blocking(move || backend.discover()),
        )
        .await
        {
            Ok(discovered) => discovered?.map_err(|cause| anyhow!(cause))?,
            Err(_) => device::Discovery { problem: Some("the driver doesn't answer".to_owned()), ..Default::default() },
        };
        let count = discovery.gpus.len();
        match (&discovery.problem, config.gpus.iter().find(|index| **index as usize >= count)) {
            (Some(problem), _) => tracing::warn!("{problem}; trying again"),
            (None, Some(index)) => bail!("--gpus names GPU {index}, but this machine has {count}, counted from 0"),
            (None, None) if count == 0 => tracing::warn!("found no GPU, so only jobs with `gpus: 0` can run here"),
            (None, None) => {}
        }
        let offer = Mutex::new(Offer::new(&config, discovery));
        let locks = Locks::open(&config.lock_dir)?;
        if let Some(said) = offer.lock().narrowed.clone() {
            tracing::info!("{said}");
        }
        let gpus = Gpus { config, offer, states: Mutex::default(), locks, news };
        gpus.announce_offer();
        gpus.load_unrestored();
        gpus.load_faults();
        Ok(Arc::new(gpus))
    }

    fn offer_offsets(&self) -> Vec<i64> {
        let offer = self.offer.lock();
        let real = offer.gpus.iter().filter(|gpu| offer.vendor != Vendor::Simulated && !gpu.info.uuid.is_empty());
        real.map(|gpu| offer_offset(&gpu.info.uuid)).collect()
    }

    fn announce_offer(&self) {
        if self.config.standing == Standing::Shared {
            let _ = self.locks.share(&self.offer_offsets());
        }
    }

    pub fn are_any_a_shared_clusters(&self) -> bool {
        self.offer_offsets().into_iter().any(|offset| self.locks.is_claimed_by_another(offset))
    }

    pub fn vendor(&self) -> Vendor {
        self.offer.lock().vendor
    }

    pub fn is_simulated(&self) -> bool {
        self.vendor() == Vendor::Simulated
    }

    pub fn count(&self) -> usize {
        self.offer.lock().gpus.len()
    }

    pub fn driver(&self) -> String {
        self.offer.lock().inventory.driver.clone()
    }

    pub fn by_index(&self, index: u32) -> Option<Arc<Gpu>> {
        self.offer.lock().gpus.iter().find(|gpu| gpu.info.index == index).cloned()
    }

    pub fn find(&self, uuid: &str) -> Option<Arc<Gpu>> {
        self.offer.lock().gpus.iter().find(|gpu| gpu.info.uuid == uuid).cloned()
    }

    fn change<T>(&self, uuid: &str, change: impl FnOnce(&mut State) -> T) -> T {
        change(self.states.lock().entry(uuid.to_owned()).or_default())
    }

    /// Takes the GPU unless another allocation has it.
    pub fn hold(&self, uuid: &str, holder: Holder) -> bool {
        self.news.notify_one();
        self.change(uuid, |state| {
            let is_available = state.holder.is_none_or(|present| present.allocation == holder.allocation);
            if is_available {
                state.holder = Some(holder);
                state.generation += 1;
            }
            is_available
        })
    }

    pub fn is_any_held(&self) -> bool {
        self.states.lock().values().any(|state| state.holder.is_some())
    }

    fn change_holders(&self, allocation: AllocationId, mut change: impl FnMut(&mut Holder)) {
        let mut states = self.states.lock();
        let holders = states.values_mut().filter_map(|state| state.holder.as_mut());
        for holder in holders.filter(|holder| holder.allocation == allocation) {
            change(holder);
        }
        self.news.notify_one();
    }

    pub fn disown(&self, allocation: AllocationId) {
        self.change_holders(allocation, |holder| holder.disowned = true);
    }

    /// `pids` are those of the holder's processes that were seen on a GPU.
    pub async fn release(&self, uuid: &str, allocation: AllocationId, pids: &BTreeSet<u32>) {
        self.change(uuid, |state| {
            if let Some(holder) = state.holder.take_if(|holder| holder.allocation == allocation) {
                state.occupancy.departed = Some(Departed { job: holder.job, at: Instant::now(), pids: pids.clone() });
                state.generation += 1;
            }
        });
        if let Some(gpu) = self.find(uuid) {
            self.look(&gpu).await;
        }
    }

    fn is_ignored(&self, process: &GpuProcess) -> bool {
        let mut names = RESIDENTS.into_iter().chain(self.config.ignored_processes.iter().map(String::as_str));
        Process::find(process.pid).is_some_and(|process| names.any(|name| process.is_named(name)))
    }

    fn sample(&self, gpu: &Gpu, reading: &Reading) -> GpuSample {
        let (ignored, processes): (Vec<GpuProcess>, _) =
            reading.processes.iter().partition(|process| self.is_ignored(process));
        let ignored_mib: u64 = ignored.iter().filter_map(|process| process.memory_mib).sum();
        let claimed_elsewhere = !self.is_simulated() && self.locks.is_claimed_by_another(gpu_offset(&gpu.info.uuid));
        GpuSample {
            memory_mib: reading.memory_used_mib.map(|used| used.saturating_sub(ignored_mib)),
            processes,
            claimed_elsewhere,
        }
    }

    /// Reads the GPU now. One that is held is judged only once it is released.
    pub async fn look(&self, gpu: &Gpu) -> GpuVerdict {
        let generation = self.change(&gpu.key, |state| state.generation);
        let restored = self.retry_restore(gpu).await;
        let look = gpu.try_call(|device| {
            let reading = device.read();
            // The counter is left alone where power tells as much.
            let needs_counter = reading.as_ref().is_ok_and(|reading| reading.watts.is_none());
            (device.health(), reading, if needs_counter { device.energy_j() } else { None })
        });
        let hangs = || {
            (Health { out_of_service: Some(handle::no_answer()), ..Default::default() }, Err(handle::no_answer()), None)
        };
        let (health, reading, counter) = look.await.unwrap_or_else(hangs);
        if let Ok(reading) = &reading {
            gpu.latest.send_replace(Some((Instant::now(), reading.clone())));
        }
        let fault = self.note_health(gpu, health);
        let reading = restored.and(reading);
        let sample = match &reading {
            Ok(_) if gpu.info.uuid.is_empty() => Err("it isn't identified yet".to_owned()),
            Ok(reading) => Ok(self.sample(gpu, reading)),
            Err(cause) => Err(cause.clone()),
        };
        let rules = Rules { threshold_mib: self.config.busy_threshold_mib, settle: self.config.settle };
        self.change(&gpu.key, |state| {
            state.reading = reading.ok();
            for reading in state.reading.iter() {
                state.odometer.add(Instant::now(), reading.watts, counter);
            }
            if state.holder.is_some() || state.generation != generation {
                return GpuVerdict::Busy("held by another job".to_owned());
            }
            let verdict = state.occupancy.judge(sample, &rules, Instant::now());
            let verdict = fault.map_or(verdict, GpuVerdict::Unhealthy);
            if state.verdict.replace(verdict.clone()).as_ref() != Some(&verdict) {
                self.news.notify_one();
            }
            verdict
        })
    }

    pub async fn look_at_all(self: &Arc<Self>) {
        let gpus = self.offer.lock().gpus.clone();
        JoinSet::from_iter(
            gpus.into_iter().map(|gpu| (self.clone(), gpu)).map(|(gpus, gpu)| async move { gpus.look(&gpu).await }),
        )
        .join_all()
        .await;
    }

    /// Watches each GPU by itself, so that one which hangs doesn't blind the agent to the others.
    pub async fn watch(self: Arc<Self>) {
        loop {
            let watch_one = |(gpus, gpu): (Arc<Gpus>, Arc<Gpu>)| async move {
                loop {
                    let age = gpu.latest.borrow().as_ref().map_or(LOOK_INTERVAL, |(at, _)| at.elapsed());
                    if age < LOOK_INTERVAL {
                        tokio::time::sleep(LOOK_INTERVAL - age).await;
                    } else {
                        gpus.look(&gpu).await;
                        tokio::time::sleep(LOOK_INTERVAL).await;
                    }
                }
            };
            let gpus = self.offer.lock().gpus.clone();
            let _watchers = JoinSet::<()>::from_iter(gpus.into_iter().map(|gpu| (self.clone(), gpu)).map(watch_one));
            let offer = self.discover_a_change().await;
            *self.offer.lock() = offer;
            self.announce_offer();
            self.news.notify_one();
        }
    }

    /// Looks again for as long as the inventory has a problem.
    async fn discover_a_change(&self) -> Offer {
        while !self.offer.lock().inventory.problem.is_empty() {
            tokio::time::sleep(LOOK_INTERVAL).await;
            let backend = self.config.backend.clone();
            if let Ok(Ok(discovery)) = tokio::task::spawn_blocking(move || backend.discover()).await
                && let offer = Offer::new(&self.config, discovery)
                && offer.inventory != self.offer.lock().inventory
            {
                return offer;
            }
        }
        std::future::pending().await
    }

    pub fn status(&self) -> NodeStatus {
        let (inventory, gpus) = {
            let offer = self.offer.lock();
            (offer.inventory.clone(), offer.gpus.clone())
        };
        let describe = |gpu: &Arc<Gpu>| {
            self.change(&gpu.key, |state| {
                let (kind, reason) = match (state.holder, &state.verdict) {
                    _ if let Some(fault) = &state.fault => (Kind::Unhealthy, fault.clone()),
                    (Some(Holder { is_stuck: true, job, .. }), _) => {
                        (Kind::Unhealthy, format!("processes of job {job} can't be killed"))
                    }
                    (Some(Holder { disowned: true, job, .. }), _) => {
                        (Kind::Busy, format!("job {job}, which the controller doesn't know"))
                    }
                    (Some(_), _) | (None, Some(GpuVerdict::Free)) => (Kind::Free, String::new()),
                    (None, Some(GpuVerdict::Draining)) => (Kind::Free, "the last job's memory is draining".to_owned()),
                    (None, Some(GpuVerdict::Busy(why))) => (Kind::Busy, why.clone()),
                    (None, Some(GpuVerdict::Unknown(why) | GpuVerdict::Unhealthy(why))) => (Kind::Unknown, why.clone()),
                    (None, None) => (Kind::Unknown, "not read yet".to_owned()),
                };
                let reading = state.reading.clone().unwrap_or_default();
                let reading = GpuReading {
                    index: gpu.info.index,
                    memory_used_mib: reading.memory_used_mib,
                    utilization_pct: reading.utilization_pct,
                    power_w: reading.watts,
                    power_limit_w: reading.enforced_limit_mw.map(|limit| f64::from(limit) / 1e3),
                    temperature_c: reading.temperature_c,
                    clock_mhz: reading.clock_mhz,
                    energy_j: state.odometer.joules,
                };
                (Condition { kind: kind.into(), reason }, reading)
            })
        };
        let (conditions, readings) = gpus.iter().map(describe).unzip();
        NodeStatus { inventory: Some(inventory), conditions, readings, obstacle: String::new() }
    }
}
