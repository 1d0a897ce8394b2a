//! What is known of each GPU, who holds it, and how the controller is told of both.

use super::device::Reading;
use super::occupancy::{Departed, GpuVerdict, Occupancy, has_room};
use super::tenants::Whose;
use super::{Gpu, Gpus, energy, health, settings};
use crate::host::locks::{Locks, gpu_offset};
use berth_model::text::joined;
use berth_model::{AllocationId, JobId};
use berth_proto::v1::node_status::{Condition, condition::Kind};
use berth_proto::v1::{GpuReading, NodeStatus};
use futures_util::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Default)]
pub struct Holder {
    pub allocation: AllocationId,
    pub job: JobId,
    pub share_mib: Option<u64>,
    /// The controller doesn't know this allocation, so it must be told that the GPU is busy.
    pub disowned: bool,
    /// Its processes outlast SIGKILL.
    pub is_stuck: bool,
    /// Since when it has been over its share.
    pub over_since: Option<Instant>,
}

#[derive(Default)]
pub(super) struct State {
    /// There are several only if each has a share.
    pub holders: Vec<Holder>,
    /// Raised when a holder leaves, or one takes the whole GPU, which makes a look that is under way worthless.
    pub generation: u64,
    pub occupancy: Occupancy,
    /// It is about others than the holders, and isn't kept up while one of them has the whole GPU.
    pub verdict: Option<GpuVerdict>,
    /// The memory that those others have, if shares may be placed beside them.
    pub taken_mib: Option<u64>,
    /// The jobs that use it though they don't hold it.
    pub trespassers: BTreeSet<JobId>,
    /// Whose the processes of the last look were.
    pub seen: BTreeMap<u32, Whose>,
    pub reading: Option<Reading>,
    pub odometer: energy::Odometer,
    pub faults: health::Faults,
    /// Why it is unhealthy, held or not.
    pub fault: Option<String>,
    pub unrestored: Option<settings::Earlier>,
}

pub(super) fn trespass(jobs: impl IntoIterator<Item = JobId>, gpu: u32) -> String {
    format!("job {} has used GPU {gpu}, which isn't its own", joined(jobs, " and job "))
}

impl State {
    pub fn is_held_whole(&self) -> bool {
        self.holders.iter().any(|holder| holder.share_mib.is_none())
    }

    /// Whether the holders and the others leave room for one more.
    fn has_room_for(&self, gpu: &Gpu, share_mib: Option<u64>) -> bool {
        let room = gpu.info.shareable_mib.unwrap_or(0).saturating_sub(self.taken_mib.unwrap_or(0));
        has_room(self.holders.iter().map(|holder| holder.share_mib), share_mib, room)
    }

    fn condition(&self, index: u32) -> Condition {
        let stuck = self.holders.iter().find(|holder| holder.is_stuck);
        let disowned = self.holders.iter().find(|holder| holder.disowned);
        let trespass = (!self.trespassers.is_empty()).then(|| trespass(self.trespassers.iter().copied(), index));
        let (kind, reason) = match &self.verdict {
            _ if let Some(fault) = &self.fault => (Kind::Unhealthy, fault.clone()),
            _ if let Some(Holder { job, .. }) = stuck => {
                (Kind::Unhealthy, format!("processes of job {job} can't be killed"))
            }
            _ if let Some(Holder { job, .. }) = disowned => {
                (Kind::Busy, format!("job {job}, which the controller doesn't know"))
            }
            _ if self.is_held_whole() => (Kind::Free, trespass.unwrap_or_default()),
            Some(GpuVerdict::Free) => (Kind::Free, String::new()),
            Some(GpuVerdict::Draining) => (Kind::Free, "the last job's memory is draining".to_owned()),
            Some(GpuVerdict::Busy(why)) => (Kind::Busy, trespass.unwrap_or_else(|| why.clone())),
            Some(GpuVerdict::Unknown(why) | GpuVerdict::Unhealthy(why)) => (Kind::Unknown, why.clone()),
            None => (Kind::Unknown, "not read yet".to_owned()),
        };
        Condition { kind: kind.into(), reason, taken_mib: self.taken_mib.filter(|_| disowned.is_none()) }
    }

    fn reading(&self, index: u32) -> GpuReading {
        let reading = self.reading.clone().unwrap_or_default();
        GpuReading {
            index,
            memory_used_mib: reading.memory_used_mib,
            utilization_pct: reading.utilization_pct,
            power_w: reading.watts,
            power_limit_w: reading.enforced_limit_mw.map(|limit| f64::from(limit) / 1e3),
            temperature_c: reading.temperature_c,
            clock_mhz: reading.clock_mhz,
            energy_j: self.odometer.joules,
        }
    }
}

impl Gpus {
    pub(super) fn change<T>(&self, uuid: &str, change: impl FnOnce(&mut State) -> T) -> T {
        change(self.states.lock().entry(uuid.to_owned()).or_default())
    }

    /// Takes the GPU and its lock, unless it has no room or another cluster has it.
    pub fn hold(&self, gpu: &Gpu, holder: Holder, locks: &Locks) -> bool {
        self.news.notify_one();
        let is_simulated = self.is_simulated();
        let offset = gpu_offset(&gpu.info.uuid);
        self.change(&gpu.key, |state| {
            let lock = || if state.holders.is_empty() { locks.claim(offset) } else { locks.share(&[offset]).is_ok() };
            let is_available = state.has_room_for(gpu, holder.share_mib) && (is_simulated || lock());
            if is_available {
                state.holders.push(holder);
                state.generation += u64::from(holder.share_mib.is_none());
            }
            is_available
        })
    }

    /// For an allocation that an earlier agent began.
    pub fn adopt(&self, uuid: &str, holder: Holder) {
        self.change(uuid, |state| state.holders.push(holder));
    }

    pub fn is_any_held(&self) -> bool {
        self.states.lock().values().any(|state| !state.holders.is_empty())
    }

    pub(super) fn change_holders(&self, allocation: AllocationId, mut change: impl FnMut(&mut Holder)) {
        let mut states = self.states.lock();
        let holders = states.values_mut().flat_map(|state| &mut state.holders);
        for holder in holders.filter(|holder| holder.allocation == allocation) {
            change(holder);
        }
        self.news.notify_one();
    }

    pub fn disown(&self, allocation: AllocationId) {
        self.change_holders(allocation, |holder| holder.disowned = true);
    }

    /// The locks go in one step with the holder, since a share that comes meanwhile goes by either.
    fn remove_holder(&self, allocation: AllocationId, pids: &BTreeSet<u32>, locks: Locks) {
        let mut states = self.states.lock();
        for state in states.values_mut() {
            if let Some(holder) = state.holders.extract_if(.., |holder| holder.allocation == allocation).next() {
                let earlier = state.occupancy.departed.take().filter(|_| holder.share_mib.is_some());
                let seen =
                    state.seen.iter().filter(|(_, whose)| **whose == Whose::Tenant(allocation)).map(|(pid, _)| pid);
                let pids = earlier.iter().flat_map(|earlier| &earlier.pids).chain(pids).chain(seen).copied().collect();
                state.occupancy.departed = Some(Departed { job: holder.job, at: Instant::now(), pids });
                state.generation += 1;
            }
        }
        drop(locks);
    }

    /// The processes of their holder have all been gone since then, on the clock that counts from boot.
    pub fn begin_lull(&self, uuids: &[String], at: Duration) {
        for gpu in uuids.iter().filter_map(|uuid| self.find(uuid)) {
            gpu.lull.lock().begin(at);
        }
    }

    /// `pids` are those of the holder's processes that were seen on a GPU.
    pub async fn release(&self, uuids: &[String], allocation: AllocationId, pids: &BTreeSet<u32>, locks: Locks) {
        self.tenants.remove(allocation);
        self.remove_holder(allocation, pids, locks);
        let gpus = Vec::from_iter(uuids.iter().filter_map(|uuid| self.find(uuid)));
        join_all(gpus.iter().map(|gpu| self.look(gpu))).await;
    }

    pub fn status(&self) -> NodeStatus {
        let (inventory, gpus) = {
            let offer = self.offer.lock();
            (offer.inventory.clone(), offer.gpus.clone())
        };
        let describe = |gpu: &Arc<Gpu>| {
            self.change(&gpu.key, |state| (state.condition(gpu.info.index), state.reading(gpu.info.index)))
        };
        let (conditions, readings) = gpus.iter().map(describe).unzip();
        NodeStatus { inventory: Some(inventory), conditions, readings, obstacle: String::new() }
    }
}
