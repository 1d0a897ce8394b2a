//! Memory grows no faster than the job needs. Each figure is the rise over what the process takes for a trivial job.

use crate::{assert_has, column, fake_nodes};
use berth_tests::{Cluster, Daemon, Shell};

const MB: u64 = 1_000_000;
const PEAK: &str = "import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=open('out', 'w'), check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";

/// The most that `ctl` held, in bytes. What it printed is in the file `out`.
fn peak_of_ctl(shell: &Shell, arguments: &str) -> u64 {
    shell.write("peak.py", PEAK);
    shell.ok(&format!("ulimit -v 2097152; python3 peak.py ctl {arguments}")).parse::<u64>().unwrap() * 1024
}

/// `VmRSS` is what it holds now, and `VmHWM` the most that it has held.
fn memory(daemon: &Daemon, figure: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
}

#[track_caller]
fn assert_rise(what: &str, before: u64, after: u64, most: u64) {
    let rise = after.saturating_sub(before);
    println!("{what}: {} MB, up {} MB", after / MB, rise / MB);
    assert!(rise <= most, "{what} took {rise} bytes more, which is over {most}");
}

#[test]
fn a_sweep_from_a_file_takes_at_most_ten_times_that_file() {
    let cluster = Cluster::new(None);
    let submit = "submit --allow-unplaceable -f job.yaml";
    cluster.write("job.yaml", "run: echo $lr $batch $seed");
    let idle = peak_of_ctl(&cluster, submit);
    let rows: String = (0..100_000).map(|row| format!("0.{row:06},{},{row}\n", 1000 + row % 64)).collect();
    let lines: String = (0..300_000).map(|row| format!("{row}\n")).collect();
    for (sweep, file) in [("{csv: values}", format!("lr,batch,seed\n{rows}")), ("{seed: {lines: values}}", lines)] {
        let most = 10 * file.len() as u64;
        cluster.write("values", &file);
        let job = |number| cluster.write("job.yaml", &format!("run: echo $lr $batch $seed {number}\nsweep: {sweep}"));
        job(0);
        assert_rise(&format!("ctl, for {sweep}"), idle, peak_of_ctl(&cluster, submit), most);
        const JOBS: u64 = 8;
        let before = memory(&cluster.controller, "VmRSS");
        for number in 1..=JOBS {
            job(number);
            cluster.ok(&format!("ctl {submit}"));
        }
        let after = memory(&cluster.controller, "VmRSS");
        assert_rise(&format!("the controller, for {JOBS} of {sweep}"), before, after, JOBS * most);
    }
}

#[test]
fn metric_files_of_any_shape_take_little_of_the_agents_memory() {
    let cluster = Cluster::simulated(1);
    cluster.ok("ctl submit --wait -- true");
    let idle = memory(&cluster.agents[0], "VmHWM");
    let metrics = |file: &str, key: fn(usize) -> String| {
        String::from_iter((0..250).map(|n| format!("  m{n}: {{file: {file}, key: '{}'}}\n", key(n))))
    };
    let keys = berth_model::text::joined((0..1_000_000).map(|n| format!(r#""k{n}":{n}"#)), ",");
    let numbers = format!("[{}7]", "1,".repeat(8 << 20));
    let cases = [
        ("metrics.json", format!("{{{keys}}}"), String::new(), ("k255", "255")),
        ("metrics.json", format!(r#"{{"text": "{}", "x": 7}}"#, "a".repeat(128 << 20)), String::new(), ("x", "7")),
        ("r.json", format!("{{{keys}}}"), metrics("r.json", |n| format!("k{}", 4000 * n)), ("m249", "996000")),
        ("r.json", numbers, metrics("r.json", |n| format!("-{}", 1 + n * n * n)), ("m0", "7")),
        ("r.csv", format!("x,y\n1,2\n{}", ",".repeat(15 << 20)), metrics("r.csv", |_| "x".into()), ("m0", "null")),
    ];
    for (file, text, metrics, (name, value)) in cases {
        cluster.write("made", &text);
        let metrics = if metrics.is_empty() { metrics } else { format!("metrics:\n{metrics}") };
        // It ends up with the outputs, which needn't be shipped for this.
        let place = if file == "metrics.json" { "$BERTH_OUTPUT_DIR/" } else { "" };
        let rows = cluster.results(&cluster.submit(&format!("run: cp made {place}{file}\n{metrics}")));
        assert_eq!(column(&rows, &format!("/metrics/{name}")), value, "{}", rows[0]["warnings"][0]);
        assert_rise(&format!("the agent, for {file}"), idle, memory(&cluster.agents[0], "VmHWM"), 60 * MB);
    }
}

/// Gives what `ctl` takes for one row.
fn run_sweep(cluster: &Cluster, points: u32) -> u64 {
    cluster
        .ok(&format!("ctl wait $(ctl submit --allow-unplaceable --sweep 'n={{from: 1, to: {points}}}' -- echo {{n}})"));
    peak_of_ctl(cluster, "results 1.1")
}

#[test]
fn results_of_many_rows_and_metrics_take_under_80_bytes_a_value() {
    const ROWS: u32 = 2000;
    let cluster = Cluster::new(None);
    let metrics = |point| (0..256).map(|n| (format!("metric_{n}"), f64::from(point) + f64::from(n) / 8.0)).collect();
    let _nodes = fake_nodes::start(&cluster, 1, 64, metrics);
    let idle = run_sweep(&cluster, ROWS);
    let commands = ["", "--json", "--format csv", "--summary --columns n,metric_7_mean"];
    for command in commands.map(|flags| format!("results 1 {flags}")).iter().chain([&"report 1 -o out".to_owned()]) {
        assert_rise(command, idle, peak_of_ctl(&cluster, command), u64::from(ROWS) * 256 * 80);
        assert_has(cluster.read("out"), &format!("{ROWS}.875"));
    }
}

#[test]
fn results_of_points_with_metrics_of_their_own_grow_with_the_values_that_exist() {
    let cluster = Cluster::new(None);
    let metrics = |point| (0..256).map(|n| (format!("p{point}.m{n}"), f64::from(n))).collect();
    let _nodes = fake_nodes::start(&cluster, 1, 64, metrics);
    let idle = run_sweep(&cluster, 300);
    for command in ["results 1 --json --summary", "report 1 -o out", "results 1 --json"] {
        assert_rise(command, idle, peak_of_ctl(&cluster, command), 100 * MB);
        assert!(cluster.read("out").len() < 10_000_000);
    }
    let rows = cluster.json("cat out");
    assert_eq!((rows[299]["metrics"].as_object().unwrap().len(), &rows[299]["metrics"]["p300.m9"]), (256, &9.into()));
    let counts = cluster.ok("ctl results 1.1 1.2 --summary --format csv --columns p1.m9_count,p1.m9_mean");
    assert_eq!(counts, "p1.m9_count,p1.m9_mean\n1,9\n0,");
}
