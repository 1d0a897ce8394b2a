//! What counts as success, which points run, and on which GPUs.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, Shell, wait_until};
use serde_json::{Value, json};

#[test]
fn a_sweep_with_no_successful_point_has_failed() {
    let cluster = Cluster::simulated(1);
    cluster.write("job.yaml", "sweep: {batch: [1, 2, 4]}\nrun: pyhton x.py\ncutoff: {axis: batch, when: failed}");
    cluster.ok("ctl submit -f job.yaml; ctl submit --after 1 -- true");
    assert_has(cluster.fails(1, "ctl wait 1"), "no point succeeded");
    assert_eq!(column(&cluster.results("2"), "/state"), "skipped");
}

#[test]
fn a_parameter_that_moves_with_the_axis_belongs_to_it_and_a_timeout_ends_the_series() {
    let cluster = Cluster::simulated(4);
    let rows = cluster.results(&cluster.submit(
        r#"
sweep:
  slow: [0, 600]
  load: [{rate: 1, prompts: 300}, {rate: 2, prompts: 600}, {rate: 3, prompts: 900}]
run: sleep $((slow * (rate - 1))); echo p99 $prompts
timeout: 3s
metrics: {p99: 'p99 (\d+)'}
cutoff: {axis: rate, when: p99 > 500}"#,
    ));
    assert_eq!(column(&rows, "/state"), "succeeded succeeded skipped succeeded timed_out skipped");
    assert_eq!(rows[5]["reason"], "cut off at 1.5: it timed out");
}

#[test]
fn a_summary_is_judged_by_its_means_and_counts_the_repeats_that_failed() {
    let cluster = Cluster::simulated(2);
    cluster.results(&cluster.submit(
        r#"
sweep: {p: ['400 5000 5000', '100 200 600', '100 100 fail']}
repeat: 3
run: set -- $p; echo p99 ${!BERTH_REPEAT}; [ ${!BERTH_REPEAT} != fail ]
metrics: {p99: 'p99 (\d+)'}"#,
    ));
    let summary =
        |flags: &str| cluster.ok(&format!("ctl results 1 --summary {flags} --format csv --columns p99,count,failed"));
    assert_eq!(summary("--where 'p99 < 500'"), "p99_mean,count,failed\n300,3,0\n100,2,1");
    assert_eq!(summary("--where 'p99_std < 300 && failed == 0'"), "p99_mean,count,failed\n300,3,0");
    assert_has(cluster.ok("ctl results 1 --summary | head -1"), "failed");
    assert_has(cluster.fails(2, "ctl results 1 --summary --where 'repeat > 1'"), "can't choose by `repeat`");
    assert_has(cluster.fails(0, "ctl report 1 --where 'p99 < 500' -o r.html"), "with 6 rows");
    assert!(!cluster.read("r.html").contains(r#""p99":400"#));
}

#[test]
fn a_retry_waits_for_another_gpu() {
    let cluster = Cluster::simulated(4);
    let rows =
        cluster.json(r#"ctl submit --wait --json --repeat 12 --retries 1 --run '[ "$BERTH_GPU_IDS" != 2 ]; sleep 1'"#);
    assert!(rows.as_array().unwrap().iter().all(|row| row["state"] == "succeeded" && row["gpu_ids"] != json!([2])));
}

#[test]
fn a_retry_remembers_its_gpu_through_a_restart_but_waits_for_no_service() {
    let mut cluster = Cluster::simulated(2);
    cluster.submit(&format!("gpu_ids: [1]\nrun: {AWAIT_GO}"));
    cluster.submit("retries: 1\nrun: '[ $BERTH_GPU_IDS = 1 ]'");
    let has_failed_once = |cluster: &Cluster| cluster.show("2")["attempts"][0]["state"] == "failed";
    wait_until("the first attempt has failed", || has_failed_once(&cluster));
    cluster.controller.restart();
    cluster.await_node("a", "ready");
    cluster.ok("ctl submit --wait -- true; touch go; ctl wait 2");

    cluster.submit("gpu_ids: [1]\nserver: {run: sleep 600}");
    cluster.ok("ctl submit --wait --retries 1 --run '[ $BERTH_ATTEMPT = 2 ]'");
}

#[test]
fn an_account_that_cant_be_found_is_tried_again_after_a_pause() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok("BERTH_TOKEN=$(ctl users add eve --unix berth-nobody) ctl submit --retries 1 -- true");
    cluster.fails(1, "ctl wait 1");
    let attempts = cluster.show("1")["attempts"].clone();
    assert_eq!(column(attempts.as_array().unwrap(), "/state"), "failed failed");
    let seconds = |time: &Value| cluster.ok(&format!("date -d {time} +%s")).parse::<u64>().unwrap();
    assert!(seconds(&attempts[1]["started_at"]) >= seconds(&attempts[0]["finished_at"]) + 4);
}

#[test]
fn simulated_gpus_hide_every_real_one() {
    let cluster = Cluster::simulated(2);
    let show = r#"echo "${CUDA_VISIBLE_DEVICES-unset}/${HIP_VISIBLE_DEVICES-unset}/$BERTH_GPU_IDS""#;
    assert_eq!(cluster.ok(&format!("CUDA_VISIBLE_DEVICES=3 ctl submit --follow --gpus 2 --run '{show}'")), "//0 1");
}

#[test]
fn an_agent_keeps_to_the_gpus_that_it_was_given() {
    let nvml = FakeNvml::new(4);
    let mut cluster = Cluster::new(None);
    for (name, mask) in [("a", "2,3".to_owned()), ("b", nvml.get(1, "uuid"))] {
        cluster.export("CUDA_VISIBLE_DEVICES", mask);
        cluster.add_nvml_agent(name, &nvml);
    }
    assert_has(cluster.agents[0].log(), "CUDA_VISIBLE_DEVICES=2,3");
    let granted = |flags: &str| cluster.ok(&format!("ctl submit --follow {flags} -- printenv CUDA_VISIBLE_DEVICES"));
    assert_eq!([granted("--node a --gpus 2"), granted("--node b")], ["2,3", "1"]);
    cluster.fails(2, "ctl submit --gpus 3 -- true");
}

#[test]
fn the_machines_own_cluster_follows_the_submitters_mask() {
    let (nvml, mut shell) = (FakeNvml::new(4), Shell::default());
    shell.export("BERTH_NVML_LIB", nvml.library());
    let submit = |mask: &str| {
        format!("CUDA_VISIBLE_DEVICES={mask} ctl submit --follow --gpus 2 -- printenv CUDA_VISIBLE_DEVICES")
    };
    let first = shell.run(&submit("2,3"));
    assert_has(first.stderr, "with only the GPUs in CUDA_VISIBLE_DEVICES=2,3");
    assert_eq!([first.stdout.trim(), &shell.ok(&submit("0,1"))], ["2,3", "0,1"]);
    shell.ok(&format!("CUDA_VISIBLE_DEVICES=0,1 ctl submit --run '{AWAIT_GO}'"));
    assert_has(shell.fails(2, &submit("2,3")), "was started with CUDA_VISIBLE_DEVICES=0,1");
}

#[test]
fn two_slurm_allocations_on_one_node_get_a_cluster_each() {
    let (nvml, mut shell) = (FakeNvml::new(4), Shell::default());
    shell.export("BERTH_NVML_LIB", nvml.library());
    let script = format!(
        r#"unset BERTH_HOME
        inside() {{ SLURM_JOB_ID=$1 CUDA_VISIBLE_DEVICES=$2 ctl "${{@:3}}"; }}
        trap 'inside 71 0,1 down --cancel; inside 72 2,3 down --cancel' EXIT
        inside 71 0,1 submit --gpus 2 --run '{AWAIT_GO}'
        inside 72 2,3 submit --gpus 2 --follow --run 'echo $BERTH_JOB_ID $CUDA_VISIBLE_DEVICES'"#
    );
    assert_eq!(shell.ok(&script), "1\n1 2,3");
}
