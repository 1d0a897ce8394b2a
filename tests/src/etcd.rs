//! A real etcd of one member.

use crate::{Daemon, free_address, has_program, installed, wait_until};
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

pub struct Etcd {
    pub url: String,
    pub daemon: Daemon,
    pub dir: TempDir,
    variables: Vec<(String, String)>,
}

impl Etcd {
    /// `None` if etcd isn't installed.
    pub fn start() -> Option<Etcd> {
        Etcd::start_with("http", &[])
    }

    /// 3.5.30 or later, where the system's is 3.4.
    pub fn start_newer(scheme: &str, variables: &[(&str, String)]) -> Option<Etcd> {
        Etcd::run(&installed("newer/usr/bin/etcd")?, scheme, variables)
    }

    /// `variables` go to both `etcd` and `etcdctl`.
    pub fn start_with(scheme: &str, variables: &[(&str, String)]) -> Option<Etcd> {
        has_program("etcd").then_some(())?;
        Etcd::run("etcd".as_ref(), scheme, variables)
    }

    fn run(program: &Path, scheme: &str, variables: &[(&str, String)]) -> Option<Etcd> {
        has_program("etcdctl").then_some(())?;
        let (dir, url, peer) =
            (TempDir::new().unwrap(), format!("{scheme}://{}", free_address()), format!("http://{}", free_address()));
        let mut command = Command::new(program);
        let variables: Vec<_> = variables.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        command.envs(variables.clone()).arg("--data-dir").arg(dir.path().join("data"));
        command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url, "--listen-peer-urls", &peer]);
        command.args(["--initial-advertise-peer-urls", &peer, "--initial-cluster", &format!("default={peer}")]);
        let etcd = Etcd { url, daemon: Daemon::start(command, dir.path().join("etcd.log")), dir, variables };
        wait_until("etcd answers", || etcd.ctl(&["get", "anything"]).is_some());
        Some(etcd)
    }

    /// What `etcdctl` prints, if it succeeds.
    pub fn ctl(&self, arguments: &[&str]) -> Option<String> {
        let mut command = Command::new("etcdctl");
        let output = command
            .env_clear()
            .env("PATH", std::env::var_os("PATH")?)
            .envs(self.variables.clone())
            .args(["--endpoints", &self.url])
            .args(arguments)
            .output()
            .unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
