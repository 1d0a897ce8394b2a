//! Tasks in Docker containers.
//!
//! The supervised command is then a small process of Berth's own, which stands for the container: it starts it, copies
//! its streams, passes on the stop signal, and ends with it. Whoever finds that process gone removes the container.

mod engine;
mod flavour;
mod mounts;
mod outage;
mod output;
mod proxy;
mod runtime;

pub use engine::engine_version;
pub use proxy::run_container_command;
pub use runtime::Containers;

use super::{Mount, Variables};
use crate::host::account::Account;
use crate::supervisor::Task;
use crate::supervisor::container::{CONTAINER_COMMAND, ENDING_FILE, Ending};
use berth_host::OWN_BINARY;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::PathBuf;

/// The proxy's variables: what to run, and under a prefix the job's own, which mustn't act on the proxy itself.
const REQUEST: &str = "BERTH_CONTAINER";
const PASSED_ON: &str = "BERTH_PASS_";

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
