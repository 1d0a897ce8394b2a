//! Supervisors: one small process for each running task, which outlives the agent.
//!
//! The agent hands over a [`Launch`] through a socket, so that no secret touches a file. From then on the two share
//! only the task's directory: `task.json`, `log`, `exit.json`, and `socket`, over which single bytes travel.
//! One in a Pod is given those as open files: see [`in_pod`].

mod agents;
pub mod container;
pub mod fence;
mod files;
pub mod in_pod;
mod launcher;
mod process;
mod spawn;
mod spool;
mod task;
mod watch;
mod watchdog;

pub use launcher::Launcher;
pub use process::supervise;
pub use spool::head_bytes;
pub use task::{LogReader, Task};

use crate::host::account::Account;
use crate::host::cgroup;
use crate::host::console::Streams;
use berth_host::{OWN_BINARY, time_since_boot};
use fence::Fence;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

/// The hidden commands of the binary that the agent and supervisors run.
pub const SUPERVISE_COMMAND: &str = "__supervise";
pub const RESTORE_COMMAND: &str = "__restore";
/// The variables that neither a supervisor nor a job inherits.
pub const TOKENS: [&str; 2] = ["BERTH_TOKEN", "BERTH_JOIN_TOKEN"];
/// How long clean-up after a task holds back, to stay out of the way of the next task's start.
pub const HAND_OVER: Duration = Duration::from_millis(20);

/// Set aside for `exit.json`, since the task may fill the disk.
const STAGED_EXIT: &str = "exit.json.room";

/// How long processes may outlast SIGKILL before that is reported. Freeing much memory takes seconds.
const STUCK_AFTER: Duration = Duration::from_secs(10);

/// From the agent.
const STOP: u8 = b's';
/// From the agent, after digits: until when the task may run, in milliseconds since boot.
const EXTEND: u8 = b'x';
/// From the agent, after digits: the timeout in milliseconds, or 0 for none.
const RETIME: u8 = b't';
/// With open files, either way: the near ends of a shell's streams, which the supervisor holds between two agents.
const CONSOLE: u8 = b'h';
/// From the agent: asks for those.
const LEND_CONSOLE: u8 = b'l';
/// From the agent: the user has ended the shell's input.
const CLOSE_INPUT: u8 = b'i';
/// From the supervisor: SIGKILL has no effect.
const STUCK: u8 = b'k';
/// From the supervisor: the log has grown.
const OUTPUT: u8 = b'o';
/// From the supervisor: the command in the container has started.
const CONTAINER_STARTED: u8 = b'c';
/// From the supervisor: the command itself has exited, though others of its processes may remain.
const COMMAND_EXITED: u8 = b'e';

/// From the process that stands for a container, to its supervisor. Making and removing a container is no part of a run.
pub const SIGNAL_OF_START: Signal = Signal::USR1;
pub const SIGNAL_OF_EXIT: Signal = Signal::USR2;

#[derive(Default, Serialize, Deserialize)]
pub struct Launch {
    pub directory: PathBuf,
    pub arguments: Vec<String>,
    pub environment: Vec<(OsString, OsString)>,
    pub workdir: OsString,
    pub umask: Option<u32>,
    pub limits: Vec<(String, Option<u64>)>,
    pub secrets: Vec<Vec<u8>>,
    pub timeout: Option<Duration>,
    pub stop_signal: i32,
    pub stop_grace: Duration,
    pub log_cap_bytes: u64,
    pub lock_dir: PathBuf,
    pub locks: Vec<i64>,
    /// The GPU settings to put back, if the task ends while no agent is there to do it.
    pub settings: Option<PathBuf>,
    pub fence: Option<Fence>,
    pub account: Option<Account>,
    /// For the command to join.
    pub cgroups: Vec<PathBuf>,
    /// Empty for any.
    pub cpus: Vec<usize>,
    /// With these, the task ends with the agent, unless that has deposited their other ends.
    pub streams: Option<Streams>,
    /// Whether the command stands for a container, which must be removed after it.
    pub has_container: bool,
    /// Whether the command stays where its supervisor is, if `workdir` isn't there.
    pub is_workdir_optional: bool,
}

/// `task.json`: how to find the task's processes if its supervisor is gone.
#[derive(Default, Serialize, Deserialize)]
struct TaskRecord {
    boot_id: String,
    supervisor: u32,
    cgroup: Option<PathBuf>,
    has_container: bool,
    pod: Option<in_pod::PodRecord>,
}

/// `exit.json`, written once all of the task's processes are gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub end: End,
    pub stopped: Option<StopCause>,
    /// Until the command itself exited.
    pub duration: Option<Duration>,
    /// On the clock that counts from boot.
    pub ended_at: Duration,
    pub warnings: Vec<String>,
    /// Only a supervisor in a Pod can tell.
    pub ran_out_of_memory: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    Exited(i32),
    Killed(i32),
    NotStarted {
        reason: String,
        exit_code: Option<i32>,
    },
    /// What ran it has gone, with this cause.
    Lost(String),
    SupervisorDied,
    Rebooted,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StopCause {
    Timeout,
    Asked,
    Fenced,
    /// Kubernetes has stopped its Pod.
    Evicted,
}

impl Exit {
    /// It is for a task whose end no supervisor has recorded.
    pub fn unseen(end: End, ended_at: Duration) -> Exit {
        Exit { end, stopped: None, duration: None, ended_at, warnings: Vec::new(), ran_out_of_memory: false }
    }
}

/// Reached through the open directory, since a socket's path may have only 107 bytes.
fn socket_path(directory: &File) -> String {
    format!("/proc/self/fd/{}/socket", directory.as_raw_fd())
}
