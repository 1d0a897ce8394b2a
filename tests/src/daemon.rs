//! A child process that can be killed and started again, and that shows its log if the test fails.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

pub struct Daemon {
    command: Command,
    log: PathBuf,
    child: Child,
}

impl Daemon {
    pub fn start(mut command: Command, log: PathBuf) -> Daemon {
        let file = File::options().create(true).append(true).open(&log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        Daemon { command, log, child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// With SIGKILL.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.child = self.command.spawn().unwrap();
    }

    /// Starts it again with further arguments.
    pub fn restart_with(&mut self, arguments: &[&str]) {
        self.command.args(arguments);
        self.restart();
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        crate::signal(self.pid(), signal);
    }

    pub fn wait(&mut self) -> Option<i32> {
        crate::wait_until("the process exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "---- {}\n{}",
                self.log.display(),
                &log[log.ceil_char_boundary(log.len().saturating_sub(3000))..]
            );
        }
    }
}
