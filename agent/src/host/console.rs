//! The agent's end of a task's standard streams when a user is on the other: a pseudo-terminal, or three pipes.

use crate::host::account::Account;
use berth_proto::v1::WindowSize;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use tokio::net::unix::pipe::{Receiver, Sender};

pub struct Console {
    /// `None` once the user has ended it.
    pub input: Option<Sender>,
    pub output: Receiver,
    pub errors: Option<Receiver>,
    pub terminal: Option<OwnedFd>,
    /// Until the supervisor has opened them.
    pub far_ends: Vec<OwnedFd>,
}

pub fn resize(terminal: &OwnedFd, window: WindowSize) {
    let [ws_row, ws_col] = [window.rows, window.columns].map(|count| count.min(u16::MAX.into()) as u16);
    let _ = tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
}

impl Console {
    pub fn open(window: Option<WindowSize>, account: Option<&Account>) -> io::Result<(Console, Streams)> {
        let Some(window) = window else { return Console::on_pipes() };
        let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::unlockpt(&terminal)?;
        rustix::io::ioctl_fionbio(&terminal, true)?;
        resize(&terminal, window);
        let path = PathBuf::from(OsString::from_vec(pty::ptsname(&terminal, Vec::new())?.into_bytes()));
        account.map_or(Ok(()), |account| std::os::unix::fs::chown(&path, Some(account.uid), None))?;
        Ok((Console::from_files(vec![terminal])?, Streams::Terminal(path)))
    }

    /// A terminal alone, or the pipes of output, errors and, unless it has ended, input.
    pub fn files(&self) -> Vec<BorrowedFd<'_>> {
        match &self.terminal {
            Some(terminal) => vec![terminal.as_fd()],
            None => [Some(&self.output), self.errors.as_ref()]
                .into_iter()
                .flatten()
                .map(AsFd::as_fd)
                .chain(self.input.as_ref().map(AsFd::as_fd))
                .collect(),
        }
    }

    pub fn from_files(files: Vec<OwnedFd>) -> io::Result<Console> {
        let mut files = files.into_iter();
        let first = files.next().ok_or(io::ErrorKind::NotFound)?;
        let Some(errors) = files.next() else {
            let input = Sender::from_owned_fd_unchecked(first.try_clone()?)?;
            let output = Receiver::from_owned_fd_unchecked(first.try_clone()?)?;
            return Ok(Console {
                input: Some(input),
                output,
                errors: None,
                terminal: Some(first),
                far_ends: Vec::new(),
            });
        };
        Ok(Console {
            input: files.next().map(Sender::from_owned_fd).transpose()?,
            output: Receiver::from_owned_fd(first)?,
            errors: Some(Receiver::from_owned_fd(errors)?),
            terminal: None,
            far_ends: Vec::new(),
        })
    }

    fn on_pipes() -> io::Result<(Console, Streams)> {
        let (far_input, input) = io::pipe()?;
        let (output, far_output) = io::pipe()?;
        let (errors, far_errors) = io::pipe()?;
        let far_ends: [OwnedFd; 3] = [far_input.into(), far_output.into(), far_errors.into()];
        let paths =
            far_ends.each_ref().map(|end| format!("/proc/{}/fd/{}", std::process::id(), end.as_raw_fd()).into());
        let near_ends = vec![output.into(), errors.into(), input.into()];
        let console = Console { far_ends: far_ends.into(), ..Console::from_files(near_ends)? };
        Ok((console, Streams::Pipes(paths)))
    }
}

/// In place of the log, for a task that a user is attached to.
#[derive(Serialize, Deserialize)]
pub enum Streams {
    Terminal(PathBuf),
    Pipes([PathBuf; 3]),
}
