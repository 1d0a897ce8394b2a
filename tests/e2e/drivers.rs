//! NVIDIA's driver in processes of its own: when it crashes, is slow, is upgraded, or must let go of a GPU.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, FakeNvml, wait_until};

#[test]
fn a_crash_in_the_driver_costs_one_gpu_at_the_start_and_later() {
    let nvml = FakeNvml::new(3);
    nvml.set(0, "abort", 1);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.submit(&format!("gpu_ids: [1]\nrun: echo > started; {AWAIT_GO}"));
    cluster.await_line("started");
    nvml.set(1, "abort", 1);
    cluster.await_gpus("unhealthy unhealthy free");
    for gpu in [0, 1] {
        assert_has(cluster.gpu_reason(gpu), "the driver has crashed (SIGABRT)");
    }
    cluster.ok("ctl submit --wait -- true; touch go; ctl wait 1; rm $NVML/[01]/abort");
    cluster.await_gpus("free free free");
}

#[test]
fn a_driver_that_crashes_as_it_loads_leaves_the_agent_up() {
    let nvml = FakeNvml::new(1);
    std::fs::write(nvml.path().join("abort"), "1").unwrap();
    let cluster = Cluster::on_nvml(&nvml);
    assert_has(cluster.ok("ctl submit --wait --gpus 0 -- true; ctl nodes"), "the driver has crashed (SIGABRT)");
    cluster.ok("rm $NVML/abort; ctl submit --wait -- true");
}

#[test]
fn a_driver_that_is_slow_to_open_is_waited_for_and_a_gpu_that_is_not_offered_is_not_looked_for() {
    let (nvml, mut cluster) = (FakeNvml::new(2), Cluster::new(None));
    std::fs::write(nvml.path().join("init_ms"), "14000").unwrap();
    nvml.set(0, "error", 15);
    cluster.add_agent("a", &["--nvml-lib", &nvml.library(), "--gpus", "1"]);
    assert_has(cluster.agents[0].log(), "persistence mode");
    cluster.await_gpus("free");
    std::fs::write(nvml.path().join("inits"), "").unwrap();
    cluster.ok("ctl submit --wait -- sleep 3");
    assert!(!nvml.is_open(0) && std::fs::read(nvml.path().join("inits")).unwrap().is_empty());
}

#[test]
fn quick_jobs_never_have_the_driver_loaded_again() {
    let nvml = FakeNvml::new(4);
    let mut cluster = Cluster::new(None);
    cluster.add_agent("a", &["--nvml-lib", &nvml.library(), "--power-control", "on"]);
    cluster.await_gpus("free free free free");
    std::fs::write(nvml.path().join("inits"), "").unwrap();
    cluster.ok("ctl submit --wait --repeat 100 -- true");
    assert_eq!(std::fs::read_to_string(nvml.path().join("inits")).unwrap(), "");
}

#[test]
fn a_drained_gpu_is_let_go_once_its_job_has_ended_and_described_anew_when_it_is_back() {
    let nvml = FakeNvml::new(2);
    let mut cluster = Cluster::on_nvml(&nvml);
    cluster.submit(&format!("gpu_ids: [0]\npower_limit: 200\nrun: echo > started; {AWAIT_GO}"));
    cluster.await_line("started");
    nvml.set(1, "hang", 1);
    cluster.await_gpus("allocated unhealthy");
    cluster.ok("ctl drain a");
    wait_until("the GPU that hangs is let go", || !nvml.is_open(1));
    assert!(nvml.is_open(0));
    cluster.ok("touch go; ctl wait 1");
    wait_until("the other is let go", || !nvml.is_open(0));
    assert_eq!(nvml.get(0, "limit_mw"), "350000");

    nvml.set(1, "hang", 0);
    nvml.set(1, "name", "Another card");
    cluster.ok("ctl drain a --gpu 0; ctl undrain a");
    wait_until("it is described anew", || cluster.ok("ctl nodes").contains("Another card"));
    cluster.agents[0].restart();
    cluster.await_gpus("drained free");
    wait_until("only the undrained one is open", || !nvml.is_open(0) && nvml.is_open(1));
    cluster.agents[0].kill();
    wait_until("no process outlives the agent", || !nvml.is_open(1));
}

#[test]
fn after_an_upgrade_of_the_library_a_free_gpu_asks_for_a_reboot_and_a_running_job_gets_its_limit_back() {
    let nvml = FakeNvml::new(2);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.submit(&format!("gpu_ids: [0]\npower_limit: 200\nrun: echo > started; {AWAIT_GO}"));
    cluster.await_line("started");
    std::fs::write(nvml.path().join("init_error"), "18").unwrap();
    nvml.install_driver(700);
    cluster.await_gpus("allocated unhealthy");
    assert_has(cluster.gpu_reason(1), "the node needs a reboot");
    assert_eq!(cluster.ok("touch go; ctl wait 1; cat $NVML/0/limit_mw"), "350000");
    cluster.await_gpus("unhealthy unhealthy");
}
