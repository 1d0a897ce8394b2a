//! One look at a GPU: its health, who is on it, and whether each of them may be.

use super::device::{DriverResult, GpuProcess, Look, Reading};
use super::occupancy::{GpuSample, GpuVerdict, Rules};
use super::state::{State, trespass};
use super::tenants::Whose;
use super::{Gpu, Gpus};
use crate::host::locks::gpu_offset;
use crate::host::processes::{self, Process};
use berth_model::AllocationId;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// A job that is over its share gets no longer than this to stop, since its neighbours need the memory.
const OVERRUN_GRACE: Duration = Duration::from_secs(10);
/// What others have is told in steps of this, so that their every allocation isn't news for the controller.
const TAKEN_STEP_MIB: u64 = 256;
/// An idle card shows less than this.
const IDLE_MIB: u64 = 64;

/// A reading's processes, each with whose it is.
struct Users(Vec<(GpuProcess, Whose)>);

impl Users {
    fn of(&self, whose: Whose) -> impl Iterator<Item = &GpuProcess> {
        self.0.iter().filter(move |(_, found)| *found == whose).map(|(process, _)| process)
    }

    fn mib_of(&self, whose: Whose) -> u64 {
        self.of(whose).filter_map(|process| process.memory_mib).sum()
    }

    fn tenants(&self) -> BTreeSet<AllocationId> {
        self.0.iter().filter_map(|(_, whose)| if let Whose::Tenant(id) = whose { Some(*id) } else { None }).collect()
    }
}

impl State {
    fn is_held_by(&self, allocation: AllocationId) -> bool {
        self.holders.iter().any(|holder| holder.allocation == allocation)
    }

    /// The driver lists a process for a moment after it has ended, when nothing shows any more whose it was.
    /// Beside a share, one that is never seen alive counts as a stranger's only from the second look on.
    fn recognise(&mut self, users: &mut Users) {
        let earlier = std::mem::take(&mut self.seen);
        for (process, whose) in &mut users.0 {
            let is_gone = *whose == Whose::Unknown && !processes::is_alive(process.pid);
            let known = earlier.get(&process.pid).copied().filter(|_| is_gone);
            self.seen.insert(process.pid, known.unwrap_or(*whose));
            *whose = known.unwrap_or(if is_gone && !self.holders.is_empty() { Whose::Resident } else { *whose });
        }
    }

    /// Leaves what isn't the residents' or the shares'. A share counts in full, since it may grow between two readings.
    fn sample_of_strangers(&self, reading: &Reading, users: &Users) -> GpuSample {
        let is_a_stranger = |whose: Whose| match whose {
            Whose::Tenant(allocation) => !self.is_held_by(allocation),
            Whose::Resident => false,
            Whose::Unknown => true,
        };
        let processes = Vec::from_iter(users.0.iter().filter(|(_, whose)| is_a_stranger(*whose)).map(|it| it.0));
        let name = |process: &GpuProcess| Some((process.pid, Process::find(process.pid)?.name));
        let shares =
            self.holders.iter().map(|it| users.mib_of(Whose::Tenant(it.allocation)).max(it.share_mib.unwrap_or(0)));
        let explained = users.mib_of(Whose::Resident) + shares.sum::<u64>();
        GpuSample {
            memory_mib: reading.memory_used_mib.map(|used| used.saturating_sub(explained)),
            names: processes.iter().take(3).filter_map(name).collect(),
            processes,
            claimed_elsewhere: false,
        }
    }
}

impl Gpus {
    /// Reads the GPU now, and judges it as to others than its holders. One that is held whole is simply busy.
    pub async fn look(&self, gpu: &Gpu) -> GpuVerdict {
        let generation = self.change(&gpu.key, |state| state.generation);
        let restored = self.retry_restore(gpu).await;
        let Look { health, reading, counter, .. } = match gpu.look_of_the_lull() {
            Some(look) => look,
            None => gpu.take_a_look().await,
        };
        let fault = self.note_health(gpu, health);
        let reading = restored.and(reading);
        let listed = reading.iter().flat_map(|reading| &reading.processes);
        let mut users = Users(listed.map(|process| (*process, self.whose(process))).collect());
        let is_simulated = self.is_simulated();
        self.change(&gpu.key, |state| {
            state.reading = reading.clone().ok();
            for reading in state.reading.iter() {
                state.odometer.add(Instant::now(), reading.watts, counter);
            }
            state.recognise(&mut users);
            let before = (state.verdict.clone(), state.taken_mib, state.trespassers.clone());
            let is_current = state.generation == generation;
            if is_current {
                self.name_trespassers(gpu, state, &users);
                self.hold_to_shares(state, &users);
            }
            let verdict = if state.is_held_whole() {
                GpuVerdict::Busy("held by another job".to_owned())
            } else if !is_current {
                GpuVerdict::Draining
            } else {
                let is_claimed = !is_simulated
                    && state.holders.is_empty()
                    && self.locks.is_claimed_by_another(gpu_offset(&gpu.info.uuid));
                let verdict = self.judge(gpu, state, reading, &users, is_claimed);
                state.verdict.insert(fault.map_or(verdict, GpuVerdict::Unhealthy)).clone()
            };
            if (&before.0, before.1, &before.2) != (&state.verdict, state.taken_mib, &state.trespassers) {
                self.news.notify_one();
            }
            verdict
        })
    }

    fn judge(
        &self,
        gpu: &Gpu,
        state: &mut State,
        reading: DriverResult<Reading>,
        users: &Users,
        claimed_elsewhere: bool,
    ) -> GpuVerdict {
        let sample = match reading {
            Ok(_) if gpu.info.uuid.is_empty() => Err("it isn't identified yet".to_owned()),
            Ok(reading) => Ok(GpuSample { claimed_elsewhere, ..state.sample_of_strangers(&reading, users) }),
            Err(cause) => Err(cause),
        };
        let strangers_mib = sample.as_ref().ok().and_then(|sample| {
            let listed = sample.processes.iter().filter_map(|process| process.memory_mib).sum();
            Some(sample.memory_mib?.max(listed))
        });
        let rules = Rules { threshold_mib: self.config.busy_threshold_mib, settle: self.config.settle };
        let verdict = state.occupancy.judge(sample, &rules, Instant::now());
        let residents_mib = users.mib_of(Whose::Resident);
        state.taken_mib = match verdict {
            GpuVerdict::Busy(_) if self.config.shares_busy_gpus && !claimed_elsewhere => {
                strangers_mib.map(|mib| mib + residents_mib)
            }
            GpuVerdict::Free | GpuVerdict::Draining => Some(residents_mib).filter(|mib| *mib > IDLE_MIB),
            _ => None,
        }
        .map(|mib| mib.next_multiple_of(TAKEN_STEP_MIB));
        verdict
    }

    /// Tells both the trespasser and the GPU's holders.
    fn name_trespassers(&self, gpu: &Gpu, state: &mut State, users: &Users) {
        state.trespassers.clear();
        for allocation in users.tenants() {
            if let Some(job) = self.tenants.job_of(allocation).filter(|_| !state.is_held_by(allocation)) {
                state.trespassers.insert(job);
                for told in state.holders.iter().map(|holder| holder.allocation).chain([allocation]) {
                    self.tenants.warn(told, &trespass([job], gpu.info.index));
                }
            }
        }
    }

    fn hold_to_shares(&self, state: &mut State, users: &Users) {
        for holder in &mut state.holders {
            let own = Whose::Tenant(holder.allocation);
            if holder.share_mib.is_some_and(|share| users.mib_of(own) > share) {
                self.tenants.note_overrun(holder.allocation, users.mib_of(own));
                if holder.over_since.get_or_insert_with(Instant::now).elapsed() > OVERRUN_GRACE {
                    let pids = Vec::from_iter(users.of(own).map(|process| process.pid));
                    processes::signal(&pids, rustix::process::Signal::KILL);
                }
            }
        }
    }

    /// Whether the controller has been told that shares may go beside the strangers on this busy GPU.
    pub fn takes_shares_while_busy(&self, gpu: &Gpu) -> bool {
        self.change(&gpu.key, |state| state.taken_mib.is_some() && !state.is_held_whole())
    }
}
