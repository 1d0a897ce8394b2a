//! Fair share: what each user has had lately, holds now, and may hold.

use crate::Scheduler;
use crate::fit::When;
use crate::job::Job;
use crate::node::Node;
use crate::types::Owner;
use berth_spec::Request;
use std::sync::Arc;
use std::time::Duration;

const HALF_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default)]
pub(crate) struct Account {
    pub max_gpus: Option<u32>,
    pub held: u32,
    /// GPU-seconds, decayed until `as_of`.
    used: f64,
    as_of: Duration,
}

/// What is left of `gpu_seconds` after `age`.
pub fn decayed(gpu_seconds: f64, age: Duration) -> f64 {
    gpu_seconds * 0.5f64.powf(age.div_duration_f64(HALF_LIFE))
}

impl Account {
    /// What runs counts as it runs, so a user needn't wait for a long job to end before it weighs.
    fn used_at(&self, now: Duration) -> f64 {
        let age = now.saturating_sub(self.as_of);
        let mean_life = HALF_LIFE.as_secs_f64() / std::f64::consts::LN_2;
        decayed(self.used, age) + f64::from(self.held) * mean_life * (1.0 - decayed(1.0, age))
    }

    pub fn charge(&mut self, gpu_seconds: f64) {
        self.used = (self.used + gpu_seconds).max(0.0);
    }
}

impl Node {
    /// An exclusive job keeps others from all of the node's GPUs, so it counts as that many.
    pub fn charge_for(&self, request: &Request) -> u32 {
        if request.exclusive { request.gpus.max(self.info.gpus.len() as u32) } else { request.gpus }
    }
}

impl Scheduler {
    /// Brought up to date, so that it can be changed.
    pub(crate) fn account(&mut self, owner: &Owner) -> &mut Account {
        let account = self.accounts.entry(owner.clone()).or_default();
        (account.used, account.as_of) = (account.used_at(self.now), self.now);
        account
    }

    /// In GPU-milliseconds. Lower goes first.
    pub(crate) fn share(&self, owner: &Owner) -> u64 {
        self.accounts.get(owner).map_or(0, |account| (account.used_at(self.now) * 1e3) as u64)
    }

    /// The fewest GPUs that it could count as, on any node that could run it.
    pub(crate) fn least_charge(&self, request: &Arc<Request>) -> u32 {
        if !request.exclusive {
            return request.gpus;
        }
        let need = request.clone().into();
        let able = self.nodes.values().filter(|node| node.fit(&need, When::Ever).is_ok());
        able.map(|node| node.charge_for(request)).min().unwrap_or(request.gpus)
    }

    /// The owner's cap, if it keeps the lane from starting. Work that counts as no GPU is never capped.
    pub(crate) fn cap_in_the_way(&self, job: &Job, lane: usize) -> Option<u32> {
        self.accounts.get(&job.settings.owner)?.max_gpus?;
        let gpus = self.least_charge(&job.lanes[lane].request);
        self.exceeded_cap(&job.settings.owner, gpus).filter(|_| gpus > 0)
    }

    pub(crate) fn is_within_cap(&self, job: &Job, request: &Request, node: &Node) -> bool {
        let gpus = node.charge_for(request);
        !request.exclusive || gpus == 0 || self.exceeded_cap(&job.settings.owner, gpus).is_none()
    }

    /// The owner's cap, if `more` GPUs would exceed it.
    pub(crate) fn exceeded_cap(&self, owner: &Owner, more: u32) -> Option<u32> {
        let account = self.accounts.get(owner)?;
        account.max_gpus.filter(|most| account.held + more > *most)
    }
}
