//! The supervisor process itself: one thread that owns a process tree, its timeout, its log and its exit record.

use super::spool::Spool;
use super::*;
use crate::directory::write_json;
use crate::locks::Locks;
use crate::{processes, sys};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Rlimit, Signal, WaitOptions};
use std::fs;
use std::io::{self, BufRead, ErrorKind, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

/// Time for helpers such as `tee` to finish by themselves once the command has exited.
const LINGER: Duration = Duration::from_millis(200);
/// Killing is repeated, since a process may fork between the listing and the signal.
const KILL_INTERVAL: Duration = Duration::from_millis(20);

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
        Ok((locks, claim(&launch.directory, cgroup)?))
    });
    // An empty line means that the directory is there, whichever supervisor made it.
    let problem = claimed.as_ref().err().filter(|_| !launch.directory.exists()).map(|error| error.to_string());
    let _ = writeln!(agent, "{}", problem.unwrap_or_default());
    let (locks, (listener, log)) = claimed?;

    let spool = Spool::new(log, launch.secrets.clone(), launch.log_cap_bytes);
    let mut watch =
        Watch { launch: &launch, listener, agents: Vec::new(), spool, stopped: None, command_exited: false };
    let (end, duration) = match start(&launch) {
        Ok((command, output, began)) => watch.until_all_are_gone(command, output, exits, began)?,
        Err(end) => (end, None),
    };
    let has_agent = watch.has_agent();
    if let Some(settings) = launch.settings.as_ref().filter(|settings| !has_agent && settings.exists()) {
        let _ = Command::new(OWN_BINARY).arg(RESTORE_COMMAND).arg(settings).stdin(Stdio::null()).status();
    }
    drop(locks);
    let exit =
        Exit { end, stopped: watch.stopped, duration, ended_at: time_since_boot(), warnings: watch.spool.finish() };
    // On a full disk the status waits here for room, rather than being lost.
    while write_json(&launch.directory.join("exit.json"), &exit).is_err() && launch.directory.exists() {
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

/// The directory appears complete or not at all, and only once, so a task can't be started twice.
fn claim(directory: &Path, cgroup: Option<PathBuf>) -> io::Result<(UnixListener, File)> {
    let staged = directory.with_added_extension(std::process::id().to_string());
    let prepare = || {
        fs::create_dir_all(&staged)?;
        let listener = UnixListener::bind(socket_path(&File::open(&staged)?))?;
        listener.set_nonblocking(true)?;
        let record = TaskRecord { boot_id: berth_proto::boot_id()?, supervisor: std::process::id(), cgroup };
        fs::write(staged.join("task.json"), serde_json::to_vec(&record)?)?;
        let log = File::create(staged.join("log"))?;
        fs::rename(&staged, directory)?;
        Ok((listener, log))
    };
    prepare().inspect_err(|_| _ = fs::remove_dir_all(&staged))
}

fn start(launch: &Launch) -> Result<(Pid, PipeReader, Instant), End> {
    let workdir = Path::new(&launch.workdir);
    let (program, arguments) =
        launch.arguments.split_first().map_or(("", &[][..]), |(program, rest)| (program.as_str(), rest));
    if let Err(error) = std::env::set_current_dir(workdir) {
        let cause =
            if error.kind() == ErrorKind::NotFound { "no such directory".to_owned() } else { error.to_string() };
        let reason = format!("can't enter the working directory {}: {cause} on this node", workdir.display());
        return Err(End::NotStarted { reason, exit_code: None });
    }
    let limit = |(name, soft): &(String, Option<u64>)| {
        let resource = sys::RESOURCES.iter().find(|(known, _)| known == name)?.1;
        let maximum = rustix::process::getrlimit(resource).maximum;
        Some((resource, Rlimit { current: soft.iter().chain(&maximum).min().copied(), maximum }))
    };
    let spawn = || {
        let (output, input) = io::pipe()?;
        rustix::io::ioctl_fionbio(&output, true)?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(launch.environment.iter().cloned());
        command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input);
        sys::start_clean(&mut command, launch.umask, launch.limits.iter().filter_map(limit).collect());
        let began = Instant::now();
        io::Result::Ok((Pid::from_child(&command.spawn()?), output, began))
    };
    spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound if program.contains(' ') => End::NotStarted {
            reason: format!("can't run `{program}`: no such command; for a script, use --run"),
            exit_code: Some(127),
        },
        ErrorKind::NotFound => {
            End::NotStarted { reason: format!("can't run `{program}`: no such command"), exit_code: Some(127) }
        }
        _ => End::NotStarted { reason: format!("can't run `{program}`: {error}"), exit_code: Some(126) },
    })
}

struct Watch<'a> {
    launch: &'a Launch,
    listener: UnixListener,
    agents: Vec<UnixStream>,
    spool: Spool<File>,
    stopped: Option<StopCause>,
    command_exited: bool,
}

impl Watch<'_> {
    fn until_all_are_gone(
        &mut self,
        command: Pid,
        output: PipeReader,
        mut exits: File,
        began: Instant,
    ) -> io::Result<(End, Option<Duration>)> {
        let mut output = Some(output);
        let mut buffer = vec![0; 64 << 10];
        let mut result = None;
        let mut stop_at = self.launch.timeout.map(|timeout| began + timeout);
        let mut kill_at = None;
        loop {
            let wait = kill_at
                .or(stop_at)
                .and_then(|at: Instant| at.saturating_duration_since(Instant::now()).try_into().ok());
            let sources = [exits.as_fd(), self.listener.as_fd()].into_iter().chain(output.iter().map(AsFd::as_fd));
            let sources = sources.chain(self.agents.iter().map(AsFd::as_fd));
            match poll(
                &mut sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect::<Vec<_>>(),
                wait.as_ref(),
            ) {
                Err(error) if error != rustix::io::Errno::INTR => return Err(error.into()),
                _ => {}
            }
            self.copy_output(&mut output, &mut buffer);
            let is_asked_to_stop = self.hear_agents();
            let _ = exits.read(&mut buffer);
            loop {
                match rustix::process::wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) if pid == command => {
                        let end = status
                            .exit_status()
                            .map_or(End::Killed(status.terminating_signal().unwrap_or(0)), End::Exited);
                        result = Some((end, Some(began.elapsed())));
                        stop_at = Some(Instant::now() + LINGER);
                        self.command_exited = true;
                        self.tell_agents(COMMAND_EXITED);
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
            if kill_at.is_some_and(|at| at <= now) {
                processes::signal(&descendants(), Signal::KILL);
                kill_at = Some(now + KILL_INTERVAL);
            } else if kill_at.is_none() && (is_asked_to_stop || stop_at.is_some_and(|at| at <= now)) {
                self.stopped =
                    result.is_none().then_some(if is_asked_to_stop { StopCause::Asked } else { StopCause::Timeout });
                let all = descendants();
                processes::signal_groups(&all, Signal::from_named_raw(self.launch.stop_signal).unwrap_or(Signal::TERM));
                // A stopped process acts on the signal only once it runs again.
                processes::signal(&all, Signal::CONT);
                kill_at = Some(now + self.launch.stop_grace);
            }
        }
    }

    /// Whether there was any.
    fn copy_output(&mut self, output: &mut Option<PipeReader>, buffer: &mut [u8]) -> bool {
        match output.as_mut().map(|pipe| pipe.read(buffer)) {
            Some(Ok(0)) => *output = None,
            Some(Ok(length)) => {
                self.spool.write(&buffer[..length]);
                self.tell_agents(OUTPUT);
                return true;
            }
            _ => {}
        }
        false
    }

    /// Never blocks: an agent that is behind has enough unread bytes to wake it.
    fn tell_agents(&mut self, event: u8) {
        self.agents.iter_mut().for_each(|agent| _ = agent.write(&[event]));
    }

    /// Admits new agents, forgets those that have gone, and says whether one asks to stop.
    fn hear_agents(&mut self) -> bool {
        while let Ok((mut agent, _)) = self.listener.accept() {
            // It may have looked at the log just before output that it was too late to be told of.
            let _ = agent.write(if self.command_exited { &[OUTPUT, COMMAND_EXITED] } else { &[OUTPUT] });
            self.agents.extend(agent.set_nonblocking(true).ok().map(|()| agent));
        }
        let (mut heard, mut is_asked) = ([0; 16], false);
        self.agents.retain_mut(|agent| match agent.read(&mut heard) {
            Ok(length) => {
                is_asked |= heard[..length].contains(&STOP);
                length > 0
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        is_asked
    }

    fn has_agent(&mut self) -> bool {
        self.hear_agents();
        !self.agents.is_empty()
    }
}

/// As a subreaper, this process stays the ancestor of those that call `setsid` or fork twice.
fn descendants() -> Vec<u32> {
    processes::trees(|process| process.parent == std::process::id())
}
