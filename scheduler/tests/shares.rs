//! `gpu_share`, on cards of which 22 GiB can be shared.

mod sim;

use berth_model::*;
use berth_scheduler::*;
use sim::{Sim, owner};
use std::time::Duration;

#[test]
fn shares_go_to_the_tightest_gap_on_any_node_and_leave_whole_gpus_free() {
    let mut sim = Sim::with_nodes(&[("a", 1), ("b", 2)]);
    for size in [12, 16, 5, 10] {
        sim.submit(&format!("gpu_share: {size}GiB"));
    }
    sim.submit("gpus: 1");
    assert_eq!(sim.show(), "1.1@a[0] 2.1@b[0] 3.1@b[0] 4.1@a[0] 5.1@b[1]");
    let waiting = sim.submit("gpu_share: 2GiB");
    assert!(sim.why(waiting).contains("needs 2 GiB of a GPU") && sim.why(waiting).contains("at most 1 GiB to share"));
    sim.restart();
    sim.finish("3.1");
    assert!(sim.show().ends_with("6.1@b[0]"));
}

#[test]
fn a_stream_of_shares_does_not_starve_a_job_that_needs_the_whole_gpu() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    sim.submit("gpu_share: 4GiB");
    sim.submit("gpus: 1");
    sim.submit("gpu_share: 4GiB\nrepeat: 9");
    assert_eq!(sim.show(), "1.1@a[0]");
    sim.finish("1.1");
    assert_eq!(sim.show(), "2.1@a[0]");
}

#[test]
fn a_share_preempts_only_the_youngest_that_it_must_and_a_whole_job_all() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    sim.submit("gpu_share: 5GiB\nrepeat: 4\npreemptible: true");
    sim.submit("gpu_share: 10GiB\npriority: 1\npreemptible: true");
    assert_eq!(sim.stopping, [AllocationId(3), AllocationId(2)]);
    sim.end("1.4", Outcome::Cancelled);
    sim.end("1.3", Outcome::Cancelled);
    assert_eq!(sim.show(), "1.1@a[0] 1.2@a[0] 2.1@a[0]");
    sim.submit("priority: 2");
    assert_eq!(sim.stopping.len(), 3);
}

#[test]
fn caps_and_fair_share_count_a_share_as_its_fraction() {
    let mut sim = Sim::with_nodes(&[("a", 3)]);
    sim.step(Input::Cap(owner("ann"), Some(1)));
    let shares = sim.submit_as("ann", "gpu_share: 5757MiB\nrepeat: 5");
    assert_eq!(sim.running.len(), 4);
    assert_eq!(sim.why(shares), "needs 0.25 GPUs, but ann has 1 of the 1 allowed");

    let mut sim = Sim::with_nodes(&[("a", 2)]);
    sim.submit_as("ann", "gpu_share: 5GiB\nrepeat: 3");
    sim.submit_as("bob", "gpus: 1");
    sim.now += Duration::from_secs(100);
    sim.submit_as("bob", "gpus: 1");
    sim.submit_as("ann", "gpus: 1");
    sim.finish("2.1");
    assert!(sim.show().ends_with("4.1@a[1]"), "three shares have cost less than one GPU");
}

#[test]
fn a_busy_gpu_takes_shares_only_if_its_agent_says_what_the_stranger_has() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    sim.set_condition("a", &[0], Condition::Busy("pid 1".into()));
    sim.submit("gpu_share: 5GiB\nrepeat: 4");
    assert_eq!(sim.show(), "");
    sim.step(Input::Taken("a".into(), vec![Some(10 << 10)]));
    assert_eq!(sim.running.len(), 2);
    assert!(sim.refusal("gpu_share: 23GiB").unwrap().message.contains("can share out at most 22528 MiB of one"));
}
