//! A supervisor's one thread, which owns a process tree, its timeout, its lease and its log.

use super::agents::Agents;
use super::spawn::{OpenStreams, start};
use super::spool::Spool;
use super::*;
use crate::host::processes;
use crate::supervisor::fence::Phase;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, WaitOptions};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::Instant;

/// Time for helpers such as `tee` to finish by themselves once the command has exited.
const LINGER: Duration = Duration::from_millis(200);
/// Killing is repeated, since a process may fork between the listing and the signal.
const KILL_INTERVAL: Duration = Duration::from_millis(20);
/// For what gives no signal: room on a full disk, and time that passed while the machine was suspended.
pub(super) const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Is given what was read from the signal file, and says whether the task must stop.
type Listener = fn(&[u8]) -> bool;

pub(super) struct Watch<'a> {
    launch: &'a Launch,
    pub agents: Agents,
    spool: Spool<File>,
    stopped: Option<StopCause>,
    on_signals: Option<Listener>,
    /// When the last of its processes went.
    emptied_at: Option<Duration>,
}

impl<'a> Watch<'a> {
    pub fn new(launch: &'a Launch, socket: UnixListener, log: File, on_signals: Option<Listener>) -> Self {
        let spool = Spool::new(log, launch.secrets.clone(), launch.log_cap_bytes);
        Watch { launch, agents: Agents::new(socket), spool, stopped: None, on_signals, emptied_at: None }
    }

    /// Gives how the command ended, and after how long, once all of its processes are gone.
    pub fn run(&mut self, streams: OpenStreams, signals: &File) -> io::Result<(End, Option<Duration>)> {
        if self.launch.fence.is_some_and(|fence| fence.phase(time_since_boot()) != Phase::Run) {
            self.stopped = Some(StopCause::Fenced);
            return Ok((End::NotStarted { reason: "its lease ran out".to_owned(), exit_code: None }, None));
        }
        match start(self.launch, streams) {
            Ok((command, output, began)) => self.until_all_are_gone(command, output, signals, began),
            Err(end) => Ok((end, None)),
        }
    }

    /// The connections must stay open until the record is written, since their end tells the agent to read it.
    pub fn finish(self, end: End, duration: Option<Duration>) -> (Exit, Agents) {
        let stopped = self.stopped;
        let warnings = self.spool.finish();
        // A container goes only after those.
        let ended_at = self.emptied_at.filter(|_| !self.launch.has_container).unwrap_or_else(time_since_boot);
        (Exit { end, stopped, duration, ended_at, warnings, ran_out_of_memory: false }, self.agents)
    }

    fn until_all_are_gone(
        &mut self,
        command: Pid,
        mut output: Option<PipeReader>,
        mut exits: &File,
        began: Instant,
    ) -> io::Result<(End, Option<Duration>)> {
        let mut buffer = vec![0; 64 << 10];
        let mut result = None;
        let mut stop_at = self.launch.timeout.map(|timeout| began + timeout);
        let mut kill_at = None;
        let mut killing_since = None;
        let mut fence = self.launch.fence;
        loop {
            let next_step = kill_at.or(stop_at).map(|at: Instant| at.saturating_duration_since(Instant::now()));
            let next_phase = fence.and_then(|fence| fence.until_next_phase(time_since_boot()));
            let is_waiting = fence.is_some() || self.spool.is_behind() || !self.agents.console.is_empty();
            let next_look = is_waiting.then_some(LOOK_AGAIN);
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
            let heard = exits.read(&mut buffer).unwrap_or(0);
            if self.launch.has_container {
                self.relay_container_news(&buffer[..heard]);
            }
            let is_evicted = self.on_signals.is_some_and(|listener| listener(&buffer[..heard]));
            loop {
                match rustix::process::wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) if pid == command => {
                        let end = status
                            .exit_status()
                            .map_or(End::Killed(status.terminating_signal().unwrap_or(0)), End::Exited);
                        result = Some((end, Some(began.elapsed())));
                        stop_at = Some(Instant::now() + LINGER);
                    }
                    Ok(Some(_)) => {}
                    Ok(None) => break,
                    Err(_) => {
                        self.emptied_at = Some(time_since_boot());
                        break;
                    }
                }
            }
            if result.is_some() {
                self.agents.announce(COMMAND_EXITED);
            }
            if self.emptied_at.is_some() {
                // Bounded, since a daemon that was handed the pipe could write for ever.
                (0..64).all(|_| self.copy_output(&mut output, &mut buffer));
                return Ok(result.unwrap_or((End::SupervisorDied, None)));
            }
            let now = Instant::now();
            if let Some(timeout) = self.agents.new_timeout.take()
                && result.is_none()
            {
                stop_at = if timeout.is_zero() { None } else { began.checked_add(timeout) };
            }
            if let Some(fence) = &mut fence {
                fence.extend(self.agents.lease);
            }
            let phase = fence.map_or(Phase::Run, |fence| fence.phase(time_since_boot()));
            let causes = [
                (
                    self.agents.ask_to_stop
                        || (self.launch.streams.is_some() && self.agents.have_abandoned_the_streams()),
                    StopCause::Asked,
                ),
                (stop_at.is_some_and(|at| at <= now), StopCause::Timeout),
                (phase != Phase::Run, StopCause::Fenced),
                (is_evicted, StopCause::Evicted),
            ];
            if let Some((_, cause)) = causes.into_iter().find(|(holds, _)| *holds && kill_at.is_none()) {
                self.stopped = result.is_none().then_some(cause);
                // An interactive shell ignores SIGTERM, but ends when its terminal is hung up.
                self.agents.console.clear();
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

    fn relay_container_news(&mut self, signals: &[u8]) {
        for record in signals.chunks_exact(size_of::<libc::signalfd_siginfo>()) {
            for (signal, news) in [(SIGNAL_OF_START, CONTAINER_STARTED), (SIGNAL_OF_EXIT, COMMAND_EXITED)] {
                if record.starts_with(&signal.as_raw().to_ne_bytes()) {
                    self.agents.announce(news);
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
