//! The order of points, and what their results do to the rest.

mod sim;

use berth_model::*;
use berth_scheduler::*;
use sim::Sim;
use std::time::Duration;

#[test]
fn one_at_a_time_means_strictly_in_order_and_stop_skips_the_rest() {
    let mut sim = Sim::with_nodes(&[("a", 2)]);
    sim.set_condition("a", &[0], Condition::Unknown("lost".into()));
    let job = sim.submit("gpus: $n\nsweep: {n: [2, 1]}\nmax_parallel: 1\non_failure: stop");
    let after = sim.submit("after: 1");
    sim.submit("after_any: 1");
    assert_eq!(sim.show(), "");
    sim.set_condition("a", &[0], Condition::Free);
    sim.end("1.1", Outcome::Failed);
    assert_eq!((sim.ended[&job], sim.ended[&after]), (State::Failed, State::Skipped));
    assert_eq!(sim.show(), "3.1@a[0]");
}

#[test]
fn cutoff_ends_one_series_and_a_failure_that_it_catches_is_no_failure() {
    let mut sim = Sim::with_nodes(&[("a", 8)]);
    let job = sim.submit("sweep: {m: [a, b], n: [1, 2, 3]}\ncutoff: {axis: n, when: failed}");
    assert_eq!(sim.show(), "1.1@a[0] 1.4@a[1]");
    sim.cut("1.1", Outcome::Failed);
    sim.finish("1.4");
    sim.cut("1.5", Outcome::Succeeded);
    assert_eq!(sim.ended[&job], State::Succeeded);
    assert_eq!(sim.points[&PointId { job, point: 6 }].1, "cut off at 1.5: too slow");
    sim.retry(job, None);
    assert_eq!(sim.show(), "1.1@a[0]");
}

#[test]
fn a_stopped_sweep_has_not_succeeded_until_all_its_points_have() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    let job = sim.submit("repeat: 3\non_failure: stop");
    sim.end("1.1", Outcome::Failed);
    sim.retry(job, Some(1));
    sim.finish("1.1");
    assert_eq!(sim.ended[&job], State::Failed);
}

#[test]
fn a_retry_leaves_a_record_for_a_point_that_was_halted_and_then_cut_off() {
    let mut sim = Sim::with_nodes(&[("a", 3)]);
    let job = sim.submit("sweep: {m: [a, b, c], n: [1, 2]}\ncutoff: {axis: n, when: failed}\non_failure: stop");
    sim.end("1.3", Outcome::Failed);
    sim.cut("1.1", Outcome::Succeeded);
    sim.retry(job, None);
    assert_eq!(sim.points[&PointId { job, point: 2 }].0.state, State::Skipped);
}

#[test]
fn an_attempt_that_may_still_run_is_not_retried() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    let job = sim.submit("retries: 3");
    sim.end("1.1", Outcome::Forgotten);
    assert_eq!(sim.ended[&job], State::Lost);
}

#[test]
fn a_server_script_that_may_read_any_parameter_gets_a_try_with_each() {
    for failure in [Outcome::ServerExitedEarly, Outcome::ServerNeverReady] {
        let mut sim = Sim::with_nodes(&[("a", 1)]);
        sim.submit("server: {run: ./serve.sh}\nsweep: {tp: [1, 2, 4]}");
        sim.end("1.1", failure);
        sim.end("1.2", failure);
        assert_eq!(sim.show(), "1.3@a[0]");
    }
}

#[test]
fn each_node_is_warmed_up_once_before_its_first_point() {
    let mut sim = Sim::with_nodes(&[("a", 2), ("b", 2)]);
    sim.submit("gpus: $n\nsweep: {n: [1, 1, 1, 1]}\nwarmup: {with: {n: 2}}");
    assert_eq!(sim.show(), "1.0@a[0, 1] 1.0@b[0, 1]");
    sim.end("1.0", Outcome::TimedOut);
    assert_eq!(sim.show(), "1.0@b[0, 1] 1.1@a[0] 1.2@a[1]");
}

const SHARED: &str = "server: {run: s, per: [m]}\nsweep: {rate: [1, 2, 3], m: [x, y]}";

#[test]
fn a_server_gets_its_points_back_to_back() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    sim.submit(SHARED);
    for point in ["1.1", "1.3", "1.5", "1.2", "1.4", "1.6"] {
        sim.finish(point);
    }
    let servers: Vec<u64> = sim.started.iter().map(|(_, placement)| placement.allocation.0).collect();
    assert_eq!(servers, [0, 0, 0, 3, 3, 3]);
}

#[test]
fn a_server_yields_between_points_to_work_that_is_ahead() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    sim.submit(SHARED);
    sim.submit("priority: 1");
    sim.finish("1.1");
    assert_eq!(sim.show(), "2.1@a[0]");
}

#[test]
fn a_second_copy_starts_once_points_prove_slower_than_loading() {
    let mut sim = Sim::with_nodes(&[("a", 4)]);
    sim.submit("server: {run: s, per: []}\nsweep: {rate: [1, 2, 3]}");
    sim.now = Duration::from_secs(100);
    sim.step(Input::ServerReady(AllocationId(0)));
    assert_eq!(sim.show(), "1.1@a[0]");
    sim.now = sim.scheduler.next_deadline().unwrap();
    sim.decide();
    assert_eq!((sim.now.as_secs(), sim.show().as_str()), (200, "1.1@a[0] 1.2@a[1]"));
}

#[test]
fn a_server_that_never_gets_ready_fails_its_own_points_at_once() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    let job = sim.submit(SHARED);
    sim.end("1.1", Outcome::ServerNeverReady);
    let state = |point| sim.scheduler.point_state(PointId { job, point }).unwrap();
    assert_eq!([2, 3, 4, 5].map(state), [State::Running, State::Failed, State::Pending, State::Failed]);
}

/// Lets all succeed, and gives each start as its point, or `w3` for the warm-up of the server for point 3.
fn order_of_starts(sim: &mut Sim) -> String {
    while !sim.running.is_empty() {
        sim.end_at(0, Outcome::Succeeded, false);
    }
    let show = |(id, at): &(PointId, Placement)| at.warms_for.map_or(id.point.to_string(), |point| format!("w{point}"));
    sim.started.iter().map(show).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_shared_server_is_warmed_up_before_its_first_point() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    sim.submit(&format!("{SHARED}\nwarmup: {{with: {{rate: 9}}}}"));
    assert_eq!(order_of_starts(&mut sim), "w1 1 3 5 w2 2 4 6");
}

#[test]
fn a_point_fails_rather_than_run_on_a_server_that_its_warm_up_has_killed() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    let job = sim.submit("server: {run: s, per: []}\nrepeat: 2\nwarmup: {timeout: 1s}");
    sim.end("1.0", Outcome::Failed);
    assert_eq!(sim.points[&PointId { job, point: 1 }].1, "not run, since the warm-up of its server failed: why");
    for _ in 0..3 {
        sim.finish("1.0");
        sim.end("1.2", Outcome::Declined);
    }
    assert_eq!(sim.ended[&job], State::Failed);
}

#[test]
fn repeats_run_in_rounds_whatever_servers_and_widths_the_points_have() {
    for (gpus, fields) in
        [(2, "pin: true\nserver: {run: s, per: [m]}"), (1, "server: {run: s, per: [m]}"), (2, "gpus: $m")]
    {
        let mut sim = Sim::with_nodes(&[("a", gpus)]);
        sim.submit(&format!("sweep: {{m: [1, 2]}}\nrepeat: 3\n{fields}"));
        assert_eq!(order_of_starts(&mut sim), "1 2 3 4 5 6", "{fields}");
    }
}

#[test]
fn rounds_on_other_hardware_do_not_wait_for_each_other() {
    let mut sim = Sim::with_nodes(&[("a", 1), ("b", 1)]);
    sim.step(Input::Unreachable("a".into()));
    sim.submit("sweep: {host: [a, b]}\nnode: $host\nrepeat: 2");
    assert_eq!(order_of_starts(&mut sim), "2 4");
}

#[test]
fn a_sweep_in_which_nothing_succeeded_has_failed() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    let job = sim.submit("sweep: {n: [1, 2]}\ncutoff: {axis: n, when: failed}");
    let after = sim.submit("after: 1");
    sim.cut("1.1", Outcome::Failed);
    assert_eq!((sim.ended[&job], sim.ended[&after]), (State::Failed, State::Skipped));
}
