//! One GPU, with its driver calls kept off the async threads and under a deadline.

use super::device::{Device, DeviceNumber, DriverResult, Found, Look, Reading, Sensor, Vendor};
use super::lull::Lull;
use super::settings::Earlier;
use berth_host::time_since_boot;
use berth_proto::v1::GpuInfo;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::watch;

pub(super) const DEADLINE: Duration = Duration::from_secs(3);

pub(super) fn no_answer() -> String {
    format!("the driver gave no answer within {} s", DEADLINE.as_secs())
}

pub struct Gpu {
    pub info: GpuInfo,
    /// Its UUID or, until that is known, its index.
    pub(super) key: String,
    pub ordinal: u32,
    pub near_cpus: Vec<usize>,
    pub device_files: Vec<std::path::PathBuf>,
    pub(super) device_numbers: Vec<DeviceNumber>,
    pub(super) sensor: Sensor,
    /// The last reading with its processes, and when that was. Whoever takes one shares it here.
    pub(super) latest: watch::Sender<Option<(Instant, Reading)>>,
    pub(super) lull: Mutex<Lull>,
    vendor: Vendor,
    device: Arc<dyn Device>,
    /// Held by the thread that is in the driver, so that a GPU which hangs costs one thread and no more.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Gpu {
    pub(super) fn new(found: Found, vendor: Vendor) -> Gpu {
        let key = if found.info.uuid.is_empty() { found.info.index.to_string() } else { found.info.uuid.clone() };
        let Found { info, ordinal, near_cpus, device_files, device_numbers, sensor, device, .. } = found;
        Gpu {
            key,
            info,
            ordinal,
            near_cpus,
            device_files,
            device_numbers,
            sensor,
            latest: Default::default(),
            lull: Default::default(),
            vendor,
            device,
            turn: Arc::default(),
        }
    }

    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Device) -> DriverResult<T> + Send + 'static,
    ) -> DriverResult<T> {
        self.try_call(call).await.unwrap_or_else(|| Err(no_answer()))
    }

    /// `None` if the driver hangs.
    pub(super) async fn try_call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Device) -> T + Send + 'static,
    ) -> Option<T> {
        if self.vendor == Vendor::Simulated {
            return Some(call(&*self.device));
        }
        let in_turn = async {
            let turn = self.turn.clone().lock_owned().await;
            let device = self.device.clone();
            let in_driver = move || {
                let _turn = turn;
                call(&*device)
            };
            tokio::task::spawn_blocking(in_driver).await.ok()
        };
        tokio::time::timeout(DEADLINE, in_turn).await.ok()?
    }

    pub(super) fn let_go(&self) {
        self.device.let_go();
    }

    /// It shares the reading with the meters.
    pub(super) async fn take_a_look(&self) -> Look {
        let asked_at = Instant::now();
        let look = self.try_call(|device| device.look()).await;
        let look = look.unwrap_or_else(|| Look::failed(time_since_boot(), &no_answer()));
        self.lull.lock().note(&look);
        if let Ok(reading) = &look.reading {
            self.latest.send_replace(Some((asked_at, reading.clone())));
        }
        look
    }

    pub(super) fn look_of_the_lull(&self) -> Option<Look> {
        self.lull.lock().look(time_since_boot())
    }

    pub(super) async fn power_limit_mw(&self) -> DriverResult<Option<u32>> {
        match self.look_of_the_lull() {
            Some(look) => look.power_limit_mw,
            None => self.call(|device| device.power_limit_mw()).await,
        }
    }

    pub(super) async fn restore(&self, earlier: Earlier) -> DriverResult<()> {
        if self.look_of_the_lull().is_some_and(|look| earlier.is_in_force(&look)) {
            return Ok(());
        }
        let restored = self.call(move |device| earlier.restore(device)).await;
        self.lull.lock().disturb(time_since_boot());
        restored
    }
}
