//! Tests of the `ctl` binary, through real processes. Only GPUs are faked, below the NVML and sysfs code.

mod access;
mod admin;
mod amd;
mod backups;
mod cards;
mod chaos;
mod chart;
mod checkpoints;
mod command_line;
mod conclusions;
mod containers;
mod dashboards;
mod deployment;
mod disks;
mod doctor;
mod drivers;
mod edges;
mod energy;
mod engine_restarts;
mod etcd;
mod examples;
mod failover;
mod fake_nodes;
mod fencing;
mod footprints;
mod gpus;
mod groups;
mod hardware_check;
mod health;
mod inputs;
mod interactive;
mod isolation;
mod jobs;
mod layers;
mod limits;
mod load;
mod local;
mod logs;
mod losses;
mod manual;
mod measurement;
mod models;
mod named_servers;
mod notifications;
mod objects;
mod own_numbers;
mod pods;
mod power;
mod privacy;
mod python;
mod records;
mod removal;
mod restarts;
mod results;
mod rules;
mod search;
mod servers;
mod shares;
mod sharing;
mod slurm;
mod spellings;
mod ssh;
mod stalls;
mod stores;
mod sync;
mod telemetry;
mod tokens;
mod top;
mod upgrades;
mod users;
mod verdicts;
mod web;

use serde_json::Value;

/// Lets a job wait for the test: it goes on once the file `go` exists.
const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.02; done";

/// Makes the shell that runs it a process with that many MiB on the GPU.
fn allocate(gpu: &str, mib: impl std::fmt::Display) -> String {
    format!("echo {mib} > $NVML/{gpu}/held/$$")
}

fn may_unshare() -> bool {
    berth_tests::may(
        "make namespaces",
        std::process::Command::new("unshare").args(["--mount", "--pid", "--fork", "true"]),
    )
}

/// One field of each row, by a JSON pointer, separated by spaces.
fn column(rows: &[Value], pointer: &str) -> String {
    let show = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    rows.iter().map(|row| show(row.pointer(pointer).unwrap_or(&Value::Null))).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    assert!(text.to_string().contains(part), "`{part}` isn't in:\n{}", text.to_string());
}
