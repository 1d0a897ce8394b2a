//! Tables and reports.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, has, repository};

pub fn has_browser() -> bool {
    let selenium = std::process::Command::new("/usr/bin/python3").args(["-c", "import selenium"]).output();
    has(
        "Chromium and Selenium",
        selenium.is_ok_and(|output| output.status.success()) && std::path::Path::new("/usr/bin/chromedriver").exists(),
    )
}

pub fn check_report(shell: &berth_tests::Shell, flags: &str) {
    shell.ok(&format!(
        "ctl report 1 -o report.html && /usr/bin/python3 {}/tests/browser/check_report.py report.html {flags}",
        repository().display()
    ));
}

const DEMO: &str = r#"
name: <b>demo</b>
sweep:
  label: ['</script><img src=x onerror=alert(1)>', 'a|b']
  batch: [1, 2, 4, 8, 16]
repeat: 2
run: |
  if [ "$label" = 'a|b' ]; then bonus=1000 cost=5; else bonus=0 cost=7; fi
  echo "speed $((100 * batch + 10 * BERTH_REPEAT + bonus)) latency $((cost * batch))"
metrics: {tokens_per_s: 'speed (\d+)', latency_ms: 'latency (\d+)'}
"#;

#[test]
fn text_stays_text_and_numbers_stay_numbers_in_every_format() {
    let cluster = Cluster::simulated(2);
    cluster.results(&cluster.submit(
        r#"
sweep: {p: ['=cmd()', 'a|b', '</script>', '-1.50', '-x', "two\nlines \e[31m\"", '*a_b*']}
run: 'echo "$p" > /dev/null; echo got -0.000123456789'
metrics: {m: 'got (\S+)', none: '(z)'}
"#,
    ));
    let show = |format| cluster.ok(&format!("ctl results 1 --columns id,p,m,none --format {format}"));
    insta::assert_snapshot!(["table", "md", "csv"].map(show).join("\n\n"));
    let header = "id,state,p,m,none,duration_s,energy_j,avg_power_w,peak_memory_mib,node,gpu_model,gpu_ids,driver,power_limit_w,\
                  peak_temperature_c,mean_clock_mhz,git_commit,warnings,reason,job,point,repeat,started_at,reused_from";
    assert_eq!(cluster.ok("ctl results 1 --format csv").lines().next(), Some(header));
    assert_eq!(cluster.results("1")[5]["params"]["p"], "two\nlines \x1b[31m\"");
}

#[test]
fn rows_can_be_filtered_summarised_reduced_to_a_front_and_sorted() {
    let cluster = Cluster::simulated(4);
    cluster.results(&cluster.submit(DEMO));
    let rows = |flags: &str| cluster.json(&format!("ctl results 1 --json {flags}")).as_array().unwrap().clone();
    assert_eq!(
        column(&rows("--where 'batch >= 8 && label == \"a|b\"' --sort -tokens_per_s"), "/id"),
        "1.20 1.10 1.19 1.9"
    );
    assert_eq!(
        column(&rows("--where 'latency_ms < 11' --sort batch:desc,latency_ms"), "/id"),
        "1.7 1.17 1.6 1.16 1.1 1.11"
    );
    let front = rows("--summary --pareto min:latency_ms,max:tokens_per_s");
    assert_eq!(column(&front, "/metrics/tokens_per_s_mean"), "1115 1215 1415 1815 2615");
    assert_eq!(
        (front[0]["metrics"]["tokens_per_s_std"].as_f64(), &front[0]["metrics"]["count"]),
        (Some(50f64.sqrt()), &2.into())
    );
    assert_has(cluster.fails(2, "ctl results 1 --sort latency_s"), "did you mean `latency_ms`?");
    assert_has(cluster.fails(2, "ctl results 1 --metric x=nogroup"), "has no group");
}

#[test]
fn several_jobs_go_in_one_table_while_one_still_runs() {
    let cluster = Cluster::simulated(1);
    cluster.ok(r"ctl submit --wait --sweep a=1 --metric 'x=(\d+)' --run 'echo $a'");
    cluster.ok(&format!(
        r"ctl submit --sweep b=2,3,4 --metric 'y=(\d+)' --run 'echo $b; [ $b = 2 ] || {AWAIT_GO}'; ctl wait 2.1"
    ));
    let expected = "id,state,a,b,x,y\n1.1,succeeded,1,,1,\n2.1,succeeded,,2,,2\n2.2,running,,3,,\n2.3,pending,,4,,";
    assert_eq!(cluster.ok("ctl results 1 2 --format csv --columns id,state,a,b,x,y"), expected);
}

#[test]
fn the_report_works_in_a_browser_with_no_network() {
    if has_browser() {
        let cluster = Cluster::simulated(4);
        cluster.results(&cluster.submit(DEMO));
        check_report(&cluster, "");
    }
}
