//! Measures a run's GPUs while it lasts: energy, peaks, and what would spoil the numbers.

use super::device::Reading;
use super::energy::Energy;
use super::{Gpu, Gpus};
use crate::lock;
use crate::processes::{self, MARKER};
use crate::supervisor::time_since_boot;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::task::JoinSet;

/// The error from sampling is about one interval, so intervals may grow with the run.
const SAMPLES_PER_RUN: u32 = 300;
const INTERVAL: std::ops::Range<Duration> = Duration::from_millis(15)..Duration::from_millis(250);
const FULL_READING_INTERVAL: Duration = Duration::from_millis(100);

/// How to tell the allocation's processes from a stranger's.
#[derive(Clone)]
pub struct Owner {
    pub marker: String,
    pub supervisors: Arc<Mutex<Vec<u32>>>,
}

pub struct Meter {
    began: Instant,
    /// `None` if a GPU has no energy counter.
    pub bookmark: Option<Bookmark>,
    tallies: Vec<(u32, Arc<Mutex<Tally>>)>,
    _samplers: JoinSet<()>,
}

/// The energy counters at one time, from which a later agent can go on measuring.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bookmark {
    /// On the clock that counts from boot.
    at: Duration,
    joules: f64,
}

#[derive(Default)]
struct Tally {
    energy: Energy,
    peak_memory_mib: Option<u64>,
    peak_temperature_c: Option<u32>,
    /// MHz × seconds, and seconds.
    clock: (f64, f64),
    limit_mw: Option<u32>,
    too_hot: bool,
    failure: Option<String>,
    own: BTreeSet<u32>,
    /// For each other process, whether it is known to be a stranger.
    others: BTreeMap<u32, bool>,
}

#[derive(Default)]
pub struct Measured {
    pub mean_watts: Option<f64>,
    pub peak_memory_mib: Option<u64>,
    pub peak_temperature_c: Option<u32>,
    pub mean_clock_mhz: Option<f64>,
    pub power_limit_w: Option<f64>,
    pub warnings: Vec<String>,
    pub own_pids: BTreeSet<u32>,
}

impl Tally {
    fn add(&mut self, reading: &Reading, seconds: f64) {
        self.peak_memory_mib = self.peak_memory_mib.max(reading.memory_used_mib);
        self.peak_temperature_c = self.peak_temperature_c.max(reading.temperature_c);
        if let Some(clock) = reading.clock_mhz {
            self.clock = (self.clock.0 + f64::from(clock) * seconds, self.clock.1 + seconds);
        }
        self.limit_mw = reading.enforced_limit_mw.or(self.limit_mw);
        self.too_hot |= reading.too_hot;
    }

    fn note_process(&mut self, pid: u32, owner: &Owner) {
        if self.own.contains(&pid) || self.others.get(&pid) == Some(&true) {
            return;
        }
        let supervisors = lock(&owner.supervisors).clone();
        if processes::lineage(pid)
            .any(|process| supervisors.contains(&process.pid) || process.has_variable(MARKER, &owner.marker))
        {
            self.others.remove(&pid);
            self.own.insert(pid);
        } else if !processes::is_in_a_container(pid) {
            // A pid that isn't here may have just exited, or be one of ours as the host numbers it.
            let is_foreign = self.others.contains_key(&pid) && (processes::sees_host_pids() || !self.own.is_empty());
            self.others.insert(pid, processes::is_alive(pid) || is_foreign);
        }
    }
}

async fn sample(gpus: Arc<Gpus>, gpu: Arc<Gpu>, tally: Arc<Mutex<Tally>>, owner: Owner, began: Instant) {
    let mut read_at = began;
    loop {
        let interval = (began.elapsed() / SAMPLES_PER_RUN).clamp(INTERVAL.start, INTERVAL.end);
        tokio::time::sleep(interval).await;
        let is_full = read_at.elapsed() >= FULL_READING_INTERVAL;
        let read = gpu.call(move |device| {
            let reading =
                if is_full { device.read()? } else { Reading { power: device.power(), ..Default::default() } };
            Ok((reading, Instant::now()))
        });
        let (read, mut tally) = (read.await, lock(&tally));
        match read {
            Ok((reading, at)) => {
                tally.energy.add((at - began).as_secs_f64(), reading.power);
                if is_full {
                    tally.add(&reading, (at - std::mem::replace(&mut read_at, at)).as_secs_f64());
                    reading
                        .processes
                        .iter()
                        .filter(|process| !gpus.is_ignored(process))
                        .for_each(|process| tally.note_process(process.pid, &owner));
                }
            }
            Err(cause) => tally.failure = Some(cause),
        }
    }
}

impl Measured {
    /// Of a run that was measured only from `resumed` on. The counters give its energy before that, and nothing its peaks.
    pub fn since(self, first: &Bookmark, resumed: &Bookmark, run: Duration) -> Option<Measured> {
        let (unseen, joules) = (resumed.at.checked_sub(first.at)?, resumed.joules - first.joules);
        let seen = run.checked_sub(unseen).filter(|_| joules > 0.0)?;
        let mean_watts = self.mean_watts.map(|watts| (joules + watts * seen.as_secs_f64()) / run.as_secs_f64());
        let note = "the agent restarted during the run, so peaks weren't measured".to_owned();
        let Measured { power_limit_w, own_pids, mut warnings, .. } = self;
        warnings.push(note);
        Some(Measured { mean_watts, power_limit_w, own_pids, warnings, ..Default::default() })
    }
}

impl Meter {
    /// Takes the first readings. The run should start as soon as this returns.
    pub async fn start(all: &Arc<Gpus>, gpus: &[Arc<Gpu>], owner: &Owner) -> Meter {
        let (mut tallies, mut counters) = (Vec::new(), Vec::new());
        for gpu in gpus {
            let mut tally = Tally::default();
            if let Ok(reading) = gpu.call(|device| device.read()).await {
                tally.add(&reading, 1e-6);
                tally.energy.add(0.0, reading.power);
                counters.extend(reading.power.joules);
            }
            tallies.push((gpu.info.index, Arc::new(Mutex::new(tally))));
        }
        let began = Instant::now();
        let real = gpus.iter().zip(&tallies).filter(|_| !all.is_simulated());
        let _samplers = real
            .map(|(gpu, (_, tally))| sample(all.clone(), gpu.clone(), tally.clone(), owner.clone(), began))
            .collect();
        let is_counted = !gpus.is_empty() && counters.len() == gpus.len();
        let bookmark = is_counted.then(|| Bookmark { at: time_since_boot(), joules: counters.iter().sum() });
        Meter { began, bookmark, tallies, _samplers }
    }

    /// A sum is missing if any GPU's part is, since a part would pass for the whole.
    pub fn finish(self) -> Measured {
        let end_s = self.began.elapsed().as_secs_f64();
        let tallies: Vec<(u32, Tally)> =
            self.tallies.iter().map(|(index, tally)| (*index, std::mem::take(&mut *lock(tally)))).collect();
        let sum = |part: &dyn Fn(&Tally) -> Option<f64>| {
            tallies.iter().map(|(_, tally)| part(tally)).sum::<Option<f64>>().filter(|_| !tallies.is_empty())
        };
        let mean = |part: &dyn Fn(&Tally) -> Option<f64>| sum(part).map(|sum| sum / tallies.len() as f64);
        let mut warnings = Vec::new();
        for (index, tally) in &tallies {
            let stranger = tally.others.iter().find(|(_, is_stranger)| **is_stranger);
            warnings.extend(stranger.map(|(pid, _)| format!("a stranger (pid {pid}) used GPU {index} during the run")));
            warnings.extend(tally.too_hot.then(|| format!("GPU {index} was thermally throttled")));
            warnings.extend(
                tally
                    .failure
                    .as_ref()
                    .map(|cause| format!("GPU {index} couldn't be read for part of the run: {cause}")),
            );
        }
        Measured {
            mean_watts: sum(&|tally| tally.energy.mean_watts(end_s)),
            peak_memory_mib: sum(&|tally| tally.peak_memory_mib.map(|mib| mib as f64)).map(|mib| mib as u64),
            peak_temperature_c: tallies.iter().filter_map(|(_, tally)| tally.peak_temperature_c).max(),
            mean_clock_mhz: mean(&|tally| (tally.clock.1 > 0.0).then(|| tally.clock.0 / tally.clock.1)),
            power_limit_w: mean(&|tally| tally.limit_mw.map(|limit| f64::from(limit) / 1e3)),
            warnings,
            own_pids: tallies.into_iter().flat_map(|(_, tally)| tally.own).collect(),
        }
    }
}
