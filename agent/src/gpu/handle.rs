//! One GPU, with its driver calls kept off the async threads and under a deadline.

use super::device::{Device, DeviceNumber, DriverResult, Found, Reading, Sensor, Vendor};
use super::settings::Earlier;
use berth_proto::v1::GpuInfo;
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

    pub(super) async fn restore(&self, earlier: Earlier) -> DriverResult<()> {
        self.call(move |device| earlier.restore(device)).await
    }
}
