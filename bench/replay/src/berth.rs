//! The real scheduler, with agents that start and end each job on time.

use crate::cluster::{GPUS, Job, Policy, Start, link};
use berth_model::*;
use berth_scheduler::*;
use berth_spec::Plan;
use std::sync::Arc;
use std::time::Duration;

pub struct Berth<'a> {
    scheduler: Scheduler,
    jobs: &'a [Job],
    attempts: Vec<AttemptId>,
}

impl<'a> Berth<'a> {
    pub fn new(jobs: &'a [Job], nodes: usize) -> Self {
        let links = |from| (0..GPUS).map(|to| link(from, to)).collect();
        let gpus = (0..GPUS).map(|index| GpuInfo { index, links: links(index), ..Default::default() }).collect();
        let info = Arc::new(Inventory { max_jobs: GPUS.into(), gpus, ..Default::default() });
        let mut scheduler = Scheduler::new(1);
        for name in (0..nodes).map(|node| NodeName::from(format!("{node:06}"))) {
            scheduler.apply(Input::Inventory(name.clone(), info.clone()), Duration::ZERO);
            scheduler.apply(Input::Conditions(name, vec![Condition::Free; GPUS as usize]), Duration::ZERO);
        }
        Berth { scheduler, jobs, attempts: vec![AttemptId(0); jobs.len()] }
    }
}

impl Policy for Berth<'_> {
    fn submit(&mut self, job: usize, now: u64) {
        let Job { gpus, timeout_s, user, .. } = &self.jobs[job];
        let timeout = timeout_s.map(|seconds| format!(r#", "timeout": "{seconds}""#)).unwrap_or_default();
        let plan = Plan::from_json(&format!(r#"{{"run": "x", "gpus": "{gpus}"{timeout}}}"#));
        let plan = Arc::new(plan.expect("the trace's numbers were checked"));
        let entry = JobEntry {
            id: JobId(job as u64),
            settings: JobSettings { owner: Owner::User(user.as_str().into()), ..JobSettings::of(&plan) },
            plan,
            progress: Progress::default(),
            points: Vec::new(),
            running: Vec::new(),
            warmed_nodes: Vec::new(),
            failed_dependency: None,
        };
        self.scheduler.apply(Input::Add(Box::new(entry)), Duration::from_secs(now));
    }

    fn end(&mut self, start: Start, now: u64) {
        let (attempt, outcome) = (self.attempts[start.job], Outcome::Succeeded);
        let end = AttemptEnd { attempt, outcome, reason: None, cutoff: None, keeps_server: false };
        self.scheduler.apply(Input::AttemptEnded(end), Duration::from_secs(now));
    }

    fn decide(&mut self, now: u64) -> Vec<Start> {
        let start = |effect| {
            let Effect::Start(point, Placement { attempt, site: Site { node, gpus }, .. }) = effect else {
                return None;
            };
            self.attempts[point.job.0 as usize] = attempt;
            let gpus = gpus.iter().map(|gpu| 1 << gpu).sum();
            Some(Start { job: point.job.0 as usize, at_s: now, node: node.parse().ok()?, gpus })
        };
        self.scheduler.decide(Duration::from_secs(now)).into_iter().filter_map(start).collect()
    }
}
