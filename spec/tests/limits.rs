//! Limits hold for whoever writes the JSON, and only for new jobs. `tests/e2e/edges.rs` has each one's edge.

mod common;

use berth_spec::claim::Variables;
use berth_spec::{Glob, Plan};
use common::submit;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

fn refusal(job: &Value) -> String {
    Plan::from_submitted_json(&job.to_string()).unwrap_err().to_string()
}

fn entries(count: usize, value: &str) -> Map<String, Value> {
    (0..count).map(|n| (format!("E{n}"), value.into())).collect()
}

#[test]
fn a_stored_job_opens_although_it_could_no_longer_be_submitted() {
    let regex = format!("(?i)(1){}", r"\p{Any}".repeat(100_000));
    for (field, value, limit) in [("env", entries(6000, "$p"), "1 MiB"), ("metrics", entries(1, &regex), "16 KiB")] {
        let job = json!({"run": "x", "sweep": {"p": "a".repeat(120_000)}, field: value});
        assert!(refusal(&job).contains(limit), "{field}");
        assert_eq!(Plan::from_json(&job.to_string()).unwrap().total(), 1);
    }
}

#[test]
fn every_field_counts_with_the_longest_value_that_any_point_gives_it() {
    let many = |text: &str| Value::from(vec![text; 600]);
    let fields = [
        json!({"run": many("{p}")}),
        json!({"server": {"run": many("{p}")}}),
        json!({"server": {"run": "x", "reset": many("{p}")}}),
        json!({"image": "x", "mounts": many("$p:/a")}),
        json!({"env": entries(600, "${UNSET:-$p}")}),
        json!({"derive": {"d": "p"}, "env": entries(600, "$d")}),
        json!({"metrics": Map::from_iter((0..256).map(|n| (format!("m{n}"), json!({"file": "$p", "key": "$p"}))))}),
    ];
    let long = "a".repeat(3000);
    let sources = [
        json!({"sweep": {"p": ["1", long]}}),
        json!({"sweep": [{"p": "1", "q": "1"}, {"p": long, "q": "2"}]}),
        json!({"sweep": {"p": "1"}, "warmup": {"with": {"p": long}}}),
    ];
    for (field, source) in fields.iter().flat_map(|field| sources.iter().map(move |source| (field, source))) {
        let parts = [&json!({"run": "x"}), field, source].map(|part| part.as_object().unwrap().clone());
        assert!(refusal(&parts.into_iter().flatten().collect()).contains("limit of 1 MiB"), "{field:.80}");
    }
}

#[test]
fn a_regex_is_refused_for_what_it_would_cost_wherever_it_stands() {
    for class in [r"\p{Any}", r"[\s\S]", r"[\x00-\x{10FFFF}]", r"[[^a]b]", r"[[:^alpha:]]"] {
        let regex = format!("(?i)(1){}", class.repeat(500));
        for (field, value) in [
            ("metrics", json!({"m": regex})),
            ("measure", json!({"to": regex})),
            ("server", json!({"run": "x", "ready": regex})),
        ] {
            assert!(refusal(&json!({"run": "x", field: value})).contains("wide classes"), "{class} in {field}");
        }
    }
    let ordinary = (0..256).map(|n| (format!("m{n}"), format!(r"(?i)\w+ {n}:\s+([\d.]+)").into()));
    Plan::from_submitted_json(&json!({"run": "x", "metrics": Map::from_iter(ordinary)}).to_string()).unwrap();
}

#[test]
fn json_that_cant_be_packed_is_refused_while_it_is_read() {
    let cases = |pair: &str| format!(r#"{{"run": "x", "sweep": [{}{{"a": 1}}]}}"#, pair.repeat(300_000));
    assert_eq!(Plan::from_submitted_json(&cases(r#"{"a":1},{"a":2},"#)).unwrap().total(), 600_001);
    let error = Plan::from_submitted_json(&cases(r#"{"a":1},{"b":2},"#)).unwrap_err();
    assert!(error.message.contains("limit of 1000000 parts"), "{error}");
}

#[test]
fn a_flag_that_is_copied_into_each_case_is_bounded() {
    let job = format!("run: x\nsweep: [{}]", "{a: 1},".repeat(10_000));
    let flag = format!("a=[{}]", "{from: 1, to: 1},".repeat(5000));
    assert!(submit(&job, &[&flag]).err().unwrap().contains("limit of 64 MiB"));
}

#[test]
fn a_long_geometric_range_has_the_values_of_repeated_multiplication() {
    let plan = submit("run: x\nsweep: {n: {from: 1, to: 1e18, times: 2}}", &[]).unwrap().plan;
    let values = Vec::from_iter((1..=plan.total()).map(|point| plan.params(point).to_string()));
    assert_eq!(values, Vec::from_iter((0..60).map(|power| format!("n={}", 1u64 << power))));
}

#[test]
fn a_pattern_with_many_wildcards_is_matched_without_trying_each_split() {
    let job =
        format!("run: x > {}/$n\nsweep: {{n: 1}}\nmetrics: {{m: {{file: {}b}}}}", "a".repeat(200), "a*".repeat(40));
    let plan = submit(&job, &[]).unwrap().plan;
    let claims = Variables::new(&plan.spec, &plan.point(1).unwrap(), &|_| None).claims("/w".as_ref(), &|_| true);
    assert_eq!((claims.len(), claims[0].own.len()), (1, 0));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_glob_matches_as_the_glob_crate_does(
        steps in prop::collection::vec(r"a|b|\*|\*\*|\?|a\*|\[ab\]", 1..6),
        path in "[ab]{1,2}(/[ab]{1,2}){0,4}",
    ) {
        let pattern = steps.join("/");
        let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let expected = glob::Pattern::new(&pattern).unwrap().matches_with(&path, options);
        prop_assert_eq!(Glob::new(&pattern).unwrap().matches(&path), expected);
    }
}
