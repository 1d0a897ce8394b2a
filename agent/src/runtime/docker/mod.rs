//! Tasks in Docker containers.
//!
//! The supervised command is then a small process of Berth's own, which stands for the container: it starts it, copies
//! its streams, passes on the stop signal, and ends with it. Whoever finds that process gone removes the container.

mod engine;
mod mounts;
mod outage;
mod output;
mod proxy;

pub use engine::{engine_version, image_variables};
pub use proxy::run_container_command;

use crate::host::account::Account;
use crate::host::directory::read_json;
use crate::host::processes;
use crate::supervisor::{End, OWN_BINARY, Task};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

pub const CONTAINER_COMMAND: &str = "__container";
/// The proxy's variables: what to run, and under a prefix the job's own, which mustn't act on the proxy itself.
const REQUEST: &str = "BERTH_CONTAINER";
const PASSED_ON: &str = "BERTH_PASS_";
const ENDING_FILE: &str = "container.json";

type Variables = Vec<(OsString, OsString)>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Mount {
    pub host: PathBuf,
    pub container: PathBuf,
    pub read_only: bool,
    /// It is left out if the node doesn't have it.
    pub is_optional: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Container {
    pub name: String,
    /// Whether it runs already, and the command is one more process in it.
    pub is_running: bool,
    /// Whether a user is on the other end of its streams.
    pub has_user: bool,
    pub image: String,
    pub command: Vec<String>,
    pub task_directory: PathBuf,
    pub workdir: PathBuf,
    pub mounts: Vec<Mount>,
    /// `None` for the agent's own.
    pub account: Option<Account>,
    pub nvidia_gpus: Vec<String>,
    pub device_files: Vec<PathBuf>,
    pub millicpus: u32,
    pub memory_mib: u64,
    pub cpus: Vec<usize>,
    pub stop_signal: i32,
}

/// `container.json`: how the container's command ended, which the proxy's own status can't say.
#[derive(Serialize, Deserialize)]
pub struct Ending {
    pub end: End,
    pub duration: Option<Duration>,
    pub ran_out_of_memory: bool,
    pub warning: Option<String>,
    is_removed: bool,
}

pub fn name_for(task_directory: &Path) -> String {
    format!("berth-{}", Task::marker(task_directory).1.display())
}

impl Container {
    /// The proxy's arguments and variables.
    pub fn proxy(
        &self,
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> serde_json::Result<(Vec<String>, Variables)> {
        let prefixed = variables.map(|(name, value)| ([PASSED_ON.as_ref(), &*name].join("".as_ref()), value));
        let own = [(REQUEST.into(), serde_json::to_string(self)?.into()), Task::marker(&self.task_directory)];
        let engine = std::env::vars_os().filter(|(name, _)| name == "DOCKER_HOST");
        Ok((vec![OWN_BINARY.to_owned(), CONTAINER_COMMAND.to_owned()], prefixed.chain(own).chain(engine).collect()))
    }
}

pub fn ending(task_directory: &Path) -> Option<Ending> {
    read_json(&task_directory.join(ENDING_FILE))
}

/// For a task whose proxy is gone. Says whether its container is too. It blocks.
pub fn remove(task_directory: &Path) -> bool {
    if ending(task_directory).is_some_and(|ending| ending.is_removed) {
        return true;
    }
    // First without the engine, which may be slow or down when a lease runs out.
    processes::signal(&Task::processes(task_directory), rustix::process::Signal::KILL);
    let mut command = Command::new(OWN_BINARY);
    command.arg(CONTAINER_COMMAND).arg(name_for(task_directory)).stdin(Stdio::null()).stderr(Stdio::null());
    command.status().is_ok_and(|status| status.success())
}
