//! Random histories. `Sim` checks the invariants at every step; once the faults stop, every job must end.

mod sim;

use berth_model::*;
use berth_scheduler::*;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::RngSeed;
use sim::{Sim, node};
use std::time::Duration;

const SERVERS: &str = "spread: true\nservers: {x: {run: s, gpus: $n, per: [n]}, y: {run: s, gpus: 1, copies: 2, per: [n]}, z: {run: s, per: [n]}}";
const FIELDS: [&str; 21] = [
    "gpu_share: 7GiB",
    "preemptible: true",
    "timeout: 5s",
    "stop_grace: 0",
    "repeat: 2",
    "max_parallel: 1",
    "on_failure: stop",
    "retries: 1",
    "priority: 3",
    "exclusive: true",
    "cpus: 5",
    "pin: true",
    "interconnect: fast",
    "mix_gpu_models: true",
    "power_limit: 200",
    "warmup: {with: {n: 2}}",
    "server: {run: s, per: [n]}",
    "cutoff: {axis: r, when: failed}",
    "after: 1",
    "nodes: 2",
    SERVERS,
];

#[derive(Clone, Debug)]
enum Step {
    Submit(Vec<u32>, Vec<&'static str>),
    End(Index, Outcome, bool),
    Cancel(Index, Option<u32>),
    Retry(Index, Option<u32>),
    Stranger(usize, bool),
    Unreachable,
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    use Outcome::*;
    let outcomes = vec![
        Succeeded,
        Succeeded,
        Succeeded,
        Failed,
        TimedOut,
        Lost,
        NodeLost,
        Fenced,
        Declined,
        Refused,
        Contested,
        ServerNeverReady,
    ];
    let point = || prop::option::of(1..6u32);
    prop_oneof![
        3 => (prop::collection::vec(0..5u32, 1..4), subsequence(FIELDS.to_vec(), 0..8)).prop_map(|(n, f)| Step::Submit(n, f)),
        9 => (any::<Index>(), select(outcomes), prop::bool::weighted(0.2)).prop_map(|(i, o, cut)| Step::End(i, o, cut)),
        1 => (any::<Index>(), point()).prop_map(|(job, point)| Step::Cancel(job, point)),
        1 => (any::<Index>(), point()).prop_map(|(job, point)| Step::Retry(job, point)),
        2 => (0..4usize, any::<bool>()).prop_map(|(gpu, there)| Step::Stranger(gpu, there)),
        1 => Just(Step::Unreachable),
        1 => Just(Step::Restart),
    ]
}

fn play(steps: &[Step]) -> Sim {
    let mut sim = Sim::with_nodes(&[("a", 4)]);
    sim.join("b", node(&["A10", "H100", "H100", "A10"], |a, b| if a + b == 3 { Link::Fast } else { Link::System }));
    for step in steps {
        sim.now += Duration::from_secs(7);
        let job = |index: &Index, sim: &Sim| JobId(index.index(sim.plans.len()) as u64 + 1);
        match step {
            Step::Submit(gpus, fields) => {
                let is_share = fields.contains(&"gpu_share: 7GiB");
                let has = |part: &str| fields.iter().any(|field| field.starts_with(part));
                if (has("nodes") && has("spread"))
                    || ((has("nodes") || has("spread")) && (is_share || has("pin")))
                    || (has("spread") && has("server:"))
                {
                    continue;
                }
                let size = if is_share {
                    "gpus: 1"
                } else if has("spread") {
                    ""
                } else {
                    "gpus: $n"
                };
                let yaml = format!("{size}\nsweep: {{n: {gpus:?}, r: [1, 2]}}\n{}", fields.join("\n"));
                let needs_the_card = yaml.contains("power_limit") || (is_share && yaml.contains("exclusive"));
                let is_valid = !((gpus.contains(&0) || is_share) && needs_the_card);
                if is_valid && sim.refusal(&yaml).is_none() {
                    sim.submit_as(["", "ann"][gpus.len() % 2], &yaml);
                }
            }
            Step::End(index, outcome, cutoff) if !sim.running.is_empty() => {
                sim.end_at(index.index(sim.running.len()), *outcome, *cutoff);
            }
            Step::Cancel(index, point) if !sim.plans.is_empty() => sim.step(Input::Cancel(job(index, &sim), *point)),
            Step::Retry(index, point) if !sim.plans.is_empty() => sim.retry(job(index, &sim), *point),
            Step::Stranger(gpu, true) => sim.set_condition("a", &[*gpu], Condition::Busy("pid 1".into())),
            Step::Stranger(gpu, false) => sim.set_condition("a", &[*gpu], Condition::Free),
            Step::Unreachable => sim.step(Input::Unreachable("a".into())),
            Step::Restart => sim.restart(),
            _ => {}
        }
        for (id, plan) in &sim.plans {
            let waits = |point| sim.scheduler.point_state(PointId { job: *id, point }) == Some(State::Pending);
            assert_eq!(
                (1..=plan.total()).any(waits),
                sim.scheduler.why_waiting(*id, None, &mut Default::default()).is_some()
            );
        }
    }
    sim.set_condition("a", &[0, 1, 2, 3], Condition::Free);
    sim.release_stopped();
    loop {
        while !sim.running.is_empty() {
            sim.end_at(0, Outcome::Succeeded, false);
        }
        let Some(end_of_a_pause) = sim.scheduler.next_deadline() else { break };
        sim.now = end_of_a_pause;
        sim.decide();
    }
    sim
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_accepted_job_ends_and_the_same_history_gives_the_same_decisions(steps in prop::collection::vec(step(), 0..60)) {
        let sim = play(&steps);
        for id in sim.plans.keys() {
            prop_assert!(sim.ended.contains_key(id), "job {} is stuck: {}", id, sim.why(*id));
        }
        prop_assert_eq!(&sim.started, &play(&steps).started);
    }
}
