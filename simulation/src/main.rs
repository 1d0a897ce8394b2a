//! `berth-simulation FIRST [COUNT]` plays those seeds, and stops at the first that fails. One alone prints its story.

mod clients;
mod controller;
mod network;
mod node;
mod objects;
mod promises;
mod store;
mod task;
mod worker;
mod world;

use std::collections::BTreeMap;
use std::process::ExitCode;

/// How often each kind of thing happened.
type Tally = BTreeMap<&'static str, u64>;

fn play(seeds: std::ops::Range<u64>) -> Result<Tally, String> {
    let keys = world::fixed_keys();
    let mut total = Tally::new();
    for seed in seeds.clone() {
        let run =
            std::panic::AssertUnwindSafe(|| world::World::new(seed, keys.clone(), seeds.end - seeds.start == 1).run());
        let replay = |_| format!("seed {seed} failed; `cargo run -p berth-simulation -- {seed}` tells its story");
        for (what, count) in std::panic::catch_unwind(run).map_err(replay)?.tally {
            *total.entry(what).or_default() += count;
        }
    }
    Ok(total)
}

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let result = match numbers.as_deref() {
        Ok(&[first]) => play(first..first + 1),
        Ok(&[first, count]) => play(first..first + count),
        _ => Err("usage: berth-simulation FIRST_SEED [COUNT]".to_owned()),
    };
    match result {
        Ok(tally) => {
            for (what, count) in tally {
                println!("{count:>10}  {what}");
            }
        }
        Err(message) => {
            eprintln!("{message}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

#[test]
fn the_promises_hold_through_every_kind_of_fault() {
    let tally = play(0..500).unwrap();
    for what in [
        "reboots",
        "elections",
        "repeated submits",
        "tasks stopped by their lease",
        "declines",
        "nodes removed",
        "commits that landed late",
        "commits that failed in part",
        "moves out of the store",
        "servers that died",
        "servers that didn't start",
        "resets",
        "shares placed beside others",
        "timeouts",
        "timeouts changed",
        "runs adopted",
        "drafts reported",
        "jobs of the user",
        "jobs removed",
        "searches",
        "tasks of groups",
        "supports adopted",
        "failures of the object store",
    ] {
        assert!(tally.get(what) >= Some(&20), "too few {what}: {tally:?}");
    }
}

#[test]
fn a_seed_always_tells_the_same_story() {
    let keys = world::fixed_keys();
    for seed in 1000..1100 {
        let play = || world::World::new(seed, keys.clone(), false).run();
        assert_eq!(play(), play(), "seed {seed}");
    }
}
