//! A controller and its agents, each a process of its own, and a shell that points at them.

use crate::{Daemon, Etcd, FakeNvml, Shell, binary, free_address, has, wait_until};
use std::ops::{Deref, DerefMut};

pub struct Cluster {
    pub agents: Vec<Daemon>,
    pub controller: Daemon,
    pub etcd: Option<Etcd>,
    shell: Shell,
}

impl Deref for Cluster {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Shell {
        &mut self.shell
    }
}

fn start_controller(shell: &Shell, name: &str, address: &str, etcd: Option<&Etcd>) -> Daemon {
    let mut command = shell.command(binary());
    command.args(["controller", "--listen", address, "--data-dir"]).arg(shell.state(name));
    command.arg("--key-file").arg(shell.state("cluster.key")).args(etcd.iter().flat_map(|etcd| ["--etcd", &etcd.url]));
    let controller = Daemon::start(command, shell.state(&format!("{name}.log")));
    wait_until("the controller listens", || controller.log().contains("listening on"));
    controller
}

impl Cluster {
    /// With no agent yet.
    pub fn new(etcd: Option<Etcd>) -> Cluster {
        Cluster::in_shell(Shell::default(), etcd)
    }

    /// The daemons take their further flags from the shell's variables.
    pub fn in_shell(mut shell: Shell, etcd: Option<Etcd>) -> Cluster {
        let address = free_address();
        let controller = start_controller(&shell, "controller", &address, etcd.as_ref());
        shell.export("BERTH_ADDR", address);
        shell.export("BERTH_TOKEN", std::fs::read_to_string(shell.state("controller/admin.token")).unwrap().trim());
        Cluster { agents: Vec::new(), controller, etcd, shell }
    }

    /// With the node `a`.
    pub fn simulated(gpus: u32) -> Cluster {
        let mut cluster = Cluster::new(None);
        cluster.add_agent("a", &["--simulate-gpus", &gpus.to_string()]);
        cluster
    }

    /// With the node `a`.
    pub fn on_nvml(nvml: &FakeNvml) -> Cluster {
        let mut cluster = Cluster::new(None);
        cluster.add_nvml_agent("a", nvml);
        cluster
    }

    /// Adds two users. The commands `ann` and `bob` are `ctl` with their tokens, `$ANN` and `$BOB`.
    /// `None` without root, or without their Unix accounts.
    pub fn with_users(mut self) -> Option<Cluster> {
        let is_possible = self.run("test $EUID = 0 && id berth-ann berth-bob").status == 0;
        has("root, and the accounts berth-ann and berth-bob", is_possible).then_some(())?;
        self.ok("chmod 755 ..; chmod 1777 .");
        for name in ["ann", "bob"] {
            let token = self.ok(&format!("ctl users add {name} --unix berth-{name}"));
            self.export(&name.to_uppercase(), token);
            self.write(
                &format!("bin/{name}"),
                &format!("#!/bin/sh\nBERTH_TOKEN=${} exec ctl \"$@\"\n", name.to_uppercase()),
            );
        }
        Some(self)
    }

    /// Jobs find the last such node's GPUs under `$NVML`.
    pub fn add_nvml_agent(&mut self, name: &str, nvml: &FakeNvml) {
        self.add_agent(name, &["--nvml-lib", &nvml.library(), "--settle", "200ms", "--power-control", "on"]);
        self.export("NVML", nvml.path().display());
    }

    pub fn add_agent(&mut self, name: &str, flags: &[&str]) {
        self.add_agent_through(self.command(binary()), name, flags);
    }

    /// The agent gets mounts of its own, which `script` makes. `namespaces` are further flags of `unshare`.
    pub fn add_unshared_agent(&mut self, namespaces: &[&str], script: &str, flags: &[&str]) {
        let mut command = self.command("unshare");
        command
            .arg("--mount")
            .args(namespaces)
            .args(["sh", "-ec", &format!("{script}\nexec \"$@\""), "sh"])
            .arg(binary());
        self.add_agent_through(command, "a", flags);
    }

    /// `command` runs `ctl` with the arguments that are added to it.
    pub fn add_agent_through(&mut self, mut command: std::process::Command, name: &str, flags: &[&str]) {
        command.args(["agent", "--name", name, "--controller", &self.variables["BERTH_ADDR"]]).args(flags);
        command.arg("--token-file").arg(self.state("controller/join.token")).arg("--data-dir").arg(self.state(name));
        let agent = Daemon::start(command, self.state(&format!("{name}.log")));
        wait_until("the agent connects", || agent.log().contains("connected to"));
        self.agents.push(agent);
    }
}
