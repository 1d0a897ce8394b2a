//! What a job's servers have shown so far: how long they take, and where they failed to start.

use super::Job;
use berth_model::Site;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Default)]
pub struct ServerHistory {
    by_group: BTreeMap<u32, Timings>,
    /// Where starts failed in a row, by [`berth_spec::Plan::server_identity`]. A start that works empties its list.
    failed_starts: BTreeMap<String, Vec<Site>>,
}

#[derive(Clone, Copy, Default)]
pub struct Timings {
    /// What a further copy would cost, with its warm-up.
    pub load: Duration,
    runs: u32,
    total_run: Duration,
}

impl Timings {
    pub fn mean_run(&self) -> Option<Duration> {
        self.total_run.checked_div(self.runs)
    }
}

impl ServerHistory {
    pub fn timings(&self, group: u32) -> Option<&Timings> {
        self.by_group.get(&group)
    }

    pub fn note_warmup(&mut self, group: u32, took: Duration) {
        self.by_group.entry(group).or_default().load += took;
    }

    pub fn note_run(&mut self, group: u32, took: Duration) {
        let timings = self.by_group.entry(group).or_default();
        timings.runs += 1;
        timings.total_run += took;
    }
}

impl Job {
    /// Gives where the point's server has failed to start since it last did.
    pub fn failed_starts(&self, point: u32) -> &[Site] {
        let all = &self.servers.failed_starts;
        // An identity takes long to work out, and most jobs have no failure.
        if all.values().all(Vec::is_empty) {
            return &[];
        }
        all.get(&self.plan.server_identity(point)).map_or(&[], Vec::as_slice)
    }

    pub fn note_server_ready(&mut self, point: u32, load: Duration) {
        self.servers.failed_starts.insert(self.plan.server_identity(point), Vec::new());
        if let Some(group) = self.plan.server_group(point) {
            self.servers.by_group.entry(group).or_default().load = load;
        }
    }

    /// Says whether a server that is started in this way now looks hopeless.
    pub fn note_failed_start(&mut self, point: u32, site: Site, timed_out: bool) -> bool {
        let identity = self.plan.server_identity(point);
        let is_shared = self.plan.server_group(point).is_some();
        let never_started = !self.servers.failed_starts.contains_key(&identity);
        let failures = self.servers.failed_starts.entry(identity).or_default();
        failures.push(site);
        // Only `per` says for sure which parameters a server reads. Without it, one that exits may try for each point.
        (failures.len() >= 2 && (is_shared || timed_out)) || (never_started && timed_out && is_shared)
    }

    /// Gives the waiting points whose server is started in the same way as this one's.
    pub fn pending_with_server_of(&self, point: u32) -> Vec<u32> {
        let identity = self.plan.server_identity(point);
        self.points().filter(|other| self.is_pending(*other) && self.plan.server_identity(*other) == identity).collect()
    }
}
