//! What a job shows of the files that its points write, and of its server's port.

mod common;

use berth_spec::Ready;
use berth_spec::claim::{Variables, may_overlap};

/// Each pattern of point 1, and after it the paths that the command writes by name.
fn claims(run: &str, glob: &str, more: &str) -> String {
    let yaml = format!("sweep: {{rate: [1, 2]}}\nmetrics: {{m: {{file: '{glob}'}}}}\n{more}\nrun: {run}");
    let plan = common::submit(&yaml, &[]).unwrap().plan;
    let point = plan.point(1).unwrap();
    let outer = |name: &str| (name == "BERTH_POINT").then(|| "7".to_owned());
    let claims = Variables::new(&plan.spec, &point, &outer).claims("/w".as_ref(), &|_| false);
    let globs = claims.iter().flat_map(|claim| [&claim.glob].into_iter().chain(claim.own.iter().map(|own| &own.glob)));
    berth_model::text::joined(globs, " ")
}

#[test]
fn a_path_that_the_command_writes_to_narrows_the_pattern() {
    for (run, glob, expected) in [
        ("b > r-$rate.json", "r-*.json", "/w/r-*.json /w/r-1.json"),
        (r#"b | tee "./r-$rate"x.json"#, "r-*.json", "/w/r-*.json /w/r-1x.json"),
        ("[b, --output-json, 'r-{rate}.json']", "r-*.json", "/w/r-*.json /w/r-1.json"),
        ("b --out=r-$BERTH_POINT-$(date +%s).json", "r-*.json", "/w/r-*.json /w/r-7-*.json"),
        ("b --result-dir out/$rate", "out/*/r.json", "/w/out/*/r.json /w/out/1/r.json"),
        ("cd out; b; mv x r-$rate.json", "out/r-*", "/w/out/r-* /w/out/r-1.json"),
    ] {
        assert_eq!(claims(run, glob, ""), expected, "{run}");
    }
    assert_eq!(claims("b > $OUT", "r-*", "env: {OUT: r-$rate}\nworkdir: sub/.."), "/w/r-* /w/r-1");
}

#[test]
fn a_path_that_is_read_or_worked_out_by_the_shell_narrows_nothing() {
    assert_eq!(claims("b --baseline r-$rate.json", "r-*.json", ""), "/w/r-*.json");
    assert_eq!(claims("b > r-$((4 - rate)).json", "r-*.json", ""), "/w/r-*.json");
    assert_eq!(claims("rate=$((4 - rate)); b > r-$rate.json", "r-*.json", ""), "/w/r-*.json /w/r-*.json");
}

#[test]
fn a_points_own_directories_need_no_claim_and_a_mount_is_seen_through() {
    assert_eq!(claims("b $rate", "$BERTH_OUTPUT_DIR/r.json", ""), "");
    assert_eq!(claims("b $rate", "r.json", "sync: true"), "");
    assert_eq!(claims("b $rate", "/tmp/r.json", "sync: true"), "/tmp/r.json");
    assert_eq!(claims("b $rate", "../../r.json", "sync: true"), "*/r.json");
    assert_eq!(claims("b $rate", "r.json", "image: i\nworkdir: /in\nmounts: ['data:/in']"), "/w/data/r.json");
}

#[test]
fn patterns_overlap_unless_their_ends_differ() {
    let overlap = |pair: &str| pair.split_once(' ').is_some_and(|(one, other)| may_overlap(one, other));
    assert!(["/r-1* /r-10*", "/r-* /r-1.json", "/a /a", "* /a", "/*-1-* /*-2-*"].into_iter().all(overlap));
    assert!(!["/r-1-* /r-10-*", "/*/1.json /*/11.json", "/a /b", "/w/* /x/a"].into_iter().any(overlap));
}

#[test]
fn a_server_is_asked_on_the_port_that_the_job_shows() {
    let probe = |server: &str, rest: &str| {
        let spec = common::submit(&format!("server: {{{server}}}\n{rest}"), &[]).unwrap().plan.spec;
        match spec.readiness(spec.last_server().unwrap()) {
            Some(Ready::Url(address) | Ready::Port(address)) => address.to_string(),
            Some(Ready::Regex(regex)) => format!("regex {regex}"),
            None => "none".to_owned(),
        }
    };
    assert_eq!(probe("run: s, ready: /health", ""), "http://localhost:${BERTH_PORT}/health");
    assert_eq!(probe("run: s, ready: '/v1/models .* 200'", ""), "regex /v1/models .* 200");
    assert_eq!(probe("run: s --port 8000", ""), "8000");
    assert_eq!(probe("run: s", "run: echo $BERTH_PORT"), "none");
    for (server, rest) in [
        ("run: s -p $BERTH_PORT", ""),
        ("run: ./serve.sh", ""),
        ("run: s", "env: {PORT: $BERTH_PORT}"),
        ("run: s", "run: curl localhost:$BERTH_PORT"),
    ] {
        assert_eq!(probe(server, rest), "${BERTH_PORT}", "{server} {rest}");
    }
}

#[test]
fn points_that_pass_their_results_through_one_path_run_one_at_a_time() {
    let is_serial = |run: &str| {
        let yaml = format!("sweep: {{rate: [1, 2]}}\nmetrics: {{m: {{file: 'r*.json'}}}}\nrun: {run}");
        common::submit(&yaml, &[]).unwrap().plan.spec.max_parallel == Some(1)
    };
    for run in [
        "b $rate; cp r.json $BERTH_OUTPUT_DIR/",
        "b; mv out.json r-$rate.json",
        "b $rate > log 2>&1; awk /x/ log",
        "b $rate | tee /tmp/log; grep x /tmp/log",
    ] {
        assert!(is_serial(run), "{run}");
    }
    for run in [
        "b $rate > r.json",
        "b $rate >> log; cat log",
        "b $rate | awk '$1 > best { best = $1 }'",
        "b $rate > log; c > log",
        "b > log-$rate; cat log-$rate",
        "cp config.yaml $BERTH_OUTPUT_DIR; b $rate",
        "cd $BERTH_SCRATCH; b $rate > log; cat log",
    ] {
        assert!(!is_serial(run), "{run}");
    }
}
