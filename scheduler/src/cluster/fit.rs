//! Whether a request fits a node, and where. Placement, reservations, refusals and reasons all ask here.

use super::gpu_set::{GpuSet, Quality, members};
use super::node::Node;
use super::usage::Usage;
use berth_model::{GpuInfo, JobId, Link, Place, Site};
use berth_spec::Request;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// A request, with the limits that its job's earlier points have put on it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    pub request: Arc<Request>,
    pub model: Option<String>,
    pub pin: Option<Site>,
    /// The longest that it can take, if it has a timeout.
    pub lasts: Option<Duration>,
    /// Its rank, if it is preemptible.
    pub preemptible_at: Option<i32>,
    pub shunned: Vec<Place>,
}

impl From<Arc<Request>> for Need {
    fn from(request: Arc<Request>) -> Need {
        Need { request, model: None, pin: None, lasts: None, preemptible_at: None, shunned: Vec::new() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum When<'a> {
    /// For this job, with what is in use and reserved.
    Now(JobId),
    /// Once the jobs that will end have ended.
    Eventually,
    /// If only this were in use.
    Given(&'a Usage),
    /// If the node were empty.
    Ever,
}

/// Why not, in the order in which it is checked: a later cause is a nearer miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misfit {
    OtherNode,
    Labels,
    Cpus,
    Memory,
    GpuCount,
    GpuIds,
    GpuModel,
    GpuMemory,
    GpuShare,
    NoControl,
    PowerRange,
    ClockRange,
    SweepModel,
    SlowLinks,
    Unreachable,
    Closed,
    Shunned,
    Exclusive,
    NotEmpty,
    GpusInUse,
    CpusInUse,
    MemoryInUse,
    SlotsInUse,
}

impl Misfit {
    pub fn is_permanent(self) -> bool {
        self < Misfit::Unreachable
    }
}

/// Lower is better: away from a failure, then the best links, then the tightest fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    pub avoided: u32,
    still_held: u32,
    pub worst_link: Link,
    /// For a share, what it leaves of its GPU. One that is still whole comes last.
    gap_mib: u64,
    left_over: u32,
    quality: Quality,
    pub gpus: GpuSet,
}

type GpuFilter<'a> = &'a dyn Fn(&GpuInfo) -> bool;

/// Cards report up to 8% less than the size that they are sold as.
fn has_memory(gpu: &GpuInfo, wanted_mib: u64) -> bool {
    wanted_mib == 0 || gpu.memory_mib.is_some_and(|total| total as f64 >= wanted_mib as f64 * 0.92)
}

fn in_range(value: Option<u32>, range: &Option<RangeInclusive<u32>>) -> bool {
    value.is_none_or(|value| range.as_ref().is_some_and(|range| range.contains(&value)))
}

impl Node {
    /// The GPUs that are of the right kind, whatever they are doing.
    pub fn eligible(&self, need: &Need) -> Result<GpuSet, Misfit> {
        let request = &*need.request;
        let pinned_elsewhere = need.pin.as_ref().is_some_and(|pin| pin.node != self.name);
        if pinned_elsewhere || request.node.as_ref().is_some_and(|node| **node != *self.name) {
            return Err(Misfit::OtherNode);
        } else if request.labels.iter().any(|(key, value)| self.info.labels.get(key) != Some(value)) {
            return Err(Misfit::Labels);
        } else if u64::from(request.millicpus) > self.info.millicpus {
            return Err(Misfit::Cpus);
        } else if request.memory_mib > self.info.memory_mib {
            return Err(Misfit::Memory);
        }
        let changes_settings = request.power_limit_mw.is_some() || request.gpu_clock_mhz.is_some();
        let is_model = |gpu: &GpuInfo, part: &String| gpu.model.to_lowercase().contains(part);
        let filters: [(Misfit, GpuFilter<'_>); 9] = [
            (Misfit::GpuCount, &|_| true),
            (Misfit::GpuIds, &|gpu| request.gpu_ids.is_empty() || request.gpu_ids.contains(&gpu.index)),
            (Misfit::GpuIds, &|gpu| need.pin.as_ref().is_none_or(|pin| pin.gpus.contains(&gpu.index))),
            (Misfit::GpuModel, &|gpu| request.gpu_model.as_ref().is_none_or(|part| is_model(gpu, part))),
            (Misfit::GpuMemory, &|gpu| has_memory(gpu, request.gpu_memory_mib)),
            (Misfit::GpuShare, &|gpu| request.gpu_share_mib <= gpu.shareable_mib),
            (Misfit::NoControl, &|gpu| gpu.controllable || !changes_settings),
            (Misfit::PowerRange, &|gpu| in_range(request.power_limit_mw, &gpu.power_range_mw)),
            (Misfit::ClockRange, &|gpu| in_range(request.gpu_clock_mhz, &gpu.clock_range_mhz)),
        ];
        filters.into_iter().try_fold(GpuSet::MAX, |set, (misfit, keep)| {
            Some(set & self.select(keep)).filter(|set| set.count_ones() >= request.gpus).ok_or(misfit)
        })
    }

    /// The sets to choose within: one for each model, or the mixture if no model has enough GPUs.
    pub fn pools(&self, need: &Need) -> Result<Vec<GpuSet>, Misfit> {
        let eligible = self.eligible(need)?;
        let mut pools = Vec::new();
        let mut rest = eligible;
        while let Some(first) = members(rest).next() {
            let pool = eligible & self.select(|gpu| gpu.model == self.info.gpus[first].model);
            if pool.count_ones() >= need.request.gpus {
                pools.push(pool);
            }
            rest &= !pool;
        }
        if pools.is_empty() {
            pools.push(eligible);
        }
        if let Some(model) = &need.model
            && need.request.gpus > 0
        {
            pools.retain(|pool| self.model_of(*pool) == *model);
        }
        if pools.is_empty() { Err(Misfit::SweepModel) } else { Ok(pools) }
    }

    pub fn claimed(&self, need: &Need, when: When) -> Usage {
        match when {
            When::Now(job) => self.used.plus(self.reserved_against(job, need).unwrap_or_default().usage),
            When::Eventually => self.used_by_services,
            When::Given(usage) => *usage,
            When::Ever => Usage::default(),
        }
    }

    pub fn shunned_gpus(&self, need: &Need) -> GpuSet {
        let here = need.shunned.iter().filter(|place| place.node == self.name);
        here.fold(0, |set, place| set | self.with_indexes(place.gpu.as_slice()))
    }

    fn gap_mib(&self, gpu: GpuSet, claimed: &Usage) -> u64 {
        let in_use = members(gpu & (claimed.gpus | !self.usable)).next();
        in_use.map_or(u64::MAX, |position| self.room_left(position, claimed))
    }

    pub fn fit(&self, need: &Need, when: When) -> Result<Fit, Misfit> {
        self.fit_among(need, when, 0, |_| true)
    }

    /// Keeps off `avoid` where it can, and uses only pools that `accepts`.
    pub fn fit_among(
        &self,
        need: &Need,
        when: When,
        avoid: GpuSet,
        accepts: impl Fn(GpuSet) -> bool,
    ) -> Result<Fit, Misfit> {
        let request = &*need.request;
        let mut pools = self.pools(need)?;
        pools.retain(|pool| accepts(*pool));
        let claimed = self.claimed(need, when);
        let held_now = match request.gpu_share_mib {
            None => self.used.gpus,
            Some(_) => !self.open_to(request, &self.used),
        };
        let choose = |open: GpuSet| {
            let score = |gpus: GpuSet| {
                let quality = self.topology.quality(gpus, open);
                (!request.fast_links || quality.worst_link == Link::Fast).then_some(Fit {
                    avoided: (gpus & avoid).count_ones(),
                    still_held: (gpus & held_now).count_ones(),
                    worst_link: quality.worst_link,
                    gap_mib: request.gpu_share_mib.map_or(0, |_| self.gap_mib(gpus, &claimed)),
                    // Jobs without GPUs have nothing to pack, and spread out instead.
                    left_over: if request.gpus == 0 { claimed.slots as u32 } else { (open & !gpus).count_ones() },
                    quality,
                    gpus,
                })
            };
            pools
                .iter()
                .filter_map(|pool| self.topology.best(pool & open, request.gpus, score))
                .min()
                .map(|(fit, _)| fit)
        };
        if pools.is_empty() {
            return Err(Misfit::SweepModel);
        } else if when == When::Ever || request.fast_links {
            let fit = choose(GpuSet::MAX).ok_or(Misfit::SlowLinks)?;
            if when == When::Ever {
                return Ok(fit);
            }
        }
        let exceeds = |wanted: u64, used: u64, total: u64| wanted > total.saturating_sub(used);
        let obstacles = [
            (!self.is_reachable, Misfit::Unreachable),
            (self.closed.is_some(), Misfit::Closed),
            (need.shunned.iter().any(|place| place.node == self.name && place.gpu.is_none()), Misfit::Shunned),
            (claimed.exclusive, Misfit::Exclusive),
            (request.exclusive && claimed.slots > 0, Misfit::NotEmpty),
            (exceeds(request.millicpus.into(), claimed.millicpus, self.info.millicpus), Misfit::CpusInUse),
            (exceeds(request.memory_mib, claimed.memory_mib, self.info.memory_mib), Misfit::MemoryInUse),
            (exceeds(1, claimed.slots, self.info.max_jobs), Misfit::SlotsInUse),
        ];
        match obstacles.into_iter().find(|(applies, _)| *applies) {
            Some((_, misfit)) => Err(misfit),
            None => choose(self.open_to(request, &claimed) & !self.shunned_gpus(need)).ok_or(Misfit::GpusInUse),
        }
    }
}
