//! Keeps looking at the GPUs, lets go of those that are drained, and looks for those that are missing.

use super::inventory::Offer;
use super::{Gpu, Gpus};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::JoinSet;

/// Each look lists the processes, which disturbs the jobs on all GPUs.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

impl Gpus {
    /// What is undrained may have been reset or changed meanwhile, so the GPUs are then described anew.
    pub fn set_drained(&self, indexes: BTreeSet<u32>) {
        if !self.drained.send_replace(indexes.clone()).is_subset(&indexes) {
            self.undrained.notify_one();
        }
    }

    pub(super) fn is_drained(&self, gpu: &Gpu) -> bool {
        self.drained.borrow().contains(&gpu.info.index)
    }

    pub async fn look_at_all(self: &Arc<Self>) {
        let gpus = self.offer.lock().gpus.clone();
        let look = |(gpus, gpu): (Arc<Gpus>, Arc<Gpu>)| async move { gpus.look(&gpu).await };
        JoinSet::from_iter(gpus.into_iter().map(|gpu| (self.clone(), gpu)).map(look)).join_all().await;
    }

    async fn watch_one(self: Arc<Self>, gpu: Arc<Gpu>) {
        let mut drains = self.drained.subscribe();
        loop {
            let is_needed = self.change(&gpu.key, |state| !state.holders.is_empty() || state.unrestored.is_some());
            let age = gpu.latest.borrow().as_ref().map_or(LOOK_INTERVAL, |(at, _)| at.elapsed());
            let mut pause = LOOK_INTERVAL;
            if !is_needed && self.is_drained(&gpu) {
                gpu.let_go();
                self.change(&gpu.key, |state| state.reading = None);
            } else if age < LOOK_INTERVAL {
                pause -= age;
            } else {
                // A new library may not work with the running driver, and a job's settings must still be put back.
                if !is_needed && gpu.try_call(|device| device.is_outdated()).await == Some(true) {
                    gpu.let_go();
                }
                self.look(&gpu).await;
            }
            let _ = tokio::time::timeout(pause, drains.changed()).await;
        }
    }

    /// Watches each GPU by itself, so that one which hangs doesn't blind the agent to the others.
    pub async fn watch(self: Arc<Self>) {
        let mut failing_since = Instant::now();
        loop {
            let gpus = self.offer.lock().gpus.clone();
            let _watchers = JoinSet::from_iter(gpus.iter().map(|gpu| self.clone().watch_one(gpu.clone())));
            let offer = loop {
                let pause = (failing_since.elapsed() / 4).clamp(LOOK_INTERVAL, LONGEST_PAUSE);
                if tokio::time::timeout(pause, self.undrained.notified()).await.is_ok() {
                    failing_since = Instant::now();
                } else if !self.lacks_something() {
                    continue;
                }
                if let Some(offer) = self.discover_again(&gpus).await {
                    break offer;
                }
            };
            *self.offer.lock() = offer;
            self.announce_offer();
            self.news.notify_one();
        }
    }

    /// A GPU that is drained isn't asked, since that would open it.
    fn lacks_something(&self) -> bool {
        let offer = self.offer.lock();
        let is_worth_asking = offer.failures.keys().any(|index| !self.drained.borrow().contains(index));
        is_worth_asking || (offer.failures.is_empty() && !offer.inventory.problem.is_empty())
    }

    /// A driver that fails as a whole leaves the GPUs known, and each then says what is wrong with it.
    async fn discover_again(&self, earlier: &[Arc<Gpu>]) -> Option<Offer> {
        if self.is_simulated() {
            return None;
        }
        let under_way = self.first_discovery.lock().take();
        let discovery = under_way.unwrap_or_else(|| super::discover(&self.driver)).await.ok()?.ok()?;
        (earlier.is_empty() || !discovery.gpus.is_empty()).then(|| Offer::new(&self.config, discovery, earlier))
    }
}
