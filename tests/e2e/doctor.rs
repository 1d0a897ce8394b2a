//! `ctl doctor`.

use crate::assert_has;
use berth_tests::{Cluster, FakeNvml, Shell, SmallDisk, free_address};
use serde_json::Value;

/// `state: found; fix` of one check.
fn finding(shell: &Shell, command: &str, check: &str) -> String {
    let outcome = shell.run(&format!("{command} --json"));
    let findings: Vec<Value> = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(outcome.status, i32::from(findings.iter().any(|finding| finding["state"] == "problem")));
    assert!(findings.iter().all(|finding| (finding["state"] == "ok") == finding["fix"].is_null()));
    let finding = findings.iter().find(|finding| finding["check"] == check).unwrap();
    format!("{}: {}; {}", finding["state"], finding["found"], finding["fix"]).replace('"', "")
}

#[test]
fn doctor_finds_what_is_wrong_with_the_machine_and_starts_nothing() {
    let (shell, nvml) = (Shell::default(), FakeNvml::new(2));
    let doctor = format!("DOCKER_HOST=unix://$PWD/absent ctl doctor --nvml-lib {}", nvml.library());
    assert_has(finding(&shell, &doctor, "driver"), "ok: 2 GPUs: Fake A100, with driver");
    assert_has(finding(&shell, &doctor, "docker"), "install and start Docker");
    assert_has(finding(&shell, &doctor, "controller"), "ok: none is named");
    assert_has(finding(&shell, &format!("{doctor} --power-control off"), "power limits"), "run the agent as root");
    assert_has(finding(&shell, &format!("{doctor} --power-control on"), "power limits"), "ok: ");
    assert!(!shell.state("home").exists());
    std::fs::write(nvml.path().join("init_error"), "18").unwrap();
    assert_has(finding(&shell, &doctor, "driver"), "problem: NVML");
    assert_has(shell.run(&doctor).stdout, "fix: see that `nvidia-smi`");
}

#[test]
fn doctor_finds_a_full_disk_and_what_an_ordinary_account_may_not_do() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    let Some(disk) = SmallDisk::mount(cluster.path("disk"), "4m") else { return };
    assert_has(finding(&cluster, "ctl doctor --simulate-gpus 1 --data-dir disk/agent", "disk"), "problem: 4 MiB free");
    drop(disk);
    let as_ann = "cp $(which ctl) .; setpriv --reuid berth-ann --regid berth-ann --clear-groups ./ctl doctor --simulate-gpus 1 --data-dir ..";
    assert_has(finding(&cluster, as_ann, "cgroups"), "but not enforced; run the agent as root");
    assert_has(finding(&cluster, as_ann, "disk"), "problem: can't write");
    assert_has(finding(&cluster, "ann doctor", "token"), "ok: you are ann");
    cluster.write("cy", &cluster.ok("ctl users add cy"));
    assert_has(finding(&cluster, "BERTH_TOKEN=$(< cy) ctl doctor", "token"), "ctl users update cy --unix");
}

#[test]
fn doctor_tells_a_wrong_address_from_a_wrong_token() {
    let (mut cluster, other) = (Cluster::simulated(1), Cluster::new(None));
    let check = |cluster: &Cluster, variables: &str, check| {
        finding(cluster, &format!("{variables} ctl doctor --simulate-gpus 1"), check)
    };
    assert_has(check(&cluster, "", "token"), "ok: you are admin");
    assert_has(check(&cluster, "", "clocks"), "ok: ");
    assert_has(check(&cluster, &format!("BERTH_ADDR={}", free_address()), "controller"), "problem: can't reach");
    for token in ["hunter2", &other.variables["BERTH_TOKEN"], "$(cat ../controller/join.token)"] {
        assert_has(check(&cluster, &format!("BERTH_TOKEN={token}"), "token"), "problem: ");
    }
    cluster.agents.clear();
    cluster.await_node("a", "unreachable");
    assert_has(check(&cluster, "", "nodes"), "warning: a: unreachable");
}
