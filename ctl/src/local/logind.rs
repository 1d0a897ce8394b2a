//! Finds out whether logging out would end the cluster and its jobs.

use crate::output::note;
use berth_host::user_name;
use std::path::{Path, PathBuf};

/// The last setting wins, and drop-ins come after the main file.
fn kills_user_processes() -> bool {
    let drop_ins = glob::glob("/etc/systemd/logind.conf.d/*.conf").into_iter().flatten().flatten();
    let files = [PathBuf::from("/etc/systemd/logind.conf")].into_iter().chain(drop_ins);
    let text = files.filter_map(|file| std::fs::read_to_string(file).ok()).collect::<Vec<_>>().join("\n");
    let setting =
        text.lines().rev().find_map(|line| line.trim().strip_prefix("KillUserProcesses")?.trim().strip_prefix('='));
    setting.is_some_and(|value| matches!(value.trim(), "yes" | "true" | "on" | "1"))
}

pub fn warn_if_logout_kills() {
    let is_in_a_session =
        std::fs::read_to_string("/proc/self/cgroup").is_ok_and(|cgroups| cgroups.contains("/session-"));
    if is_in_a_session && !rustix::process::geteuid().is_root() && kills_user_processes() {
        let lingers = Path::new("/var/lib/systemd/linger").join(user_name()).exists();
        let first = if lingers { "" } else { "loginctl enable-linger; " };
        note(format!(
            "warning: logind will end this cluster and its jobs when you log out. To keep them: ctl down; {first}systemd-run --user --scope ctl up"
        ));
    }
}
