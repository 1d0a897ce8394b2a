//! The cluster's page. It has only what every user may see, so one stream from the controller serves all of them.

use super::cache::FRESH_FOR;
use super::jobs;
use super::problem::problem;
use super::sessions::Viewer;
use crate::commands::nodes;
use crate::commands::time_limits::NOTABLY_IDLE_MS;
use anyhow::Result;
use berth_proto::v1::{self, node::gpu::State};
use serde::Deserialize;
use serde_json::{Value, json};
use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::sync::watch;

const NODES_PER_PAGE: usize = 24;
const JOBS_SHOWN: usize = 20;
/// The stream goes on for this long after the last request.
const LINGER: Duration = Duration::from_secs(60);
const STALE_AFTER: Duration = Duration::from_secs(5);

pub struct Digest {
    nodes: Vec<v1::Node>,
    /// What is the same on each of its pages.
    summary: Value,
    made_at: Instant,
}

#[derive(Default)]
pub struct Feed {
    latest: watch::Sender<Option<Rc<Digest>>>,
    /// It has one while the stream runs.
    asked_at: Cell<Option<Instant>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Query {
    page: usize,
    node: String,
}

/// Gives the jobs whose GPUs do nothing, those that waste the most first.
fn idlers(nodes: &[v1::Node]) -> Vec<Value> {
    let mut by_holder = BTreeMap::<_, Vec<(&v1::Node, &v1::node::Gpu)>>::new();
    for node in nodes {
        for gpu in node.gpus.iter().filter(|gpu| gpu.idle_ms >= Some(NOTABLY_IDLE_MS)) {
            by_holder.entry(gpu.holder.map(|it| (it.job, it.point))).or_default().push((node, gpu));
        }
    }
    let mut idlers = Vec::from_iter(by_holder.into_values());
    idlers.sort_by_cached_key(|gpus| Reverse(gpus.iter().filter_map(|(_, gpu)| gpu.idle_ms).sum::<u64>()));
    let describe = |gpus: &Vec<(&v1::Node, &v1::node::Gpu)>| {
        let (node, first) = gpus[0];
        json!({
            "id": first.holder.map(|holder| holder.to_string()),
            "name": first.holder_name,
            "user": first.holder_user,
            "node": node.name,
            "gpus": gpus.len(),
            "idle_s": gpus.iter().filter_map(|(_, gpu)| gpu.idle_ms).min().map(|ms| ms / 1000),
        })
    };
    idlers.iter().take(JOBS_SHOWN).map(describe).collect()
}

impl From<v1::Overview> for Digest {
    fn from(v1::Overview { nodes, mut jobs, live_jobs }: v1::Overview) -> Digest {
        let gpus = || nodes.iter().flat_map(|node| &node.gpus);
        let count = |states: &[State]| gpus().filter(|gpu| states.contains(&gpu.state())).count();
        jobs.retain(|job| job.points.is_some_and(|points| points.pending > 0));
        jobs.sort_by_key(|job| (job.is_held, job.queue_position.unwrap_or(u32::MAX), job.id));
        let summary = json!({
            "node_count": nodes.len(),
            "gpus": gpus().count(),
            "free": count(&[State::Free]),
            "held": count(&[State::Allocated]),
            "reserved": count(&[State::Reserved]),
            "unusable": count(&[State::Busy, State::Drained, State::Unhealthy, State::Unknown]),
            "idle": gpus().filter(|gpu| gpu.idle_ms >= Some(NOTABLY_IDLE_MS)).count(),
            "live_jobs": live_jobs,
            "idlers": idlers(&nodes),
            "has_longer_queue": jobs.len() > JOBS_SHOWN,
            "queue": jobs.into_iter().take(JOBS_SHOWN).map(jobs::row).collect::<Value>(),
        });
        Digest { nodes, summary, made_at: Instant::now() }
    }
}

fn with_recent_use(node: &v1::Node) -> Value {
    let mut json = nodes::to_json(node);
    for (shown, gpu) in json["gpus"].as_array_mut().into_iter().flatten().zip(&node.gpus) {
        shown["recent_use"] = gpu.recent_use.iter().map(|percent| Some(*percent).filter(|it| *it <= 100)).collect();
    }
    json
}

impl Digest {
    pub fn page(&self, Query { page, node }: Query) -> Value {
        let matching = Vec::from_iter(self.nodes.iter().filter(|known| known.name.contains(node.trim())));
        let shown = matching.chunks(NODES_PER_PAGE).nth(page).unwrap_or_default();
        let mut json = self.summary.clone();
        json["nodes"] = shown.iter().copied().map(with_recent_use).collect();
        json["pages"] = matching.len().div_ceil(NODES_PER_PAGE).into();
        json
    }
}

impl Feed {
    async fn follow(self: Rc<Self>, viewer: Rc<Viewer>) {
        let request = v1::WatchClusterRequest { is_public: true, interval_ms: Some(FRESH_FOR.as_millis() as u32) };
        let watch = async |mut api: berth_client::Api| {
            let mut overviews = api.watch_cluster(request).await?.into_inner();
            while self.asked_at.get().is_some_and(|at| at.elapsed() < LINGER)
                && let Some(overview) = overviews.message().await?
            {
                self.latest.send_replace(Some(Rc::new(overview.into())));
            }
            Ok(())
        };
        // If this viewer's token is revoked, the next to ask begins anew with theirs.
        let _ = viewer.client.call(watch).await;
        self.asked_at.set(None);
        self.latest.send_replace(None);
    }

    pub async fn latest(self: &Rc<Self>, viewer: &Rc<Viewer>) -> Result<Rc<Digest>> {
        if self.asked_at.replace(Some(Instant::now())).is_none() {
            tokio::task::spawn_local(self.clone().follow(viewer.clone()));
        }
        let mut latest = self.latest.subscribe();
        let is_fresh =
            |digest: &Option<Rc<Digest>>| digest.as_ref().is_some_and(|it| it.made_at.elapsed() < STALE_AFTER);
        let found = tokio::time::timeout(STALE_AFTER, latest.wait_for(is_fresh)).await;
        let found = found.ok().and_then(|found| found.ok()?.clone());
        found.ok_or_else(|| problem(http::StatusCode::BAD_GATEWAY, "the controller doesn't answer"))
    }
}
