//! A supervised command may stand for a container. This is how its end is read, and how the container is removed after it.

use super::{End, Task};
use crate::host::directory::read_json;
use crate::host::processes;
use berth_host::OWN_BINARY;
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

pub const CONTAINER_COMMAND: &str = "__container";
pub const ENDING_FILE: &str = "container.json";

/// `container.json`: how the container's command ended, which the proxy's own status can't say.
#[derive(Serialize, Deserialize)]
pub struct Ending {
    pub end: End,
    pub duration: Option<Duration>,
    pub ran_out_of_memory: bool,
    pub warning: Option<String>,
    pub is_removed: bool,
}

pub fn name_for(task_directory: &Path) -> String {
    format!("berth-{}", Task::marker(task_directory).1.display())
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
