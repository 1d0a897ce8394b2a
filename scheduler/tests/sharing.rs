//! Between users and jobs: fair share, caps, backfill and preemption.

mod sim;

use berth_model::*;
use berth_scheduler::*;
use sim::{Sim, owner};
use std::time::Duration;

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_long_sweep_does_not_hold_up_another_users_job() {
    let mut sim = Sim::with_nodes(&[("a", 2)]);
    let sweep = sim.submit_as("ann", "repeat: 10000\npriority: 9");
    sim.now += HOUR;
    let job = sim.submit_as("bob", "");
    assert_eq!((sim.scheduler.queue_position(job), sim.scheduler.queue_position(sweep)), (Some(1), Some(2)));
    sim.finish("1.1");
    assert_eq!(sim.show(), "1.2@a[1] 2.1@a[0]");
}

#[test]
fn order_is_priority_then_decayed_use_then_age_and_a_users_priority_counts_only_among_their_own() {
    let mut sim = Sim::with_nodes(&[("a", 1)]);
    sim.step(Input::Used(owner("ann"), 1000.0));
    sim.now += HOUR * 24 * 14;
    sim.step(Input::Used(owner("bob"), 251.0));
    sim.step(Input::Used(owner(""), 1e9));
    for (owner, priority) in [("cat", 0), ("bob", 5), ("ann", 0), ("ann", 1), ("", 1), ("cat", -1), ("ann", 0)] {
        sim.submit_as(owner, &format!("priority: {priority}"));
    }
    (0..7).for_each(|_| sim.end_at(0, Outcome::Succeeded, false));
    assert_eq!(sim.started.iter().map(|(point, _)| point.job.0).collect::<Vec<_>>(), [1, 5, 4, 3, 7, 2, 6]);
}

#[test]
fn a_cap_holds_a_user_back_and_reserves_nothing() {
    let mut sim = Sim::with_nodes(&[("a", 4)]);
    sim.step(Input::Cap(owner("ann"), Some(3)));
    let capped = sim.submit_as("ann", "repeat: 3\ngpus: 2");
    assert_eq!(sim.why(capped), "needs 2 GPUs, but ann has 2 of the 3 allowed");
    sim.submit_as("bob", "gpus: 2");
    assert_eq!(sim.show(), "1.1@a[0, 1] 2.1@a[2, 3]");
}

#[test]
fn only_work_that_ends_in_time_fills_in_before_a_wide_job() {
    let mut sim = Sim::with_nodes(&[("a", 4)]);
    sim.submit("timeout: 2h");
    sim.submit("gpus: 4");
    sim.now += HOUR;
    let unbounded = sim.submit("");
    sim.submit("timeout: 61m");
    sim.submit("timeout: 50m\nserver: {run: s}");
    sim.submit("sweep: {t: [1h, 2h]}\ntimeout: $t");
    assert_eq!(sim.show(), "1.1@a[0] 6.1@a[1]");
    assert!(sim.why(unbounded).contains("2 kept for job 2"));
    sim.finish("6.1");
    sim.finish("1.1");
    assert_eq!(sim.show(), "2.1@a[0, 1, 2, 3]");
}

#[test]
fn no_more_is_preempted_than_is_needed_and_it_runs_again_without_a_retry() {
    let mut sim = Sim::with_nodes(&[("a", 4)]);
    sim.submit("");
    sim.submit("repeat: 3\npreemptible: true");
    let equal = sim.submit("");
    assert_eq!(sim.stopping, []);
    sim.step(Input::Cancel(equal, None));
    let urgent = sim.submit("gpus: 2\npriority: 1");
    assert_eq!((sim.stopping.len(), sim.why(urgent).as_str()), (2, "waits for job 2, which it has preempted, to stop"));
    sim.end("2.1", Outcome::Cancelled);
    assert_eq!(sim.show(), "1.1@a[0] 2.2@a[2] 2.3@a[3]", "the freed GPU is kept");
    sim.end("2.2", Outcome::Failed);
    assert_eq!(sim.show(), "1.1@a[0] 2.3@a[3] 4.1@a[1, 2]");
    sim.finish("4.1");
    assert_eq!(sim.show(), "1.1@a[0] 2.3@a[3] 2.1@a[1] 2.2@a[2]");
}

#[test]
fn preemptible_work_borrows_what_is_kept_for_a_job_that_outranks_it_and_can_still_be_cancelled() {
    let mut sim = Sim::with_nodes(&[("a", 2)]);
    sim.submit("");
    sim.submit("gpus: 2");
    let scavenger = sim.submit("preemptible: true\npriority: -1");
    assert_eq!((sim.show().as_str(), sim.stopping.len()), ("1.1@a[0] 3.1@a[1]", 0));
    sim.finish("1.1");
    sim.step(Input::Cancel(scavenger, Some(1)));
    sim.end("3.1", Outcome::Cancelled);
    assert_eq!((sim.show().as_str(), sim.ended[&scavenger]), ("2.1@a[0, 1]", State::Cancelled));
}

#[test]
fn a_borrower_neither_widens_nor_ends_the_reservation() {
    for borrower in ["timeout: 7d", "server: {run: s}\nname: service"] {
        let mut sim = Sim::with_nodes(&[("a", 3)]);
        sim.submit("timeout: 10m");
        sim.submit("gpus: 3");
        sim.submit(&format!("preemptible: true\npriority: -1\n{borrower}"));
        sim.submit("timeout: 6d");
        assert_eq!(sim.show(), "1.1@a[0] 3.1@a[1]", "{borrower}");
    }
}
