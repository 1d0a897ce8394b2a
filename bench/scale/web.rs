//! How long the web page takes on a large cluster, beside one of a tenth of its size.

use super::{Bench, GPUS, NODES, timed_ms, until, with_fleet};
use crate::samples::percentile;
use futures_util::StreamExt;
use serde_json::Value;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::time::sleep;

/// A page asks this often.
const POLL: Duration = Duration::from_millis(400);
const SAMPLES: usize = 11;
/// Job 1 has the log, and job 2 is the sweep.
const PAGES: [(&str, &str); 8] = [
    ("the cluster", "cluster?"),
    ("jobs", "jobs?"),
    ("jobs of a user who has none", "jobs?user=nobody&"),
    ("jobs that run", "jobs?state=running&"),
    ("a sweep", "jobs/2?"),
    ("a page of its points", "jobs/2/points?page=10&"),
    ("a log", "jobs/1/log?"),
    ("results", "results?jobs=2&"),
];

struct Browser {
    http: reqwest::Client,
    site: String,
    session: String,
}

impl Browser {
    async fn open(link: &str) -> Browser {
        berth_client::choose_tls_provider();
        let (site, key) = link.split_once("/#key=").unwrap();
        let http = reqwest::Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
        let answer = http.post(format!("{site}/api/session")).body(key.to_owned()).send().await.unwrap();
        let answer: Value = serde_json::from_str(&answer.text().await.unwrap()).unwrap();
        Browser { http, site: site.to_owned(), session: answer["session"].as_str().unwrap().to_owned() }
    }

    async fn get(&self, path: &str) -> String {
        let answer = self.http.get(format!("{}/api/{path}", self.site)).bearer_auth(&self.session).send().await;
        answer.unwrap().error_for_status().unwrap().text().await.unwrap()
    }

    async fn poll_until(&self, path: &str, part: &str) {
        while !self.get(path).await.contains(part) {
            sleep(POLL).await;
        }
    }
}

async fn fill(bench: &mut Bench, nodes: u64) {
    bench.cluster.add_agent("real", &["--simulate-gpus", "0"]);
    let print = format!("yes a line of the log | head -c {}", (1 << 30) * nodes / NODES);
    bench.cluster.ok(&format!("ctl submit --gpus 0 --node real --follow --run '{print} || true' > /dev/null"));
    let points = nodes * 10;
    bench.fleet.let_end(points);
    let id = bench.cluster.submit(&format!("sweep: {{tp: [1, 2], rate: {{from: 1, to: {}}}}}\nrun: x", points / 2));
    until(|| bench.fleet.started.load(Relaxed) == points).await;
    bench.cluster.ok(&format!("ctl wait {id}"));
    bench.fleet.let_end(0);
    let client = bench.client().await;
    let jobs = futures_util::stream::iter(0..nodes * 100);
    jobs.for_each_concurrent(128, async |_| _ = bench.submit(client.clone()).await).await;
    until(|| bench.fleet.started.load(Relaxed) == points + nodes * u64::from(GPUS)).await;
}

async fn measure(bench: &mut Bench, nodes: u64) -> Vec<(String, f64)> {
    fill(bench, nodes).await;
    let mut figures = vec![("the controller with no tab, % of a core".to_owned(), bench.idle_pct().await)];
    let _server = bench.cluster.spawn("link", "ctl web 2>/dev/null");
    let browser = Browser::open(&bench.cluster.await_line("link")).await;
    for (what, path) in PAGES {
        let mut samples = Vec::new();
        // Each has an address of its own, so that none gets an answer that was kept.
        for sample in 0..SAMPLES {
            sleep(POLL / 4).await;
            samples.push(timed_ms(browser.get(&format!("{path}sample={sample}"))).await);
        }
        figures.push((format!("{what}, ms"), percentile(&samples, 0.5)));
    }

    for (what, path) in [("a drain shows", "cluster"), ("a new job shows", "jobs")] {
        let mut slowest = 0f64;
        for sample in 0..SAMPLES {
            let word = format!("change-{sample}");
            let make = async {
                sleep(POLL * sample as u32 / SAMPLES as u32).await;
                let command = if path == "jobs" { "submit --run x --name" } else { "drain n0000 --reason" };
                bench.cluster.ok(&format!("ctl undrain n0000; ctl {command} {word}"));
                std::time::Instant::now()
            };
            let (made_at, ()) = tokio::join!(make, browser.poll_until(path, &word));
            slowest = slowest.max(made_at.elapsed().as_secs_f64() * 1e3);
        }
        figures.push((format!("{what}, at most after ms"), slowest));
    }

    for tabs in [1, 100] {
        let tab = async |number: u32| {
            sleep(POLL * number / tabs).await;
            tokio::join!(browser.poll_until("cluster", "never"), browser.poll_until("jobs", "never"))
        };
        let percent = tokio::select! {
            percent = bench.idle_pct() => percent,
            _ = futures_util::future::join_all((0..tabs).map(tab)) => unreachable!(),
        };
        figures.push((format!("the controller with {tabs} of each of the first two open, % of a core"), percent));
    }
    figures
}

pub fn run() {
    let [small, large] = [NODES / 10, NODES].map(|nodes| with_fleet(nodes, None, async |it| measure(it, nodes).await));
    println!("| | a tenth | full size | ratio |\n| --- | ---: | ---: | ---: |");
    for ((what, small), (_, large)) in small.into_iter().zip(large) {
        println!("| {what} | {small:.1} | {large:.1} | {:.1} |", large / small);
    }
}
