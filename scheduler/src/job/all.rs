//! The live jobs, and which of them wait for which.

use super::{Job, Warmth};
use berth_model::{JobId, NodeName};
use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

#[derive(Default)]
pub struct Jobs {
    /// They are boxed, since a tree of large values is half empty.
    by_id: BTreeMap<JobId, Box<Job>>,
    /// For each job, these are the jobs that wait for it to end.
    dependents: BTreeMap<JobId, Vec<JobId>>,
    preemptible: usize,
}

/// A job that depends on one which has just ended.
pub struct Dependent {
    pub id: JobId,
    /// Whether it was still waiting for that job, and needs it to have succeeded.
    pub needs_success: bool,
}

impl Jobs {
    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.by_id.get(&id).map(|job| &**job)
    }

    pub fn get_mut(&mut self, id: JobId) -> Option<&mut Job> {
        self.by_id.get_mut(&id).map(|job| &mut **job)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.by_id.values().map(|job| &**job)
    }

    pub fn has_preemptible(&self) -> bool {
        self.preemptible > 0
    }

    pub fn insert(&mut self, job: Job) {
        let id = job.id;
        self.preemptible += usize::from(job.plan.spec.preemptible);
        self.by_id.insert(id, Box::new(job));
        self.wait_for_dependencies(id);
    }

    /// Only an earlier job can be waited for, which rules out cycles.
    pub fn wait_for_dependencies(&mut self, id: JobId) {
        let spec = &self[id].plan.spec;
        let named = spec.after.iter().chain(&spec.after_any).map(|other| JobId(*other));
        let live: Vec<JobId> = named.filter(|other| *other < id && self.by_id.contains_key(other)).collect();
        for other in &live {
            self.dependents.entry(*other).or_default().push(id);
        }
        self[id].waits_for = live.into_iter().collect();
    }

    /// Gives the job, and the live jobs that depend on it, which no longer wait for it.
    pub fn remove(&mut self, id: JobId) -> Option<(Box<Job>, Vec<Dependent>)> {
        let job = self.by_id.remove(&id)?;
        self.preemptible -= usize::from(job.plan.spec.preemptible);
        let mut dependents = Vec::new();
        for dependent in self.dependents.remove(&id).unwrap_or_default() {
            if let Some(waiting) = self.get_mut(dependent) {
                let needs_success = waiting.waits_for.remove(&id) && waiting.plan.spec.after.contains(&id.0);
                dependents.push(Dependent { id: dependent, needs_success });
            }
        }
        Some((job, dependents))
    }

    pub fn forget_node(&mut self, node: &NodeName) {
        for job in self.by_id.values_mut() {
            job.set_warmth(node, Warmth::Cold);
        }
    }
}

/// Each allocation and each ticket belongs to a live job, so the ids that they hold can't miss.
impl Index<JobId> for Jobs {
    type Output = Job;

    fn index(&self, id: JobId) -> &Job {
        &self.by_id[&id]
    }
}

impl IndexMut<JobId> for Jobs {
    fn index_mut(&mut self, id: JobId) -> &mut Job {
        self.get_mut(id).expect("the id is that of a live job")
    }
}
