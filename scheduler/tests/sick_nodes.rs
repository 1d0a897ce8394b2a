//! Nodes and GPUs that are drained, cut off, or fail whatever they are given.

mod sim;

use berth_model::*;
use berth_scheduler::*;
use sim::Sim;

/// Points fail at once where `fails` says so, and all others succeed in turn. Gives how many failed.
fn run_to_the_end(sim: &mut Sim, failure: Outcome, fails: impl Fn(PointId, &Placement) -> bool) -> usize {
    while !sim.running.is_empty() {
        match sim.running.iter().position(|(point, at)| fails(*point, at)) {
            Some(position) => sim.end_at(position, failure, false),
            None => sim.end_at(0, Outcome::Succeeded, false),
        }
    }
    assert_eq!(sim.ended.len(), sim.plans.len());
    sim.points.values().filter(|(status, _)| status.state == State::Failed).count()
}

#[test]
fn a_bad_gpu_eats_a_few_points_and_no_more() {
    for extra in ["", "max_parallel: 1", "max_parallel: 2"] {
        let mut sim = Sim::with_nodes(&[("a", 4)]);
        sim.submit(&format!("repeat: 60\n{extra}"));
        assert_eq!(run_to_the_end(&mut sim, Outcome::Failed, |_, at| at.sites[0].gpus == [0]), 4, "{extra}");
    }
}

#[test]
fn a_bad_node_is_passed_over_as_a_whole_and_the_reason_says_so() {
    let mut sim = Sim::with_nodes(&[("bad", 8), ("good", 1)]);
    let job = sim.submit("repeat: 100");
    while let Some(position) = sim.running.iter().position(|(_, at)| &*at.sites[0].node == "bad") {
        sim.end_at(position, Outcome::Failed, false);
    }
    assert_eq!(sim.started.len(), 1 + 8 + 4);
    sim.restart();
    assert!(sim.why(job).contains("node bad is passed over, since its points fail at once there"));
    sim.submit("");
    assert!(sim.show().contains("2.1@bad"), "other jobs judge for themselves");
}

#[test]
fn points_that_fail_by_themselves_cost_no_gpu_and_all_get_their_turn() {
    let mut sim = Sim::with_nodes(&[("a", 4)]);
    sim.submit("repeat: 100");
    while let Some(position) = sim.running.iter().position(|(id, _)| id.point <= 30) {
        sim.end_at(position, Outcome::Failed, false);
    }
    (0..8).for_each(|_| sim.end_at(0, Outcome::Succeeded, false));
    assert_eq!(sim.running.len(), 4);
    assert_eq!(run_to_the_end(&mut sim, Outcome::Failed, |_, _| true), 92);
}

#[test]
fn a_server_that_fails_on_one_node_is_tried_on_another_before_its_points_are_given_up() {
    let failure = Outcome::ServerExitedEarly;
    let sweep = "repeat: 20\nserver: {run: s, per: []}";
    let mut sim = Sim::with_nodes(&[("a", 2), ("b", 4)]);
    sim.submit(sweep);
    assert_eq!(run_to_the_end(&mut sim, failure, |_, at| &*at.sites[0].node == "a"), 1);
    let mut sim = Sim::with_nodes(&[("a", 2), ("b", 4)]);
    sim.submit(sweep);
    assert_eq!((run_to_the_end(&mut sim, failure, |_, _| true), sim.started.len()), (20, 2));
}

#[test]
fn a_shared_server_moves_off_a_gpu_that_is_drained_or_unhealthy() {
    for condition in [Condition::Drained, Condition::Unhealthy("Xid 79".into())] {
        let mut sim = Sim::with_nodes(&[("a", 2)]);
        sim.submit("repeat: 3\nserver: {run: s, per: []}");
        sim.set_condition("a", &[0], condition);
        sim.finish("1.1");
        assert_eq!(sim.show(), "1.2@a[1]");
    }
}

#[test]
fn a_warm_up_on_a_node_that_is_cut_off_holds_nothing_back() {
    let mut sim = Sim::with_nodes(&[("a", 1), ("b", 1)]);
    sim.submit("sweep: {n: [1]}\nwarmup: {with: {n: 1}}");
    sim.step(Input::Unreachable("a".into()));
    assert_eq!(sim.show(), "1.0@a[0] 1.0@b[0]");
}

#[test]
fn a_retry_waits_for_another_gpu_while_later_points_use_the_one_it_failed_on() {
    let mut sim = Sim::with_nodes(&[("a", 2)]);
    let job = sim.submit("repeat: 3\nretries: 1");
    sim.end("1.1", Outcome::Failed);
    assert_eq!(sim.show(), "1.2@a[1] 1.3@a[0]");
    sim.finish("1.3");
    assert_eq!(sim.why(job), "its retry waits for other GPUs than those it failed on");
    sim.finish("1.2");
    assert_eq!(sim.show(), "1.1@a[1]");
}

#[test]
fn a_retry_does_not_wait_for_a_strangers_or_a_services_gpu() {
    let mut sim = Sim::with_nodes(&[("a", 3)]);
    sim.set_condition("a", &[2], Condition::Busy("pid 1".into()));
    sim.submit("name: service\nserver: {run: s}");
    sim.submit("retries: 1");
    sim.end("2.1", Outcome::Failed);
    assert_eq!(sim.show(), "1.1@a[0] 2.1@a[1]");
}

#[test]
fn a_refused_start_uses_retries_with_a_growing_pause() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    let job = sim.submit("retries: 2");
    for due_s in [5, 15] {
        sim.end("1.1", Outcome::Refused);
        assert!(sim.running.is_empty() && sim.why(job).contains("is tried again in"));
        sim.now = sim.scheduler.next_deadline().unwrap();
        assert_eq!(sim.now.as_secs(), due_s);
        sim.decide();
    }
    sim.end("1.1", Outcome::Refused);
    assert_eq!(sim.ended[&job], State::Failed);
}
