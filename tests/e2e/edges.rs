//! Each stated limit on a job, at its edge and just past it, on a cluster that must not notice.

use crate::{assert_has, column};
use berth_model::text::joined;
use berth_spec::Plan;
use berth_tests::{Cluster, Daemon, Etcd, is_running, wait_until};
use rustix::process::{Pid, Resource, Rlimit};
use serde_json::{Value, json};

const ADDRESS_SPACE: u64 = 2 << 30;
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const LABELS: usize = 64;
/// The first job, which has succeeded, and the second.
const ENDED: &str = "1";
const BYSTANDER: &str = "2";

/// A cluster on which a bystander's sweep runs, and whose every process has 2 GiB of address space.
struct Lab(Cluster);

impl Lab {
    fn new(etcd: Option<Etcd>) -> Lab {
        let mut cluster = Cluster::new(etcd);
        let labels = (0..LABELS).map(|n| format!("--label=l{n}=v"));
        let flags = Vec::from_iter(labels.chain(["--simulate-gpus=4".to_owned()]));
        cluster.add_agent("a", &Vec::from_iter(flags.iter().map(String::as_str)));
        let limit = Rlimit { current: Some(ADDRESS_SPACE), maximum: Some(ADDRESS_SPACE) };
        let lab = Lab(cluster);
        for daemon in lab.daemons() {
            rustix::process::prlimit(Pid::from_raw(daemon.pid() as i32), Resource::As, limit).unwrap();
        }
        lab.0.write("bin/limited", &format!("#!/bin/bash\nulimit -v {}\nexec ctl \"$@\"", ADDRESS_SPACE >> 10));
        lab.0.ok("limited submit --wait -- true; limited submit --repeat 1000000 --max-parallel 1 -- sleep 0.05");
        lab
    }

    fn daemons(&self) -> [&Daemon; 2] {
        [&self.0.controller, &self.0.agents[0]]
    }

    fn bystanders_points(&self, state: &str) -> u64 {
        self.0.show(BYSTANDER)["points"][state].as_u64().unwrap()
    }

    #[track_caller]
    fn assert_undisturbed(&self, by: &str) {
        let done = self.bystanders_points("succeeded");
        wait_until(&format!("the bystander goes on after {by}"), || self.bystanders_points("succeeded") > done);
        assert_eq!(self.bystanders_points("failed") + self.bystanders_points("lost"), 0, "after {by}");
        assert!(self.daemons().iter().all(|daemon| is_running(daemon.pid())), "a daemon ended after {by}");
        assert_eq!(self.0.controller.log().matches("leading").count(), 1, "an election after {by}");
        assert_eq!(self.0.agents[0].log().matches("connected to").count(), 1, "a new connection after {by}");
    }

    /// `job` makes a job file of a given size. It runs at `most`, and is refused in those words one above.
    #[track_caller]
    fn edge(&self, refusal: &str, most: usize, job: impl Fn(usize) -> String) {
        self.refuses(refusal, &job(most + 1));
        self.0.write("job.yaml", &job(most));
        let id = self.0.ok("limited submit -f job.yaml");
        self.0.ok(&format!("limited wait {id}.1 && limited cancel {id}"));
        self.assert_undisturbed(refusal);
    }

    /// The same, for a job that is accepted but that this cluster can't run.
    #[track_caller]
    fn edge_of_the_queue(&self, refusal: &str, most: usize, job: impl Fn(usize) -> String) {
        self.refuses(refusal, &job(most + 1));
        self.0.write("job.yaml", &job(most));
        self.0.ok("limited cancel $(limited submit -f job.yaml --node elsewhere --allow-unplaceable)");
        self.assert_undisturbed(refusal);
    }

    #[track_caller]
    fn refuses(&self, words: &str, job: &str) {
        self.0.write("job.yaml", job);
        assert_has(self.0.fails(2, "limited submit -f job.yaml"), words);
    }

    #[track_caller]
    fn row(&self, job: &str) -> Value {
        let row = self.0.results(&self.0.submit(job)).remove(0);
        self.assert_undisturbed(job.lines().next().unwrap());
        row
    }
}

/// A job that does nothing, with these fields.
fn job(fields: impl AsRef<str>) -> String {
    format!("run: 'true'\nmax_parallel: 1\n{}", fields.as_ref())
}

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    joined((0..count).map(item), ", ")
}

fn text(bytes: usize) -> String {
    "a".repeat(bytes)
}

/// The largest size below 1,000 that is accepted, where that depends on how regexes are compiled.
fn largest_accepted(job: impl Fn(usize) -> String) -> usize {
    Vec::from_iter(1..1000).partition_point(|size| Plan::from_submitted_json(&job(*size)).is_ok())
}

fn limits_on_files(lab: &Lab) {
    lab.edge("limit of 1 MiB", MIB, |bytes| job(format!("#{}", text(bytes - job("#").len()))));
    lab.edge("limit of 32", 32, |depth| job(format!("x-a: {}{}", "[".repeat(depth - 1), "]".repeat(depth - 1))));
    lab.edge("limit of 64 MiB", 128, |copies| {
        job(format!("x-a: &a {}\nx-b: [{}]", text(MIB / 2 - 200), list(copies - 1, |_| "*a".into())))
    });
    // In JSON, each line takes 1 KiB.
    let lines = |count: usize| format!("{}\n", text(KIB - 3)).repeat(count);
    lab.edge("limit of 32 MiB", 32 * MIB, |bytes| {
        lab.0.write("values", &format!("v\n{}", lines(33 * KIB))[..bytes]);
        job("sweep: {csv: values}")
    });
    lab.edge("limit of 56 MiB", 56 * KIB - 1, |count| {
        lab.0.write("values", &lines(28 * KIB));
        lab.0.write("more", &lines(count - 28 * KIB));
        job("sweep: {v: [{lines: values}, {lines: more}]}")
    });
    lab.edge("limit of 4 MiB", 254, |count| {
        let metrics = list(count, |n| format!("m{n}: *a"));
        job(format!("x-a: &a '(1){}'\nname: {}\nmetrics: {{{metrics}}}", text(16 * KIB - 3), text(20 * KIB)))
    });
    lab.edge("limit of 100 KiB", 100 * KIB, |bytes| {
        lab.0.write("job.sbatch", &format!("#!/bin/sh\n#{}", text(bytes - 11)));
        "run: ./job.sbatch".to_owned()
    });
}

fn limits_on_sweeps(lab: &Lab) {
    lab.edge("limit of 1,000,000 points", 1_000_000, |to| job(format!("sweep: {{n: {{from: 1, to: {to}}}}}")));
    lab.edge("limit of 1,000,000 points", 1000, |rounds| {
        job(format!("sweep: {{n: {{from: 1, to: 1000}}}}\nrepeat: {rounds}"))
    });
    lab.edge("limit of 10,000 different", 10_000, |to| {
        job(format!("sweep: {{n: {{from: 1, to: {to}}}}}\nserver: {{run: echo up $n; sleep 600, ready: up, per: [n]}}"))
    });
    lab.edge("limit of 256 parameters", 256, |count| {
        job(format!("sweep: {{{}}}", list(count, |n| format!("p{n}: 1"))))
    });
    lab.edge("limit of 256 entries", 256, |count| job(format!("derive: {{{}}}", list(count, |n| format!("p{n}: 1")))));
    lab.edge("more than 256 terms", 256, |terms| job(format!("where: {}", joined(vec![1; terms], " + "))));
    // A point takes 500 steps, of which these terms are 492 and their length 7.
    lab.edge("limit of 100,000,000 steps", 200_000, |to| {
        let terms = |count| joined(vec!["n"; count], " + ");
        job(format!(
            "sweep: {{n: {{from: 1, to: {to}}}}}\nderive: {{d: 1 || {}}}\nwhere: 1 || {}",
            terms(247),
            terms(247)
        ))
    });
}

fn limits_on_expansion(lab: &Lab) {
    let most = 128 * KIB - 1;
    lab.edge("limit of 128 KiB", most, |bytes| job(format!("env: {{V: {}}}", text(bytes - 2))));
    lab.edge("limit of 128 KiB", most, |bytes| format!("run: '#{}'", text(bytes - 1)));
    // Only the last point is that long.
    lab.edge("limit of 128 KiB", most, |bytes| {
        format!("run: ['true', '{{p}}{{p}}{}']\nsweep: {{p: [1, {}]}}", text(bytes - 100_000), text(50_000))
    });
    lab.edge("limit of 1 MiB", MIB, |bytes| {
        let copies = list(7, |n| format!("E{}: $E0", n + 1));
        job(format!("env: {{E0: {}, {copies}, E8: {}}}", text(120_000), text(bytes - 8 * 120_000 - 9 * 4 - 5)))
    });
    lab.edge("limit of 100,000 times", 100_000, |count| job(format!("env: {{V: {}}}", "$UNSET".repeat(count))));
    lab.edge("limit of 256 `env` entries", 256, |count| {
        job(format!("env: {{E0: x, {}}}\nname: $E{}", list(count - 1, |n| format!("E{}: $E{n}", n + 1)), count - 1))
    });
    lab.edge("deeper than 32", 32, |depth| job(format!("name: {}x{}", "${UNSET:-".repeat(depth), "}".repeat(depth))));
    lab.edge("limit of 4 KiB", 4 * KIB, |bytes| job(format!("metrics: {{m: {{file: {}}}}}", text(bytes))));
    lab.edge("limit of 4 KiB", 4 * KIB, |bytes| job(format!("node: a\ngpu_ids: '0,1{}'", " ".repeat(bytes - 4))));
}

fn limits_on_counts(lab: &Lab) {
    lab.edge("limit of 10000 entries", 10_000, |count| {
        job(format!("env: {{{}}}", list(count, |n| format!("E{n}: x"))))
    });
    for field in ["after", "after_any"] {
        lab.edge("limit of 10000 entries", 10_000, |count| {
            job(format!("{field}: [{}]", list(count, |_| ENDED.into())))
        });
    }
    lab.edge("limit of 1000 entries", 1000, |count| job(format!("secrets: [{}]", list(count, |_| "HOME".into()))));
    lab.edge("limit of 64 entries", LABELS, |count| {
        job(format!("labels: {{{}}}", list(count, |n| format!("l{n}: v"))))
    });
    lab.edge("0 to 64", 64, |count| job(format!("ports: {count}")));
    lab.edge("0 to 1000", 1000, |count| job(format!("retries: {count}")));
    lab.edge_of_the_queue("0 to 1024", 1024, |count| job(format!("gpus: {count}")));
    lab.edge_of_the_queue("limit of 1000 entries", 1000, |count| {
        job(format!("image: x\nmounts: [{}]", list(count, |n| format!("'/a:/{n}'"))))
    });
}

fn limits_on_metrics(lab: &Lab) {
    let with = |regexes: &mut dyn Iterator<Item = String>| {
        let metrics = serde_json::Map::from_iter(regexes.enumerate().map(|(n, regex)| (format!("m{n}"), regex.into())));
        json!({"run": "echo 1", "metrics": metrics}).to_string()
    };
    lab.edge("limit of 256 metrics", 256, |count| with(&mut (0..count).map(|n| format!(r"{n}: (\d+)"))));
    lab.edge("1 to 128 bytes", 128, |bytes| job(format!("metrics: {{{}: (1)}}", text(bytes))));
    lab.edge("limit of 16 KiB", 16 * KIB, |bytes| with(&mut [format!("(1){}", text(bytes - 3))].into_iter()));
    lab.edge("limit of 128 KiB", 128 * KIB, |bytes| {
        let length = |n: usize| if n == 0 { bytes - 15 * 8 * KIB } else { 8 * KIB };
        with(&mut (0..16).map(|n| format!("(1){n:02}{}", text(length(n) - 5))))
    });
    lab.edge("limit of 64 wide classes", 64, |count| {
        with(&mut [format!(r"(?i)(1){}", r"\pN".repeat(count))].into_iter())
    });
    let one = |count: usize| with(&mut [format!(r"(1)\w{{{count}}}")].into_iter());
    lab.edge("compiles to more than the limit of 1 MiB", largest_accepted(one), one);
    let groups = |count: usize| with(&mut [r"(\d)".repeat(count)].into_iter());
    lab.edge("limit of 64 MiB", largest_accepted(groups), groups);
}

fn the_limit_on_the_inherited_environment(lab: &Lab) {
    let submit = |kib: usize| {
        let variables = format!("for n in {{1..32}}; do export V$n=$(printf %0{}d 0); done", kib * KIB / 32 - 8);
        format!("ulimit -s 16384; {variables}; limited submit --wait -- true")
    };
    assert_has(lab.0.fails(2, &submit(2048 + 1)), "limit of 2 MiB");
    lab.0.ok(&submit(2048 - 8));
    lab.assert_undisturbed("a large environment");
}

fn the_limits_on_a_synced_directory(lab: &Lab) {
    let submit = "limited submit --wait --sync --workdir synced -- true";
    lab.0.ok(&format!("mkdir synced; truncate -s {} synced/data", 256 * MIB + 1));
    assert_has(lab.0.fails(2, submit), "limit of 256");
    lab.0.ok(&format!("truncate -s -1 synced/data; {submit}"));
    lab.assert_undisturbed("a large directory");
    lab.0.ok("cd synced; rm data; seq 0 200000 | xargs touch");
    assert_has(lab.0.fails(2, submit), "limit of 200000 files");
    lab.0.ok(&format!("rm synced/0; {submit}"));
    lab.assert_undisturbed("many files");
}

fn what_only_the_node_can_know(lab: &Lab) {
    lab.0.write(
        "job.yaml",
        &job(format!("env: {{{}}}\nmetrics: {{m: {{file: $E1}}}}", list(6000, |n| format!("E{n}: $LONG")))),
    );
    let long = "export LONG=$(printf %0120000d 0)";
    assert_has(
        lab.0.fails(1, &format!("{long}; limited submit --wait -f job.yaml")),
        "`E8`: the entries expand past the limit of 1 MiB",
    );
    lab.assert_undisturbed("a long inherited value");

    let links = "ln -s . a; ln -s . b; ln -s .. up; mkdir d; echo '{\"m\": 7}' > d/r.json";
    let deep = format!("{}d/r.json", "?/".repeat(30));
    let metrics = format!("metrics: {{m: {{file: '**/r.json'}}, deep: {{file: '{deep}', key: m}}}}");
    let row = lab.row(&format!("run: |\n  cd $BERTH_OUTPUT_DIR; {links}\n{metrics}"));
    assert_eq!([&row["metrics"]["m"], &row["metrics"]["deep"]], [7, 7]);
    lab.0.ok("mkdir loops; ln -s . loops/a; ln -s . loops/b");
    let row = lab.row(&format!("workdir: loops\nrun: |\n  mkdir d; echo '{{\"m\": 8}}' > d/r.json\n{metrics}"));
    assert_eq!([&row["metrics"]["m"], &row["metrics"]["deep"]], [8, 8]);
    let points = lab.0.json("limited submit --dry-run --json --sweep 'f={glob: loops/**/r.json}' -- cat {f}");
    assert_eq!(column(points.as_array().unwrap(), "/params/f"), "loops/d/r.json");

    let write = |count| format!("run: echo {{$(seq -s, -f '\"k%g\":1' {count})}} > $BERTH_OUTPUT_DIR/metrics.json");
    let [within, past] = [256, 257].map(|count| lab.row(&write(count)));
    assert_eq!(
        [&within["metrics"]["k256"], &past["metrics"]["k256"], &within["warnings"]],
        [&json!(1), &json!(1), &json!([])]
    );
    assert_has(&past["warnings"], "limit of 256 metrics");
}

fn what_once_hurt_the_cluster(lab: &Lab) {
    let copies = list(6000, |n| format!("E{}: $E0", n + 1));
    lab.refuses("limit of 1 MiB", &job(format!("env: {{E0: {}, {copies}}}", text(120_000))));
    lab.refuses("limit of 16 KiB", &job(format!(r"metrics: {{m: '(?i)(1){}'}}", r"\p{Any}".repeat(100_000))));
    let metrics = list(250, |n| format!("m{n}: *a"));
    let row = lab.row(&job(format!("x-a: &a '(1){}'\nmetrics: {{{metrics}}}", text(8000))));
    assert_eq!((&row["state"], row["warnings"].as_array().unwrap().is_empty()), (&json!("succeeded"), false));
}

fn take_each_limit_to_its_edge(etcd: Option<Etcd>) {
    let lab = Lab::new(etcd);
    limits_on_files(&lab);
    limits_on_sweeps(&lab);
    limits_on_expansion(&lab);
    limits_on_counts(&lab);
    limits_on_metrics(&lab);
    the_limit_on_the_inherited_environment(&lab);
    what_only_the_node_can_know(&lab);
    what_once_hurt_the_cluster(&lab);
    the_limits_on_a_synced_directory(&lab);
}

#[test]
fn no_job_within_the_limits_hurts_a_cluster_on_the_embedded_store() {
    take_each_limit_to_its_edge(None);
}

#[test]
fn no_job_within_the_limits_hurts_a_cluster_on_etcd() {
    if let Some(etcd) = Etcd::start() {
        take_each_limit_to_its_edge(Some(etcd));
    }
}
