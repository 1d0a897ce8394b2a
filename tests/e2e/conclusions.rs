//! `results --best`, `compare` and `plot`.

use crate::{assert_has, column};
use berth_tests::{Cluster, Shell, installed, repository};
use serde_json::json;

/// With `SPEED` at 100, the three repeats give 99, 100 and 101 for each GPU and request, and four GPUs fail at the higher rate.
const JOB: &str = r#"
sweep: {tp: [1, 2, 4], rate: [1, 2]}
repeat: 3
run: echo "speed $(((SPEED + BERTH_REPEAT - 2) * tp * rate))"; [ $((tp * rate)) != ${BROKEN:-8} ]
metrics: {tokens_per_s: 'speed (\d+)'}
"#;

fn run(cluster: &Cluster, variables: &str, flags: &str) {
    cluster.write("job.yaml", JOB);
    cluster.results(&cluster.ok(&format!("{variables} ctl submit -f job.yaml {flags}")));
}

#[test]
fn best_keeps_the_best_successful_row_of_each_group() {
    let cluster = Cluster::simulated(4);
    run(&cluster, "SPEED=100", "");
    let best = |flags: &str, pointer: &str| {
        column(cluster.json(&format!("ctl results 1 --json {flags}")).as_array().unwrap(), pointer)
    };
    assert_eq!(best("--best max:tokens_per_s --by tp", "/metrics/tokens_per_s"), "202 404 404");
    assert_eq!(best("--summary --best 'min:tokens_per_s / rate' --by rate", "/metrics/tokens_per_s_mean"), "100 200");
    assert_has(cluster.fails(2, "ctl results 1 --best max:token_per_s"), "tokens_per_s");
}

#[test]
fn compare_pairs_rows_and_a_gate_fails_on_a_loss_or_on_anything_missing() {
    let mut cluster = Cluster::simulated(4);
    run(&cluster, "SPEED=100 BROKEN=0", "");
    run(
        &cluster,
        "SPEED=90 BROKEN=0",
        "--sweep rate=2.0,1.0 --run 'echo speed $(((SPEED + BERTH_REPEAT - 2) * tp * ${rate%.0}))'",
    );
    run(&cluster, "SPEED=100", "");
    cluster.ok("ctl results 1 --format json > base.json");
    let pairs = cluster.json("ctl compare base.json 2 --json");
    assert_eq!(column(pairs.as_array().unwrap(), "/metrics/tokens_per_s/ratio"), ["0.9"; 6].join(" "));
    let change = &pairs[0]["metrics"]["tokens_per_s"];
    assert_eq!((&pairs[0]["params"], &change["base"]), (&json!({"tp": "1", "rate": "2.0"}), &json!(200)));
    let by_size = cluster.json("ctl compare 1 --by tp --json");
    assert_eq!(column(by_size.as_array().unwrap(), "/metrics/tokens_per_s/ratio"), "2 2 4 4");

    cluster.ok("ctl compare 1 2 --fail-if 'tokens_per_s_high < 0.9'");
    assert_has(cluster.fails(1, "ctl compare 1 2 --fail-if 'tokens_per_s_high < 0.97'"), "holds for tp=1 rate=2.0");
    assert_has(
        cluster.fails(1, "ctl compare 1 3 --fail-if 'tokens_per_s < 0.5'"),
        "(tp=4 rate=2) in job 3 hasn't succeeded",
    );
    assert_has(cluster.fails(1, "ctl compare 1 2 --fail-if 'token_per_s < 0.5'"), "did you mean `tokens_per_s`?");
    assert_has(cluster.fails(1, "ctl compare 1.1 3.1 --fail-if 'tokens_per_s_low > 2'"), "an interval takes repeats");
    assert_has(cluster.fails(2, "ctl compare ./job.yaml 1"), "isn't what `ctl results ID --format json` prints");

    cluster.ok("sed 's/Simulated GPU/H100/; s/\"tp\": *\"4\"/\"tp\": \"8\"/' base.json > other.json");
    cluster.controller.kill();
    let said = cluster.ok("ctl compare base.json other.json 2>&1");
    assert_has(&said, "different hardware");
    assert_has(&said, "(tp=8 rate=1) has no partner in base.json");
}

#[test]
fn compare_agrees_with_scipy() {
    let Some(python) = installed("python/bin/python") else { return };
    let check = format!("{} {}/tests/check_statistics.py", python.display(), repository().display());
    assert_eq!(Shell::default().ok(&check), "200");
}

#[test]
fn a_plot_has_labelled_axes_and_a_legend_in_each_format_and_text_stays_text() {
    let cluster = Cluster::simulated(4);
    run(&cluster, "SPEED=100", "--sweep 'label=<b>&,plain' --where 'tp < 4 || label == \"plain\"'");
    let said =
        cluster.ok("for end in svg png PDF; do ctl plot 1 -x rate -y tokens_per_s --by tp -o plot.$end 2>&1; done");
    assert_has(said, "leaves out 3 rows that failed");
    let svg = cluster.read("plot.svg");
    for text in ["rate", "tokens/s", "&lt;b&gt;&amp;"] {
        assert_has(&svg, text);
    }
    assert!(!svg.contains("<b>"));
    assert_eq!(cluster.ok("head -c 4 plot.png | tail -c 3; head -c 4 plot.PDF"), "PNG%PDF");
    cluster.ok(
        "ctl plot 1 -x tokens_per_s -y duration_s --log-x -o both.svg; ctl plot 1 -x label -y tokens_per_s -o text.svg",
    );
    assert_has(cluster.fails(2, "ctl plot 1 -x rat -y tokens_per_s -o a.svg"), "`rate`");
    assert_has(cluster.fails(2, "ctl plot 1 -x rate -y tokens_per_s -o a.jpg"), "end it in .svg, .png or .pdf");
}
