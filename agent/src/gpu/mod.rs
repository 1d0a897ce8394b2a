//! The node's GPUs: what is there, who holds each, and whether the others are free.

mod config;
mod device;
mod driver;
mod energy;
mod handle;
mod health;
mod inventory;
mod look;
mod lull;
mod mask;
mod meter;
mod nvml;
pub mod occupancy;
mod settings;
mod simulated;
mod state;
mod sysfs;
mod tally;
mod tenants;
mod visibility;
mod watch;

pub use config::{GpuConfig, Standing};
pub use device::Vendor;
pub use driver::{Backend, Driver};
pub use handle::Gpu;
pub use mask::Mask;
pub use meter::{Conditions, EnergyCheckpoint, Gauge, Measured, Meter};
pub use nvml::{DRIVER_COMMAND, serve_driver};
pub use occupancy::GpuVerdict;
pub use settings::restore_settings;
pub use state::Holder;
pub use tenants::{Notices, Supervision};
pub use visibility::View;

use crate::host::locks::{Locks, offer_offset};
use anyhow::{Result, anyhow, bail};
use device::{Discovery, DriverResult};
use inventory::Offer;
use parking_lot::Mutex;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

/// After this the agent starts without its GPUs, and gets them when the driver has answered.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(10);
pub const SLOW_DRIVER: &str =
    "the driver hasn't answered yet; it takes seconds for each GPU without persistence mode, `nvidia-smi -pm 1`";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PowerControl {
    Auto,
    On,
    Off,
}

pub struct Gpus {
    config: Arc<GpuConfig>,
    driver: Arc<Driver>,
    /// It is there if it has outlasted the agent's start.
    first_discovery: Mutex<Option<JoinHandle<DriverResult<Discovery>>>>,
    offer: Mutex<Offer>,
    /// By UUID, so that it survives a new discovery.
    states: Mutex<HashMap<String, state::State>>,
    pub tenants: tenants::Tenants,
    /// By index.
    drained: tokio::sync::watch::Sender<BTreeSet<u32>>,
    undrained: Notify,
    locks: Locks,
    news: Arc<Notify>,
}

fn discover(driver: &Arc<Driver>) -> JoinHandle<DriverResult<Discovery>> {
    let driver = driver.clone();
    tokio::task::spawn_blocking(move || driver.discover())
}

impl Gpus {
    pub async fn open(config: Arc<GpuConfig>, news: Arc<Notify>) -> Result<Arc<Gpus>> {
        let driver = Arc::new(Driver::new(config.backend.clone()));
        let mut under_way = discover(&driver);
        let (discovery, first_discovery) = match tokio::time::timeout(DISCOVERY_TIMEOUT, &mut under_way).await {
            Ok(discovered) => (discovered?.map_err(|cause| anyhow!(cause))?, None),
            Err(_) => (Discovery { problem: Some(SLOW_DRIVER.to_owned()), ..Default::default() }, Some(under_way)),
        };
        let count = discovery.gpus.len();
        let offer = Offer::new(&config, discovery, &[]);
        match (offer.inventory.problem.as_str(), config.gpus.iter().find(|index| **index as usize >= count)) {
            ("", Some(index)) => bail!("--gpus names GPU {index}, but this machine has {count}, counted from 0"),
            ("", None) if count == 0 => tracing::warn!("found no GPU, so only jobs with `gpus: 0` can run here"),
            ("", None) => {}
            (problem, _) => tracing::warn!("{problem}; trying again"),
        }
        if let Some(said) = &offer.narrowed {
            tracing::info!("{said}");
        }
        let gpus = Gpus {
            locks: Locks::open(&config.lock_dir)?,
            config,
            driver,
            first_discovery: Mutex::new(first_discovery),
            offer: Mutex::new(offer),
            states: Mutex::default(),
            tenants: Default::default(),
            drained: Default::default(),
            undrained: Notify::new(),
            news,
        };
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
}
