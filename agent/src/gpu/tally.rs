//! What the readings of one GPU come to during a run: power, peaks, and who else has used it.

use super::device::{GpuProcess, Reading, Sample, memory_of};
use super::energy::PowerLog;
use super::tenants::Whose;
use crate::host::processes;
use berth_model::AllocationId;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Default)]
pub struct Tally {
    pub whole_run: PowerLog,
    pub window: Window,
    pub limit_mw: Option<u32>,
    pub memory_used_mib: Option<u64>,
    pub failure: Option<String>,
    own: BTreeSet<u32>,
    /// Remembered, since one that is exiting no longer shows where it ran.
    in_containers: BTreeSet<u32>,
    /// For each other process, whether it is known to be a stranger.
    others: BTreeMap<u32, bool>,
    /// The strangers in the last list of processes.
    present: Vec<GpuProcess>,
    /// What a desktop and its like held in that list.
    pub residents_mib: u64,
}

/// What counts only between the two ends of the window.
#[derive(Default)]
pub struct Window {
    began_at: Duration,
    pub power: PowerLog,
    pub peak_temperature_c: Option<u32>,
    pub too_hot: bool,
    pub is_braked: bool,
    /// The most that the allocation's own processes have held together.
    pub own_peak_mib: Option<u64>,
    pub had_a_stranger: bool,
    peak_memory_mib: Option<u64>,
    /// Since the last list of processes. The next may show that some of it was a stranger's.
    recent_peak_mib: Option<u64>,
    is_memory_in_doubt: bool,
    clocks_mhz: f64,
    clock_readings: u32,
    /// The least and the most while it was at work. An idle GPU may leave a locked clock.
    pub busy_clocks_mhz: Option<(u32, u32)>,
}

impl Window {
    pub fn mean_clock_mhz(&self) -> Option<f64> {
        (self.clock_readings > 0).then(|| self.clocks_mhz / f64::from(self.clock_readings))
    }
}

impl Tally {
    pub fn begin_window(&mut self, at: Duration, reading: Option<&Reading>) {
        self.whole_run.add(at, reading.and_then(|reading| reading.watts));
        let power = self.whole_run.restarted_at(at);
        self.window = Window { began_at: at, power, had_a_stranger: !self.present.is_empty(), ..Window::default() };
        if let Some(reading) = reading {
            self.add_gauges(at, reading);
            self.window.peak_memory_mib = self.peak_memory_mib();
        }
    }

    pub fn add_sample(&mut self, at: Duration, sample: Sample) {
        self.whole_run.add(at, sample.watts);
        self.window.power.add(at, sample.watts);
        self.memory_used_mib = sample.memory_used_mib.or(self.memory_used_mib);
        self.window.recent_peak_mib = self.window.recent_peak_mib.max(sample.memory_used_mib);
    }

    pub fn add_gauges(&mut self, at: Duration, reading: &Reading) {
        // A look that was under way as the window began may show the clock and the limit of the point before.
        if at < self.window.began_at {
            return;
        }
        self.add_sample(at, Sample { watts: reading.watts, memory_used_mib: reading.memory_used_mib });
        self.limit_mw = reading.enforced_limit_mw.or(self.limit_mw);
        let window = &mut self.window;
        window.peak_temperature_c = window.peak_temperature_c.max(reading.temperature_c);
        window.too_hot |= reading.too_hot;
        window.is_braked |= reading.is_braked;
        if let Some(clock) = reading.clock_mhz {
            window.clocks_mhz += f64::from(clock);
            window.clock_readings += 1;
            if reading.utilization_pct > Some(0) {
                let (least, most) = window.busy_clocks_mhz.unwrap_or((clock, clock));
                window.busy_clocks_mhz = Some((least.min(clock), most.max(clock)));
            }
        }
    }

    pub fn add_processes(&mut self, listed: &[(GpuProcess, Whose)], allocation: AllocationId) {
        for (process, whose) in listed {
            self.note_process(process.pid, *whose, allocation);
        }
        let those = |is_chosen: &dyn Fn(u32, Whose) -> bool| {
            Vec::from_iter(listed.iter().filter(|(process, whose)| is_chosen(process.pid, *whose)).map(|it| it.0))
        };
        let strangers = those(&|pid, _| self.others.get(&pid) == Some(&true));
        let own = those(&|pid, _| self.own.contains(&pid));
        self.residents_mib = memory_of(&those(&|_, whose| whose == Whose::Resident)).unwrap_or(0);
        self.window.own_peak_mib = self.window.own_peak_mib.max(memory_of(&own).filter(|_| !own.is_empty()));
        let theirs = memory_of(&self.present).zip(memory_of(&strangers)).map(|(before, now)| before.max(now));
        let window = &mut self.window;
        let recent =
            window.recent_peak_mib.take().map(|mib| mib.saturating_sub(theirs.unwrap_or(0) + self.residents_mib));
        window.peak_memory_mib = window.peak_memory_mib.max(recent);
        window.is_memory_in_doubt |= theirs.is_none();
        window.had_a_stranger |= !strangers.is_empty();
        self.present = strangers;
    }

    fn note_process(&mut self, pid: u32, whose: Whose, allocation: AllocationId) {
        if self.own.contains(&pid) || self.in_containers.contains(&pid) || self.others.get(&pid) == Some(&true) {
            return;
        }
        if whose == Whose::Tenant(allocation) {
            self.others.remove(&pid);
            self.own.insert(pid);
        } else if whose != Whose::Unknown {
            self.others.extend((whose != Whose::Resident).then_some((pid, true)));
        } else if processes::is_in_a_container(pid) {
            self.in_containers.insert(pid);
        } else {
            // A pid that isn't here may have just exited, or be one of ours as the host numbers it.
            let is_foreign = self.others.contains_key(&pid) && (processes::sees_host_pids() || !self.own.is_empty());
            self.others.insert(pid, processes::is_alive(pid) || is_foreign);
        }
    }

    /// Without what strangers held.
    pub fn peak_memory_mib(&self) -> Option<u64> {
        if self.window.is_memory_in_doubt {
            return None;
        }
        let theirs = memory_of(&self.present)? + self.residents_mib;
        self.window.peak_memory_mib.max(self.window.recent_peak_mib.map(|mib| mib.saturating_sub(theirs)))
    }

    pub fn first_stranger(&self) -> Option<u32> {
        self.others.iter().find(|(_, is_stranger)| **is_stranger).map(|(pid, _)| *pid)
    }

    /// With those that had exited by the time they were first listed.
    pub fn own_pids(&self) -> impl Iterator<Item = u32> {
        let unknown = self.others.iter().filter(|(_, is_stranger)| !**is_stranger).map(|(pid, _)| *pid);
        self.own.iter().copied().chain(unknown)
    }
}

#[test]
fn a_look_from_before_the_window_counts_for_nothing() {
    let at_clock = |mhz| Reading { clock_mhz: Some(mhz), enforced_limit_mw: Some(mhz), ..Reading::default() };
    let mut tally = Tally::default();
    tally.begin_window(Duration::from_secs(2), Some(&at_clock(900)));
    tally.add_gauges(Duration::from_secs(1), &at_clock(1965));
    assert_eq!((tally.window.mean_clock_mhz(), tally.limit_mw), (Some(900.0), Some(900)));
}
