//! The agent's end of a driver's process, which is started when it is needed and again after it has failed.

use super::server::{Call, DRIVER_COMMAND, Request, Unavailable};
use crate::gpu::device::{Device, DriverResult, Health, Look, Reading, Sample};
use berth_host::OWN_BINARY;
use berth_spec::units::show_signal;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Then it is killed. Without persistence mode, opening eight GPUs takes half a minute.
const PATIENCE: Duration = Duration::from_secs(120);
/// The pause before another process grows with the time that they have been failing.
const PAUSE: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(60);

pub struct DriverProcess {
    library: PathBuf,
    /// It is held for the length of a call.
    state: Mutex<State>,
    /// It is apart, so that a process can be killed in the middle of a call.
    child: Mutex<Option<Child>>,
}

#[derive(Default)]
struct State {
    socket: Option<BufReader<UnixStream>>,
    failure: Option<Failure>,
}

struct Failure {
    cause: Unavailable,
    since: Instant,
    until: Instant,
}

fn receive<T: DeserializeOwned>(socket: &mut BufReader<UnixStream>) -> io::Result<T> {
    let mut line = String::new();
    socket.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

impl DriverProcess {
    pub fn new(library: &Path) -> DriverProcess {
        DriverProcess { library: library.to_owned(), state: Mutex::default(), child: Mutex::default() }
    }

    fn start(&self) -> io::Result<BufReader<UnixStream>> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        let mut command = Command::new(OWN_BINARY);
        command.arg0("ctl").arg(DRIVER_COMMAND).arg(&self.library);
        *self.child.lock() = Some(command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?);
        Ok(BufReader::new(ours))
    }

    /// It waits for the process to be gone, so a GPU on which processes get stuck never has more than one.
    fn end(&self, error: io::Error) -> Unavailable {
        let Some(mut child) = self.child.lock().take() else {
            return Unavailable::Because("it was let go in the middle of a call".to_owned());
        };
        Unavailable::Because(match child.kill().and_then(|()| child.wait()) {
            Ok(_) if error.kind() == ErrorKind::WouldBlock => "the driver hangs".to_owned(),
            Ok(status) if let Some(signal) = status.signal() => {
                format!("the driver has crashed ({})", show_signal(signal))
            }
            Ok(status) => format!("the driver has ended its process ({status})"),
            Err(error) => format!("can't end the driver's process: {error}"),
        })
    }

    fn exchange<T: DeserializeOwned>(&self, state: &mut State, request: &Request) -> Result<T, Unavailable> {
        let mut socket = match state.socket.take().filter(|_| self.child.lock().is_some()) {
            Some(socket) => socket,
            None => {
                let mut socket = self
                    .start()
                    .map_err(|error| Unavailable::Because(format!("can't start the driver's process: {error}")))?;
                let opened: Result<(), Unavailable> = receive(&mut socket).map_err(|error| self.end(error))?;
                opened.inspect_err(|_| self.close())?;
                socket
            }
        };
        let mut ask = || {
            socket.get_mut().write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
            receive(&mut socket)
        };
        let answer = ask().map_err(|error| self.end(error))?;
        state.socket = Some(socket);
        Ok(answer)
    }

    pub fn try_ask<T: DeserializeOwned>(&self, request: &Request) -> Result<DriverResult<T>, Unavailable> {
        let state = &mut *self.state.lock();
        if let Some(failure) = state.failure.as_ref().filter(|failure| Instant::now() < failure.until) {
            return Err(failure.cause.clone());
        }
        self.exchange(state, request).inspect_err(|cause| {
            let now = Instant::now();
            let earlier = state.failure.take().filter(|earlier| now < earlier.until + PAUSE.end);
            let since = earlier.map_or(now, |earlier| earlier.since);
            let until = now + ((now - since) / 4).clamp(PAUSE.start, PAUSE.end);
            state.failure = Some(Failure { cause: cause.clone(), since, until });
        })
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> DriverResult<T> {
        self.try_ask(request).map_err(|(Unavailable::NoLibrary(cause) | Unavailable::Because(cause))| cause)?
    }

    pub fn close(&self) {
        if let Some(mut child) = self.child.lock().take() {
            let _ = child.kill();
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

impl Drop for DriverProcess {
    fn drop(&mut self) {
        self.close();
    }
}

pub struct RemoteDevice {
    pub process: Arc<DriverProcess>,
    pub index: u32,
    pub uuid: String,
}

impl RemoteDevice {
    fn call<T: DeserializeOwned>(&self, call: Call) -> DriverResult<T> {
        self.process.ask(&Request::Call { index: self.index, uuid: self.uuid.clone(), call })
    }
}

impl Device for RemoteDevice {
    fn look(&self) -> Look {
        self.call(Call::Look).unwrap_or_else(|cause| Look::failed(berth_host::time_since_boot(), &cause))
    }

    fn counter_and_gauges(&self) -> DriverResult<(Option<f64>, Reading)> {
        self.call(Call::CounterAndGauges)
    }

    fn health(&self) -> Health {
        self.call(Call::Health).unwrap_or_else(|cause| Health { out_of_service: Some(cause), ..Health::default() })
    }

    fn gauges(&self) -> DriverResult<Reading> {
        self.call(Call::Gauges)
    }

    fn sample(&self) -> DriverResult<Sample> {
        self.call(Call::Sample)
    }

    fn power_limit_mw(&self) -> DriverResult<Option<u32>> {
        self.call(Call::PowerLimit)
    }

    fn default_power_limit_mw(&self) -> DriverResult<Option<u32>> {
        self.call(Call::DefaultPowerLimit)
    }

    fn set_power_limit_mw(&self, limit: u32) -> DriverResult<()> {
        self.call(Call::SetPowerLimit(limit))
    }

    fn lock_clock_mhz(&self, clock: Option<u32>) -> DriverResult<()> {
        self.call(Call::LockClock(clock))
    }

    fn let_go(&self) {
        self.process.close();
    }

    fn is_outdated(&self) -> bool {
        let Some(pid) = self.process.child.lock().as_ref().map(Child::id) else { return false };
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
        maps.lines().any(|line| line.contains("libnvidia-ml") && line.ends_with("(deleted)"))
    }
}
