//! A supervisor's connections to agents, which come and go. Nothing here blocks.

use super::{CLOSE_INPUT, EXTEND, LEND_CONSOLE, OUTPUT, RETIME, STOP, files};
use berth_proto::SHELL_TIMEOUT;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

pub struct Agents {
    listener: UnixListener,
    /// Each with the number that it is in the middle of sending.
    connections: Vec<(UnixStream, u64)>,
    /// What an agent that connects later must be told too.
    standing_news: Vec<u8>,
    pub ask_to_stop: bool,
    pub lease: Duration,
    /// Zero for none.
    pub new_timeout: Option<Duration>,
    one_has_left: bool,
    /// A shell's, as `Console::files` gives them.
    pub console: Vec<OwnedFd>,
    last_seen: Instant,
}

impl Agents {
    pub fn new(listener: UnixListener) -> Agents {
        // A new agent may have looked at the log just before output that it was too late to be told of.
        Agents {
            listener,
            connections: Vec::new(),
            standing_news: vec![OUTPUT],
            ask_to_stop: false,
            lease: Duration::ZERO,
            new_timeout: None,
            one_has_left: false,
            console: Vec::new(),
            last_seen: Instant::now(),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.connections.iter().map(|(agent, _)| agent.as_fd()).chain([self.listener.as_fd()])
    }

    /// An agent that is behind has enough unread bytes to wake it.
    pub fn tell(&mut self, event: u8) {
        for (agent, _) in self.connections.iter_mut() {
            let _ = agent.write(&[event]);
        }
    }

    pub fn announce(&mut self, event: u8) {
        if !self.standing_news.contains(&event) {
            self.standing_news.push(event);
            self.tell(event);
        }
    }

    /// Admits new agents, forgets those that have gone, and takes in what they say.
    pub fn hear(&mut self) {
        while let Ok((mut agent, _)) = self.listener.accept() {
            let _ = agent.write(&self.standing_news);
            self.connections.extend(agent.set_nonblocking(true).ok().map(|()| (agent, 0)));
        }
        let mut heard = [0; 4096];
        let before = self.connections.len();
        self.connections.retain_mut(|(agent, number)| match files::receive(&*agent, &mut heard) {
            Ok((length, passed)) => {
                if !passed.is_empty() {
                    self.console = passed;
                }
                for byte in &heard[..length] {
                    match *byte {
                        STOP => self.ask_to_stop = true,
                        LEND_CONSOLE => _ = files::send(&*agent, &Vec::from_iter(self.console.iter().map(AsFd::as_fd))),
                        CLOSE_INPUT => self.console.truncate(2),
                        EXTEND => self.lease = self.lease.max(Duration::from_millis(std::mem::take(number))),
                        RETIME => self.new_timeout = Some(Duration::from_millis(std::mem::take(number))),
                        digit @ b'0'..=b'9' => {
                            *number = number.saturating_mul(10).saturating_add((digit - b'0').into())
                        }
                        _ => {}
                    }
                }
                length > 0
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        self.one_has_left |= self.connections.len() < before;
        if before > 0 {
            self.last_seen = Instant::now();
        }
    }

    /// Whether no agent can bring a task's streams to its user again.
    pub fn have_abandoned_the_streams(&self) -> bool {
        if self.console.is_empty() { self.one_has_left } else { self.last_seen.elapsed() > SHELL_TIMEOUT }
    }

    pub fn are_there(&mut self) -> bool {
        self.hear();
        !self.connections.is_empty()
    }
}
