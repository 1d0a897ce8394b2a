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
        let Job { gpus, timeout_s, user, nodes, .. } = &self.jobs[job];
        let timeout = timeout_s.map(|seconds| format!(r#", "timeout": "{seconds}""#)).unwrap_or_default();
        let plan = Plan::from_json(&format!(r#"{{"run": "x", "gpus": "{gpus}", "nodes": "{nodes}"{timeout}}}"#));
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

    fn end(&mut self, members: &[Start], now: u64) {
        let (attempt, outcome) = (self.attempts[members[0].job], Outcome::Succeeded);
        let end = AttemptEnd { attempt, outcome, reason: None, cutoff: None, blamed: 0, keeps_server: false };
        self.scheduler.apply(Input::AttemptEnded(end), Duration::from_secs(now));
    }

    fn decide(&mut self, now: u64) -> Vec<Start> {
        let mut starts = Vec::new();
        for effect in self.scheduler.decide(Duration::from_secs(now)) {
            let Effect::Start(point, Placement { attempt, sites, .. }) = effect else { continue };
            let job = point.job.0 as usize;
            self.attempts[job] = attempt;
            starts.extend(sites.iter().map(|Site { node, gpus }| Start {
                job,
                at_s: now,
                node: node.parse().expect("nodes are named by their numbers"),
                gpus: gpus.iter().map(|gpu| 1 << gpu).sum(),
            }));
        }
        starts
    }
}
