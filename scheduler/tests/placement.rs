//! Where jobs go, and what is said when they can't.

mod sim;

use berth_model::*;
use sim::{Sim, node};

#[test]
fn a_small_job_leaves_the_big_node_for_a_wide_one() {
    let mut sim = Sim::with_nodes(&[("big", 4), ("small", 2)]);
    sim.submit("gpus: 1");
    sim.submit("gpus: 4");
    assert_eq!(sim.show(), "1.1@small[0] 2.1@big[0, 1, 2, 3]");
}

#[test]
fn the_best_links_come_first_and_single_jobs_keep_pairs_whole() {
    let mut sim = Sim::with_nodes(&[("pcie", 2)]);
    sim.join("nv", node(&["A10"; 6], |a, b| if a % 3 == b % 3 { Link::Fast } else { Link::System }));
    sim.submit("gpus: 2");
    sim.submit("node: nv");
    sim.submit("node: nv");
    assert_eq!(sim.show(), "1.1@nv[0, 3] 2.1@nv[1] 3.1@nv[4]");
    sim.set_condition("nv", &[2], Condition::Busy("pid 7".into()));
    let insists = sim.submit("gpus: 2\ninterconnect: fast");
    assert_eq!(
        sim.why(insists),
        "needs 2 GPUs (fast links); node nv has 1 free, 4 held by 3 Berth jobs, 1 in use outside Berth (pid 7)"
    );
}

#[test]
fn a_stream_of_small_jobs_cannot_starve_a_wide_one() {
    let mut sim = Sim::with_nodes(&[("a", 2)]);
    sim.submit("gpus: 1");
    sim.submit("gpus: 2");
    let small = sim.submit("gpus: 1");
    assert_eq!(sim.why(small), "needs 1 GPU; node a has 0 free, 1 kept for job 2, 1 held by 1 Berth job");
    sim.finish("1.1");
    assert_eq!(sim.show(), "2.1@a[0, 1]");
}

#[test]
fn nothing_is_reserved_behind_a_stranger() {
    let mut sim = Sim::with_nodes(&[("a", 4)]);
    sim.set_condition("a", &[0, 1, 2], Condition::Busy("pid 4121, 71 GiB".into()));
    let wide = sim.submit("gpus: 2");
    assert_eq!(sim.why(wide), "needs 2 GPUs; node a has 1 free, 3 in use outside Berth (pid 4121, 71 GiB)");
    sim.submit("gpus: 1");
    assert_eq!(sim.show(), "2.1@a[3]");
}

#[test]
fn priority_goes_before_age() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    for job in ["gpus: 1", "gpus: 1", "priority: 5"] {
        sim.submit(job);
    }
    sim.finish("1.1");
    assert_eq!(sim.show(), "3.1@a[0]");
}

#[test]
fn an_exclusive_job_drains_its_node_and_keeps_it() {
    let mut sim = Sim::with_nodes(&[("a", 4)]);
    for job in ["gpus: 0", "exclusive: true", "gpus: 0"] {
        sim.submit(job);
    }
    sim.finish("1.1");
    assert_eq!(sim.show(), "2.1@a[0]");
}

#[test]
fn a_sweep_keeps_to_a_model_that_can_run_all_its_points() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    sim.join("h", node(&["H100"; 2], |_, _| Link::Fast));
    sim.submit("gpus: $n\nsweep: {n: [1, 1, 1, 2]}");
    assert_eq!(sim.show(), "1.1@h[0] 1.2@h[1]");
    sim.submit("mix_gpu_models: true\nrepeat: 2");
    assert_eq!(sim.show(), "1.1@h[0] 1.2@h[1] 2.1@a[0]");
}

#[test]
fn a_pinned_sweep_stays_on_its_gpus() {
    let mut sim = Sim::with_nodes(&[("a", 1), ("b", 4)]);
    sim.submit("pin: true\ngpus: $n\nsweep: {n: [1, 2, 1]}");
    for expected in ["1.1@b[0]", "1.2@b[0, 1]", "1.3@b[0]"] {
        assert_eq!(sim.show(), expected);
        sim.finish(&expected[..3]);
    }
}

#[test]
fn a_retry_goes_to_other_gpus_and_a_refusal_to_another_node() {
    let mut sim = Sim::with_nodes(&[("a", 2), ("b", 3)]);
    let job = sim.submit("retries: 1\npower_limit: 150");
    sim.end("1.1", Outcome::Failed);
    assert_eq!(sim.show(), "1.1@a[1]");
    sim.end("1.1", Outcome::Refused);
    assert_eq!(sim.show(), "1.1@b[0]");
    sim.end("1.1", Outcome::Refused);
    assert_eq!(sim.ended[&job], State::Failed);
}

#[test]
fn what_no_node_could_run_is_refused() {
    let sim = Sim::with_nodes(&[("a", 2), ("b", 4)]);
    let refusal = |yaml| sim.refusal(yaml).map(|refusal| format!("{}: {}", refusal.field.unwrap(), refusal.message));
    assert_eq!(refusal("gpus: 4\ngpu_memory: 24GiB\ngpu_model: a10"), None);
    let jobs = [
        "gpus: $tp\nsweep: {tp: [4, 8]}",
        "power_limit: 50",
        "node: c",
        "gpu_memory: 32GiB",
        "gpus: 2\ninterconnect: fast",
    ];
    insta::assert_snapshot!(jobs.map(|job| refusal(job).unwrap()).join("\n"));
}
