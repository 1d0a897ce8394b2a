//! Power limits and clocks: in force during the run, and put back after each way of ending.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, is_running, signal, wait_until};
use rustix::process::Signal;

/// Not the GPU's default, so that only remembering it can bring it back.
const EARLIER: &str = "321000";
const NO_PERMISSION: u32 = 4;

struct Running {
    cluster: Cluster,
    nvml: FakeNvml,
    supervisor: u32,
}

/// A job that holds both GPUs at 150 W and 900 MHz until `go` exists, and then runs `then`.
fn start(fields: &str, then: &str) -> Running {
    let nvml = FakeNvml::new(2);
    (0..2).for_each(|gpu| nvml.set(gpu, "limit_mw", EARLIER));
    let cluster = Cluster::on_nvml(&nvml);
    let run = format!("echo $PPID $(cat $NVML/*/limit_mw $NVML/*/clock_mhz) > seen; {AWAIT_GO}; {then}");
    cluster.submit(&format!("gpus: 2\npower_limit: 150\ngpu_clock: 900\n{fields}\nrun: {run}"));
    let seen = cluster.await_line("seen");
    let (supervisor, settings) = seen.split_once(' ').unwrap();
    assert_eq!(settings, "150000 150000 900 900");
    Running { supervisor: supervisor.parse().unwrap(), cluster, nvml }
}

impl Running {
    fn is_restored(&self) -> bool {
        (0..2).all(|gpu| self.nvml.get(gpu, "limit_mw") == EARLIER && self.nvml.get(gpu, "clock_mhz") == "1410")
    }

    #[track_caller]
    fn assert_ends_restored(&self, state: &str) {
        assert_eq!(column(&self.cluster.results("1"), "/state"), state);
        assert!(self.is_restored());
    }

    fn kill_supervisor(&self) {
        signal(self.supervisor, Signal::KILL);
        wait_until("the supervisor is gone", || !is_running(self.supervisor));
    }
}

#[test]
fn restored_after_success() {
    let job = start("", "true");
    job.cluster.write("go", "");
    job.assert_ends_restored("succeeded");
    let row = &job.cluster.results("1")[0];
    assert_eq!((&row["power_limit_w"], &row["mean_clock_mhz"]), (&150.into(), &900.into()));
}

#[test]
fn restored_after_failure() {
    let job = start("", "false");
    job.cluster.write("go", "");
    job.assert_ends_restored("failed");
}

#[test]
fn restored_after_cancel() {
    let job = start("", "true");
    job.cluster.ok("ctl cancel 1");
    job.assert_ends_restored("cancelled");
}

#[test]
fn restored_after_a_timeout() {
    start("timeout: 3s", "true").assert_ends_restored("timed_out");
}

#[test]
fn restored_after_the_supervisor_is_killed() {
    let job = start("", "true");
    job.kill_supervisor();
    job.assert_ends_restored("lost");
}

#[test]
fn restored_by_the_supervisor_while_the_agent_stays_dead() {
    let mut job = start("", "true");
    job.cluster.agents[0].kill();
    job.cluster.write("go", "");
    wait_until("the settings are back", || job.is_restored());
    job.cluster.agents[0].restart();
    job.assert_ends_restored("succeeded");
}

#[test]
fn kept_through_an_agents_restart_and_restored_afterwards() {
    let mut job = start("", "[ $(cat $NVML/0/limit_mw) = 150000 ]");
    job.cluster.agents[0].restart();
    wait_until("it is back", || job.cluster.agents[0].log().matches("connected to").count() == 2);
    job.cluster.write("go", "");
    job.assert_ends_restored("succeeded");
}

#[test]
fn restored_after_a_reboot() {
    let mut job = start("", "true");
    job.cluster.agents[0].kill();
    job.kill_supervisor();
    // To the next agent, a reboot is records with another boot id, and none of their processes.
    job.cluster
        .ok("sed -i s/$(cat /proc/sys/kernel/random/boot_id)/earlier/ ../a/allocations/*.json ../a/tasks/*/task.json");
    job.cluster.agents[0].restart();
    job.assert_ends_restored("lost");
    assert_eq!(job.cluster.show("1")["reason"], "the node restarted");
}

#[test]
fn a_limit_that_the_job_set_itself_is_restored() {
    let nvml = FakeNvml::new(1);
    nvml.set(0, "limit_mw", EARLIER);
    let cluster = Cluster::on_nvml(&nvml);
    // Points follow each other within milliseconds. Some set it as their last act, after their command has exited.
    let run = format!(
        "test $(< $NVML/0/limit_mw) = {EARLIER}; (sleep $late; echo 123000 > $NVML/0/limit_mw) & test $waits = no || wait"
    );
    cluster.ok(&format!("ctl submit --wait --sweep late=0,0.005 --sweep waits=yes,no --repeat 8 --run '{run}'"));
    assert_eq!(nvml.get(0, "limit_mw"), EARLIER);
}

#[test]
fn a_gpu_whose_limit_cannot_be_restored_is_out_of_use_until_it_can() {
    let mut job = start("", "echo 999 > $NVML/1/set_error");
    job.cluster.write("go", "");
    assert_has(&job.cluster.results("1")[0]["warnings"], "aren't back yet");
    job.cluster.agents[0].restart();
    wait_until("it is back", || job.cluster.agents[0].log().matches("connected to").count() == 2);
    job.cluster.await_gpus("free unknown");
    job.nvml.set(1, "set_error", 0);
    job.cluster.await_gpus("free free");
    assert!(job.is_restored());
}

#[test]
fn a_point_never_runs_at_the_wrong_limit() {
    let (refusing, ignoring) = (FakeNvml::new(1), FakeNvml::new(2));
    refusing.set(0, "set_error", NO_PERMISSION);
    let mut cluster = Cluster::on_nvml(&refusing);
    assert_has(
        cluster.fails(1, "ctl submit --wait --power-limit 150 -- touch ran"),
        "can't set the power limit of GPU 0 to 150 W: NVML: no permission",
    );
    cluster.add_nvml_agent("b", &ignoring);
    assert_eq!(cluster.ok("ctl submit --follow --power-limit 150 --run 'echo $BERTH_NODE'"), "b");
    ignoring.set(1, "sticky", 1);
    assert_has(cluster.fails(1, "ctl submit --wait --gpus 2 --power-limit 150 -- touch ran"), "it reads back as 350 W");
    assert_eq!((cluster.path("ran").exists(), ignoring.get(0, "limit_mw").as_str()), (false, "350000"));
}

#[test]
fn a_limit_out_of_range_or_without_the_right_is_refused_at_submit() {
    let (nvml, mut cluster) = (FakeNvml::new(1), Cluster::new(None));
    cluster.add_agent("a", &["--nvml-lib", &nvml.library(), "--power-control", "off"]);
    assert_has(cluster.fails(2, "ctl submit --power-limit 150 -- true"), "run the agent as root");
    let other = FakeNvml::new(1);
    cluster.add_nvml_agent("b", &other);
    assert_has(
        cluster.fails(2, "ctl submit --sweep w=150,50 --power-limit '$w' -- true"),
        "the first (w=50) needs 1 GPU (at 50 W), but the nearest match, node b, allows 100 to 400 W",
    );
    assert_has(cluster.fails(2, "ctl submit --gpu-clock 9000 -- true"), "to 1410 MHz");
}

#[test]
fn energy_is_counted_through_a_restart_of_the_agent_unless_the_run_ends_meanwhile() {
    for ends_meanwhile in [false, true] {
        let mut job = start("", "true");
        wait_until("the counters are noted", || job.cluster.run("ls ../a/tasks/*.run/window.json").status == 0);
        job.cluster.agents[0].kill();
        // Twice the idle power for two seconds, which only the counters know of.
        job.cluster.ok("now=$(date +%s%N); echo $now 100 $((now + 2000000000)) 50 | tee $NVML/{0,1}/power; sleep 2.2");
        if ends_meanwhile {
            job.cluster.write("go", "");
            wait_until("it has ended", || !is_running(job.supervisor));
        }
        job.cluster.agents[0].restart();
        job.cluster.ok("until ctl exec 1 -- true || [ -e go ]; do :; done; sleep 1; touch go");
        let row = &job.cluster.results("1")[0];
        let [joules, seconds] = ["energy_j", "duration_s"].map(|name| row["metrics"][name].as_f64());
        let error = joules.map(|joules| (joules - (100.0 * seconds.unwrap() + 200.0)).abs());
        assert_eq!(error.map(|error| error < 30.0), (!ends_meanwhile).then_some(true), "{row}");
        assert_has(&row["warnings"], "peaks weren't measured");
    }
}

#[test]
fn a_gpu_whose_earlier_limit_a_power_cut_has_lost_gets_the_cards_default() {
    for emptied in ["../a/allocations/*.settings", "../a/allocations/*"] {
        let mut job = start("", "true");
        job.cluster.agents[0].kill();
        job.kill_supervisor();
        job.cluster.ok(&format!("truncate -s 0 {emptied}"));
        job.cluster.agents[0].restart();
        assert_has(
            &job.cluster.results("1")[0]["warnings"],
            "limit of GPU 1 is unknown, so it gets the card's default of 350 W",
        );
        assert_eq!(job.cluster.ok("cat $NVML/*/limit_mw $NVML/*/clock_mhz | xargs"), "350000 350000 1410 1410");
    }
}
