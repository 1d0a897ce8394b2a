//! The controller's metrics and spans. They go to whichever providers the process has set up, if any.

mod cluster;
mod recent_jobs;
mod spans;

pub(crate) use cluster::observe;

use crate::leader::{JobName, Leader, Reached};
use crate::storage::kv::{Term, Unit};
use anyhow::Result;
use berth_model::{Owner, State};
use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};
use recent_jobs::RecentJobs;
use std::time::Instant;

const SHORT_SECONDS: [f64; 14] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 10.];
const LONG_SECONDS: [f64; 14] =
    [0.1, 1., 5., 15., 60., 180., 600., 1800., 3600., 10800., 28800., 86400., 259200., 604800.];

fn meter() -> Meter {
    opentelemetry::global::meter("berth")
}

pub(crate) struct Telemetry {
    /// On all that this process counts itself, so that replicas' series stay apart.
    controller: KeyValue,
    waits: Histogram<f64>,
    placements: Histogram<f64>,
    commits: Histogram<f64>,
    attempts: Counter<u64>,
    elections: Counter<u64>,
    recent_jobs: RecentJobs,
    export_job_metrics: Option<bool>,
}

impl Telemetry {
    pub fn new(address: &str, export_job_metrics: Option<bool>) -> Telemetry {
        let seconds = |name, description, buckets: [f64; 14]| {
            let meter = meter();
            meter
                .f64_histogram(name)
                .with_unit("s")
                .with_description(description)
                .with_boundaries(buckets.into())
                .build()
        };
        let counter = |name, description| meter().u64_counter(name).with_description(description).build();
        let telemetry = Telemetry {
            controller: KeyValue::new("berth.controller", address.to_owned()),
            waits: seconds("berth.queue.wait", "From a job's submit to a point's first start", LONG_SECONDS),
            placements: seconds("berth.placement.duration", "To decide, commit and order a start", SHORT_SECONDS),
            commits: seconds("berth.store.commit.duration", "For the store to make a batch durable", SHORT_SECONDS),
            attempts: counter("berth.attempts", "Attempts that have ended"),
            elections: counter("berth.elections", "Times that this controller has begun to lead"),
            recent_jobs: RecentJobs::default(),
            export_job_metrics,
        };
        // A counter that began at 1 would hide its first step.
        telemetry.elections.add(0, std::slice::from_ref(&telemetry.controller));
        for state in State::ALL.into_iter().filter(|state| state.has_ended()) {
            telemetry.count_attempts(state, 0);
        }
        telemetry
    }

    /// For jobs that are removed.
    pub fn forget(&self, names: &[JobName]) {
        self.recent_jobs.forget(names);
    }

    fn count_attempts(&self, state: State, count: u64) {
        self.attempts.add(count, &[self.controller.clone(), KeyValue::new("berth.state", state.word())]);
    }

    /// Telemetry asks for no token, so by default it has a job's results only where there is nobody to keep them from.
    fn exports_results(&self, job: &JobName, has_users: bool) -> bool {
        self.export_job_metrics.unwrap_or(!has_users && job.user == Owner::Admin)
    }

    /// Gives the term with its commits timed.
    pub fn begin_term(&self, term: Box<dyn Term>) -> Box<dyn Term> {
        self.elections.add(1, std::slice::from_ref(&self.controller));
        Box::new(TimedTerm { term, commits: self.commits.clone(), controller: self.controller.clone() })
    }

    /// For a step that began then, and has just ended.
    pub fn note(&self, leader: &Leader, began: Instant) {
        let took = began.elapsed();
        let controller = std::slice::from_ref(&self.controller);
        for milestone in leader.milestones() {
            match &milestone.reached {
                Reached::Placed { attempt, is_first, .. } => {
                    self.placements.record(took.as_secs_f64(), controller);
                    if *is_first {
                        let waited_ms = attempt.started_at_ms.saturating_sub(milestone.submitted_at_ms);
                        self.waits.record(waited_ms as f64 / 1e3, controller);
                    }
                    self.recent_jobs.note(&milestone.name, None);
                }
                Reached::AttemptEnded { attempt, .. } => {
                    self.count_attempts(attempt.state, 1);
                    self.recent_jobs.note(&milestone.name, Some(attempt));
                }
                Reached::JobEnded(_) => {}
            }
            spans::record(milestone, took, self.exports_results(&milestone.name, !leader.users().is_empty()));
        }
    }
}

struct TimedTerm {
    term: Box<dyn Term>,
    commits: Histogram<f64>,
    controller: KeyValue,
}

#[tonic::async_trait]
impl Term for TimedTerm {
    async fn commit(&mut self, units: Vec<Unit>) -> Result<()> {
        let began = Instant::now();
        let result = self.term.commit(units).await;
        self.commits.record(began.elapsed().as_secs_f64(), std::slice::from_ref(&self.controller));
        result
    }

    async fn confirm(&mut self) -> Result<()> {
        self.term.confirm().await
    }

    async fn lost(&self) {
        self.term.lost().await
    }

    fn show_nodes(&self, names: std::collections::BTreeSet<String>) {
        self.term.show_nodes(names)
    }
}
