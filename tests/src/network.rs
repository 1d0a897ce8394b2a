//! Hosts in network namespaces of their own, on one bridge that leads nowhere else.

use crate::{Daemon, free_address, has_program, may, wait_until};
use std::process::Command;
use tempfile::TempDir;

/// By default, this machine's loopback.
#[derive(Clone, Default)]
pub struct Host {
    /// The process that holds its namespace, and its IP address.
    namespace: Option<(u32, String)>,
}

pub struct Network {
    /// The first holds the bridge. The namespaces end with these.
    holders: Vec<Daemon>,
    dir: TempDir,
}

impl Host {
    /// Runs `program` there, under the same process id.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let Some((holder, _)) = &self.namespace else { return Command::new(program) };
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{holder}/ns/net")).arg(program);
        command
    }

    /// Whether it has a network namespace of its own.
    pub fn is_apart(&self) -> bool {
        self.namespace.is_some()
    }

    pub fn address(&self, port: u16) -> String {
        self.namespace.as_ref().map_or_else(free_address, |(_, ip)| format!("{ip}:{port}"))
    }

    fn run(&self, script: &str) {
        assert!(self.namespace.is_some(), "`{script}` would change this machine's own network");
        let output = self.command("sh").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "`{script}`: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Drops what arrives from `others`; from everyone if there are none.
    pub fn block(&self, others: &[Host]) {
        let ips: Vec<&str> = others.iter().flat_map(|other| &other.namespace).map(|(_, ip)| ip.as_str()).collect();
        let from =
            if ips.is_empty() { "iifname eth0".to_owned() } else { format!("ip saddr {{ {} }}", ips.join(", ")) };
        self.run(&format!("nft 'add table inet cut; add chain inet cut in {{ type filter hook input priority 0; }}; add rule inet cut in {from} drop'"));
    }

    pub fn isolate(&self) {
        self.block(&[]);
        self.run("nft 'add chain inet cut out { type filter hook output priority 0; }; add rule inet cut out oifname eth0 drop'");
    }

    pub fn heal(&self) {
        self.run("nft flush ruleset");
    }
}

impl Network {
    /// `None` without the tools, or the right to make namespaces.
    pub fn new() -> Option<Network> {
        ["ip", "nft", "nsenter", "unshare"].into_iter().all(has_program).then_some(())?;
        may("make network namespaces", Command::new("unshare").args(["--net", "true"])).then_some(())?;
        let mut network = Network { holders: Vec::new(), dir: TempDir::new().unwrap() };
        network.add_namespace().run("ip link add name switch type bridge; ip link set switch up");
        Some(network)
    }

    fn add_namespace(&mut self) -> Host {
        let (mut command, number) = (Command::new("unshare"), self.holders.len());
        command.args(["--net", "sh", "-c", "echo ready; exec sleep infinity"]);
        let holder = Daemon::start(command, self.dir.path().join(number.to_string()));
        wait_until("the namespace is there", || holder.log() == "ready\n");
        let host = Host { namespace: Some((holder.pid(), format!("10.0.0.{number}"))) };
        self.holders.push(holder);
        host
    }

    pub fn add_host(&mut self) -> Host {
        let (number, host) = (self.holders.len(), self.add_namespace());
        let (hub, holder) =
            (Host { namespace: Some((self.holders[0].pid(), String::new())) }, self.holders[number].pid());
        hub.run(&format!("ip link add port{number} type veth peer name eth0 netns {holder}; ip link set port{number} master switch up"));
        host.run(&format!("ip link set lo up; ip address add 10.0.0.{number}/24 dev eth0; ip link set eth0 up"));
        host
    }
}
