//! The agent's end of a task's standard streams when a user is on the other: a pseudo-terminal, or three pipes.

use crate::account::Account;
use crate::supervisor::Streams;
use berth_proto::v1::WindowSize;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use tokio::net::unix::pipe::{Receiver, Sender};

pub struct Console {
    pub input: Sender,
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
        let input = Sender::from_owned_fd_unchecked(terminal.try_clone()?)?;
        let output = Receiver::from_owned_fd_unchecked(terminal.try_clone()?)?;
        Ok((
            Console { input, output, errors: None, terminal: Some(terminal), far_ends: Vec::new() },
            Streams::Terminal(path),
        ))
    }

    fn on_pipes() -> io::Result<(Console, Streams)> {
        let ((far_input, input), (output, far_output), (errors, far_errors)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let far_ends: [OwnedFd; 3] = [far_input.into(), far_output.into(), far_errors.into()];
        let paths =
            far_ends.each_ref().map(|end| format!("/proc/{}/fd/{}", std::process::id(), end.as_raw_fd()).into());
        let console = Console {
            input: Sender::from_owned_fd(input.into())?,
            output: Receiver::from_owned_fd(output.into())?,
            errors: Some(Receiver::from_owned_fd(errors.into())?),
            terminal: None,
            far_ends: far_ends.into(),
        };
        Ok((console, Streams::Pipes(paths)))
    }
}
