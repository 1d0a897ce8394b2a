//! Decides from readings whether a GPU is free. No I/O: time and facts are arguments.

use super::device::DriverResult;
pub use super::device::GpuProcess;
use berth_model::JobId;
use berth_model::text::show_mebibytes;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// How long a job's memory may take to drain before its GPU counts as busy.
const DRAIN_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq)]
pub enum GpuVerdict {
    Free,
    /// The last job's memory is still going. The next may be placed, and waits.
    Draining,
    Busy(String),
    Unknown(String),
    Unhealthy(String),
}

/// One look at a GPU, with the ignored processes and their memory taken out.
#[derive(Default)]
pub struct GpuSample {
    pub memory_mib: Option<u64>,
    pub processes: Vec<GpuProcess>,
    /// For those of them that can be seen from here.
    pub names: BTreeMap<u32, String>,
    pub claimed_elsewhere: bool,
}

pub struct Rules {
    pub threshold_mib: u64,
    pub settle: Duration,
}

/// A job that has ended, until its GPU is first seen empty.
pub struct Departed {
    pub job: JobId,
    pub at: Instant,
    pub pids: BTreeSet<u32>,
}

#[derive(Default)]
pub struct Occupancy {
    pub departed: Option<Departed>,
    stranger_seen: Option<Instant>,
}

/// Whether one more holder fits beside those that a GPU has. Each has a share, or with `None` the whole.
pub fn has_room(mut held: impl Iterator<Item = Option<u64>>, wanted: Option<u64>, shareable_mib: u64) -> bool {
    match wanted {
        None => held.next().is_none(),
        Some(mib) => held.sum::<Option<u64>>().is_some_and(|shared| shared + mib <= shareable_mib),
    }
}

impl Occupancy {
    pub fn judge(&mut self, sample: DriverResult<GpuSample>, rules: &Rules, now: Instant) -> GpuVerdict {
        let sample = match sample {
            Ok(sample) => sample,
            Err(cause) => return GpuVerdict::Unknown(cause),
        };
        if sample.processes.is_empty() && sample.memory_mib.is_none_or(|used| used < rules.threshold_mib) {
            self.departed = None;
            return match self.stranger_seen {
                _ if sample.claimed_elsewhere => {
                    GpuVerdict::Busy("held by another Berth cluster on this machine".to_owned())
                }
                Some(seen) if now < seen + rules.settle => GpuVerdict::Busy("in use a moment ago; settling".to_owned()),
                _ => GpuVerdict::Free,
            };
        }
        let is_draining = |job: &Departed| {
            now < job.at + DRAIN_LIMIT && sample.processes.iter().all(|process| job.pids.contains(&process.pid))
        };
        if self.departed.as_ref().is_some_and(is_draining) {
            return GpuVerdict::Draining;
        }
        self.stranger_seen = Some(now);
        let pids = sample.processes.iter().take(3).map(|GpuProcess { pid, .. }| match sample.names.get(pid) {
            Some(name) => format!("pid {pid} ({name})"),
            None => format!("pid {pid}"),
        });
        // Whole GiB, so that a stranger's every allocation isn't news for the controller.
        let rounded = |mib: u64| show_mebibytes(if mib < 1024 { mib } else { (mib + 512) / 1024 * 1024 });
        let since = self.departed.as_ref().map(|departed| format!("in use since job {} ran here", departed.job));
        let mut why = pids.chain(sample.memory_mib.map(rounded)).chain(since).collect::<Vec<_>>().join(", ");
        if let Some(name) = sample.names.values().next()
            && sample.memory_mib.is_none_or(|used| used < rules.threshold_mib)
        {
            why += &format!("; if it only sits there, give the agent `--ignore-process {name}`");
        }
        GpuVerdict::Busy(why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(occupancy: &mut Occupancy, at: Instant, memory_mib: Option<u64>, pids: &[u32]) -> GpuVerdict {
        let processes = pids.iter().map(|pid| GpuProcess { pid: *pid, ..GpuProcess::default() }).collect();
        let rules = Rules { threshold_mib: 1024, settle: Duration::from_secs(3) };
        occupancy.judge(Ok(GpuSample { memory_mib, processes, ..GpuSample::default() }), &rules, at)
    }

    #[test]
    fn a_stranger_keeps_a_gpu_busy_until_it_has_settled() {
        let mut gpu = Occupancy::default();
        let start = Instant::now();
        assert_eq!(judge(&mut gpu, start, Some(1023), &[]), GpuVerdict::Free);
        assert_eq!(judge(&mut gpu, start, Some(1024), &[]), GpuVerdict::Busy("1 GiB".into()));
        assert_eq!(judge(&mut gpu, start, None, &[7]), GpuVerdict::Busy("pid 7".into()));
        assert!(matches!(judge(&mut gpu, start + Duration::from_millis(2999), None, &[]), GpuVerdict::Busy(_)));
        assert_eq!(judge(&mut gpu, start + Duration::from_secs(3), None, &[]), GpuVerdict::Free);
    }

    #[test]
    fn a_jobs_own_memory_drains_without_settling_but_not_for_ever() {
        let start = Instant::now();
        let after_job = || Occupancy {
            departed: Some(Departed { job: JobId(5), at: start, pids: [7].into() }),
            stranger_seen: None,
        };
        let mut gpu = after_job();
        assert_eq!(judge(&mut gpu, start, Some(9000), &[7]), GpuVerdict::Draining);
        assert_eq!(judge(&mut gpu, start, Some(0), &[]), GpuVerdict::Free);
        let left_behind = |prefix: &str| GpuVerdict::Busy(format!("{prefix}9 GiB, in use since job 5 ran here"));
        assert_eq!(judge(&mut after_job(), start + DRAIN_LIMIT, Some(9000), &[]), left_behind(""));
        assert_eq!(judge(&mut after_job(), start, Some(9000), &[8]), left_behind("pid 8, "));
    }
}
