//! A supervisor as a Pod's first process, and the agent's dealings with it.
//!
//! It runs in a user's image and under the user's id, so it is trusted with nothing that the user may not have. It
//! gets no path into the agent's directory, only open files, and the agent writes `exit.json` once it has seen it gone.
//!
//! It dials a socket that is mounted into the Pod, and sends a [`Greeting`]. It is sent a [`Launch`], answers with an
//! empty line, and is then sent one byte with the task's files attached.

use super::process::{claim, claim_task};
use super::spawn::{OpenStreams, open_streams};
use super::watch::Watch;
use super::*;
use crate::host::directory::read_json;
use crate::host::processes::{self, Process};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use rustix::process::{DumpableBehavior, Signal};
use std::ffi::OsStr;
use std::io::{self, BufRead, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex;

pub const POD_COMMAND: &str = "__pod";
/// Where a Pod has the directory with its socket.
pub const SOCKET_DIR: &str = "/.berth/agent";
/// From the agent, it asks for one more supervisor in the Pod, for `ctl exec`.
const EXEC_SIGNAL: Signal = Signal::HUP;
const MAX_GREETING_BYTES: u64 = 16 << 20;
const MAX_EXIT_BYTES: u64 = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(30);
/// The task's socket, its log, the room for its exit record, and perhaps three streams.
const MAX_FILES: usize = 6;

/// The variables of the image and of the Pod's template.
type Greeting = Vec<(OsString, OsString)>;

#[derive(Clone, Serialize, Deserialize)]
pub struct PodRecord {
    pub name: String,
    supervisor_started_at: u64,
}

// ---- In the Pod ----

pub fn supervise_in_pod() -> io::Result<()> {
    let signals = claim_task()?;
    // Keeps the job, which has the same user, out of this process's files.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let mut agent = std::os::unix::net::UnixStream::connect(Path::new(SOCKET_DIR).join("socket"))
        .map_err(|error| io::Error::other(format!("the agent no longer waits for this Pod: {error}")))?;
    writeln!(agent, "{}", serde_json::to_string(&std::env::vars_os().collect::<Greeting>())?)?;
    let mut line = Vec::new();
    if io::BufReader::new(&agent).read_until(b'\n', &mut line)? == 0 {
        return Ok(());
    }
    let launch = Launch { account: None, settings: None, ..serde_json::from_slice(&line)? };
    writeln!(agent)?;
    let mut files = receive_files(&agent)?.into_iter();
    let mut next = || files.next().ok_or_else(|| io::Error::other("the agent has left"));
    let socket = next()?;
    let log = next()?;
    let room = File::from(next()?);
    let streams = match launch.streams {
        Some(_) => OpenStreams([next()?, next()?, next()?], None),
        None => open_streams(&launch)?,
    };
    let kills = || crate::host::limits::out_of_memory_kills(&["/sys/fs/cgroup".into(), "/sys/fs/cgroup/memory".into()]);
    let mut watch = Watch::new(&launch, socket.into(), log.into(), Some(obey_signals));
    let earlier_kills = kills();
    let (end, duration) = watch.run(streams, &signals)?;
    let (exit, agents) = watch.finish(end, duration);
    // They close when the process ends, so that the agent has no cause to kill it.
    std::mem::forget(agents);
    room.write_all_at(&serde_json::to_vec(&Exit { ran_out_of_memory: kills() > earlier_kills, ..exit })?, 0)
}

fn receive_files(agent: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(agent, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    let files =
        |message| if let RecvAncillaryMessage::ScmRights(files) = message { files.collect() } else { Vec::new() };
    Ok(attached.drain().flat_map(files).collect())
}

/// Says whether Kubernetes wants the Pod to stop. Only a sender outside the Pod counts, and that has the id 0.
fn obey_signals(records: &[u8]) -> bool {
    const SENDER: std::ops::Range<usize> = 12..16;
    let has = |signal: Signal| {
        let mut records = records.chunks_exact(size_of::<libc::signalfd_siginfo>());
        records.any(|record| record.starts_with(&signal.as_raw().to_ne_bytes()) && record[SENDER] == [0; 4])
    };
    // Unlike the arguments, this begins with the loader.
    if let Some(words) = has(EXEC_SIGNAL).then(|| std::fs::read("/proc/self/cmdline").ok()).flatten() {
        let mut words = words.split(|byte| *byte == 0).filter(|word| !word.is_empty()).map(OsStr::from_bytes);
        let _ = words.next().map(|program| std::process::Command::new(program).args(words).spawn());
    }
    has(Signal::TERM)
}

// ---- In the agent ----

/// The socket that a Pod's supervisors dial.
pub struct PodSocket {
    listener: UnixListener,
    pod: Arc<str>,
}

/// A supervisor that has no task yet. It exits when this is dropped.
pub struct Waiting {
    stream: Mutex<BufReader<UnixStream>>,
    process: Process,
    /// The Pod is kept for as long as this has another owner than the runtime that made it.
    pod: Arc<str>,
}

impl PodSocket {
    pub fn open(directory: &Path, pod: Arc<str>, account: Option<&Account>) -> io::Result<PodSocket> {
        let socket = directory.join("socket");
        let _ = std::fs::remove_file(&socket);
        let listener = UnixListener::bind(socket_path(&File::open(directory)?))?;
        std::fs::set_permissions(&socket, std::fs::Permissions::from_mode(0o600))?;
        std::os::unix::fs::lchown(socket, account.map(|account| account.uid), None)?;
        Ok(PodSocket { listener, pod })
    }

    /// `is_first` is whether it must be the Pod's first process.
    pub async fn accept(&self, is_first: bool) -> io::Result<(Waiting, Greeting)> {
        let (stream, _) = self.listener.accept().await?;
        let process = stream.peer_cred()?.pid().and_then(|pid| Process::find(pid as u32));
        let process =
            process.ok_or_else(|| io::Error::other("it can't see the Pod's processes, and needs `hostPID`"))?;
        if is_first && !process.is_first_in_its_namespace() {
            return Err(io::Error::other("the supervisor isn't the Pod's first process"));
        }
        let mut stream = BufReader::new(stream);
        let mut line = Vec::new();
        tokio::time::timeout(TIMEOUT, (&mut stream).take(MAX_GREETING_BYTES).read_until(b'\n', &mut line)).await??;
        Ok((Waiting { stream: stream.into(), process, pod: self.pod.clone() }, serde_json::from_slice(&line)?))
    }
}

impl Waiting {
    /// Returns once the task's directory exists.
    pub async fn hand_over(&self, launch: &Launch) -> io::Result<()> {
        let message = serde_json::to_string(launch)? + "\n";
        let mut stream = self.stream.lock().await;
        tokio::time::timeout(TIMEOUT, async { stream.write_all(message.as_bytes()).await.and(stream.read_u8().await) })
            .await??;
        let streams = launch.streams.as_ref().map(|_| open_streams(launch)).transpose()?;
        let pod = Some(PodRecord { name: self.pod.to_string(), supervisor_started_at: self.process.started_at });
        let (socket, log) =
            claim(&launch.directory, TaskRecord { supervisor: self.process.pid, pod, ..Default::default() })?;
        // From here on the task exists. If the rest fails it is found to have ended, like any whose supervisor died.
        let send = || {
            let room = File::options().write(true).open(launch.directory.join(STAGED_EXIT))?;
            let streams = streams.iter().flat_map(|streams| &streams.0).map(AsFd::as_fd);
            let files: Vec<_> = [socket.as_fd(), log.as_fd(), room.as_fd()].into_iter().chain(streams).collect();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
            let mut attached = SendAncillaryBuffer::new(&mut space);
            attached.push(SendAncillaryMessage::ScmRights(&files));
            io::Result::Ok(rustix::net::sendmsg(
                stream.get_ref(),
                &[IoSlice::new(b"f")],
                &mut attached,
                SendFlags::NOSIGNAL,
            )?)
        };
        let _ = send().inspect_err(|error| tracing::warn!("can't hand a task to the Pod {}: {error}", self.pod));
        Ok(())
    }
}

impl TaskRecord {
    /// The supervisor of a task in a Pod, if it still runs. The record must be of this boot.
    pub(super) fn supervisor_in_pod(&self) -> Option<u32> {
        let started_at = self.pod.as_ref()?.supervisor_started_at;
        Process::find(self.supervisor).filter(|process| process.started_at == started_at).map(|process| process.pid)
    }
}

pub fn pod_of(task_directory: &Path) -> Option<String> {
    Some(read_json::<TaskRecord>(&task_directory.join("task.json"))?.pod?.name)
}

/// Says whether the task's supervisor was there to be asked.
pub fn invite_guest(task_directory: &Path) -> bool {
    let record = read_json::<TaskRecord>(&task_directory.join("task.json"));
    let record = record.filter(|record| berth_host::boot_id().is_ok_and(|boot| boot == record.boot_id));
    record
        .and_then(|record| record.supervisor_in_pod())
        .inspect(|pid| processes::signal(&[*pid], EXEC_SIGNAL))
        .is_some()
}

/// What the supervisor wrote before it went, cut down to what it can know.
pub(super) fn last_word(task_directory: &Path) -> Option<Exit> {
    let exit: Exit =
        serde_json::from_reader(File::open(task_directory.join(STAGED_EXIT)).ok()?.take(MAX_EXIT_BYTES)).ok()?;
    let is_status = |status: i32| (0..256).contains(&status);
    let is_possible = match exit.end {
        End::Exited(status) | End::Killed(status) => is_status(status),
        End::NotStarted { exit_code, .. } => exit_code.is_none_or(is_status),
        End::Lost(_) | End::SupervisorDied | End::Rebooted => false,
    };
    (is_possible && exit.duration.is_none_or(|duration| duration <= berth_spec::units::MAX_DURATION)).then_some(exit)
}
