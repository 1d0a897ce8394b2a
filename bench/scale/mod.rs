//! One real controller with a thousand nodes of eight GPUs and a hundred thousand jobs, on each store.

mod fleet;
pub mod web;
pub mod wide;

use crate::samples::{cpu_seconds, memory_mib, percentile};
use berth_client::{Connection, Dialer};
use berth_proto::MAX_MESSAGE_BYTES;
use berth_proto::v1::{self, cluster_client::ClusterClient};
use berth_tests::{Cluster, Etcd};
use fleet::{Fleet, GPUS, NODES};
use futures_util::StreamExt;
use rustix::process::{Resource, Rlimit};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

const SLOTS: u64 = NODES * GPUS as u64;
const SAMPLES: u64 = 300;
const PAGE: u32 = 100;
/// Jobs that end in one timing of placements.
const ROUND: u64 = 9000;
const SWEEP: &str =
    "gpus: $tp\nsweep: {tp: [1, 2, 4, 8], rate: {from: 1, to: 500}, batch: {from: 1, to: 500}}\nrun: echo $rate $batch";

struct Bench {
    cluster: Cluster,
    fleet: Arc<Fleet>,
    submitted: AtomicU64,
    figures: Vec<(String, String)>,
}

async fn until(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(600), "the cluster has stalled");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

async fn timed_ms(work: impl Future) -> f64 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_secs_f64() * 1e3
}

impl Bench {
    fn note(&mut self, what: &str, figure: String) {
        eprintln!("{what}: {figure}");
        self.figures.push((what.to_owned(), figure));
    }

    async fn client(&self) -> ClusterClient<Connection> {
        let mut dialer =
            Dialer::new(&self.cluster.variables["BERTH_ADDR"], &self.cluster.variables["BERTH_TOKEN"]).unwrap();
        ClusterClient::new(dialer.dial().await.unwrap()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Each job has a command and a timeout of its own, and all have one shell's environment.
    async fn submit(&self, mut client: ClusterClient<Connection>) -> u64 {
        let number = self.submitted.fetch_add(1, Relaxed);
        let variable =
            |n| v1::environment::Variable { name: format!("VARIABLE_{n}").into(), value: "x".repeat(50).into() };
        let request = v1::SubmitRequest {
            key: berth_host::random_id().unwrap(),
            job_json: format!(r#"{{"run": "python infer.py --seed {number}", "timeout": "{}"}}"#, 3600 + number),
            environment: Some(v1::Environment { variables: (0..30).map(variable).collect(), ..Default::default() }),
            ..Default::default()
        };
        client.submit(request).await.unwrap().into_inner().job
    }

    async fn fill_queue_to(&self, jobs: u64) {
        let (client, total) = (self.client().await, self.fleet.started.load(Relaxed).max(SLOTS) + jobs);
        let missing = futures_util::stream::iter(self.submitted.load(Relaxed)..total);
        missing.for_each_concurrent(128, async |_| _ = self.submit(client.clone()).await).await;
        until(|| self.fleet.started.load(Relaxed) >= SLOTS).await;
    }

    /// Medians and 99th percentiles of a submit, of `show` for the last job in the queue, and of a page of waiting jobs and of ended ones.
    async fn answers_ms(&self) -> [(f64, f64); 4] {
        let (mut client, mut samples) = (self.client().await, [const { Vec::new() }; 4]);
        for sample in 0..SAMPLES {
            let mut job = 0;
            samples[0].push(timed_ms(async { job = self.submit(client.clone()).await }).await);
            samples[1].push(
                timed_ms(async { client.get_job(v1::GetJobRequest { job, with_definition: false }).await.unwrap() })
                    .await,
            );
            for (kind, with_ended, after) in [(2, false, job - u64::from(PAGE) - sample), (3, true, sample * 20)] {
                let request = v1::ListJobsRequest { with_ended, after, limit: Some(PAGE), ..Default::default() };
                let list =
                    async { client.list_jobs(request).await.unwrap().into_inner().message().await.unwrap().unwrap() };
                samples[kind].push(timed_ms(async { assert_eq!(list.await.jobs.len(), PAGE as usize) }).await);
            }
        }
        samples.map(|samples| (percentile(&samples, 0.5), percentile(&samples, 0.99)))
    }

    async fn placements_per_s(&self, count: u64) -> f64 {
        let goal = self.fleet.started.load(Relaxed) + count;
        self.fleet.let_end(count);
        count as f64 * 1e3 / timed_ms(until(|| self.fleet.started.load(Relaxed) >= goal)).await
    }

    async fn idle_pct(&self) -> f64 {
        let before = cpu_seconds(self.cluster.controller.pid());
        tokio::time::sleep(Duration::from_secs(10)).await;
        (cpu_seconds(self.cluster.controller.pid()) - before) * 10.0
    }

    fn fsync_ms(&self) -> f64 {
        let mut file = std::fs::File::create(self.cluster.state("floor")).unwrap();
        let mut sample = |_| {
            let began = Instant::now();
            file.write_all(&[0; 4096]).and_then(|()| file.sync_all()).unwrap();
            began.elapsed().as_secs_f64() * 1e3
        };
        percentile(&Vec::from_iter((0..SAMPLES).map(&mut sample)), 0.5)
    }

    async fn run(&mut self) {
        self.note("one fsync of 4 KiB, ms", format!("{:.2}", self.fsync_ms()));
        tokio::time::sleep(Duration::from_secs(3)).await;
        self.note("idle with no jobs, % of a core", format!("{:.1}", self.idle_pct().await));
        let resident = |bench: &Bench| memory_mib(bench.cluster.controller.pid(), "status", "VmRSS");
        self.cluster.write("sweep.yaml", SWEEP);
        for (what, flags) in [("", ""), (", with `where`", "--where 'tp * batch < 3000'")] {
            let (before, began) = (resident(self), Instant::now());
            self.cluster.ok(&format!("ctl submit -f sweep.yaml {flags} --node absent --allow-unplaceable > id"));
            self.note(
                &format!("`ctl submit` of 1,000,000 points{what}: s, MiB"),
                format!("{:.2}, {:+.0}", began.elapsed().as_secs_f64(), resident(self) - before),
            );
            self.cluster.ok("ctl cancel $(< id)");
        }

        self.fill_queue_to(10_000).await;
        let slow_start = self.placements_per_s(ROUND).await;
        self.fill_queue_to(10_000).await;
        let few = self.answers_ms().await;
        self.fill_queue_to(100_000).await;
        let many = self.answers_ms().await;
        for (what, ((before, _), (median, p99))) in
            ["submit", "`show`", "a page of `jobs`"].into_iter().zip(few.into_iter().zip(many))
        {
            self.note(
                &format!("{what} with 100,000 queued: median, p99 ms (ratio to 10,000)"),
                format!("{median:.1}, {p99:.1} ({:.2})", median / before),
            );
        }
        self.note("idle with 100,000 queued, % of a core", format!("{:.1}", self.idle_pct().await));
        self.note(
            "peak memory so far, MiB",
            format!("{:.0}", memory_mib(self.cluster.controller.pid(), "status", "VmHWM")),
        );

        let (started, began) = (self.fleet.started.load(Relaxed), Instant::now());
        self.cluster.controller.restart();
        until(|| self.fleet.connected.load(Relaxed) < NODES).await;
        self.fleet.let_end(1);
        until(|| self.fleet.started.load(Relaxed) > started).await;
        let first_s = began.elapsed().as_secs_f64();
        until(|| self.fleet.connected.load(Relaxed) == NODES).await;
        self.note(
            "from kill -9 to a new start, and to all nodes back, s",
            format!("{first_s:.1}, {:.1}", began.elapsed().as_secs_f64()),
        );

        let rate = self.placements_per_s(ROUND).await;
        self.note(
            "placements a second with 100,000 queued (ratio to 10,000)",
            format!("{rate:.0} ({:.2})", rate / slow_start),
        );
        self.note("placements a second over the next 80,000", format!("{:.0}", self.placements_per_s(80_000).await));
        let [.., (median, p99)] = self.answers_ms().await;
        self.note(
            "a page of `jobs --all` with 100,000 ended: median, p99 ms (ratio to 10,000)",
            format!("{median:.1}, {p99:.1} ({:.2})", median / few[3].0),
        );
        self.note(
            "peak memory after the restart, MiB",
            format!("{:.0}", memory_mib(self.cluster.controller.pid(), "status", "VmHWM")),
        );
    }
}

/// Runs `work` on a new controller with a fleet of so many nodes.
fn with_fleet<T>(nodes: u64, etcd: Option<Etcd>, work: impl AsyncFnOnce(&mut Bench) -> T) -> T {
    let files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut shell = berth_tests::Shell::default();
    if etcd.is_some() {
        shell.export("BERTH_OBJECT_STORE", shell.state("objects").display());
    }
    let cluster = Cluster::in_shell(shell, etcd);
    let token = std::fs::read_to_string(cluster.state("controller/join.token")).unwrap();
    let dialer = Dialer::new(&cluster.variables["BERTH_ADDR"], &token).unwrap();
    // One thread for the nodes, and this one for the clients.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(async {
        let mut bench =
            Bench { cluster, fleet: Fleet::start(&dialer, nodes), submitted: AtomicU64::new(0), figures: Vec::new() };
        until(|| bench.fleet.connected.load(Relaxed) == nodes).await;
        work(&mut bench).await
    })
}

/// Prints the figures that `work` notes.
fn run(store: &str, etcd: Option<Etcd>, work: impl AsyncFnOnce(&mut Bench)) {
    let figures = with_fleet(NODES, etcd, async |bench| {
        work(bench).await;
        std::mem::take(&mut bench.figures)
    });
    let rows: String = figures.iter().map(|(what, figure)| format!("| {what} | {figure} |\n")).collect();
    println!("| | {store} |\n| --- | ---: |\n{rows}");
}

pub fn on_the_embedded_store() {
    run("embedded", None, Bench::run)
}

pub fn on_etcd() {
    Etcd::start().into_iter().for_each(|etcd| run("etcd", Some(etcd), Bench::run))
}
