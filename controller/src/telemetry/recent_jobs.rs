//! The figures of the jobs that ran last, within a bound however many there are.

use crate::leader::JobName;
use berth_model::{Attempt, Metric};
use berth_proto::v1;
use berth_spec::BUILT_IN_METRICS;
use lru::LruCache;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;

const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(100).unwrap();
/// For each name, beside the built-in ones.
const MAX_METRICS: usize = 32;

#[derive(Clone, Default)]
pub(super) struct Figures {
    pub gpu_seconds: f64,
    pub energy_j: f64,
    pub latest: BTreeMap<String, f64>,
}

pub(super) struct RecentJobs(Mutex<LruCache<JobName, Figures>>);

impl Default for RecentJobs {
    fn default() -> RecentJobs {
        RecentJobs(Mutex::new(LruCache::new(MAX_NAMES)))
    }
}

impl Figures {
    fn take_in(&mut self, name: &String, value: Option<f64>) {
        let has_room = self.latest.len() < MAX_METRICS || BUILT_IN_METRICS.contains(&name.as_str());
        if let Some(value) = value
            && (has_room || self.latest.contains_key(name))
        {
            self.latest.insert(name.clone(), value);
        }
    }
}

impl RecentJobs {
    pub fn note(&self, name: &JobName, ended: Option<&Attempt>) {
        let mut all = self.0.lock();
        let figures = all.get_or_insert_mut(name.clone(), Figures::default);
        let Some(attempt) = ended else { return };
        figures.gpu_seconds += attempt.gpu_seconds(attempt.started_at_ms);
        for Metric { name, value } in &attempt.metrics {
            if name == "energy_j" {
                figures.energy_j += value.unwrap_or(0.0);
            }
            figures.take_in(name, *value);
        }
    }

    pub fn forget(&self, names: &[JobName]) {
        let mut all = self.0.lock();
        for name in names {
            all.pop(name);
        }
    }

    /// The one that was heard of last comes first.
    pub fn with_progress(&self, progress: &[(JobName, Vec<v1::Metric>)]) -> Vec<(JobName, Figures)> {
        let mut all = self.0.lock();
        for (name, metrics) in progress {
            let figures = all.get_or_insert_mut(name.clone(), Figures::default);
            for metric in metrics {
                figures.take_in(&metric.name, metric.value);
            }
        }
        all.iter().map(|(name, figures)| (name.clone(), figures.clone())).collect()
    }
}

#[test]
fn the_series_stay_bounded_and_the_latest_are_kept() {
    use berth_model::{Member, Members};
    let recent = RecentJobs::default();
    let name = |n: usize| JobName { user: Default::default(), name: n.to_string() };
    let blank = Attempt::begin(Default::default(), Default::default(), Members::one(Member::default()), 0);
    for n in 0..5000 {
        let metric = |name: String| Metric { name, value: Some(n as f64) };
        let metrics = (0..50).map(|m| metric(format!("m{n}.{m}"))).chain([metric("energy_j".into())]).collect();
        recent.note(&name(if n % 2 == 0 { 0 } else { n }), Some(&Attempt { metrics, ..blank.clone() }));
    }
    let all = recent.with_progress(&[]);
    assert!(all.len() == MAX_NAMES.get() && all.iter().all(|(_, figures)| figures.latest.len() == MAX_METRICS + 1));
    let (steady, figures) = &all[1];
    assert_eq!((steady.name.as_str(), figures.latest["energy_j"]), ("0", 4998.0));
}
