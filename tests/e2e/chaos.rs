//! A whole cluster of real processes, on hosts of their own, under kills, freezes and partitions.
//!
//! `BERTH_CHAOS_FAULTS` makes the run longer. `BERTH_CHAOS_SEED` repeats the choice of faults, though not their timing.

use berth_tests::{Daemon, Member, Network, Replicas, Shell, wait_until};
use fastrand::Rng;
use rustix::process::Signal;
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// Locks its point and its GPUs, so that it would notice a rival, and prints numbered lines.
const WITNESS: &str = r#"#!/bin/bash
point=$BERTH_JOB_ID.$BERTH_POINT
for name in $point-$BERTH_NODE_RANK $(printf "$BERTH_NODE-%s " $BERTH_GPU_IDS); do
  exec {lock}> locks/$name
  flock -n $lock || echo "$name is held twice, the second time by $point" >> violations
done
echo $point $BERTH_ATTEMPT $BERTH_NODE_RANK >> starts
# Half of them can be stopped only by SIGKILL.
((BERTH_POINT % 2)) && trap '' TERM
for line in $(seq $lines); do
  ((BERTH_NODE_RANK)) || echo $BERTH_ATTEMPT $line
  sleep 0.2
done
"#;
const LINES: [u64; 6] = [1, 60, 5, 35, 20, 10];
const SWEEPS_AT_ONCE: usize = 3;
const FINISH_WITHIN: Duration = Duration::from_secs(240);

/// Notes, when it is dropped, that the faults have stopped.
struct Calm<'a>(&'a OnceLock<Instant>);

impl Drop for Calm<'_> {
    fn drop(&mut self) {
        self.0.get_or_init(Instant::now);
    }
}

struct Sweep {
    id: String,
    is_leased: bool,
    nodes: usize,
}

/// Every third sweep is of groups.
fn nodes_of(sweep: usize) -> usize {
    if sweep % 3 == 1 { 2 } else { 1 }
}

/// Keeps a few sweeps going, each under `ctl submit --follow`, until told to stop. Gives those that were acknowledged.
fn keep_busy(shell: &Shell, calm_since: &OnceLock<Instant>) -> Vec<Sweep> {
    let (mut followers, mut sweeps) = (Vec::<(usize, Daemon)>::new(), Vec::new());
    let lines = LINES.map(|count| count.to_string()).join(",");
    for number in 0.. {
        while followers.len() >= if calm_since.get().is_some() { 1 } else { SWEEPS_AT_ONCE } {
            let is_stuck = calm_since.get().is_some_and(|since| since.elapsed() > FINISH_WITHIN);
            assert!(
                !is_stuck,
                "the work doesn't finish:\n{}",
                shell.run("ctl jobs; ctl nodes; tail followed/*.log").stdout
            );
            std::thread::sleep(Duration::from_millis(100));
            for (number, mut follower) in
                followers.extract_if(.., |(_, follower)| !berth_tests::is_running(follower.pid()))
            {
                let said = follower.log();
                // A submit that fails, for want of a quorum, promises nothing.
                let Some((_, rest)) = said.split_once("submitted job ") else { continue };
                let id = rest.split(',').next().unwrap().to_owned();
                match follower.wait() {
                    Some(0) => _ = shell.ok(&format!("mv followed/new{number} followed/{id}")),
                    status => _ = shell.ok(&format!("echo 'following job {id} ended with {status:?}:' >> violations; cat followed/{number}.log >> violations")),
                }
                sweeps.push(Sweep { id, is_leased: number % 2 == 1, nodes: nodes_of(number) });
            }
        }
        if calm_since.get().is_some() && followers.is_empty() {
            break;
        }
        let (lease, gpus) = (["never", "5s"][number % 2], 1 + number / 2 % 2);
        let nodes = nodes_of(number);
        let flags =
            format!("--name sweep{number} --sweep lines={lines} --nodes {nodes} --gpus {gpus} --requeue-after {lease}");
        let follower = shell.spawn(
            &format!("followed/{number}.log"),
            &format!("ctl submit --follow {flags} -- witness > followed/new{number}"),
        );
        followers.push((number, follower));
    }
    sweeps
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    Isolate,
    /// It still sends, but hears nothing.
    Deafen,
    CutFromSome,
}

fn rage(mut members: Vec<&mut Member>, leader: impl Fn() -> Option<usize>, random: &mut Rng, faults: usize) {
    use Fault::*;
    let (hosts, mut done): (Vec<_>, _) = (members.iter().map(|member| member.host.clone()).collect(), 0);
    while done < faults {
        let mut victims = BTreeMap::new();
        for _ in 0..random.usize(1..=3) {
            let victim =
                (random.u32(..3) == 0).then(&leader).flatten().unwrap_or_else(|| random.usize(..members.len()));
            victims.insert(victim, random.choice([Kill, Kill, Freeze, Freeze, Isolate, Deafen, CutFromSome]).unwrap());
        }
        let lasts = Duration::from_millis(random.u64(100..9000));
        for (victim, fault) in &victims {
            let member = &mut members[*victim];
            println!("{} fault {done}: {fault:?} {} for {lasts:?}", berth_host::unix_time_ms(), member.address);
            done += 1;
            match fault {
                Kill => member.daemon.kill(),
                Freeze => member.daemon.signal(Signal::STOP),
                Isolate => member.host.isolate(),
                Deafen => member.host.block(&[]),
                CutFromSome => member.host.block(&random.choose_multiple(hosts.iter().cloned(), 5)),
            }
        }
        std::thread::sleep(lasts);
        for (victim, fault) in victims {
            match fault {
                Kill => members[victim].daemon.restart(),
                Freeze => members[victim].daemon.signal(Signal::CONT),
                Isolate | Deafen | CutFromSome => members[victim].host.heal(),
            }
        }
        // The next fault may fall in the middle of the recovery.
        std::thread::sleep(Duration::from_millis(random.u64(..3000)));
    }
}

/// For each point and attempt, how many lines there are. They must count up from 1.
#[track_caller]
fn count_lines(what: &str, output: &str) -> BTreeMap<(String, usize), u64> {
    let mut counts = BTreeMap::new();
    for line in output.lines().filter(|line| !line.ends_with("Terminated")) {
        let line = line.replace(" rank 0]", "]");
        let [point, attempt, number] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{what} has `{line}`") };
        let count = counts.entry((point.trim_matches(['[', ']']).to_owned(), attempt.parse().unwrap())).or_insert(0);
        *count += 1;
        assert_eq!(number, count.to_string(), "{what} has a gap or a repeat at `{line}`");
    }
    counts
}

/// Gives how many attempts were moved.
fn check(shell: &Shell, Sweep { id, is_leased, nodes }: &Sweep, starts: &str) -> usize {
    let stored = count_lines(&format!("the log of {id}"), &shell.ok(&format!("ctl logs {id}")));
    let followed = count_lines(&format!("following {id}"), &shell.read(&format!("followed/{id}")));
    let mut moved = 0;
    for (point, lines) in (1..).map(|point| format!("{id}.{point}")).zip(LINES) {
        let shown = shell.show(&point);
        let attempts = shown["attempts"].as_array().unwrap().len();
        assert!(shown["state"] == "succeeded" && (*is_leased || attempts == 1), "{shown:#}");
        let last = (point.clone(), attempts);
        assert_eq!((stored.get(&last), followed.get(&last)), (Some(&lines), Some(&lines)), "the lines of {point}");
        for rank in 0..*nodes {
            let start = format!("{point} {attempts} {rank}");
            assert_eq!(starts.lines().filter(|line| *line == start).count(), 1, "the starts of {point}");
        }
        moved += attempts - 1;
    }
    moved
}

#[test]
fn no_job_is_lost_nothing_is_held_twice_and_no_line_is_lost_or_repeated() {
    let Some(mut cluster) = Network::new().and_then(|network| Replicas::start(Shell::default(), Some(network))) else {
        return;
    };
    let setting = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    let (faults, seed) =
        (setting("BERTH_CHAOS_FAULTS").unwrap_or(20), setting("BERTH_CHAOS_SEED").unwrap_or(fastrand::u64(..)));
    println!("BERTH_CHAOS_SEED={seed}");
    ["a", "b", "c", "d"].into_iter().for_each(|name| cluster.add_agent(name, &["--simulate-gpus", "2"]));
    cluster.write("bin/witness", WITNESS);
    cluster.ok("mkdir locks followed");

    let (mut controllers, mut agents, mut etcd) =
        (cluster.controllers.split_off(0), cluster.agents.split_off(0), cluster.etcd.split_off(0));
    let addresses: Vec<String> = controllers.iter().map(|controller| controller.address.clone()).collect();
    let leader = || {
        cluster.candidate_addresses().first().and_then(|leader| addresses.iter().position(|address| address == leader))
    };
    let (shell, calm_since): (&Shell, _) = (&cluster, OnceLock::new());
    let sweeps = std::thread::scope(|scope| {
        let load = scope.spawn(|| keep_busy(shell, &calm_since));
        // If the test fails, the load must end too, or the scope would wait for it.
        let calm = Calm(&calm_since);
        let members = controllers.iter_mut().chain(&mut agents).chain(&mut etcd).collect();
        rage(members, leader, &mut Rng::with_seed(seed), faults as usize);
        drop(calm);
        load.join().unwrap()
    });

    wait_until("no job is live", || cluster.run("ctl jobs --json").stdout.trim() == "[]");
    assert_eq!(cluster.read("violations"), "");
    assert_eq!(cluster.ok("ctl jobs --all | awk '{print $2}' | sort | uniq -d"), "", "a submit made two jobs");
    let starts = cluster.read("starts");
    let moved: usize = sweeps.iter().map(|sweep| check(&cluster, sweep, &starts)).sum();
    assert!(sweeps.len() >= SWEEPS_AT_ONCE, "too little ran");
    println!("{faults} faults: {} sweeps, {} points, {moved} attempts moved", sweeps.len(), sweeps.len() * LINES.len());
}
