//! Finds the machine's NVIDIA GPUs, each through its own process, so that one which hangs doesn't hide the others.

use super::describe::Description;
use super::process::{DriverProcess, RemoteDevice};
use super::server::{Request, Unavailable};
use super::{MAJOR, is_wsl};
use crate::gpu::device::{DeviceNumber, Discovery, DriverResult, Found, Sensor, Vendor, device_number};
use crate::gpu::handle::{DEADLINE, no_answer};
use crate::host::processes::is_in_the_hosts_user_namespace;
use berth_proto::v1::{GpuInfo, Range};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Instant;

/// The driver has no more, so denying these covers the GPUs that can't say which is theirs.
const MINORS: std::ops::Range<u32> = 0..32;
const SHARED_FILES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

type Answer<T> = mpsc::Receiver<DriverResult<T>>;

struct Card {
    process: Arc<DriverProcess>,
    /// A question of an earlier discovery that is still open, so that a GPU which hangs costs one thread.
    asked: Option<Answer<Description>>,
    known: Option<Description>,
}

#[derive(Default)]
pub struct Cards(Mutex<Vec<Card>>);

fn ask_aside<T: DeserializeOwned + Send + 'static>(process: &Arc<DriverProcess>, request: Request) -> Answer<T> {
    let (sender, answer) = mpsc::channel();
    let process = process.clone();
    let _ = std::thread::Builder::new().spawn(move || sender.send(process.ask(&request)).is_ok());
    answer
}

/// The driver wants the host's own `CAP_SYS_ADMIN`, and under WSL2 Windows' administrator.
fn may_change_settings() -> bool {
    let capabilities = rustix::thread::capabilities(None);
    rustix::process::geteuid().is_root()
        && capabilities.is_ok_and(|sets| sets.effective.contains(rustix::thread::CapabilitySet::SYS_ADMIN))
        && is_in_the_hosts_user_namespace()
        && !is_wsl()
}

impl Card {
    /// A GPU that has been described before stays known while it fails.
    fn description(&mut self, deadline: Instant) -> DriverResult<Description> {
        let wait = deadline.saturating_duration_since(Instant::now());
        let described = match self.asked.as_ref().map(|answer| answer.recv_timeout(wait)) {
            Some(Err(mpsc::RecvTimeoutError::Timeout)) => Err(no_answer()),
            answer => {
                self.asked = None;
                answer.and_then(Result::ok).unwrap_or_else(|| Err(no_answer()))
            }
        };
        self.known = described.clone().ok().or(self.known.take());
        described
    }
}

impl Description {
    fn device_numbers(&self) -> Vec<DeviceNumber> {
        let drm =
            self.pci_address.iter().flat_map(|address| glob::glob(&format!("/sys/bus/pci/devices/{address}/drm/*")));
        let drm = drm.flatten().flatten().filter_map(|node| device_number(&node));
        self.minor.map(|minor| (MAJOR, minor)).into_iter().chain(drm).collect()
    }

    /// Docker must know them itself, or `systemctl daemon-reload` takes them from a running container.
    fn device_files(&self) -> Vec<PathBuf> {
        let own = self.minor.map(|minor| PathBuf::from(format!("/dev/nvidia{minor}")));
        own.into_iter().chain(SHARED_FILES.map(PathBuf::from)).filter(|file| file.exists()).collect()
    }

    fn info(&self, index: u32, links: Vec<i32>) -> GpuInfo {
        let range = |(least, most)| Range { least, most };
        GpuInfo {
            index,
            uuid: self.uuid.clone(),
            model: self.model.clone(),
            memory_total_mib: self.memory_mib,
            shareable_mib: self.shareable_mib,
            power_range_mw: self.power_range_mw.map(range),
            clock_range_mhz: self.clock_range_mhz.map(range),
            controllable: may_change_settings(),
            links,
        }
    }
}

impl Cards {
    pub fn discover(&self, library: &Path) -> DriverResult<Discovery> {
        let census = Arc::new(DriverProcess::new(library));
        let (count, driver) = match census.try_ask::<(u32, String)>(&Request::Count) {
            Ok(Ok(counted)) => counted,
            Err(Unavailable::NoLibrary(cause)) => return Err(cause),
            Err(Unavailable::Because(cause)) | Ok(Err(cause)) => {
                return Ok(Discovery { problem: Some(cause), ..Discovery::default() });
            }
        };
        let mut cards = self.0.lock();
        if cards.len() != count as usize {
            let card = |_| Card { process: Arc::new(DriverProcess::new(library)), asked: None, known: None };
            *cards = (0..count).map(card).collect();
        }
        for (index, card) in (0..).zip(cards.iter_mut()) {
            card.asked.get_or_insert_with(|| ask_aside(&card.process, Request::Describe(index)));
        }
        let deadline = Instant::now() + DEADLINE;
        let failures = Vec::from_iter(cards.iter_mut().map(|card| card.description(deadline).err()));
        let links = ask_aside::<Vec<Vec<i32>>>(&census, Request::Links(failures.iter().map(Option::is_none).collect()));
        let links = links.recv_timeout(DEADLINE).unwrap_or_else(|_| Err(no_answer()));
        census.close();

        let unknown = Description { model: "unknown".to_owned(), ..Description::default() };
        let all = Vec::from_iter(cards.iter().map(|card| card.known.as_ref().unwrap_or(&unknown)));
        let addresses: Option<Vec<&String>> = all.iter().map(|gpu| gpu.pci_address.as_ref()).collect();
        let found = |(position, failure): (usize, Option<String>)| {
            let gpu = all[position];
            let index = position as u32;
            let links = links.as_ref().map_or(vec![0; all.len()], |links| links[position].clone());
            // CUDA counts by PCI address, and NVML doesn't promise to.
            let before = |all: &Vec<&String>| all.iter().filter(|other| **other < all[position]).count() as u32;
            Found {
                info: gpu.info(index, links),
                ordinal: addresses.as_ref().map_or(index, before),
                near_cpus: gpu.near_cpus.clone(),
                device_files: gpu.device_files(),
                device_numbers: gpu.device_numbers(),
                sensor: Sensor { averages_over_s: f64::from(u8::from(gpu.averages_power)), shared_with: None },
                is_built_in: false,
                failure,
                is_in_mig_mode: gpu.is_in_mig_mode,
                device: Arc::new(RemoteDevice {
                    process: cards[position].process.clone(),
                    index,
                    uuid: gpu.uuid.clone(),
                }),
            }
        };
        let gpus = Vec::from_iter(failures.into_iter().enumerate().map(found));
        let own_numbers = gpus.iter().flat_map(|gpu| gpu.device_numbers.iter().copied());
        let device_numbers = MINORS.map(|minor| (MAJOR, minor)).chain(own_numbers).collect();
        let problem = links.err().map(|cause| format!("the links between the GPUs are unknown: {cause}"));
        Ok(Discovery { vendor: Vendor::Nvidia, driver, gpus, problem, device_numbers, has_one_device: is_wsl() })
    }
}
