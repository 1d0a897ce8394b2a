//! Jobs of several nodes, and of several servers.

mod sim;

use berth_model::*;
use berth_scheduler::*;
use sim::{Sim, node};

const SERVERS: &str = "servers: {prefill: {run: s, gpus: 1, copies: 2}, decode: {run: s, gpus: 4}, proxy: {run: s}}";

fn join_in_rack(sim: &mut Sim, name: &str, model: &str, rack: &str) {
    let labels = [("rack".to_owned(), rack.to_owned())].into();
    sim.join(name, Inventory { labels, ..node(&[model; 2], |_, _| Link::Numa) });
}

#[test]
fn a_wide_job_takes_all_its_nodes_or_none_and_small_jobs_cannot_starve_it() {
    let mut sim = Sim::with_nodes(&[("a", 2), ("b", 2)]);
    sim.submit("gpus: 2\ntimeout: 1h");
    let wide = sim.submit("nodes: 2\ngpus: 2");
    let long = sim.submit("gpus: 1");
    sim.submit("gpus: 1\ntimeout: 10m");
    assert_eq!(sim.show(), "1.1@a[0, 1] 4.1@b[0]");
    assert!(sim.why(wide).contains("2 nodes"), "{}", sim.why(wide));
    assert!(sim.why(long).contains("job 2"), "{}", sim.why(long));
    sim.finish("4.1");
    sim.finish("1.1");
    assert_eq!(sim.show(), "2.1@a[0, 1]@b[0, 1]");
}

#[test]
fn it_reserves_the_nodes_that_are_sure_to_be_free_first_and_not_the_emptiest() {
    let mut sim = Sim::with_nodes(&[("a", 2), ("b", 2), ("c", 2)]);
    sim.submit("node: a\ntimeout: 100h");
    sim.submit("node: b\ngpus: 2\ntimeout: 1h");
    sim.submit("nodes: 2\ngpus: 2");
    sim.submit("gpus: 2\ntimeout: 50h");
    sim.submit("timeout: 200h");
    assert_eq!(sim.show(), "1.1@a[0] 2.1@b[0, 1] 5.1@a[1]");
}

#[test]
fn after_twelve_hours_it_passes_its_users_older_jobs_and_users_who_have_had_over_half_as_much() {
    for (hours, used_by_bob, first) in
        [(11, 2000.0, 2), (12, 2000.0, 4), (11, 600.0, 3), (12, 600.0, 4), (999, 400.0, 3)]
    {
        let mut sim = Sim::with_nodes(&[("a", 1), ("b", 1)]);
        sim.submit("nodes: 2");
        for (user, job) in [("ann", ""), ("bob", ""), ("ann", "nodes: 2")] {
            sim.submit_as(user, job);
        }
        sim.now += std::time::Duration::from_secs(hours * 3600);
        sim.step(Input::Used(sim::owner("ann"), 1000.0));
        sim.step(Input::Used(sim::owner("bob"), used_by_bob));
        sim.finish("1.1");
        assert_eq!(sim.started[1].0.job, JobId(first), "after {hours} h, with {used_by_bob}");
    }
}

#[test]
fn its_nodes_have_one_model_and_share_a_rack_where_they_can() {
    let mut sim = Sim::default();
    for (name, model, rack) in [("a", "A10", "1"), ("b", "H100", "1"), ("c", "A10", "2"), ("d", "A10", "2")] {
        join_in_rack(&mut sim, name, model, rack);
    }
    sim.submit("nodes: $n\ngpus: 2\nsweep: {n: [2, 3]}");
    assert_eq!(sim.show(), "1.1@c[0, 1]@d[0, 1]");
    sim.finish("1.1");
    assert_eq!(sim.show(), "1.2@c[0, 1]@d[0, 1]@a[0, 1]");
    assert!(sim.refusal("nodes: 4\ngpus: 2").is_some());
}

#[test]
fn it_preempts_on_all_its_nodes_or_on_none() {
    let mut sim = Sim::with_nodes(&[("a", 2), ("b", 2)]);
    sim.submit("gpus: 2\npreemptible: true");
    sim.submit("gpus: 2");
    sim.submit("nodes: 2\ngpus: 2\npriority: 5");
    assert_eq!(sim.stopping, []);
    sim.finish("2.1");
    assert_eq!(sim.stopping.len(), 1);
    sim.end("1.1", Outcome::Cancelled);
    assert!(sim.show().starts_with("3.1@"), "{}", sim.show());
}

#[test]
fn servers_lie_on_one_node_unless_they_are_spread() {
    let mut sim = Sim::with_nodes(&[("a", 4), ("b", 4)]);
    assert!(sim.refusal(SERVERS).is_some());
    sim.submit(&format!("{SERVERS}\nspread: true"));
    assert_eq!(sim.show(), "1.1@b[]@a[0]@a[1]@b[0, 1, 2, 3]");
    sim.join("c", node(&["A10"; 8], |_, _| Link::Numa));
    sim.submit(SERVERS);
    assert!(sim.show().ends_with("2.1@c[]@c[4]@c[5]@c[0, 1, 2, 3]"), "{}", sim.show());
}

#[test]
fn a_member_that_has_ended_frees_its_gpus_and_a_cancel_stops_the_rest() {
    let mut sim = Sim::with_nodes(&[("a", 1), ("b", 1), ("c", 1)]);
    let wide = sim.submit("nodes: 3\ngpus: 1");
    sim.submit("gpus: 1");
    let first = sim.running[0].1.allocation;
    sim.step(Input::Released(first.of_member(1)));
    assert!(sim.show().ends_with("2.1@b[0]"), "{}", sim.show());
    sim.step(Input::Cancel(wide, None));
    assert_eq!(sim.stopping, [first, first.of_member(2)]);
}
