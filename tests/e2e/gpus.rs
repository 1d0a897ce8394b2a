//! NVIDIA GPUs, through the real nvml-wrapper.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, FakeNvml, wait_until};
use serde_json::json;

const GPU_IS_LOST: u32 = 15;

#[test]
fn nodes_shows_what_each_gpu_is_doing_and_why() {
    let nvml = FakeNvml::new(6);
    nvml.set(1, "used_mib", 1024);
    nvml.set(2, "processes", "4121 300");
    nvml.set(3, "error", GPU_IS_LOST);
    nvml.set(4, "used_mib", -1);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.submit("gpu_ids: [5]\nrun: sleep 600");
    insta::assert_snapshot!(cluster.ok("ctl nodes"));
    let expected = json!({
        "index": 0, "uuid": nvml.get(0, "uuid"), "model": "Fake A100", "state": "free", "reason": null, "memory_used_mib": 4,
        "memory_total_mib": 81920, "shareable_mib": 81020, "shared_mib": 0, "utilization_pct": 37, "power_w": 50, "power_limit_w": 350, "temperature_c": 61,
        "holder": null, "holder_name": null, "holder_user": null, "idle_s": null,
    });
    assert_eq!(cluster.json("ctl nodes --json")[0]["gpus"][0], expected);
    nvml.set(3, "error", 0);
    nvml.set(0, "hang", 1);
    nvml.set(2, "processes", "");
    wait_until("the hang is noticed", || cluster.gpu_states().starts_with("unhealthy busy free"));
    nvml.set(0, "hang", 0);
    cluster.await_gpus("free busy free free free allocated");
}

#[test]
fn a_driver_that_is_not_up_yet_is_waited_for() {
    let nvml = FakeNvml::new(1);
    std::fs::write(nvml.path().join("init_error"), "9").unwrap();
    let cluster = Cluster::on_nvml(&nvml);
    cluster.ok("ctl submit -- true");
    assert_has(&cluster.show("1")["reason"], "node a can't read its GPUs (NVML:");
    cluster.ok("rm $NVML/init_error; ctl wait 1");
}

#[test]
fn a_job_sees_exactly_its_gpus_on_a_mixed_node_whatever_was_inherited() {
    let (nvml, mut cluster) = (FakeNvml::new(6), Cluster::new(None));
    for gpu in [1, 3, 4, 5] {
        nvml.set(gpu, "name", "Fake H100");
    }
    nvml.set(1, "nvlink", 1);
    nvml.set(4, "nvlink", 1);
    for name in ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"] {
        cluster.export(name, 0);
    }
    cluster.add_agent("a", &["--nvml-lib", &nvml.library(), "--gpus", "1,2,4,5"]);
    let sees = |flags: &str| {
        cluster.ok(&format!(
            "ctl submit --follow {flags} --run 'echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $HIP_VISIBLE_DEVICES'"
        ))
    };
    assert_eq!(sees("--gpus 2 --gpu-model h100"), "1,4 PCI_BUS_ID", "NVLink comes first");
    assert_eq!(sees("--gpus 2 --gpu-ids 2,4,5"), "4,5 PCI_BUS_ID");
    assert_eq!(sees("--gpu-model a100 --inherit-env false --env CUDA_VISIBLE_DEVICES=5"), "2 PCI_BUS_ID");
    assert_has(
        cluster.fails(2, "ctl submit --gpus 3 --interconnect fast -- true"),
        "no 3 GPUs that are all joined by fast links",
    );
}

#[test]
fn an_ignored_process_and_its_memory_leave_a_gpu_free() {
    let (nvml, mut cluster) = (FakeNvml::new(2), Cluster::new(None));
    let resident = cluster.spawn("resident.log", "sleep 600");
    wait_until("it has its name", || cluster.ok(&format!("cat /proc/{}/comm", resident.pid())) == "sleep");
    for (gpu, used) in [(0, 3400), (1, 3500)] {
        nvml.set(gpu, "processes", format!("{} 3000", resident.pid()));
        nvml.set(gpu, "used_mib", used);
    }
    cluster.add_agent("a", &["--nvml-lib", &nvml.library(), "--ignore-process", "sleep", "--busy-threshold", "500MiB"]);
    assert_eq!(cluster.gpu_states(), "free busy");
}

#[test]
fn the_next_job_waits_for_memory_to_drain_and_gives_way_to_a_stranger_without_using_an_attempt() {
    let nvml = FakeNvml::new(1);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.ok("ctl submit --wait --run 'echo 70000 > $NVML/0/used_mib'; ctl submit --run 'cat $NVML/0/used_mib'");
    assert_eq!(cluster.show("2")["state"], "running");
    nvml.set(0, "processes", "4121 70000");
    cluster.await_reason("2", "1 in use outside Berth (pid 4121, 68 GiB, in use since job 1 ran here)");
    nvml.set(0, "used_mib", 3);
    nvml.set(0, "processes", "");
    assert_eq!(cluster.ok("ctl wait 2; ctl logs 2"), "3");
    assert_eq!(cluster.show("2")["attempts"].as_array().unwrap().len(), 1);
}

#[test]
fn a_stranger_who_comes_to_one_gpu_while_another_drains_is_noticed() {
    let nvml = FakeNvml::new(2);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.ok("ctl submit --wait --gpus 2 --run 'echo 70000 > $NVML/1/used_mib'; ctl submit --gpus 2 -- touch ran");
    assert_eq!(cluster.show("2")["state"], "running");
    nvml.set(0, "processes", "4121 70000");
    nvml.set(0, "calls", "");
    wait_until("the agent has looked", || nvml.get(0, "calls").contains("processes"));
    nvml.set(1, "used_mib", 3);
    cluster.await_reason("2", "in use outside Berth (pid 4121");
    assert!(!cluster.path("ran").exists());
    nvml.set(0, "processes", "");
    cluster.ok("ctl wait 2");
}

#[test]
fn two_clusters_on_one_machine_never_share_a_gpu_even_while_an_agent_is_down() {
    let nvml = FakeNvml::new(1);
    let (mut first, second) = (Cluster::on_nvml(&nvml), Cluster::on_nvml(&nvml));
    first.submit(&format!("run: echo > started; {AWAIT_GO}; touch $NVML/finished"));
    first.await_line("started");
    first.agents[0].kill();
    second.submit("run: test -e $NVML/finished");
    second.await_reason("1", "held by another Berth cluster");
    first.write("go", "");
    second.ok("ctl wait 1");
}
