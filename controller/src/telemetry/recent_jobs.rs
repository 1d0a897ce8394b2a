//! The figures of the jobs that ran last, within a bound however many there are.

use crate::leader::JobName;
use berth_proto::v1;
use berth_spec::BUILT_IN_METRICS;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

const MAX_NAMES: usize = 100;
/// For each name, beside the built-in ones.
const MAX_METRICS: usize = 32;

#[derive(Clone, Default)]
pub(super) struct Figures {
    pub gpu_seconds: f64,
    pub energy_j: f64,
    pub latest: BTreeMap<String, f64>,
}

/// The one that was heard of last is last.
#[derive(Default)]
pub(super) struct RecentJobs(Mutex<Vec<(JobName, Figures)>>);

impl Figures {
    fn take_in(&mut self, metrics: &[v1::Metric]) {
        for v1::Metric { name, value } in metrics {
            let has_room = self.latest.len() < MAX_METRICS || BUILT_IN_METRICS.contains(&name.as_str());
            match value {
                Some(value) if has_room || self.latest.contains_key(name) => self.latest.insert(name.clone(), *value),
                _ => None,
            };
        }
    }
}

impl RecentJobs {
    fn lock(&self) -> MutexGuard<'_, Vec<(JobName, Figures)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, name: &JobName, change: impl FnOnce(&mut Figures)) {
        let mut all = self.lock();
        let known = all.iter().rposition(|(other, _)| other == name).map(|position| all.remove(position));
        let mut entry = known.unwrap_or_else(|| (name.clone(), Figures::default()));
        change(&mut entry.1);
        if all.len() == MAX_NAMES {
            all.remove(0);
        }
        all.push(entry);
    }

    pub fn note(&self, name: &JobName, ended: Option<&v1::Attempt>) {
        self.change(name, |figures| {
            let Some(attempt) = ended else { return };
            let seconds = attempt.finished_at_ms.saturating_sub(attempt.started_at_ms) as f64 / 1e3;
            figures.gpu_seconds += seconds * f64::from(attempt.charged_gpus());
            let energy = attempt.metrics.iter().find(|metric| metric.name == "energy_j");
            figures.energy_j += energy.and_then(|metric| metric.value).unwrap_or(0.0);
            figures.take_in(&attempt.metrics);
        })
    }

    pub fn forget(&self, names: &[JobName]) {
        self.lock().retain(|(name, _)| !names.contains(name));
    }

    pub fn with_progress(&self, progress: &[(JobName, Vec<v1::Metric>)]) -> Vec<(JobName, Figures)> {
        progress.iter().for_each(|(name, metrics)| self.change(name, |figures| figures.take_in(metrics)));
        self.lock().clone()
    }
}

#[test]
fn the_series_stay_bounded_and_the_latest_are_kept() {
    let (recent, name) = (RecentJobs::default(), |n: usize| JobName { user: "ann".into(), name: n.to_string() });
    for n in 0..5000 {
        let metric = |name: String| v1::Metric { name, value: Some(n as f64) };
        let metrics = (0..50).map(|m| metric(format!("m{n}.{m}"))).chain([metric("energy_j".into())]).collect();
        recent.note(&name(if n % 2 == 0 { 0 } else { n }), Some(&v1::Attempt { metrics, ..Default::default() }));
    }
    let all = recent.with_progress(&[]);
    assert!(all.len() == MAX_NAMES && all.iter().all(|(_, figures)| figures.latest.len() == MAX_METRICS + 1));
    let (steady, figures) = &all[MAX_NAMES - 2];
    assert_eq!((steady.name.as_str(), figures.latest["energy_j"]), ("0", 4998.0));
}
