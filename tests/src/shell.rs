//! A user at a shell: a working directory, some variables, and `ctl`.

use crate::{Daemon, Host, binary, files_under, wait_until};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use tempfile::TempDir;

pub struct Shell {
    root: TempDir,
    pub host: Host,
    pub variables: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Default for Shell {
    /// Nothing of the caller's environment but `PATH` gets in, so no test can reach a real cluster.
    fn default() -> Shell {
        let mut shell = Shell { root: TempDir::new().unwrap(), host: Host::default(), variables: BTreeMap::new() };
        fs::create_dir_all(shell.path("bin")).unwrap();
        let path = format!(
            "{}:{}:{}",
            shell.path("bin").display(),
            binary().parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        shell.export("PATH", path);
        shell.export("HOME", shell.path("").display());
        // Otherwise the members of a group would meet at this machine's own address.
        shell.export("BERTH_ADVERTISE_HOST", "127.0.0.1");
        shell.export("BERTH_HOME", shell.state("home").display());
        shell
    }
}

impl Shell {
    pub fn export(&mut self, name: &str, value: impl ToString) {
        self.variables.insert(name.to_owned(), value.to_string());
    }

    /// In the working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    /// Among the daemons' directories.
    pub fn state(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// The file is executable, and is found as a command if it is under `bin/`.
    pub fn write(&self, name: &str, contents: &str) {
        fs::write(self.path(name), contents).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Waits until a job has written a line to the file, and gives it.
    #[track_caller]
    pub fn await_line(&self, name: &str) -> String {
        wait_until(&format!("{name} has a line"), || self.read(name).ends_with('\n'));
        self.read(name).trim().to_owned()
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        self.command_on(&self.host, program)
    }

    pub fn command_on(&self, host: &Host, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = host.command(program);
        command.env_clear().envs(&self.variables).current_dir(self.path("")).stdin(Stdio::null());
        if host.is_apart() {
            command.env_remove("BERTH_ADVERTISE_HOST");
        }
        command
    }

    /// Runs a bash script, under a time limit.
    pub fn run(&self, script: &str) -> Outcome {
        let output = self.command("timeout").args(["300", "bash", "-o", "pipefail", "-c", script]).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Outcome {
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Its standard output, trimmed.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        let outcome = self.run(script);
        assert_eq!(outcome.status, 0, "`{script}` failed:\n{}{}", outcome.stdout, outcome.stderr);
        outcome.stdout.trim_end().to_owned()
    }

    /// Its standard error.
    #[track_caller]
    pub fn fails(&self, status: i32, script: &str) -> String {
        let outcome = self.run(script);
        assert_eq!(outcome.status, status, "`{script}`:\n{}{}", outcome.stdout, outcome.stderr);
        outcome.stderr
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.ok(script)).unwrap()
    }

    /// `log` gets its standard output and error.
    pub fn spawn(&self, log: &str, script: &str) -> Daemon {
        let mut command = self.command("bash");
        command.args(["-c", &format!("exec {script}")]);
        Daemon::start(command, self.path(log))
    }

    /// Gives the job's id.
    #[track_caller]
    pub fn submit(&self, yaml: &str) -> String {
        self.write("job.yaml", yaml);
        self.ok("ctl submit -f job.yaml")
    }

    #[track_caller]
    pub fn show(&self, id: &str) -> Value {
        self.json(&format!("ctl show {id} --json"))
    }

    /// Waits for the job to end, however it does, and gives its rows.
    #[track_caller]
    pub fn results(&self, id: &str) -> Vec<Value> {
        self.json(&format!("ctl wait {id}; ctl results {id} --json")).as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn await_reason(&self, id: &str, part: &str) {
        wait_until(&format!("job {id} waits for `{part}`"), || {
            self.show(id)["reason"].as_str().is_some_and(|reason| reason.contains(part))
        });
    }

    #[track_caller]
    pub fn await_node(&self, name: &str, state: &str) {
        let has_it = |node: &Value| node["name"] == name && node["state"] == state;
        wait_until(&format!("node {name} is {state}"), || {
            self.json("ctl nodes --json").as_array().unwrap().iter().any(has_it)
        });
    }

    /// Of a GPU of the first node.
    pub fn gpu_reason(&self, position: usize) -> Value {
        self.json("ctl nodes --json")[0]["gpus"][position]["reason"].clone()
    }

    /// The state of each GPU of the first node, separated by spaces.
    pub fn gpu_states(&self) -> String {
        let nodes = self.json("ctl nodes --json");
        nodes[0]["gpus"]
            .as_array()
            .unwrap()
            .iter()
            .map(|gpu| gpu["state"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    pub fn await_gpus(&self, states: &str) {
        wait_until(&format!("the GPUs are {states}"), || self.gpu_states() == states);
    }
}

impl Drop for Shell {
    /// Jobs outlive their daemons, so they are asked to stop through their supervisors.
    fn drop(&mut self) {
        if self.state("home/running.json").exists() {
            self.run("ctl down --cancel");
        }
        for socket in files_under(self.root.path()).into_iter().filter(|file| file.ends_with("socket")) {
            let _ = UnixStream::connect(socket).and_then(|mut supervisor| supervisor.write_all(b"s"));
        }
        for record in files_under(self.root.path())
            .into_iter()
            .filter(|file| file.parent().is_some_and(|dir| dir.ends_with("allocations")))
        {
            let record: Value = serde_json::from_slice(&fs::read(record).unwrap_or_default()).unwrap_or_default();
            record["scratch"].as_str().map(fs::remove_dir);
        }
    }
}
