//! The supervisor process itself: one thread that owns a process tree, its timeout, its log and its exit record.

use super::agents::Agents;
use super::spawn::{open_streams, start};
use super::spool::Spool;
use super::*;
use crate::fence::Phase;
use crate::locks::Locks;
use crate::{container, processes, sys};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, WaitOptions};
use std::fs;
use std::io::{self, BufRead, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

/// Time for helpers such as `tee` to finish by themselves once the command has exited.
const LINGER: Duration = Duration::from_millis(200);
/// Killing is repeated, since a process may fork between the listing and the signal.
const KILL_INTERVAL: Duration = Duration::from_millis(20);
/// For what gives no signal: room on a full disk, and time that passed while the machine was suspended.
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// Set aside for `exit.json`, since the task may fill the disk.
const EXIT_RECORD_BYTES: usize = 2048;
const STAGED_EXIT: &str = "exit.json.room";

/// Waits for one launch on standard input, and sees it through.
pub fn supervise() -> io::Result<()> {
    let exits = sys::take_over_signals()?;
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"berth-task");
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    // Entering a cgroup takes milliseconds, which is why supervisors are started ahead of need.
    let cgroup = cgroup::enter();
    let result = take_task(exits, cgroup.clone());
    std::thread::sleep(HAND_OVER);
    cgroup.inspect(|path| cgroup::leave(path));
    result
}

fn take_task(exits: File, cgroup: Option<PathBuf>) -> io::Result<()> {
    let mut agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut line = Vec::new();
    io::BufReader::new(&agent).read_until(b'\n', &mut line)?;
    if line.is_empty() {
        return Ok(());
    }
    let launch: Launch = serde_json::from_slice(&line)?;
    let claimed = Locks::open(&launch.lock_dir).and_then(|locks| {
        locks.share(&launch.locks)?;
        Ok((locks, open_streams(&launch)?, claim(&launch, cgroup)?))
    });
    // An empty line means that the directory is there, whichever supervisor made it. A number is an errno.
    let problem = claimed.as_ref().err().filter(|_| !launch.directory.exists());
    let problem = problem.map(|error| error.raw_os_error().map_or(error.to_string(), |errno| errno.to_string()));
    let _ = writeln!(agent, "{}", problem.unwrap_or_default());
    let (locks, streams, (listener, log)) = claimed?;

    let spool = Spool::new(log, launch.secrets.clone(), launch.log_cap_bytes);
    let mut watch = Watch { launch: &launch, agents: Agents::new(listener), spool, stopped: None };
    let started = if launch.fence.is_some_and(|fence| fence.phase(time_since_boot()) != Phase::Run) {
        watch.stopped = Some(StopCause::Fenced);
        Err(End::NotStarted { reason: "its lease ran out".to_owned(), exit_code: None })
    } else {
        start(&launch, streams)
    };
    let (mut end, mut duration) = match started {
        Ok((command, output, began)) => watch.until_all_are_gone(command, output, exits, began)?,
        Err(end) => (end, None),
    };
    if launch.has_container {
        let began = Instant::now();
        while !container::remove(&launch.directory) && launch.directory.exists() {
            watch.agents.hear();
            if began.elapsed() > STUCK_AFTER {
                watch.agents.announce(STUCK);
            }
            std::thread::sleep(LOOK_AGAIN);
        }
        (end, duration) =
            container::ending(&launch.directory).map_or((end, duration), |ending| (ending.end, ending.duration));
    }
    let has_agent = watch.agents.are_there();
    if let Some(settings) = launch.settings.as_ref().filter(|settings| !has_agent && settings.exists()) {
        let _ = Command::new(OWN_BINARY).arg(RESTORE_COMMAND).arg(settings).stdin(Stdio::null()).status();
    }
    drop(locks);
    let exit =
        Exit { end, stopped: watch.stopped, duration, ended_at: time_since_boot(), warnings: watch.spool.finish() };
    // Where even the room that was set aside isn't enough, the status waits here rather than being lost.
    while write_exit(&launch.directory, &exit).is_err() && launch.directory.exists() {
        std::thread::sleep(LOOK_AGAIN);
    }
    Ok(())
}

fn write_exit(directory: &Path, exit: &Exit) -> io::Result<()> {
    let staged = directory.join(STAGED_EXIT);
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(&staged)?
        .write_all_at(&serde_json::to_vec(exit)?, 0)?;
    fs::rename(staged, directory.join("exit.json"))
}

/// The directory appears complete or not at all, and only once, so a task can't be started twice.
fn claim(launch: &Launch, cgroup: Option<PathBuf>) -> io::Result<(UnixListener, File)> {
    let (directory, has_container) = (&launch.directory, launch.has_container);
    let staged = directory.with_added_extension(std::process::id().to_string());
    let prepare = || {
        fs::create_dir_all(&staged)?;
        let listener = UnixListener::bind(socket_path(&File::open(&staged)?))?;
        listener.set_nonblocking(true)?;
        let record =
            TaskRecord { boot_id: berth_proto::boot_id()?, supervisor: std::process::id(), cgroup, has_container };
        fs::write(staged.join("task.json"), serde_json::to_vec(&record)?)?;
        fs::write(staged.join(STAGED_EXIT), [b' '; EXIT_RECORD_BYTES])?;
        let log = File::create(staged.join("log"))?;
        fs::rename(&staged, directory)?;
        Ok((listener, log))
    };
    prepare().inspect_err(|_| _ = fs::remove_dir_all(&staged))
}

struct Watch<'a> {
    launch: &'a Launch,
    agents: Agents,
    spool: Spool<File>,
    stopped: Option<StopCause>,
}

impl Watch<'_> {
    fn until_all_are_gone(
        &mut self,
        command: Pid,
        mut output: Option<PipeReader>,
        mut exits: File,
        began: Instant,
    ) -> io::Result<(End, Option<Duration>)> {
        let mut buffer = vec![0; 64 << 10];
        let mut result = None;
        let mut stop_at = self.launch.timeout.map(|timeout| began + timeout);
        let (mut kill_at, mut killing_since, mut fence) = (None, None, self.launch.fence);
        loop {
            let next_step = kill_at.or(stop_at).map(|at: Instant| at.saturating_duration_since(Instant::now()));
            let next_phase = fence.and_then(|fence| fence.until_next_phase(time_since_boot()));
            let next_look = (fence.is_some() || self.spool.is_behind()).then_some(LOOK_AGAIN);
            let wait =
                [next_step, next_phase, next_look].into_iter().flatten().min().and_then(|wait| wait.try_into().ok());
            let sources = [exits.as_fd()].into_iter().chain(output.iter().map(AsFd::as_fd)).chain(self.agents.files());
            match poll(
                &mut sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect::<Vec<_>>(),
                wait.as_ref(),
            ) {
                Err(error) if error != rustix::io::Errno::INTR => return Err(error.into()),
                _ => {}
            }
            self.copy_output(&mut output, &mut buffer);
            self.agents.hear();
            let _ = exits.read(&mut buffer);
            loop {
                match rustix::process::wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) if pid == command => {
                        let end = status
                            .exit_status()
                            .map_or(End::Killed(status.terminating_signal().unwrap_or(0)), End::Exited);
                        result = Some((end, Some(began.elapsed())));
                        stop_at = Some(Instant::now() + LINGER);
                        self.agents.announce(COMMAND_EXITED);
                    }
                    Ok(Some(_)) => {}
                    Ok(None) => break,
                    Err(_) => {
                        // Bounded, since a daemon that was handed the pipe could write for ever.
                        (0..64).all(|_| self.copy_output(&mut output, &mut buffer));
                        return Ok(result.unwrap_or((End::SupervisorDied, None)));
                    }
                }
            }
            let now = Instant::now();
            if let Some(timeout) = self.agents.new_timeout.take().filter(|_| result.is_none()) {
                stop_at = began.checked_add(timeout).filter(|_| !timeout.is_zero());
            }
            fence.iter_mut().for_each(|fence| fence.extend(self.agents.lease));
            let phase = fence.map_or(Phase::Run, |fence| fence.phase(time_since_boot()));
            let causes = [
                (
                    self.agents.ask_to_stop || (self.agents.one_has_left && self.launch.streams.is_some()),
                    StopCause::Asked,
                ),
                (stop_at.is_some_and(|at| at <= now), StopCause::Timeout),
                (phase != Phase::Run, StopCause::Fenced),
            ];
            if let Some((_, cause)) = causes.into_iter().find(|(holds, _)| *holds && kill_at.is_none()) {
                self.stopped = result.is_none().then_some(cause);
                let all = descendants();
                processes::signal_groups(&all, Signal::from_named_raw(self.launch.stop_signal).unwrap_or(Signal::TERM));
                // A stopped process acts on the signal only once it runs again.
                processes::signal(&all, Signal::CONT);
                kill_at = Some(now + self.launch.stop_grace);
            }
            if kill_at.is_some_and(|at| at <= now) || (phase == Phase::Kill && killing_since.is_none()) {
                processes::signal(&descendants(), Signal::KILL);
                let is_stuck = now - *killing_since.get_or_insert(now) > STUCK_AFTER;
                kill_at = Some(now + if is_stuck { LOOK_AGAIN } else { KILL_INTERVAL });
                if is_stuck {
                    self.agents.announce(STUCK);
                }
            }
        }
    }

    /// Whether there was any.
    fn copy_output(&mut self, output: &mut Option<PipeReader>, buffer: &mut [u8]) -> bool {
        let read = output.as_mut().and_then(|pipe| pipe.read(buffer).ok());
        output.take_if(|_| read == Some(0));
        let length = read.unwrap_or(0);
        if self.spool.write(&buffer[..length]) {
            self.agents.tell(OUTPUT);
        }
        length > 0
    }
}

/// As a subreaper, this process stays the ancestor of those that call `setsid` or fork twice.
fn descendants() -> Vec<u32> {
    processes::trees(|process| process.parent == std::process::id())
}
