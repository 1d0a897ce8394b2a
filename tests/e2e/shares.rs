//! `gpu_share`.

use crate::{AWAIT_GO, allocate, assert_has, column};
use berth_tests::{Cluster, FakeNvml, Image, wait_until};

#[test]
fn eight_shares_run_on_one_card_and_one_that_goes_over_is_stopped_without_harm_to_the_rest() {
    let nvml = FakeNvml::gh200s(3);
    let mut cluster = Cluster::on_nvml(&nvml);
    let hold = |mib| allocate("$BERTH_GPU_IDS", mib);
    cluster.submit(&format!(
        "gpu_share: 10GiB\nrepeat: 8\nrun: |\n  {}; echo $BERTH_GPU_SHARE_MIB $BERTH_GPU_SHARE | tee begun-$BERTH_POINT
  until [ -e go ]; do if [ -e grow-$BERTH_POINT ]; then {}; trap 'exit 0' TERM; fi; sleep 0.1; done",
        hold(10240),
        hold(10241)
    ));
    for point in 1..=8 {
        assert_eq!(cluster.await_line(&format!("begun-{point}")), "10240 0.1046");
    }
    assert_eq!(cluster.gpu_states(), "free free allocated");
    assert_eq!(cluster.gpu_reason(2), "80 GiB of 95 GiB shared: jobs 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 1.8");
    assert_eq!(cluster.json("ctl usage --json")[0]["gpus_now"], 0.837016);

    cluster.write("grow-3", "");
    assert_has(cluster.run("ctl wait 1.3; ctl show 1.3").stdout, "it held 10241 MiB, and its `gpu_share` is 10240 MiB");
    cluster.write("go", "");
    let rows = cluster.results("1");
    assert_eq!(column(&rows, "/state"), "succeeded succeeded failed succeeded succeeded succeeded succeeded succeeded");
    assert_eq!(
        (rows[0]["metrics"]["energy_j"].as_f64(), &rows[0]["metrics"]["peak_memory_mib"]),
        (None, &10240.into())
    );
    assert_eq!(rows[0]["warnings"], serde_json::json!(["energy is the whole card's, so a `gpu_share` has none"]));

    // One that ignores the signal, and names another job's marker, is still the one to go, also under a new agent.
    cluster.ok("rm go");
    cluster.submit(&format!("gpu_share: 1GiB\nrun: echo $BERTH_ALLOCATION > marker; {AWAIT_GO}"));
    cluster.await_line("marker");
    let stubborn =
        format!("trap \"\" TERM; echo > begun; until [ -e grow ]; do sleep 0.1; done; {}; {AWAIT_GO}", hold(2000));
    cluster.submit(&format!(
        "gpu_share: 1GiB\nstop_grace: 10m\nrun: BERTH_ALLOCATION=$(cat marker) exec sh -c '{stubborn}'"
    ));
    cluster.await_line("begun");
    cluster.agents[0].kill();
    cluster.write("grow", "");
    cluster.agents[0].restart();
    assert_has(cluster.fails(137, "ctl wait 3"), "out of memory on the GPU");
    cluster.ok("ctl submit --wait --gpu-share 90GiB -- true; touch go; ctl wait 2");
    assert_eq!(cluster.show("4")["gpu_ids"][0], 2);
}

#[test]
fn a_share_goes_beside_a_stranger_only_where_the_agent_allows_that_and_the_memory_is_free() {
    let nvml = FakeNvml::new(1);
    nvml.set(0, "processes", "4121 60000");
    nvml.set(0, "used_mib", 60_000);
    let mut cluster = Cluster::on_nvml(&nvml);
    cluster.submit(&format!("gpu_share: 8GiB\nrepeat: 3\nrun: {}; {AWAIT_GO}", allocate("0", 8000)));
    cluster.await_reason("1", "1 in use outside Berth");
    cluster.agents[0].restart_with(&["--share-busy-gpus"]);
    cluster.await_reason("1.3", "at most 4.4 GiB to share");
    assert_eq!(cluster.show("1")["points"]["running"], 2);
    cluster.ok("touch go; ctl wait 1; ctl submit -- true");
    cluster.await_reason("2", "1 in use outside Berth");
}

#[test]
fn a_share_in_a_container_is_held_to_it_and_keeps_another_cluster_off_the_card() {
    let (nvml, mut cluster) = (FakeNvml::new(1), Cluster::new(None));
    let Some(_image) = Image::build(&mut cluster) else { return };
    cluster.add_nvml_agent("a", &nvml);
    // The engine has no NVIDIA runtime, so the job starts a container of its own, as a benchmark's script does.
    let run = "id=$(docker run -d --rm -e BERTH_ALLOCATION $IMAGE sleep 20); trap 'docker kill $id' EXIT; docker inspect -f {{.State.Pid}} $id > pid; sleep 600";
    cluster.submit(&format!("gpu_share: 1GiB\nrun: |\n  {run}"));
    let pid = cluster.await_line("pid");
    let other = Cluster::on_nvml(&nvml);
    other.submit("gpu_share: 1GiB\nrun: 'true'");
    other.await_reason("1", "held by another Berth cluster");
    nvml.set(0, &format!("held/{pid}"), 3000);
    wait_until("it is stopped", || cluster.show("1")["state"] == "failed");
    assert_has(&cluster.show("1")["reason"], "it held 3000 MiB");
    other.ok("ctl wait 1");
}

#[test]
fn what_needs_the_whole_card_is_refused_with_a_share() {
    let cluster = Cluster::simulated(2);
    for (flags, cause) in [
        ("1GiB --power-limit 200", "remove `power_limit` or `gpu_share`"),
        ("1GiB --gpu-clock 900", "remove `gpu_clock` or `gpu_share`"),
        ("1GiB --gpus 2", "is a part of one GPU, but `gpus` is 2"),
        ("1GiB --exclusive", "remove `exclusive` or `gpu_share`"),
        ("0.5", "such as `10GiB`"),
        ("81GiB", "can share out at most 81920 MiB of one"),
    ] {
        assert_has(cluster.fails(2, &format!("ctl submit --gpu-share {flags} --run true")), cause);
    }
}
