//! Three controllers on an etcd of three members, with one object store.

use crate::{Daemon, Host, Network, Shell, binary, has_program, wait_until};
use std::ops::Deref;

pub struct Member {
    pub daemon: Daemon,
    pub host: Host,
    pub address: String,
}

pub struct Replicas {
    pub agents: Vec<Member>,
    pub controllers: Vec<Member>,
    pub etcd: Vec<Member>,
    shell: Shell,
    network: Option<Network>,
}

impl Deref for Replicas {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

impl Replicas {
    /// With a network, each daemon and the shell are on hosts of their own. `None` if etcd isn't installed.
    pub fn start(mut shell: Shell, network: Option<Network>) -> Option<Replicas> {
        (has_program("etcd") && has_program("etcdctl")).then_some(())?;
        let objects = shell.state("objects").display().to_string();
        shell.variables.entry("BERTH_OBJECT_STORE".to_owned()).or_insert(objects);
        shell.export("BERTH_KEY_FILE", shell.state("cluster.key").display());
        let mut all = Replicas { agents: Vec::new(), controllers: Vec::new(), etcd: Vec::new(), shell, network };
        all.shell.host = all.new_host();
        all.start_etcd();
        for number in 0..3 {
            let (host, name) = (all.new_host(), format!("controller{number}"));
            let (address, mut command) = (host.address(7070), all.command_on(&host, binary()));
            // In a namespace, it has to work out the address to advertise.
            let listen = if all.network.is_some() { "0.0.0.0:7070" } else { &address };
            command.args(["controller", "--listen", listen, "--data-dir"]).arg(all.state(&name));
            all.controllers.push(Member {
                daemon: Daemon::start(command, all.state(&format!("{name}.log"))),
                host,
                address,
            });
        }
        all.await_all_candidates();
        let addresses: Vec<&str> = all.controllers.iter().map(|controller| controller.address.as_str()).collect();
        all.shell.export("BERTH_ADDR", addresses.join(","));
        all.shell.export("BERTH_TOKEN", std::fs::read_to_string(all.state("controller0/admin.token")).unwrap().trim());
        Some(all)
    }

    fn new_host(&mut self) -> Host {
        self.network.as_mut().map(Network::add_host).unwrap_or_default()
    }

    fn start_etcd(&mut self) {
        let hosts = [(); 3].map(|()| self.new_host());
        let peers = hosts.each_ref().map(|host| format!("http://{}", host.address(2380)));
        let everyone = format!("0={},1={},2={}", peers[0], peers[1], peers[2]);
        for (number, (host, peer)) in hosts.into_iter().zip(&peers).enumerate() {
            let (url, mut command) = (format!("http://{}", host.address(2379)), self.command_on(&host, "etcd"));
            command.args(["--name", &number.to_string(), "--data-dir"]).arg(self.state(&format!("etcd{number}")));
            command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url, "--listen-peer-urls", peer]);
            command.args(["--initial-advertise-peer-urls", peer, "--initial-cluster", &everyone, "--pre-vote"]);
            self.etcd.push(Member {
                daemon: Daemon::start(command, self.state(&format!("etcd{number}.log"))),
                host,
                address: url,
            });
        }
        let urls = self.etcd.iter().map(|member| member.address.as_str()).collect::<Vec<_>>().join(",");
        self.shell.export("BERTH_ETCD", &urls);
        self.shell.export("ETCDCTL_ENDPOINTS", urls);
    }

    /// The leader first; none if etcd doesn't answer.
    pub fn candidate_addresses(&self) -> Vec<String> {
        let said = self
            .run("etcdctl --command-timeout 2s get --prefix /berth/leader/ --sort-by CREATE --print-value-only")
            .stdout;
        said.lines().map(str::to_owned).collect()
    }

    /// Gives them, the leader first.
    pub fn await_all_candidates(&self) -> Vec<usize> {
        let mut candidates = Vec::new();
        wait_until("all controllers stand for election", || {
            let number =
                |address: &String| self.controllers.iter().position(|controller| controller.address == *address);
            candidates = self.candidate_addresses().iter().filter_map(number).collect();
            candidates.len() == 3 && (0..3).all(|number| candidates.contains(&number))
        });
        candidates
    }

    pub fn add_agent(&mut self, name: &str, flags: &[&str]) {
        let host = self.new_host();
        let mut command = self.command_on(&host, binary());
        command.args(["agent", "--name", name]).args(flags).env("BERTH_CONTROLLER", &self.variables["BERTH_ADDR"]);
        command.arg("--token-file").arg(self.state("controller0/join.token")).arg("--data-dir").arg(self.state(name));
        let daemon = Daemon::start(command, self.state(&format!("{name}.log")));
        wait_until("the agent connects", || daemon.log().contains("connected to"));
        self.agents.push(Member { daemon, host, address: name.to_owned() });
    }
}
