//! A subtree of cgroup v2 that is the agent's to manage, by systemd's rules.
//!
//! Under systemd that is a delegated scope, and not the agent's own unit: a unit whose cgroup hands on controllers
//! can't be started again while jobs are in it. Anywhere else it is the cgroup that the agent was started in.

use super::cgroup::{self, LEAF, MOUNT};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

const SLICE: &str = "berth.slice";

pub struct Subtree {
    pub path: PathBuf,
    /// systemd removes a scope that has no process. This one lasts until the agent's end closes its input.
    keeper: Option<Child>,
}

impl Drop for Subtree {
    fn drop(&mut self) {
        if let Some(mut keeper) = self.keeper.take() {
            let _ = keeper.wait();
        }
    }
}

fn move_to_leaf(subtree: &Path, pid: u32) -> io::Result<()> {
    match fs::create_dir(subtree.join(LEAF)) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => fs::write(subtree.join(LEAF).join("cgroup.procs"), pid.to_string()),
    }
}

/// It says when it runs, which is once it is in its scope.
fn start_keeper(mut command: Command) -> Option<Child> {
    command.args(["-c", "echo; read -r line"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    berth_host::sys::detach(&mut command);
    let mut keeper = command.spawn().ok()?;
    let _ = keeper.stdout.take()?.read(&mut [0]);
    Some(keeper)
}

/// The scope of an earlier agent is still there if its jobs are, and is then taken over.
fn in_a_scope(name: &str) -> Option<Subtree> {
    let unit = format!("berth-{name}.scope");
    let mut in_a_new_one = Command::new("systemd-run");
    in_a_new_one.args(["--scope", "--quiet", "--collect", "--slice", SLICE, "--unit", &unit]);
    in_a_new_one.args(["--description=Berth's jobs", "--property=Delegate=yes", "--property=TasksMax=infinity", "sh"]);
    let path = Path::new(MOUNT).join(SLICE).join(&unit);
    let in_the_old_one = path.exists().then(|| Command::new("sh"));
    in_the_old_one.into_iter().chain([in_a_new_one]).find_map(|command| {
        let subtree = Subtree { path: path.clone(), keeper: Some(start_keeper(command)?) };
        move_to_leaf(&path, subtree.keeper.as_ref()?.id()).ok().map(|()| subtree)
    })
}

/// At a container's root, its other processes move too. Elsewhere they aren't the agent's to move, and no limit is had.
fn where_it_was_started(own: PathBuf) -> Subtree {
    let path = if own.ends_with(LEAF) { own.parent().map_or(own.clone(), Path::to_owned) } else { own };
    let listed = fs::read_to_string(path.join("cgroup.procs")).unwrap_or_default();
    let is_the_machines_root = !path.join("cgroup.type").exists();
    let is_own = |pid: &u32| {
        path == Path::new(MOUNT) || super::processes::lineage(*pid).any(|process| process.pid == std::process::id())
    };
    let present = Vec::from_iter(listed.lines().filter_map(|pid| pid.parse().ok()));
    if !is_the_machines_root && present.iter().all(is_own) {
        for pid in present {
            let _ = move_to_leaf(&path, pid);
        }
    }
    Subtree { path, keeper: None }
}

impl Subtree {
    /// `name` is the same for an agent and its successors. It is `None` on cgroup v1, and without root.
    pub fn claim(name: &str) -> Option<Subtree> {
        let own = cgroup::own_cgroup().filter(|_| cgroup::is_v2(MOUNT.as_ref()) && super::account::is_root())?;
        let is_a_unit = own.extension().is_some_and(|kind| kind == "service" || kind == "scope");
        let is_systemds = Path::new("/run/systemd/system").exists() && (is_a_unit || own == Path::new(MOUNT));
        let subtree = if is_systemds { in_a_scope(name)? } else { where_it_was_started(own) };
        for controller in ["+cpu", "+memory"] {
            let _ = fs::write(subtree.path.join("cgroup.subtree_control"), controller);
        }
        Some(subtree)
    }

    pub fn hands_on(&self, controller: &str) -> bool {
        let enabled = fs::read_to_string(self.path.join("cgroup.subtree_control")).unwrap_or_default();
        enabled.split_whitespace().any(|name| name == controller)
    }
}
