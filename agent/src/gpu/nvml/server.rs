//! The driver's process: it answers one line of JSON with another, until the agent hangs up.

use super::describe::{describe, links};
use super::device::NvmlDevice;
use super::explain;
use crate::gpu::device::{Device, DriverResult};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use serde_json::to_string;
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

pub const DRIVER_COMMAND: &str = "__driver";

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// It is answered with the number of GPUs and the driver's version.
    Count,
    Describe(u32),
    Links(Vec<bool>),
    Call {
        index: u32,
        uuid: String,
        call: Call,
    },
}

/// There is one for each method of [`Device`].
#[derive(Serialize, Deserialize)]
pub enum Call {
    Look,
    CounterAndGauges,
    Health,
    Gauges,
    Sample,
    PowerLimit,
    DefaultPowerLimit,
    SetPowerLimit(u32),
    LockClock(Option<u32>),
}

/// The process's first line is a result with this as its error.
#[derive(Clone, Serialize, Deserialize)]
pub enum Unavailable {
    NoLibrary(String),
    Because(String),
}

fn send(mut agent: &UnixStream, json: String) -> io::Result<()> {
    agent.write_all((json + "\n").as_bytes())
}

pub fn serve_driver(library: &Path) -> io::Result<()> {
    let _ = rustix::thread::set_name(c"berth-driver");
    let agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // The main thread may be stuck in the driver when the agent goes.
    std::thread::Builder::new().spawn(|| {
        while poll(&mut [PollFd::new(&io::stdin(), PollFlags::RDHUP)], None).is_err() {}
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
    })?;
    let opened = Nvml::builder().lib_path(library.as_os_str()).init().map_err(|error| match error {
        NvmlError::LibloadingError(error) => {
            Unavailable::NoLibrary(format!("can't load NVML from {}: {error}", library.display()))
        }
        error => Unavailable::Because(explain(error)),
    });
    send(&agent, to_string(&opened.as_ref().map(|_| ()))?)?;
    let Ok(nvml) = opened.map(Arc::new) else { return Ok(()) };
    let mut device = None;
    for line in io::BufReader::new(&agent).lines() {
        send(&agent, answer(&nvml, &mut device, serde_json::from_str(&line?)?)?)?;
    }
    Ok(())
}

/// Each answer is a [`DriverResult`].
fn answer(nvml: &Arc<Nvml>, device: &mut Option<NvmlDevice>, request: Request) -> serde_json::Result<String> {
    let (device, call) = match request {
        Request::Count => {
            let version = nvml.sys_driver_version().unwrap_or_default();
            return to_string(&nvml.device_count().map(|count| (count, version)).map_err(explain));
        }
        Request::Describe(index) => return to_string(&describe(nvml, index)),
        Request::Links(has_answered) => return to_string(&DriverResult::Ok(links(nvml, &has_answered))),
        Request::Call { index, uuid, call } => {
            device.take_if(|device| device.uuid != uuid);
            (device.get_or_insert_with(|| NvmlDevice::open(nvml.clone(), index, uuid)), call)
        }
    };
    match call {
        Call::Look => to_string(&DriverResult::Ok(device.look())),
        Call::CounterAndGauges => to_string(&device.counter_and_gauges()),
        Call::Health => to_string(&DriverResult::Ok(device.health())),
        Call::Gauges => to_string(&device.gauges()),
        Call::Sample => to_string(&device.sample()),
        Call::PowerLimit => to_string(&device.power_limit_mw()),
        Call::DefaultPowerLimit => to_string(&device.default_power_limit_mw()),
        Call::SetPowerLimit(limit) => to_string(&device.set_power_limit_mw(limit)),
        Call::LockClock(clock) => to_string(&device.lock_clock_mhz(clock)),
    }
}
