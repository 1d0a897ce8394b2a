//! What a user sees for each kind of wrong job file.

mod common;

use common::submit;

fn error(yaml: &str) -> String {
    submit(yaml, &[]).err().unwrap_or_else(|| panic!("accepted: {yaml}"))
}

fn warnings(yaml: &str) -> Vec<String> {
    submit(yaml, &[]).unwrap().warnings.into_iter().map(|warning| warning.message).collect()
}

#[test]
fn errors_give_the_place_and_the_way_out() {
    let mistakes = [
        "name: é\ngpu: 2",
        "gpus: 1\ngpus: 2",
        "gpus: $tpp\nsweep: {tp: [1]}",
        "gpus: $tp\nsweep: {tp: [1, two]}",
        "sweep: {rate: []}",
        "sweep:\n  rate:",
        "sweep: {rate: {from: 1, to: 5, step: 0}}",
        "sweep: {rate: {from: 0, to: 5, times: 2}}",
        "sweep: {rate: {from: 1, to: 5, stp: 2}}",
        "sweep: {rate: {glob: none/*}}",
        "sweep: {PATH: [a]}",
        "sweep: {a: 1, c: [{a: 2}]}",
        "sweep: {csv: a.csv}",
        "sweep: {a: {from: 1, to: 1001}, b: {from: 1, to: 1000}}",
        "sweep: {tp: [1]}\nwhere: tp = 1",
        "sweep: {m: [big]}\nwhere: m * 2 > 1",
        "image: vllm\nmounts: [/data]",
        "timeout: soon",
        "memory: 16",
        "metrics: {speed: 'tok/s: \\d+'}",
        "metrics: {speed: 'x (\\d+)', cost: {expr: energy_j / sped}}",
        "check: served > 0",
        "sweep: {tp: [1, 2]}\nserver: {run: serve $tp, per: []}",
        "secrets: [TOKEN]\nworkdir: /$TOKEN",
        "env: [",
    ];
    insta::assert_snapshot!(mistakes.map(|yaml| error(&format!("run: x\n{yaml}\n"))).join("\n\n"));
}

#[test]
fn what_pasting_leaves_behind_is_named() {
    assert!(error("```yaml\nrun: x\n```").ends_with("line 1 has a Markdown fence: remove the lines with ```"));
    assert!(error("run: x\ngpus:\u{a0}2\nname: y").contains("line 2 has a no-break space"));
    assert!(error("run: x\nenv:\n  B: a\n\tA: b").contains("line 4 has a tab"));
}

#[test]
fn limits_are_named() {
    assert!(error(&format!("run: {}", "x".repeat(1 << 20))).contains("limit of 1 MiB"));
    assert!(error(&format!("run: {}", "[".repeat(100_000))).contains("limit of 32"));
    assert!(error(&format!("run: x\nwhere: {}1", "(".repeat(100_000))).contains("more than 256 terms"));
    let metrics: String = (0..257).map(|n| format!("  m{n}: (x)\n")).collect();
    assert!(error(&format!("run: x\nmetrics:\n{metrics}")).contains("limit of 256 metrics"));
    let bomb: String = (1..12).map(|n| format!("  a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    assert!(error(&format!("run: x\nsweep:\n  a0: &a0 [x]\n{bomb}")).contains("limit of 64 MiB"));
}

#[test]
fn a_parameter_that_the_shell_ate_gets_a_warning() {
    assert_eq!(warnings("run: bench --rate \nsweep: {rate: [1, 2]}"), ["the job names the parameter `rate` nowhere"]);
    for run in ["b $rate", "b ${rate}x", "b $((rate * 2))", "[b, '{rate}']", "python -c 'environ[\"rate\"]'"] {
        assert_eq!(warnings(&format!("run: {run}\nsweep: {{rate: [1, 2]}}")), [""; 0], "{run}");
    }
}

#[test]
fn what_would_quietly_mean_something_else_is_pointed_out() {
    assert_eq!(warnings("run: [b, $r]\nsweep: {r: [1]}"), ["this command runs with no shell, so `$r` stays as it is"]);
    assert_eq!(warnings("run: [bash, -c, b $r]\nsweep: {r: '0,1'}"), [""; 0]);
    assert_eq!(warnings("run: b $r\nsweep: {r: 1..4}"), ["`r` has the one value `1..4`"]);
    assert!(error("server: {run: s, ready: 'localhost:$BERTH_PORT/health'}").ends_with("a URL starts with `http://`"));
    assert!(error("run: b $m\nsweep: {m: [a]}\nwhere: m == a").ends_with("write `\"a\"`"));
}

#[test]
fn per_may_leave_out_what_it_determines() {
    let yaml = "run: b $rate\nserver: {run: s $model $len, ready: up, per: [model]}\nsweep: {rate: [1, 2], c: [{model: a, len: 1}, {model: b, len: 2}]}";
    assert_eq!(warnings(yaml), [""; 0]);
    assert!(error("run: b\nenv: {M: $m}\nserver: {run: s $M, per: []}\nsweep: {m: [a, b]}").contains("leaves out `m`"));
}

#[test]
fn a_comma_in_an_expression_and_a_variable_in_a_value_are_pointed_out() {
    assert!(error("run: x\nmetrics: {a: {expr: round(b, 2)}}").contains("single quotes"));
    let warnings = submit("run: x $out\nenv: {DAY: 1}\nsweep: {out: ['a_${DAY}', $5]}", &[]).unwrap().warnings;
    assert_eq!(warnings[0].message, "`$DAY` in a value of `out` stays as it is");
}

#[test]
fn a_part_of_a_name_and_a_command_in_the_background_are_named_at_submit() {
    let cutoff = "run: b $r\nsweep: {r: [1, 2]}\nmetrics: {p99_ms: 'p99 (\\S+)'}\ncutoff: {axis: r, when: p99 > 5}";
    assert!(error(cutoff).ends_with("did you mean `p99_ms`?"));
    assert!(error("run: b\nserver: {run: x &}").contains("remove the `&`"));
    assert!(warnings("run: nohup x &")[0].starts_with("`run` ends with `&`"));
    assert!(error("run: b\nmeasure: {from: 'a|'}").contains("matches even an empty line"));
    assert!(error("run: b\ncheck: measured_s > 1").contains("add `measure`"));
}

#[test]
fn errors_of_groups_give_the_place_and_the_way_out() {
    let mistakes = [
        "nodes: 0",
        "nodes: 2\npin: true",
        "nodes: 2\ngpu_share: 1GiB",
        "spread: true",
        "servers: {a: {run: s, after: [b]}, b: {run: s, after: [a]}}",
        "servers: {prefill: {run: s}, proxy: {run: s, after: [prefil]}}",
        "servers: {pre-fill: {run: s}}",
        "servers: {node: {run: s}}",
        "servers: {a: {run: s}, A: {run: s}}",
        "servers: {a: {run: s $BERTH_B_ADDRS}}",
        "servers: {a: {run: s --port 8000, copies: 2}}",
        "servers: {a: {run: s, copies: 300}}",
        "servers: {a: {run: s}}\ngpus: 2",
        "servers: {a: {run: s}}\nserver: {run: s}",
        "servers: [a, b]",
        "server: {run: s, copies: 2}",
    ];
    insta::assert_snapshot!(mistakes.map(|yaml| error(&format!("{yaml}\nrun: x"))).join("\n\n"));
}
