//! Real Berth clusters on fake GPUs. Everything listens on loopback, and is ended by its process id.

mod cluster;
mod collector;
mod daemon;
mod disk;
mod docker;
mod etcd;
mod fake_s3;
mod image;
mod kubernetes;
mod network;
mod nvml;
mod replicas;
mod s3;
mod shell;
mod terminal;

pub use cluster::Cluster;
pub use collector::{Collector, installed};
pub use daemon::Daemon;
pub use disk::SmallDisk;
pub use docker::Engine;
pub use etcd::Etcd;
pub use fake_s3::{FakeS3, Mood};
pub use image::Image;
pub use kubernetes::{BerthImage, Kubernetes};
pub use network::{Host, Network};
pub use nvml::FakeNvml;
pub use replicas::{Member, Replicas};
pub use s3::S3;
pub use shell::{Outcome, Shell};
pub use terminal::Terminal;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(90);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Where `tests/install-components` puts what Debian doesn't have.
pub fn cache() -> PathBuf {
    let default = || std::env::home_dir().unwrap_or_default().join(".cache/berth-tests");
    std::env::var_os("BERTH_TEST_CACHE").map_or_else(default, PathBuf::from)
}

/// The `ctl` that cargo built beside the running test or benchmark.
pub fn binary() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("ctl")
}

/// A loopback address that no other test process uses, so that a daemon can restart on it.
pub fn free_address() -> String {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(11_000);
    let [_, a, b, c] = std::process::id().to_be_bytes();
    format!("127.{}.{b}.{c}:{}", a + 1, NEXT_PORT.fetch_add(1, Ordering::Relaxed))
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "gave up waiting until {what}");
        // Most conditions start a `ctl`, and a long wait would otherwise take a core from the other tests.
        std::thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(250)));
    }
}

/// Says so if a component is missing, and fails where `CI` is set.
pub fn has(component: &str, is_present: bool) -> bool {
    if !is_present {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let message = format!("{test} needs {component}; `tests/install-components` installs the programs");
        assert!(std::env::var_os("CI").is_none(), "{message}");
        // Not `eprintln!`, which the test runner would hide.
        let _ = writeln!(std::io::stderr(), "SKIPPED: {message}");
    }
    is_present
}

/// As [`has`], for what only root can do, and only outside most containers.
pub fn may(what: &str, command: &mut std::process::Command) -> bool {
    has(&format!("the right to {what}"), command.output().is_ok_and(|output| output.status.success()))
}

pub fn has_program(name: &str) -> bool {
    has(name, std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).exists()))
}

pub fn is_running(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    let _ = rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal);
}

/// No link is followed, since a job may have made one that leads anywhere.
pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_under(&entry.path()));
        } else {
            files.push(entry.path());
        }
    }
    files
}

/// The files under a directory that have `text` in them.
pub fn files_with(directory: &Path, text: &str) -> Vec<String> {
    let found =
        std::process::Command::new("grep").args(["-rlF", "-D", "skip", "--", text]).arg(directory).output().unwrap();
    String::from_utf8_lossy(&found.stdout).lines().map(str::to_owned).collect()
}

/// A line of `/proc/PID/status`, such as `VmHWM`.
pub fn memory_mib(pid: u32, line: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status.lines().find_map(|found| found.strip_prefix(line)?.split_whitespace().nth(1)?.parse::<u64>().ok());
    kib.unwrap() >> 10
}
