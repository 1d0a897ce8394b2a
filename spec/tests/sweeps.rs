//! The sweep grammar: by example, and against a naive model.

mod common;

use berth_model::WARMUP_POINT;
use berth_spec::{Command, Plan};
use common::submit;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The points as the controller sees them, after the trip through JSON.
fn points_with(yaml: &str, axes: &[&str]) -> Vec<String> {
    let submission = submit(&format!("run: x\n{yaml}"), axes).unwrap_or_else(|error| panic!("{error}"));
    let plan = Plan::from_json(&submission.json()).unwrap();
    (1..=plan.total()).map(|point| plan.params(point).to_string()).collect()
}

fn points(yaml: &str) -> String {
    points_with(yaml, &[]).join(", ")
}

#[test]
fn values_keep_their_spelling() {
    assert_eq!(
        points("sweep: {a: [5.00, 1e-5, 010, no, ~, '', $HOME]}"),
        "a=5.00, a=1e-5, a=010, a=no, a=~, a=, a=$HOME"
    );
}

#[test]
fn ranges_are_decimal_and_include_their_end() {
    assert_eq!(points("sweep: {a: {from: 0.1, to: 0.3, step: 0.1}}"), "a=0.1, a=0.2, a=0.3");
    assert_eq!(points("sweep: {a: {from: 1, to: 0, step: -0.50}}"), "a=1.00, a=0.50, a=0.00");
    assert_eq!(points("sweep: {a: [0, {from: 1, to: 9, times: 2}]}"), "a=0, a=1, a=2, a=4, a=8");
    assert_eq!(points("sweep: {a: {from: 1e-3, to: 1e-1, times: 10}}"), "a=0.001, a=0.010, a=0.100");
    assert_eq!(points("sweep: {a: {from: 1, to: '${N:-2}'}}"), "a=1, a=2");
}

#[test]
fn files_are_read_at_submit() {
    assert_eq!(points("sweep: {a: [{glob: ckpt/*}, {lines: prompts.txt}]}"), "a=ckpt/1, a=ckpt/2, a=a b, a=$c");
}

#[test]
fn derive_and_where_use_exact_arithmetic() {
    let yaml = "sweep: {a: [0.1, 0.2, 0.3], m: [s, big]}\nderive: {b: a * 3, c: -7 // 2 + 7 % -2}\nwhere: b <= 0.6 && m != 'big'";
    assert_eq!(points(yaml), "a=0.1 m=s b=0.3 c=-5, a=0.2 m=s b=0.6 c=-5");
    assert_eq!(points("sweep: {a: [0, 4]}\nderive: {b: 'max(1, round(10 / a))'}\nwhere: a > 0"), "a=4 b=3");
}

#[test]
fn repeats_come_in_rounds() {
    assert_eq!(points("sweep: {a: [1, 2]}\nrepeat: 2"), "a=1, a=2, a=1, a=2");
}

#[test]
fn a_flag_replaces_an_axis_wherever_it_stands_or_adds_one() {
    let cases = "sweep: [{tp: 2, rate: [1, 2]}, {tp: 4, rate: 9}]";
    assert_eq!(points_with(cases, &["rate=7"]), ["tp=2 rate=7", "tp=4 rate=7"]);
    assert_eq!(points_with("sweep: [{a: 1}]", &["b={from: 1, to: 2}"]), ["a=1 b=1", "a=1 b=2"]);
}

#[test]
fn fields_expand_parameters_env_and_the_submitters_variables() {
    let yaml = "run: [x, '{tp}', {tp}, '${tp}', '{other}']\nname: $m-job\ngpus: $tp\nenv: {ROOT: $HOME/r}\n\
                workdir: $ROOT/${sub:-d}/$$$tp\nsweep: {m: llama, tp: [2, 4]}\nwarmup: {with: {tp: 1}, timeout: 2m}";
    let plan = Plan::from_json(&submit(yaml, &[]).unwrap().json()).unwrap();
    let point = plan.point(2).unwrap();
    assert_eq!((plan.spec.name.as_str(), point.request.gpus), ("llama-job", 4));
    assert_eq!(point.workdir.as_deref(), Some("/home/a$b/r/d/$4"));
    let expected = Command::Exec(["x", "4", "4", "${tp}", "{other}"].map(String::from).to_vec());
    assert_eq!(plan.spec.run.as_ref().unwrap().for_point(&point.params), expected);
    let warmup = plan.point(WARMUP_POINT).unwrap();
    assert_eq!((warmup.request.gpus, warmup.limits.timeout.unwrap().as_secs()), (1, 120));
}

#[derive(Clone, Debug)]
enum Model {
    Axis(Vec<u8>),
    Range(u8, u8),
    Cases(Vec<Vec<Model>>),
}

fn model() -> impl Strategy<Value = Vec<Model>> {
    let leaf = prop_oneof![
        prop::collection::vec(0..5u8, 1..4).prop_map(Model::Axis),
        (0..5u8, 0..3u8).prop_map(|(from, more)| Model::Range(from, from + more)),
    ];
    let value = leaf.prop_recursive(2, 8, 2, |inner| {
        prop::collection::vec(prop::collection::vec(inner, 1..3), 1..3).prop_map(Model::Cases)
    });
    prop::collection::vec(value, 1..3)
}

/// A product as YAML, and its points by nested loops.
fn expand(product: &[Model], prefix: &str) -> (String, Vec<String>) {
    let (mut entries, mut points) = (Vec::new(), vec![String::new()]);
    for (position, value) in product.iter().enumerate() {
        let name = format!("{prefix}{position}");
        let (yaml, choices): (String, Vec<String>) = match value {
            Model::Axis(values) => (format!("{values:?}"), values.iter().map(|v| format!("{name}={v}")).collect()),
            Model::Range(from, to) => {
                (format!("{{from: {from}, to: {to}}}"), (*from..=*to).map(|v| format!("{name}={v}")).collect())
            }
            Model::Cases(cases) => {
                let (yaml, choices): (Vec<_>, Vec<_>) = cases.iter().map(|case| expand(case, &name)).unzip();
                (format!("[{}]", yaml.join(", ")), choices.concat())
            }
        };
        entries.push(format!("{name}: {yaml}"));
        points =
            points.iter().flat_map(|p| choices.iter().map(move |c| format!("{p} {c}").trim().to_owned())).collect();
    }
    (format!("{{{}}}", entries.join(", ")), points)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn points_are_those_of_nested_loops(product in model()) {
        let (yaml, expected) = expand(&product, "p");
        prop_assert_eq!(points_with(&format!("sweep: {yaml}"), &[]), expected);
    }

    #[test]
    fn every_point_is_in_the_one_lane_that_has_its_request(product in model(), repeat in 1..3u32) {
        let yaml = format!("run: x\ngpus: $n\nrepeat: {repeat}\nsweep: {{c: [{}], n: [2, 1, 2]}}", expand(&product, "p").0);
        let plan = submit(&yaml, &[]).unwrap().plan;
        let mut seen = Vec::new();
        for (index, lane) in plan.lanes().iter().enumerate() {
            for point in (0..).map_while(|at| plan.lane_point(index, at)) {
                prop_assert_eq!(plan.lane_of(point), index);
                prop_assert_eq!(&plan.point(point).unwrap().request, &*lane.request);
                seen.push(point);
            }
        }
        seen.sort_unstable();
        prop_assert_eq!(seen, (1..=plan.total()).collect::<Vec<_>>());
    }

    #[test]
    fn a_decimal_range_has_every_step(from in -500..500i64, step in 1..40i64, count in 1..30i64) {
        let spell = |cents: i64| format!("{}{}.{:02}", if cents < 0 { "-" } else { "" }, cents.abs() / 100, cents.abs() % 100);
        let yaml = format!("sweep: {{a: {{from: {}, to: {}, step: {}}}}}", spell(from), spell(from + step * (count - 1)), spell(step));
        prop_assert_eq!(points_with(&yaml, &[]), (0..count).map(|i| format!("a={}", spell(from + step * i))).collect::<Vec<_>>());
    }

    #[test]
    fn any_text_is_a_job_or_an_error_with_a_message(
        field in prop::sample::select(vec!["sweep", "where", "gpus", "workdir", "env", "metrics", "timeout", "server"]),
        text in r#"([\[\]{}:,$&*'"()!<=/%é \n-]|a|1|1e9|from|to|times|\$\{a:-){0,24}"#,
    ) {
        if let Err(error) = submit(&format!("run: x\n{field}: {text}"), &[]) {
            prop_assert!(error.starts_with("error: "), "{}", error);
        }
    }
}

#[test]
fn the_values_of_a_flag_are_split_as_a_row_of_csv_is() {
    let values = |flag: &str| points_with("sweep: {v: 0}", &[flag]);
    assert_eq!(values(r#"v="[8,16]","[32,64]""#), ["v=[8,16]", "v=[32,64]"]);
    assert_eq!(values(r#"v=a,"say ""hi"", twice",,b"#), ["v=a", "v=say \"hi\", twice", "v=", "v=b"]);
    assert_eq!(values("v=1, 2"), ["v=1", "v=2"]);
    for flag in ["v=[8,16],[32,64]", "v=a,(8,16)", r#"v="a,b"#, r#"v=a, "b,c""#] {
        assert!(submit("run: x", &[flag]).err().unwrap().contains("in double quotes"), "{flag}");
    }
}

#[test]
fn inf_is_a_number_above_all_others() {
    let yaml = "sweep: {rate: [1, 4, inf]}\nderive: {n: 'min(rate * 10, 99)', gap: 1 / rate}\nwhere: rate > 2";
    assert_eq!(points_with(yaml, &[]), ["rate=4 n=40 gap=0.25", "rate=inf n=99 gap=0"]);
    assert_eq!(points_with("sweep: {rate: [-inf, 1, Infinity]}\nwhere: rate < inf && rate != -inf", &[]), ["rate=1"]);
    assert_eq!(points_with("sweep: {inf: [1, 3]}\nderive: {g: inf * 2}\nwhere: inf > 2", &[]), ["inf=3 g=6"]);
}

/// The points of each `cutoff` series, such as `1 2|3`.
fn series(sweep: &str) -> String {
    let plan = submit(&format!("run: x\ncutoff: {{axis: r, when: failed}}\nsweep: {sweep}"), &[]).unwrap().plan;
    let links = plan.cutoff().unwrap();
    let firsts =
        (1..=plan.total()).filter(|point| (1..*point).all(|other| links.later(other).all(|later| later != *point)));
    let from = |first| std::iter::once(first).chain(links.later(first));
    berth_model::text::joined(firsts.map(|first| berth_model::text::joined(from(first), " ")), "|")
}

#[test]
fn a_parameter_that_only_moves_with_the_axis_belongs_to_it() {
    for (sweep, expected) in [
        ("[{r: 1, p: 300}, {r: 2, p: 600}]", "1 2"),
        ("[{r: 1, p: 3, label: low}, {r: 2, p: 6, label: high}]", "1 2"),
        ("[{r: 1, p: 3}, {r: 2, p: 3}, {r: 4, p: 6}]", "1 2 3"),
        ("{tp: [1, 2], load: [{r: 1, p: 3}, {r: 2, p: 6}]}", "1 2|3 4"),
        ("[{tp: 1, r: 1, p: 3}, {tp: 2, r: 1, p: 5}, {tp: 1, r: 2, p: 6}, {tp: 2, r: 2, p: 9}]", "1 3|2 4"),
        ("[{tp: 1, r: 1, p: 3}, {tp: 1, r: 2, p: 6}, {tp: 2, r: 3, p: 3}, {tp: 2, r: 4, p: 6}]", "1 2|3 4"),
        ("[{tp: 1, r: [1, 2]}, {tp: 2, r: 4}]", "1 2|3"),
        ("[{m: a, r: 1}, {m: a, r: 2}, {m: b, r: 4}]", "1 2|3"),
        ("[{m: a, r: 1}, {m: b, r: 1}]", "1|2"),
    ] {
        assert_eq!(series(sweep), expected, "{sweep}");
    }
}

#[test]
fn whatever_may_reach_a_server_gets_a_server_for_each_value() {
    let groups = |yaml: &str| {
        let plan = submit(&format!("{yaml}\nrun: bench $rate"), &[]).unwrap().plan;
        (1..=plan.total()).map(|point| plan.server_group(point).unwrap()).collect::<Vec<_>>()
    };
    for yaml in [
        "sweep: {be: [a, b], rate: [1, 2]}\nenv: {BACKEND: $be}\nserver: {run: s, per: []}",
        "sweep: {be: [a, b], rate: [1, 2]}\nderive: {is_a: be == 'a'}\nenv: {A: $is_a}\nserver: {run: s, per: []}",
        "sweep: {VLLM_BACKEND: [a, b], rate: [1, 2]}\nserver: {run: s, per: []}",
        "sweep: {be: [a, b], rate: [1, 2]}\nserver: {run: ./serve.sh, per: []}",
    ] {
        assert_eq!(groups(yaml), [0, 0, 1, 1], "{yaml}");
    }
    let by_round = submit("repeat: 2\nrun: x\nserver: {run: s --seed $BERTH_REPEAT, per: []}", &[]);
    assert!(by_round.err().unwrap().contains("shared between rounds"));
}

#[test]
fn a_servers_warm_up_keeps_that_servers_parameters() {
    let yaml = "sweep: {s: [1, 2], rate: [1, 2]}\nrun: b $rate\nserver: {run: s $s, per: [s]}\nwarmup:";
    let plan = submit(&format!("{yaml} {{with: {{rate: 9}}}}"), &[]).unwrap().plan;
    assert_eq!((plan.server_warmup(3).unwrap().params.to_string().as_str(), plan.warms_nodes()), ("s=2 rate=9", false));
    let plan = submit(&format!("{yaml} {{with: {{rate: 9, s: 7}}}}"), &[]).unwrap().plan;
    assert_eq!((plan.server_warmup(3).unwrap().params.to_string().as_str(), plan.warms_nodes()), ("s=2 rate=9", true));
}
