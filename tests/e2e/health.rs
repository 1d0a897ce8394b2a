//! GPUs that are sick, and jobs that won't let go of theirs.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, has, has_program, wait_until};

#[test]
fn a_hardware_xid_or_ecc_error_takes_one_gpu_out_until_an_admin_clears_it() {
    let nvml = FakeNvml::new(4);
    let mut cluster = Cluster::on_nvml(&nvml);
    cluster.submit(&format!("gpu_ids: [0]\nrun: echo > started; {AWAIT_GO}"));
    cluster.await_line("started");
    for application_xid in [13, 31, 43] {
        nvml.set(2, "xid", application_xid);
        wait_until("the Xid is delivered", || nvml.get(2, "xid").is_empty());
    }
    nvml.set(0, "xid", 79);
    nvml.set(1, "ecc_errors", 2);
    nvml.set(3, "ecc_errors", 1);
    cluster.await_gpus("unhealthy unhealthy free unhealthy");
    assert_has(cluster.gpu_reason(1), "2 uncorrectable ECC errors");
    cluster.await_reason("1", "on node a, GPU 0 is unhealthy: Xid 79");
    cluster.write("go", "");
    assert_has(&cluster.results("1")[0]["warnings"], "Xid 79");

    cluster.agents[0].restart();
    assert_eq!(cluster.ok("ctl submit --follow --run 'echo $BERTH_GPU_IDS'; ctl submit --gpus 4 -- true"), "2\n3");
    cluster.await_reason("3", "has 1 free, 3 unhealthy");
    // A reset of the GPU starts its count again.
    nvml.set(3, "ecc_errors", 0);
    cluster.ok("ctl undrain a --gpu 0; ctl undrain a --gpu 1; ctl wait 3");
    nvml.set(1, "ecc_errors", 3);
    cluster.await_gpus("free unhealthy free free");
}

#[test]
fn an_agent_that_starts_beside_a_hanging_a_lost_and_a_mig_gpu_offers_the_rest() {
    let nvml = FakeNvml::new(4);
    nvml.set(0, "hang", 1);
    nvml.set(1, "error", 15);
    nvml.set(2, "mig", 1);
    let cluster = Cluster::on_nvml(&nvml);
    assert_eq!(cluster.gpu_states(), "unhealthy unhealthy unhealthy free");
    for (gpu, reason) in ["gave no answer", "is lost", "MIG mode"].into_iter().enumerate() {
        assert_has(cluster.gpu_reason(gpu), reason);
    }
    assert_eq!(cluster.ok("ctl submit --follow --run 'echo $BERTH_GPU_IDS'"), "3");
    nvml.set(0, "hang", 0);
    nvml.set(2, "mig", 0);
    cluster.await_gpus("free unhealthy free free");
}

#[test]
fn a_gpu_on_which_points_fail_at_once_does_not_eat_the_sweep() {
    let cluster = Cluster::simulated(3);
    cluster.submit(&format!("repeat: 30\nrun: '[ $BERTH_GPU_IDS != 1 ] || exit 1; {AWAIT_GO}'"));
    cluster.await_reason("1", "1 passed over, since its points fail at once there");
    assert_eq!(cluster.show("1")["points"]["failed"], 3);
    assert_has(cluster.fails(1, "touch go; ctl wait 1"), "points failed at once on GPU 1 of node a");
    assert!(cluster.show("1")["points"]["failed"].as_u64() < Some(6));
    cluster.ok("ctl retry 1; ctl wait 1");
}

/// A process whose tracer never lets it finish outlasts SIGKILL, as one does that is stuck in a driver.
const TRACER: &str = "import ctypes, sys, time
SEIZE, STOP_AT_EXIT = 0x4206, 0x40
assert ctypes.CDLL(None).ptrace(SEIZE, int(sys.argv[1]), None, ctypes.c_void_p(STOP_AT_EXIT)) == 0
print(flush=True)
time.sleep(600)";

#[test]
fn a_job_whose_processes_cannot_be_killed_keeps_its_gpu_and_says_so() {
    if !has("root", rustix::process::geteuid().is_root()) || !has_program("python3") {
        return;
    }
    let cluster = Cluster::simulated(1);
    cluster.submit("stop_grace: 0\nrun: echo $$ > pid; exec sleep 600");
    cluster.write("tracer.py", TRACER);
    let tracer = cluster.spawn("traced", &format!("python3 tracer.py {}", cluster.await_line("pid")));
    assert_eq!(cluster.await_line("traced"), "");
    cluster.ok("ctl cancel 1; ctl submit -- true");
    cluster.await_reason("1", "processes of job 1 can't be killed");
    assert_eq!((cluster.gpu_states(), cluster.show("2")["state"].clone()), ("unhealthy".into(), "pending".into()));
    drop(tracer);
    cluster.ok("ctl wait 2");
    assert_eq!(column(&cluster.results("1"), "/state"), "cancelled");
}

#[test]
fn memory_that_a_job_leaves_behind_keeps_its_gpu_out_of_use() {
    let nvml = FakeNvml::new(1);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.ok("ctl submit --wait --run 'echo 70000 > $NVML/0/used_mib'; ctl submit -- true");
    cluster.await_reason("2", "68 GiB, in use since job 1 ran here");
    cluster.ok("echo 4 > $NVML/0/used_mib; ctl wait 2");
}
