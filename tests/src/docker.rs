//! A Docker engine of the test's own, which it may restart. It has no network, and leaves the machine's engine alone.

use crate::{Daemon, Shell, has, has_program, wait_until};
use rustix::process::Signal;
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Engine {
    pub daemon: Daemon,
    root: PathBuf,
    host: String,
}

impl Engine {
    /// The shell's `DOCKER_HOST` then names it. `None` without root.
    pub fn start(shell: &mut Shell, dockerd: &Path, has_live_restore: bool) -> Option<Engine> {
        (has("root", rustix::process::geteuid().is_root()) && has_program("docker") && has_program("containerd"))
            .then_some(())?;
        let root = shell.state("docker");
        std::fs::create_dir(&root).unwrap();
        let host = format!("unix://{}/engine", root.display());
        let name = root.parent()?.file_name()?.to_string_lossy().replace('.', "berth-");
        let settings = serde_json::json!({
            "hosts": [host],
            "data-root": root.join("data"),
            "exec-root": root.join("run"),
            "pidfile": root.join("pid"),
            "containerd-namespace": name,
            "storage-driver": "vfs",
            "bridge": "none",
            "iptables": false,
            "ip-forward": false,
            "ip-masq": false,
            "live-restore": has_live_restore,
        });
        std::fs::write(root.join("daemon.json"), settings.to_string()).unwrap();
        // An engine with no bridge deletes the `docker0` that it sees.
        let mut command = shell.command("unshare");
        command.arg("--net").arg(dockerd).arg("--config-file").arg(root.join("daemon.json"));
        command.arg(format!("--containerd-plugins-namespace={name}-plugins"));
        shell.export("DOCKER_HOST", &host);
        let engine = Engine { daemon: Daemon::start(command, shell.state("dockerd.log")), root, host };
        engine.await_answer();
        Some(engine)
    }

    fn docker(&self, script: &str) -> bool {
        Command::new("sh").args(["-c", script]).env("DOCKER_HOST", &self.host).output().unwrap().status.success()
    }

    fn await_answer(&self) {
        wait_until("the engine answers", || self.docker("docker info"));
    }

    pub fn stop(&mut self) {
        self.daemon.signal(Signal::TERM);
        self.daemon.wait();
    }

    pub fn restart(&mut self) {
        self.daemon.restart();
        self.await_answer();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.docker("docker ps -aq | xargs -r docker rm --force && docker info") {
            self.stop();
        }
        for mount in ["run/netns/default", "data"] {
            let _ = Command::new("umount").arg("--lazy").arg(self.root.join(mount)).output();
        }
    }
}
