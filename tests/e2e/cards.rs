//! The ways in which real cards and drivers differ, each on a fake that behaves as its maker's sources say.

use crate::{AWAIT_GO, allocate, assert_has, may_unshare};
use berth_tests::{Cluster, Daemon, FakeNvml, Image, wait_until};
use serde_json::json;

/// A process that has that name, and does nothing.
fn named(cluster: &Cluster, name: &str) -> Daemon {
    cluster.ok(&format!("ln -s $(command -v sleep) bin/{name}"));
    let process = cluster.spawn(&format!("{name}.log"), &format!("{name} 600"));
    wait_until("it has its name", || name.starts_with(&cluster.ok(&format!("cat /proc/{}/comm", process.pid()))));
    process
}

fn visible(cluster: &Cluster, gpu: u32) -> String {
    cluster.ok(&format!("ctl submit --follow --gpu-ids {gpu} --run 'echo $CUDA_VISIBLE_DEVICES'"))
}

#[test]
fn a_desktop_leaves_its_gpu_free_and_out_of_the_peak_and_what_does_not_is_named() {
    let (nvml, mut cluster) = (FakeNvml::desktop_geforce(), Cluster::new(None));
    let running = ["Xorg", "firefox", "gnome-remote-desktop-daemon", "ollama"].map(|name| named(&cluster, name));
    let [xorg, firefox, remote, ollama] = running.each_ref().map(Daemon::pid);
    nvml.set(0, "graphics", format!("{xorg} 1300\n{firefox} 350\n{remote} 250"));
    nvml.set(0, "processes", format!("{remote} 250"));
    cluster.add_nvml_agent("a", &nvml);
    assert_eq!(cluster.gpu_states(), "free");
    let row = &cluster.results(&cluster.submit(&format!("run: {}; sleep 1.5", allocate("0", 5000))))[0];
    assert_eq!((&row["metrics"]["peak_memory_mib"], &row["warnings"]), (&5000.into(), &json!([])));

    cluster.submit("gpu_share: 23GiB\nrun: 'true'");
    cluster.await_reason("2", "at most 21.5 GiB to share");
    nvml.set(0, "processes", format!("{ollama} 300"));
    let hint = format!("pid {ollama} (ollama), 0 MiB; if it only sits there, give the agent `--ignore-process ollama`");
    cluster.await_reason("2", &hint);
    nvml.set(0, "used_mib", 9000);
    nvml.set(0, "processes", "");
    nvml.set(0, "graphics", format!("{xorg} 1300\n{firefox} 7700"));
    cluster.await_reason("2", &format!("pid {firefox} (firefox), 8 GiB)"));
}

#[test]
fn a_gpu_on_which_cuda_cannot_start_is_out_of_service_and_says_how_to_mend_it() {
    let nvml = FakeNvml::h100s_behind_nvswitch(4);
    nvml.set(0, "fabric", 2);
    nvml.set(1, "compute_mode", 2);
    nvml.set(2, "compute_mode", 3);
    let cluster = Cluster::on_nvml(&nvml);
    assert_eq!(cluster.gpu_states(), "unhealthy unhealthy free free");
    assert_has(cluster.gpu_reason(0), "nvidia-fabricmanager");
    assert_has(cluster.gpu_reason(1), "PROHIBITED");
    assert_has(cluster.fails(2, "ctl submit --gpu-ids 2 --gpu-share 80GiB -- true"), "can share out at most");
    let found = cluster.run(&format!("ctl doctor --nvml-lib {}", nvml.library())).stdout;
    for part in ["GPU 0 is out of service", "GPU 2 can't be shared", "EXCLUSIVE_PROCESS"] {
        assert_has(&found, part);
    }
    nvml.set(0, "fabric", 3);
    cluster.await_gpus("free unhealthy free free");
}

#[test]
fn the_page_cache_of_a_gh200_is_neither_a_stranger_nor_a_peak() {
    let nvml = FakeNvml::gh200s(1);
    let cluster = Cluster::on_nvml(&nvml);
    let rows = cluster.results(&cluster.submit(&format!("repeat: 2\nrun: {}; sleep 2.5", allocate("0", 5000))));
    assert_eq!(crate::column(&rows, "/metrics/peak_memory_mib"), "5000 5000");
}

#[test]
fn under_wsl2_processes_alone_make_a_gpu_busy() {
    let (nvml, mut cluster) = (FakeNvml::wsl2(2), Cluster::new(None));
    let Some(_image) = may_unshare().then(|| Image::build(&mut cluster)).flatten() else { return };
    nvml.set(0, "processes", "4121 -1");
    let with_dxg =
        "mkdir dev; mount --rbind /dev dev; mount -t tmpfs tmpfs /dev; ln -s $PWD/dev/* /dev; touch /dev/dxg";
    cluster.add_unshared_agent(&[], with_dxg, &["--nvml-lib", &nvml.library(), "--isolate-gpus", "all"]);
    assert_eq!(cluster.gpu_states(), "busy free");
    assert_eq!(visible(&cluster, 1), "1");
    assert_has(cluster.fails(2, "ctl submit --power-limit 200 -- true"), "no right to set power limits");
    assert_has(cluster.fails(2, "ctl submit --gpu-share 1GiB -- true"), "no GPU that can be shared");
}

#[test]
fn old_and_future_drivers_give_the_same_readings() {
    for driver in [470, 535, 700] {
        let nvml = FakeNvml::new(2);
        nvml.install_driver(driver);
        nvml.set(0, "processes", "4121 300\n4122 300\n4123 300");
        nvml.set(1, "throttle", 0x20);
        let cluster = Cluster::on_nvml(&nvml);
        assert_eq!(cluster.gpu_reason(0), "pid 4121, pid 4122, pid 4123, 4 MiB", "{driver}");
        assert_eq!(cluster.json("ctl nodes --json")[0]["gpus"][1]["temperature_c"], 61);
        assert_has(&cluster.results(&cluster.submit("run: 'true'"))[0]["warnings"], "thermally throttled");
    }
}

#[test]
fn all_of_a_cards_clocks_can_be_had_and_one_that_was_not_kept_is_told_of() {
    let nvml = FakeNvml::new(1);
    nvml.set(0, "top_mhz", 1965);
    nvml.set(0, "clocks", 247);
    let cluster = Cluster::on_nvml(&nvml);
    assert_has(cluster.fails(2, "ctl submit --gpu-clock 100 -- true"), "allows 120 to 1965 MHz");
    let warnings = || cluster.results(&cluster.submit("gpu_clock: 900\nrun: 'true'"))[0]["warnings"].clone();
    assert_eq!(warnings(), json!([]));
    nvml.set(0, "capped_mhz", 450);
    nvml.set(0, "throttle", 0x80);
    assert_eq!(warnings(), json!(["GPU 0 was slowed by the power brake", "GPU 0 worked at 450 MHz, not 900 MHz"]));
}

#[test]
fn a_job_gets_uuids_wherever_cuda_may_count_otherwise_than_nvml() {
    let (nvml, mut cluster) = (FakeNvml::new(3), Cluster::new(None));
    nvml.set(0, "open_error", 4);
    cluster.add_agent("a", &["--nvml-lib", &nvml.library(), "--gpus", "1,2"]);
    assert_eq!(visible(&cluster, 1), nvml.get(1, "uuid"), "GPU 0 can't be opened");

    let nvml = FakeNvml::new(3);
    nvml.set(0, "bus", 9);
    let cluster = Cluster::on_nvml(&nvml);
    assert_eq!([0, 1].map(|gpu| visible(&cluster, gpu)), ["2", "0"], "CUDA counts by PCI address");
    nvml.set(2, "mig", 1);
    cluster.await_gpus("free free unhealthy");
    assert_eq!(visible(&cluster, 1), nvml.get(1, "uuid"));
    nvml.set(2, "mig", 0);

    let server = named(&cluster, "nvidia-cuda-mps-server");
    nvml.set(0, "processes", format!("{} 30", server.pid()));
    nvml.set(0, "mps", "4121 200");
    cluster.await_gpus("busy free free");
    assert_eq!(visible(&cluster, 1), nvml.get(1, "uuid"));
}

#[test]
fn without_the_hosts_pids_a_jobs_memory_drains_without_settling() {
    let (nvml, mut cluster) = (FakeNvml::new(1), Cluster::new(None));
    if may_unshare() {
        cluster.export("NVML", nvml.path().display());
        let own_pids = ["--pid", "--fork", "--kill-child", "--mount-proc"];
        cluster.add_unshared_agent(&own_pids, "", &["--nvml-lib", &nvml.library(), "--settle", "1h"]);
        cluster.ok("ctl submit --wait --run 'echo 9004121 5000 > $NVML/0/processes'; ctl submit -- true");
        assert_eq!(cluster.show("2")["state"], "running");
        cluster.ok("echo > $NVML/0/processes; ctl wait 2");
    }
}

#[test]
fn root_in_a_user_namespace_is_refused_a_power_limit_at_submit() {
    let (nvml, mut cluster) = (FakeNvml::new(1), Cluster::new(None));
    if may_unshare() {
        cluster.add_unshared_agent(&["--map-root-user"], "", &["--nvml-lib", &nvml.library()]);
        assert_has(cluster.fails(2, "ctl submit --power-limit 200 -- true"), "no right to set power limits");
    }
}

#[test]
fn only_its_own_xids_that_call_for_a_repair_take_a_gpu_out() {
    let nvml = FakeNvml::new(2);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.submit(&format!("gpu_ids: [1]\nrun: {AWAIT_GO}"));
    let deliver = |gpu, xid: u32| {
        nvml.set(gpu, "xid", xid);
        wait_until("the Xid is delivered", || nvml.get(gpu, "xid").is_empty());
    };
    for harmless in [32, 69, 121, 154] {
        deliver(0, harmless);
    }
    nvml.set(0, "xid_of", 1);
    deliver(0, 48);
    deliver(0, 13);
    assert_eq!(cluster.ok("ctl submit --follow --run 'echo $BERTH_GPU_IDS'"), "0");
    nvml.set(1, "recovery", 1);
    deliver(1, 154);
    cluster.await_gpus("free unhealthy");
}
