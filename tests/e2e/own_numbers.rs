//! A row holds only its own numbers, and says where they come from.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Image, has_program};
use serde_json::Value;

/// Ends once three points have come this far, so that they surely overlap.
const MEET: &str = "touch met-$BERTH_POINT; until [ -e met-1 -a -e met-2 -a -e met-3 ]; do sleep 0.02; done";
const GIT: &str = "git -c user.name=t -c user.email=t@localhost";

fn overlapping(write: &str, glob: &str) -> String {
    format!("sweep: {{rate: [1, 2, 3]}}\nrun: |\n  {write}\n  {MEET}\nmetrics: {{tps: {{file: '{glob}'}}}}\n")
}

#[test]
fn points_that_name_their_files_each_get_their_own() {
    let job = overlapping(r#"echo "{\"tps\": $rate}" > result-$rate.json"#, "result-*.json");
    let mut cluster = Cluster::simulated(2);
    cluster.add_agent("b", &["--simulate-gpus", "1"]);
    let rows = cluster.results(&cluster.submit(&job));
    assert_eq!(column(&rows, "/metrics/tps"), "1 2 3");
    assert_eq!(column(&rows, "/warnings"), "[] [] []");
}

#[test]
fn so_do_a_users_points_in_containers() {
    let Some(mut cluster) = Cluster::simulated(3).with_users() else { return };
    let Some(_image) = Image::build(&mut cluster) else { return };
    cluster.write("job.yaml", &overlapping(r#"echo "{\"tps\": $rate}" > result-$rate.json"#, "result-*.json"));
    assert_eq!(column(&cluster.results(&cluster.ok("ann submit -f job.yaml --image $IMAGE")), "/metrics/tps"), "1 2 3");
}

#[test]
fn a_file_that_may_be_anothers_fails_the_point_and_the_rest_run_one_at_a_time() {
    let mut cluster = Cluster::simulated(2);
    cluster.add_agent("b", &["--simulate-gpus", "1"]);
    cluster.write("bin/bench", "#!/bin/bash\necho \"{\\\"tps\\\": $rate}\" > result-$$.json");
    cluster.write("job.yaml", &overlapping("bench", "result-*.json"));
    let rows = cluster.results(&cluster.ok("ctl submit -f job.yaml --sweep rate=1,2,3,4,5"));
    assert_eq!(column(&rows, "/metrics/tps"), "null null null 4 5");
    assert_eq!(column(&rows, "/state"), "failed failed failed succeeded succeeded");
    for part in ["can't tell whose result-", "$BERTH_OUTPUT_DIR", "one at a time"] {
        assert_has(&rows[0]["reason"], part);
    }
    cluster.ok("ctl retry 1");
    assert_eq!(column(&cluster.results("1"), "/metrics/tps"), "1 2 3 4 5");
}

#[test]
fn two_jobs_contest_a_file_through_a_link_and_a_restart_of_the_controller() {
    let mut cluster = Cluster::simulated(2);
    let job =
        format!("run: echo '{{\"v\":'$V'}}' > r.json; echo > wrote-$V; {AWAIT_GO}\nmetrics: {{v: {{file: r.json}}}}");
    cluster.write("job.yaml", &job);
    cluster.ok("V=1 ctl submit -f job.yaml");
    cluster.await_line("wrote-1");
    cluster.controller.restart();
    cluster.ok("ln -s work ../link; cd ../link; V=2 ctl submit -f job.yaml");
    cluster.await_line("wrote-2");
    cluster.controller.restart();
    cluster.write("go", "");
    for (own, other) in [("1", "job 2 ran"), ("2", "job 1 ran")] {
        let row = &cluster.results(own)[0];
        assert_eq!((&row["state"], &row["metrics"]["v"]), (&"failed".into(), &Value::Null));
        assert_has(&row["reason"], other);
    }
}

#[test]
fn a_file_counts_only_if_this_run_has_changed_it() {
    let cluster = Cluster::simulated(1);
    cluster.ok(r#"echo '{"v": 9}' > r.json; touch -d tomorrow r.json"#);
    let rows = cluster.results(&cluster.submit(
        r#"
sweep: {n: [0, 1, 2, 3, 4]}
max_parallel: 1
run: |
  case $n in
    1) echo '{"v": 1}' > r.json ;;
    3) echo '{"v": 3}' > r.json; touch -d 'last week' r.json ;;
    4) [ $BERTH_ATTEMPT = 2 ] || { echo '{"v": 4}' > r.json; false; } ;;
  esac
retries: 1
metrics: {v: {file: r.json}}
check: v > 0"#,
    ));
    assert_eq!(column(&rows, "/metrics/v"), "null 1 null 3 null");
    assert_eq!(column(&rows, "/state"), "failed succeeded failed succeeded failed");
    assert_has(&rows[2]["warnings"], "r.json is older than this run");
}

/// Each attempt writes a value that tells its job, its point and its number.
fn random_sweep(random: &mut fastrand::Rng) -> (String, bool) {
    let writes = [
        ("> $BERTH_OUTPUT_DIR/r.json", "r.json", true),
        ("> $BERTH_OUTPUT_DIR/r-$n.json", "r-*.json", true),
        ("> $BERTH_SCRATCH/r.json", "$BERTH_SCRATCH/r.json", true),
        ("> r-$BERTH_JOB_ID-$BERTH_POINT.json", "r-$BERTH_JOB_ID-$BERTH_POINT.json", true),
        ("> r-$BERTH_JOB_ID-$BERTH_POINT.json", "r-*.json", false),
        ("> r-$n.json", "r-*.json", false),
        ("> r-$n.json", "r-$n.json", false),
        ("> r.json", "r.json", false),
        ("| hidden", "r-*.json", false),
        ("| if ((n % 2)); then cat > r-$n.json; else cat > $BERTH_OUTPUT_DIR/r-0.json; fi", "r-*.json", false),
    ];
    let (write, glob, is_never_contested) = writes[random.usize(..writes.len())];
    let mut job = format!(
        r#"sweep: {{s: [a, b], n: [1, 2, 3]}}
run: |
  sleep 0.0$(((BERTH_POINT * {}) % 10))
  ((BERTH_POINT == {})) || echo "{{\"v\": $((BERTH_JOB_ID * 10000 + BERTH_POINT * 100 + BERTH_ATTEMPT))}}" {write}
  sleep 0.0$(((BERTH_POINT * {}) % 10))
  ((BERTH_POINT != {} || BERTH_ATTEMPT > 1))
metrics: {{v: {{file: '{glob}'}}}}
"#,
        random.u32(..10),
        random.u32(..10),
        random.u32(..10),
        random.u32(..10),
    );
    let options = [
        "max_parallel: 1\n",
        "retries: 1\n",
        "repeat: 2\n",
        "warmup: {timeout: 1m}\n",
        "server: {run: sleep 600, per: [s]}\n",
        "sync: true\n",
    ];
    job.extend(options.into_iter().filter(|_| random.u8(..3) == 0));
    (job, is_never_contested)
}

#[test]
fn in_random_sweeps_no_row_ever_shows_anothers_value() {
    let seed = std::env::var("BERTH_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut cluster = Cluster::simulated(3);
    cluster.add_agent("b", &["--simulate-gpus", "2"]);
    cluster.write("bin/hidden", "#!/bin/bash\ncat > r-$$.json");
    let (mut values, mut contested) = (0, 0);
    for _ in 0..24 {
        let sweeps = Vec::from_iter((0..random.usize(1..=2)).map(|_| random_sweep(&mut random)));
        let ids = Vec::from_iter(sweeps.iter().map(|(job, _)| cluster.submit(job)));
        for (id, (job, is_never_contested)) in ids.iter().zip(&sweeps) {
            for row in cluster.results(id) {
                let context = format!("seed {seed}:\n{job}\n{row}");
                if let Some(value) = row["metrics"]["v"].as_u64() {
                    let attempts = cluster.show(row["id"].as_str().unwrap())["attempts"].as_array().unwrap().len();
                    let own =
                        id.parse::<u64>().unwrap() * 10000 + row["point"].as_u64().unwrap() * 100 + attempts as u64;
                    assert_eq!(value, own, "{context}");
                    values += 1;
                } else if format!("{}{}", row["reason"], row["warnings"]).contains("can't tell whose") {
                    assert!(row["state"] == "failed" && (!is_never_contested || ids.len() > 1), "{context}");
                    contested += 1;
                } else {
                    assert!(job.contains(&format!("BERTH_POINT == {})", row["point"])), "{context}");
                }
            }
        }
    }
    assert!(values > 100 && contested > 10, "{values} values and {contested} contests test too little");
}

#[test]
fn a_parameter_that_reaches_a_shared_server_through_env_gets_a_server_for_each_value() {
    let cluster = Cluster::simulated(1);
    let rows = cluster.results(&cluster.submit(
        r#"
env: {BACKEND: $be}
sweep: {be: [1, 2], rate: [1, 2]}
server: {run: printenv BACKEND | tee -a starts > $BERTH_SCRATCH/backend; echo up; sleep 600, ready: up, per: []}
run: echo backend $(cat $BERTH_SCRATCH/backend)
metrics: {backend: 'backend (\d)'}"#,
    ));
    assert_eq!((column(&rows, "/metrics/backend").as_str(), cluster.read("starts").as_str()), ("1 1 2 2", "1\n2\n"));
    cluster.write("env.sh", "export BACKEND=$q");
    cluster.write("serve.sh", "source env.sh; echo $BACKEND >> sourced; echo up; sleep 600");
    cluster
        .results(&cluster.submit("sweep: {q: [1, 2]}\nserver: {run: bash serve.sh, ready: up, per: []}\nrun: echo $q"));
    assert_eq!(cluster.read("sourced"), "1\n2\n");
    let named = "env: {BACKEND: $be}\nsweep: {be: [a, b]}\nserver: {run: serve $BACKEND, per: []}\nrun: bench";
    cluster.write("job.yaml", named);
    assert_has(cluster.fails(2, "ctl submit -f job.yaml"), "`per` leaves out `be`");
    cluster.write("job.yaml", "env: {SEED: $BERTH_REPEAT}\nrepeat: 2\nserver: {run: serve, per: []}\nrun: bench");
    assert_has(cluster.fails(2, "ctl submit -f job.yaml"), "`SEED` reaches the server too");
}

#[test]
fn text_that_could_be_two_numbers_is_none() {
    let cluster = Cluster::simulated(1);
    let rows = cluster.results(&cluster.submit(
        r#"
sweep: {text: ['1234,567', '1,5', '1,234', '1,234.5', 12.5ms, 2s]}
max_parallel: 1
run: echo took $text; echo 1024 7.5
metrics: {took: 'took (\S+)', took_ms: 'took (\S+)', busbw: '^(?P<size>\d+) (?P<busbw>\S+)'}"#,
    ));
    assert_eq!(column(&rows, "/metrics/took"), "null null null 1234.5 12.5 null");
    assert_eq!(column(&rows, "/metrics/took_ms"), "null null null 1234.5 12.5 2000");
    assert_eq!(rows[0]["metrics"]["busbw"], 7.5);
    assert_has(&rows[0]["warnings"], "a comma that may be a decimal one");
    assert_has(&rows[5]["warnings"], "it is in `s` here, but in `ms` on other rows");
    let afterwards = cluster.json(r"ctl results 1 --json --metric 'again=took (\S+)'");
    assert_eq!(column(afterwards.as_array().unwrap(), "/metrics/again"), "null null null 1234.5 12.5 null");
    let in_parts = cluster.json(r"ctl submit --wait --json --metric 't_s=took (\S+)' -- echo took 1min 30s");
    assert_has(&in_parts[0]["warnings"], "`1min 30s`, which isn't a number");
    cluster.ok(r"ctl submit --wait --metric 'took=took (\S+)' -- echo took 2s");
    let of_two_jobs = cluster.json("ctl results 1.5 3 --json");
    assert_eq!(column(of_two_jobs.as_array().unwrap(), "/metrics/took"), "12.5 null");
    assert_has(cluster.fails(2, r"ctl submit --metric 'bw=(?P<size>\d+) (\S+)' -- true"), "group");
}

#[test]
fn a_row_has_the_commit_of_the_code_that_ran_and_a_reused_one_says_so() {
    if !has_program("git") {
        return;
    }
    let cluster = Cluster::simulated(1);
    let commit =
        |text: &str| cluster.ok(&format!("echo '{text}' > b.sh; git add b.sh; {GIT} commit -qm x; git rev-parse HEAD"));
    let run = |flags: &str| cluster.json(&format!("ctl submit --wait --json {flags} -- bash b.sh"))[0].clone();
    cluster.ok("git init -q .");
    let first = commit("touch result.csv");
    assert_eq!(column(&[run(""), run(""), run("--sync")], "/git_commit"), [first.as_str(); 3].join(" "));
    assert_eq!(run("--reuse 1")["warnings"], serde_json::json!([]));
    assert_has(cluster.ok("ctl results 4"), "reused_from");

    cluster.write("b.sh", "true");
    assert_eq!(column(&[run(""), run("--sync")], "/git_commit"), format!("{first}-dirty {first}-dirty"));
    let second = commit("true");
    let reused = run("--reuse 1");
    assert_eq!((&reused["git_commit"], &reused["reused_from"]), (&first.as_str().into(), &"1".into()));
    assert_has(&reused["warnings"], &format!("a run of {first:.12}, and the code is now at {second:.12}"));
}

#[test]
fn a_secret_that_is_part_of_the_path_hides_no_contest() {
    let mut cluster = Cluster::simulated(3);
    cluster.export("PROJECT", "work");
    let job = overlapping(r#"echo "{\"tps\": $rate}" > work.json"#, "work.json") + "secrets: [PROJECT]";
    let rows = cluster.results(&cluster.submit(&job));
    assert_eq!(column(&rows, "/metrics/tps"), "null null null");
    assert_has(&rows[0]["reason"], "whose ***.json");
}

#[test]
fn a_crash_another_jobs_outputs_and_another_users_pattern_cost_no_point_and_no_parallelism() {
    let Some(cluster) = Cluster::simulated(5).with_users() else { return };
    cluster.ok(&format!("bob submit --metric 'x={{file: \"*.json\"}}' --run '{AWAIT_GO}'"));
    cluster.ok(&format!(
        "ann submit --metric 'x={{file: \"*.json\"}}' --run 'echo > $BERTH_OUTPUT_DIR/a.json; {AWAIT_GO}'"
    ));
    let write = r#"[ $rate = 1 ] || echo "{\"tps\": $rate}" > result-$rate.json"#;
    let meet_again =
        "  [ $rate != 1 ]\n  [ $rate -lt 4 ] || until [ -e met-4 -a -e met-5 ]; do sleep 0.02; done\nmetrics";
    cluster.write("job.yaml", &overlapping(write, "result-*.json").replace("metrics", meet_again));
    let rows = cluster.results(&cluster.ok("umask 022; ann submit -f job.yaml --sweep rate=1,2,3,4,5"));
    assert_eq!(column(&rows, "/metrics/tps"), "null 2 3 4 5");
}

#[test]
fn a_link_out_of_a_synced_copy_or_out_of_two_checkouts_hides_no_contest() {
    let cluster = Cluster::simulated(3);
    cluster.ok("mkdir out a b; ln -s $PWD/out a/results; ln -s ../out b/results");
    let job = overlapping(r#"echo "{\"tps\": $rate}" > results/r.json; cd results"#, "results/r.json");
    cluster.write("job.yaml", &job);
    assert_eq!(
        column(&cluster.results(&cluster.ok("cd a; ctl submit -f ../job.yaml --sync")), "/metrics/tps"),
        "null null null"
    );
    cluster.ok(
        "rm out/*; cd a; ctl submit -f ../job.yaml --sweep rate=1; cd ../b; ctl submit -f ../job.yaml --sweep rate=2",
    );
    berth_tests::wait_until("both run", || cluster.ok("ctl jobs | grep -c running") == "2");
    cluster.ok("touch out/met-{2,3}");
    assert_eq!(["2", "3"].map(|id| column(&cluster.results(id), "/metrics/tps")), ["null", "null"]);
}
