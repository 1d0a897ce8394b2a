//! A cluster in memory: plays the agents and the store, and checks the scheduler after every step.
#![allow(dead_code)]

use berth_model::*;
use berth_scheduler::*;
use berth_spec::{Draft, Plan, Submitter};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

struct NoMachine;

impl Submitter for NoMachine {
    fn variable(&self, _: &str) -> Option<String> {
        None
    }
    fn glob(&self, _: &str) -> Result<Vec<String>, String> {
        Ok(Vec::new())
    }
    fn read(&self, _: &str) -> std::io::Result<String> {
        Err(std::io::ErrorKind::NotFound.into())
    }
}

pub fn plan(yaml: &str) -> Arc<Plan> {
    let mut draft = Draft::default();
    let is_service = yaml.contains("name: service");
    draft.load("job.yaml", &format!("{}{yaml}", if is_service { "" } else { "run: x\n" })).unwrap();
    Arc::new(draft.finish(&NoMachine).unwrap().plan)
}

pub fn owner(name: &str) -> Owner {
    if name.is_empty() { Owner::Admin } else { Owner::User(name.into()) }
}

/// `link` gives the link between two GPUs.
pub fn node(models: &[&str], link: impl Fn(usize, usize) -> Link) -> Inventory {
    let gpu = |(model, index): (&&str, u32)| GpuInfo {
        index,
        model: model.to_string(),
        memory_mib: Some(23028),
        shareable_mib: Some(22528),
        power_range_mw: Some(100_000..=300_000),
        clock_range_mhz: Some(200..=1400),
        controllable: true,
        uuid: None,
        links: (0..models.len()).map(|other| link(index as usize, other)).collect(),
    };
    Inventory {
        millicpus: 8000,
        memory_mib: 65536,
        max_jobs: 256,
        gpus: models.iter().zip(0..).map(gpu).collect(),
        ..Inventory::default()
    }
}

#[derive(Default)]
pub struct Sim {
    pub scheduler: Scheduler,
    pub now: Duration,
    pub running: Vec<(PointId, Placement)>,
    pub started: Vec<(PointId, Placement)>,
    pub stopping: Vec<AllocationId>,
    pub ended: BTreeMap<JobId, State>,
    pub plans: BTreeMap<JobId, Arc<Plan>>,
    pub points: BTreeMap<PointId, (PointStatus, String)>,
    pub settings: BTreeMap<JobId, JobSettings>,
    progress: BTreeMap<JobId, Progress>,
    pub nodes: BTreeMap<NodeName, (Inventory, Vec<Condition>)>,
}

impl Sim {
    pub fn with_nodes(nodes: &[(&str, usize)]) -> Sim {
        let mut sim = Sim::default();
        nodes.iter().for_each(|(name, gpus)| sim.join(name, node(&vec!["A10"; *gpus], |_, _| Link::Numa)));
        sim
    }

    pub fn join(&mut self, name: &str, info: Inventory) {
        let conditions = vec![Condition::Free; info.gpus.len()];
        self.nodes.insert(name.into(), (info.clone(), conditions.clone()));
        self.scheduler.apply(Input::Inventory(name.into(), info.into()), self.now);
        self.step(Input::Conditions(name.into(), conditions));
    }

    pub fn set_condition(&mut self, name: &str, gpus: &[usize], condition: Condition) {
        let conditions = &mut self.nodes.get_mut(name).unwrap().1;
        gpus.iter().for_each(|gpu| conditions[*gpu] = condition.clone());
        let event = Input::Conditions(name.into(), conditions.clone());
        self.step(event);
    }

    pub fn step(&mut self, event: Input) {
        self.scheduler.apply(event, self.now);
        self.decide();
    }

    pub fn decide(&mut self) {
        for effect in self.scheduler.decide(self.now) {
            match effect {
                Effect::Start(point, placement) => {
                    let is_new = placement.allocation.0 == placement.attempt.0;
                    for Site { node, gpus } in &placement.sites {
                        let conditions = &self.nodes[node].1;
                        let is_share =
                            self.plans[&point.job].lanes().iter().any(|it| it.request.gpu_share_mib.is_some());
                        let is_open = |gpu: &u32| match conditions[*gpu as usize] {
                            Condition::Free => true,
                            Condition::Busy(_) => is_share,
                            _ => false,
                        };
                        assert!(!is_new || gpus.iter().all(is_open));
                    }
                    assert!(point.point == 0 || self.running.iter().all(|(other, _)| *other != point), "runs twice");
                    let stands_for = self.plans[&point.job].point(placement.warms_for.unwrap_or(point.point));
                    let request = stands_for.unwrap().request;
                    let sizes = Vec::from_iter(placement.sites.iter().map(|site| site.gpus.len() as u32));
                    let nodes = std::collections::BTreeSet::from_iter(placement.sites.iter().map(|site| &site.node));
                    if request.copies.is_empty() {
                        assert_eq!(
                            (sizes, nodes.len()),
                            (vec![request.gpus; request.nodes as usize], request.nodes as usize)
                        );
                    } else {
                        assert_eq!(sizes, Vec::from_iter(request.copies.iter().map(|copy| copy.gpus)));
                        assert!(request.spread || nodes.len() == 1);
                    }
                    self.running.push((point, placement.clone()));
                    self.started.push((point, placement));
                }
                Effect::Stop(_, allocation) => self.stopping.push(allocation),
                Effect::PointChanged(point, status, reason) => {
                    self.points.insert(point, (status, reason.map(|reason| reason.to_string()).unwrap_or_default()));
                }
                Effect::JobChanged(job, progress) => _ = self.progress.insert(job, progress),
                Effect::JobEnded(job, state, progress) => {
                    self.ended.insert(job, state);
                    self.progress.insert(job, progress);
                }
            }
        }
        self.scheduler.check_invariants();
        assert_eq!(self.scheduler.decide(self.now), [], "deciding twice found more to do");
    }

    fn entry(&self, id: JobId) -> Input {
        let of_job = self.points.iter().filter(|(point, _)| point.job == id);
        let running = self.running.iter().filter(|(point, _)| point.job == id);
        let failed = |other: &JobId| self.ended.get(other).is_some_and(|state| *state != State::Succeeded);
        Input::Add(Box::new(JobEntry {
            id,
            plan: self.plans[&id].clone(),
            settings: self.settings[&id].clone(),
            progress: self.progress.get(&id).cloned().unwrap_or_default(),
            points: of_job.map(|(point, (status, _))| (point.point, status.clone())).collect(),
            running: running
                .map(|(point, placement)| RunningAttempt {
                    point: point.point,
                    placement: placement.clone(),
                    age: Duration::ZERO,
                })
                .collect(),
            warmed_nodes: Vec::new(),
            failed_dependency: self.plans[&id].spec.after.iter().map(|other| JobId(*other)).find(failed),
        }))
    }

    pub fn refusal(&self, yaml: &str) -> Option<Refusal> {
        self.scheduler.refusal(&plan(yaml), JobSettings::default())
    }

    pub fn submit(&mut self, yaml: &str) -> JobId {
        self.submit_as("", yaml)
    }

    pub fn submit_as(&mut self, owner: &str, yaml: &str) -> JobId {
        let (id, plan) = (JobId(self.plans.len() as u64 + 1), plan(yaml));
        let rank = if owner.is_empty() { plan.spec.priority } else { plan.spec.priority.min(0) };
        self.settings.insert(id, JobSettings { owner: self::owner(owner), rank, ..JobSettings::of(&plan) });
        self.plans.insert(id, plan);
        self.step(self.entry(id));
        id
    }

    pub fn retry(&mut self, id: JobId, point: Option<u32>) {
        if self.ended.remove(&id).is_some() {
            self.scheduler.apply(self.entry(id), self.now);
        }
        self.step(Input::Retry(id, point));
    }

    /// Builds a new scheduler from what a store would hold.
    pub fn restart(&mut self) {
        self.scheduler = Scheduler::new(self.started.len() as u64 + 1000);
        self.stopping.clear();
        for (name, (info, conditions)) in &self.nodes {
            self.scheduler.apply(Input::Inventory(name.clone(), info.clone().into()), self.now);
            self.scheduler.apply(Input::Conditions(name.clone(), conditions.clone()), self.now);
        }
        for id in self.plans.keys().filter(|id| !self.ended.contains_key(id)) {
            self.scheduler.apply(self.entry(*id), self.now);
        }
        self.decide();
    }

    pub fn end_at(&mut self, position: usize, outcome: Outcome, cutoff: bool) {
        let (point, placement) = self.running.remove(position);
        let group = self.plans[&point.job].server_group(placement.warms_for.unwrap_or(point.point));
        let keeps_server = group.is_some() && outcome == Outcome::Succeeded;
        if keeps_server {
            self.scheduler.apply(Input::ServerReady(placement.allocation), self.now);
        }
        let cutoff = cutoff.then(|| "too slow".to_owned());
        self.step(Input::AttemptEnded(AttemptEnd {
            attempt: placement.attempt,
            outcome,
            reason: (outcome != Outcome::Cancelled).then(|| "why".into()),
            cutoff,
            blamed: 0,
            keeps_server,
        }));
        self.release_stopped();
    }

    pub fn release_stopped(&mut self) {
        let is_idle = |sim: &Sim, id: &AllocationId| {
            sim.running.iter().all(|(_, it)| (0..it.sites.len()).all(|at| it.allocation.of_member(at) != *id))
        };
        while let Some(position) = self.stopping.iter().position(|id| is_idle(self, id)) {
            let id = self.stopping.remove(position);
            self.step(Input::Released(id));
        }
    }

    fn position(&self, point: &str) -> usize {
        let is_it = |(id, _): &(PointId, _)| format!("{}.{}", id.job, id.point) == point;
        self.running.iter().position(is_it).unwrap_or_else(|| panic!("{point} isn't among {}", self.show()))
    }

    pub fn end(&mut self, point: &str, outcome: Outcome) {
        self.end_at(self.position(point), outcome, false);
    }

    pub fn cut(&mut self, point: &str, outcome: Outcome) {
        self.end_at(self.position(point), outcome, true);
    }

    pub fn finish(&mut self, point: &str) {
        self.end(point, Outcome::Succeeded);
    }

    /// `1.1@a[0, 1]` for each running attempt, oldest first.
    pub fn show(&self) -> String {
        let site = |site: &Site| format!("@{}{:?}", site.node, site.gpus);
        let show = |(id, at): &(PointId, Placement)| format!("{id}{}", String::from_iter(at.sites.iter().map(site)));
        self.running.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    pub fn why(&self, job: JobId) -> String {
        self.scheduler.why_waiting(job, None, &mut Reasons::default()).unwrap().to_string()
    }
}
