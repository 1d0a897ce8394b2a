//! Measures a run's GPUs over a window, and asks their driver as little as that allows.
//!
//! Power and memory are sampled eight times a second. The energy counter is read at the window's ends. Processes come
//! from the look that the agent takes at each GPU once a second anyway.

use super::device::Reading;
use super::energy::{Energy, Mark};
use super::tally::Tally;
use super::tenants::Whose;
use super::{Gpu, Gpus};
use berth_host::time_since_boot;
use berth_model::AllocationId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::JoinSet;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(125);
/// Where lines that may end the window come faster than this, the counter is carried forward from its last read.
const COUNTER_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Probe {
    all: Arc<Gpus>,
    gpu: Arc<Gpu>,
    allocation: AllocationId,
    /// A share has no part of the card's sensors, so it is measured by its processes alone.
    is_share: bool,
    tally: Arc<Mutex<Tally>>,
    /// When the last look in the tally was taken. One that counted twice would make a stranger of a passing process.
    counted: Arc<Mutex<Option<Instant>>>,
}

pub struct Meter {
    probes: Vec<Probe>,
    begin: Option<EnergyCheckpoint>,
    /// The last read of the counters.
    latest: Vec<Mark>,
    next_read_at: Duration,
    is_resumed: bool,
    _samplers: JoinSet<()>,
}

/// The start of a window, from which a later agent can go on measuring.
#[derive(Clone, Serialize, Deserialize)]
pub struct EnergyCheckpoint {
    pub at: Duration,
    marks: Vec<Mark>,
}

/// A sum is missing if any GPU's part is, since a part would pass for the whole.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measured {
    pub length: Duration,
    pub energy_j: Option<f64>,
    pub peak_memory_mib: Option<u64>,
    pub peak_temperature_c: Option<u32>,
    pub mean_clock_mhz: Option<f64>,
    /// Each GPU with its least and its most clock while it was at work.
    #[serde(default)]
    pub busy_clocks_mhz: Vec<(u32, u32, u32)>,
    pub warnings: Vec<String>,
}

/// What holds for the whole run, whatever the window.
pub struct Conditions {
    pub energy_j: Option<f64>,
    pub power_limit_w: Option<f64>,
    pub warnings: Vec<String>,
    pub own_pids: BTreeSet<u32>,
}

/// Reads what a meter has sampled, and asks no driver.
pub struct Gauge(Vec<Probe>);

impl Gauge {
    /// Gives the joules that all its GPUs have used by their power, and the MiB that they have in use.
    pub fn read(&self, now: Duration) -> Option<(f64, u64)> {
        let of_one = |probe: &Probe| {
            let tally = probe.tally.lock();
            Some((tally.whole_run.joules(now)?, tally.memory_used_mib.unwrap_or(0).saturating_sub(tally.residents_mib)))
        };
        self.0.iter().map(of_one).reduce(|sum, more| Some((sum?.0 + more?.0, sum?.1 + more?.1)))?
    }

    /// Power that is a mean over some time lags by half of that.
    pub fn lag(&self) -> Duration {
        Duration::from_secs_f64(self.0.first().map_or(0.0, |probe| probe.gpu.sensor.averages_over_s) / 2.0)
    }
}

impl Probe {
    fn add_latest_look(&self) {
        // It is held throughout, so that looks are added in order, and the meter can't sum up in the middle of one.
        let mut counted = self.counted.lock();
        let Some((taken, reading)) = self.gpu.latest.borrow().clone() else { return };
        if counted.replace(taken) == Some(taken) {
            return;
        }
        let at = time_since_boot().saturating_sub(taken.elapsed());
        let listed = Vec::from_iter(reading.processes.iter().map(|process| (*process, self.all.whose(process))));
        let mut tally = self.tally.lock();
        tally.add_gauges(at, &reading);
        tally.add_processes(&listed, self.allocation);
    }

    async fn sample_forever(self) {
        let mut looks = self.gpu.latest.subscribe();
        let mut due = tokio::time::Instant::now() + SAMPLE_INTERVAL;
        loop {
            if tokio::time::timeout_at(due, looks.changed()).await.is_ok() {
                self.add_latest_look();
                continue;
            }
            if self.is_share {
                due += Duration::from_secs(3600);
                continue;
            }
            match self.gpu.call(|device| Ok((device.sample()?, time_since_boot()))).await {
                Ok((sample, at)) => self.tally.lock().add_sample(at, sample),
                Err(cause) => self.tally.lock().failure = Some(cause),
            }
            due = tokio::time::Instant::now() + SAMPLE_INTERVAL;
        }
    }

    async fn read_mark(&self) -> (Mark, Option<Reading>) {
        let is_share = self.is_share;
        let read = self.gpu.call(move |device| {
            let at = time_since_boot();
            let (counter, reading) = if is_share { (None, device.gauges()?) } else { device.counter_and_gauges()? };
            Ok((at, counter, reading))
        });
        match read.await {
            Ok((at, counter, reading)) => (Mark { at, counter, watts: None }, Some(reading)),
            Err(cause) => {
                self.tally.lock().failure = Some(cause);
                (Mark { at: time_since_boot(), ..Mark::default() }, None)
            }
        }
    }

    async fn begin(&self) -> Mark {
        let (mark, reading) = self.read_mark().await;
        let mut tally = self.tally.lock();
        tally.begin_window(mark.at, reading.as_ref());
        Mark { watts: tally.window.power.watts(mark.at), ..mark }
    }

    async fn end(&self) -> Mark {
        let (mark, reading) = self.read_mark().await;
        let mut tally = self.tally.lock();
        if let Some(reading) = reading {
            tally.add_gauges(mark.at, &reading);
        }
        Mark { watts: tally.window.power.watts(mark.at), ..mark }
    }

    /// Catches a stranger who came in the last second, and the job's own processes that are still going.
    async fn list_processes(&self) {
        if self.gpu.take_a_look().await.reading.is_ok() {
            self.add_latest_look();
        }
    }
}

impl Meter {
    /// It samples from now on, but has no window yet.
    pub fn start(all: &Arc<Gpus>, gpus: &[Arc<Gpu>], allocation: AllocationId, is_share: bool) -> Meter {
        let probe = |gpu: &Arc<Gpu>| Probe {
            all: all.clone(),
            gpu: gpu.clone(),
            allocation,
            is_share,
            tally: Arc::default(),
            counted: Arc::default(),
        };
        let probes: Vec<Probe> = gpus.iter().map(probe).collect();
        let _samplers = if all.is_simulated() {
            JoinSet::new()
        } else {
            probes.iter().cloned().map(Probe::sample_forever).collect()
        };
        Meter { probes, begin: None, latest: Vec::new(), next_read_at: Duration::ZERO, is_resumed: false, _samplers }
    }

    pub fn gauge(&self) -> Gauge {
        Gauge(self.probes.clone())
    }

    pub async fn begin(&mut self) -> EnergyCheckpoint {
        let at = time_since_boot();
        // The last look says which memory is a desktop's.
        for probe in &self.probes {
            if let Some((_, reading)) = probe.gpu.latest.borrow().clone() {
                let residents = reading.processes.iter().filter(|it| probe.all.whose(it) == Whose::Resident);
                probe.tally.lock().residents_mib = residents.filter_map(|process| process.memory_mib).sum();
            }
        }
        self.latest = join_all(self.probes.iter().map(Probe::begin)).await;
        self.begin.insert(EnergyCheckpoint { at, marks: self.latest.clone() }).clone()
    }

    /// Takes up a window that an earlier agent began. The counters give its energy, and nothing its peaks.
    pub fn resume(&mut self, begin: EnergyCheckpoint) {
        for probe in &self.probes {
            let mut tally = probe.tally.lock();
            tally.window.power = tally.window.power.with_gap();
            tally.whole_run = tally.whole_run.with_gap();
        }
        self.is_resumed = true;
        self.begin = Some(begin).filter(|begin| begin.marks.len() == self.probes.len());
    }

    /// Whether [`Meter::measure`] would read the counters.
    pub fn is_rested(&self) -> bool {
        self.next_read_at <= time_since_boot() + COUNTER_INTERVAL
    }

    /// The window until now, if it has begun. A later call may still move its end.
    pub async fn measure(&mut self) -> Option<Measured> {
        let now = time_since_boot();
        let begin = self.begin.clone()?;
        if !self.is_rested() {
            let carry = |(probe, (mark, first)): (&Probe, (&Mark, &Mark))| {
                mark.carried_to(now.max(mark.at), first, &probe.tally.lock().window.power)
            };
            let ends: Vec<Mark> = self.probes.iter().zip(self.latest.iter().zip(&begin.marks)).map(carry).collect();
            return Some(self.sum_up(&begin, now, &ends));
        }
        self.next_read_at = self.next_read_at.max(now) + COUNTER_INTERVAL;
        self.latest = join_all(self.probes.iter().map(Probe::end)).await;
        Some(self.sum_up(&begin, now, &self.latest))
    }

    /// The window until now, as the run has ended.
    pub async fn measure_to_the_end(&mut self) -> Option<Measured> {
        let now = time_since_boot();
        let ends = join_all(self.probes.iter().map(Probe::end)).await;
        self.look_once_more().await;
        Some(self.sum_up(self.begin.as_ref()?, now, &ends))
    }

    pub async fn look_once_more(&self) {
        join_all(self.probes.iter().map(Probe::list_processes)).await;
    }

    /// One GPU's part of a sum of energy, given what its own sensor says.
    fn part_of(&self, probe: &Probe, joules: Option<f64>) -> Option<f64> {
        let gpu = &probe.gpu;
        match gpu.sensor.shared_with {
            _ if probe.is_share => None,
            Some(other) if self.probes.iter().all(|probe| probe.gpu.info.index != other) => None,
            Some(other) if other < gpu.info.index => Some(0.0),
            _ => joules,
        }
    }

    fn sum_up(&self, begin: &EnergyCheckpoint, now: Duration, ends: &[Mark]) -> Measured {
        let mut measured = Measured { length: now.saturating_sub(begin.at), ..Measured::default() };
        let mut energies = Vec::new();
        let mut peaks = Vec::new();
        let mut clocks = Vec::new();
        for (probe, (first, last)) in self.probes.iter().zip(begin.marks.iter().zip(ends)) {
            let tally = probe.tally.lock();
            let index = probe.gpu.info.index;
            let energy = Energy::between(first, last, &tally.window.power, probe.gpu.sensor.averages_over_s);
            // The driver answers a moment after each end, and not always the same moment.
            let stretch = measured.length.div_duration_f64(last.at.saturating_sub(first.at));
            let joules = energy.joules().map(|joules| joules * stretch).filter(|joules| joules.is_finite());
            let joules = self.part_of(probe, joules);
            let warning = match (energy, probe.gpu.sensor.shared_with) {
                _ if probe.is_share => Some("energy is the whole card's, so a `gpu_share` has none".to_owned()),
                (Energy::TooShort, _) => Some("energy can't be measured over less than a second".to_owned()),
                (Energy::Disputed { counted, integrated }, _) => Some(format!(
                    "the energy counter of GPU {index} gave {counted:.0} J, and its power {integrated:.0} J; the higher \
                     counts, since programs that read the counter lower it"
                )),
                (_, Some(other)) if joules.is_none() => {
                    Some(format!("GPU {index} has one power sensor with GPU {other}, so energy needs both"))
                }
                _ => None,
            };
            measured.warnings.extend(warning.filter(|it| !measured.warnings.contains(it) && !probe.all.is_simulated()));
            if tally.window.too_hot {
                measured.warnings.push(format!("GPU {index} was thermally throttled"));
            }
            if tally.window.is_braked {
                measured.warnings.push(format!("GPU {index} was slowed by the power brake"));
            }
            measured.busy_clocks_mhz.extend(tally.window.busy_clocks_mhz.map(|(least, most)| (index, least, most)));
            energies.push(if tally.window.had_a_stranger { None } else { joules });
            peaks.push(if probe.is_share { tally.window.own_peak_mib } else { tally.peak_memory_mib() });
            clocks.push(tally.window.mean_clock_mhz());
            measured.peak_temperature_c = measured.peak_temperature_c.max(tally.window.peak_temperature_c);
        }
        if self.probes.is_empty() {
            return measured;
        }
        measured.energy_j = energies.into_iter().sum();
        if self.is_resumed {
            measured.peak_temperature_c = None;
            if self.probes.iter().any(|probe| !probe.all.is_simulated()) {
                let missing = if measured.energy_j.is_some() { "peaks" } else { "energy and peaks" };
                measured.warnings.push(format!("the agent restarted during the run, so {missing} weren't measured"));
            }
        } else {
            measured.peak_memory_mib = peaks.into_iter().sum();
            measured.mean_clock_mhz = mean(clocks);
        }
        measured
    }

    pub fn conditions(&self) -> Conditions {
        let now = time_since_boot();
        let mut conditions =
            Conditions { energy_j: None, power_limit_w: None, warnings: Vec::new(), own_pids: BTreeSet::new() };
        let mut energies = Vec::new();
        let mut limits = Vec::new();
        for probe in &self.probes {
            let tally = probe.tally.lock();
            let index = probe.gpu.info.index;
            if let Some(pid) = tally.first_stranger().filter(|_| !probe.is_share) {
                conditions.warnings.push(format!("a stranger (pid {pid}) used GPU {index} during the run"));
            }
            if let Some(cause) = &tally.failure {
                conditions.warnings.push(format!("GPU {index} couldn't be read for part of the run: {cause}"));
            }
            conditions.own_pids.extend(tally.own_pids());
            energies.push(self.part_of(probe, tally.whole_run.joules(now)));
            limits.push(tally.limit_mw.map(|limit| f64::from(limit) / 1e3));
        }
        conditions.energy_j = if energies.is_empty() { None } else { energies.into_iter().sum() };
        conditions.power_limit_w = mean(limits);
        conditions
    }
}

fn mean(parts: Vec<Option<f64>>) -> Option<f64> {
    let count = parts.len();
    if count == 0 { None } else { Some(parts.into_iter().sum::<Option<f64>>()? / count as f64) }
}
