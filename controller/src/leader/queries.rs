//! The questions whose answers take more than one of the leader's parts.

use super::nodes::{Holder, Occupants};
use super::{JobName, Leader};
use berth_model::text::show_duration;
use berth_model::{Attempt, AttemptId, JobId, Member, NodeName, Owner, State, Target, Waiting};
use berth_proto::v1::{self, get_usage_response::Usage};
use berth_scheduler::{AllocationInfo, Reasons};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const MAX_WARNINGS: usize = 16;

#[derive(Default)]
pub struct Backlog {
    /// Those with a point that waits.
    pub jobs: u64,
    pub pending_points: u64,
    pub running_points: u64,
}

/// The state of the whole cluster, for telemetry.
#[derive(Default)]
pub struct Census {
    pub has_users: bool,
    pub nodes: Vec<v1::Node>,
    pub users: Vec<(Usage, Backlog)>,
    /// What running attempts have printed so far, the latest to start last.
    pub progress: Vec<(JobName, Vec<v1::Metric>)>,
}

impl Leader {
    pub(crate) fn next_job(&self) -> JobId {
        JobId(self.cluster.next_job)
    }

    /// Gives what the heartbeats say of its members.
    fn progress_of(&self, attempt: &Attempt) -> Vec<v1::heartbeat::Progress> {
        let of_member = |(position, member): (usize, &Member)| {
            let heartbeat = self.live.heartbeat(&member.node);
            heartbeat.attempts.iter().find(|progress| progress.attempt == attempt.id.of_member(position).0).cloned()
        };
        attempt.members.iter().enumerate().filter_map(of_member).collect()
    }

    /// Says why a live job or point isn't getting on.
    pub fn why_waiting(&self, target: Target, known: &mut Reasons) -> Option<Waiting> {
        let job = self.jobs.get(target.job)?;
        let mut running = job.running_attempts();
        running.retain(|(point, _)| target.includes(*point));
        let members = || running.iter().flat_map(|(_, attempt)| attempt.members.iter()).filter(|it| it.end.is_none());
        let cut_off = members().map(|member| &member.node).filter(|node| self.nodes.session(node).is_none());
        if let Some(node) = cut_off.min() {
            return Some(Waiting::NodeUnreachable { node: node.clone(), requeue_after: job.plan.spec.requeue_after });
        }
        for member in members() {
            if let Some(fault) = self.nodes.fault_among(&member.node, &member.gpus()) {
                return Some(Waiting::UnhealthyGpu { node: member.node.clone(), gpu: fault.gpu, why: fault.why });
            }
        }
        for (_, attempt) in &running {
            if let Some(progress) = self.progress_of(attempt).into_iter().find(|progress| !progress.delay.is_empty()) {
                return Some(Waiting::Delayed(progress.delay));
            } else if attempt.members.is_group() && !job.group(attempt).has_met() {
                let unprepared = attempt.members.iter().filter(|member| member.endpoint.is_none());
                let nodes = BTreeSet::from_iter(unprepared.map(|member| member.node.clone()));
                return Some(Waiting::Gathering(nodes.into_iter().collect()));
            }
        }
        let is_loading = |(_, attempt): &(u32, &Attempt)| !job.group(attempt).are_servers_ready();
        if job.record.has_server && !running.is_empty() && running.iter().all(is_loading) {
            Some(Waiting::ServerLoading(target.job))
        } else if self.users.is_orphan(&job.record) && self.scheduler.pending_points(target.job) > 0 {
            Some(Waiting::UserRemoved(target.job))
        } else {
            self.scheduler.why_waiting(target.job, target.point, known)
        }
    }

    /// Gives how long the attempt's timeout has been counting.
    fn timed_for(&self, attempt: &Attempt) -> Option<Duration> {
        let heartbeat = self.live.heartbeat(&attempt.members.first().node);
        let from_ms = heartbeat.attempts.iter().find(|progress| progress.attempt == attempt.id.0)?.timed_from_ms?;
        Some(Duration::from_millis(heartbeat.now_ms.saturating_sub(from_ms)))
    }

    pub(crate) fn time_limits(&self, target: Target) -> Option<v1::TimeLimits> {
        let job = self.jobs.get(target.job)?;
        let mut running = job.running_attempts();
        running.retain(|(point, _)| target.includes(*point));
        let left =
            |(point, attempt): &(u32, &Attempt)| Some(job.timeout(*point)?.saturating_sub(self.timed_for(attempt)?));
        let ms = |time: Option<Duration>| time.map(|time| time.as_millis() as u64);
        Some(v1::TimeLimits {
            timeout_ms: ms(job.timeout(target.point.or(running.first().map(|(point, _)| *point)).unwrap_or(1))),
            left_ms: ms(running.iter().filter_map(left).min()),
            idle_ms: ms(running.iter().filter_map(|(_, attempt)| self.idle_time(attempt)).max()),
        })
    }

    /// Gives the use of the attempts that run, and the number of the first event that is yet to come.
    pub(crate) fn running_usage(&self) -> (Vec<berth_model::Usage>, u64) {
        let running = self.jobs.running().map(|(job, attempt)| self.users.usage_of(job, attempt, self.now.unix_ms));
        (running.collect(), self.next_events())
    }

    pub(crate) fn next_events(&self) -> u64 {
        self.cluster.next_events
    }

    pub(crate) fn add_outlook(&self, view: &mut v1::Job) {
        if let Some(job) = self.jobs.get(JobId(view.id)) {
            view.queue_position = self.scheduler.queue_position(job.record.id);
            view.estimated_finish_at_ms = job.estimated_finish_ms(self.now.unix_ms).unwrap_or(0);
            for (_, attempt) in job.running_attempts() {
                view.warnings.extend(self.progress_of(attempt).into_iter().flat_map(|progress| progress.warnings));
            }
            view.warnings.dedup();
            view.warnings.truncate(MAX_WARNINGS);
            let idlers = job.running_attempts().into_iter().filter_map(|(_, it)| self.idleness(&job.record, it));
            view.warnings.extend(idlers.max().map(|(idle, limit)| {
                let [idle, limit] = [idle, limit].map(|time| show_duration(Duration::from_secs(time.as_secs())));
                format!("its GPUs have done nothing for {idle}, and it is cancelled once that is {limit}")
            }));
        }
    }

    pub(super) fn describe_node(&self, name: &NodeName) -> v1::Node {
        let allocations = self.scheduler.allocations_on(name);
        let holder = |held: &AllocationInfo| {
            let job = &self.jobs.get(held.point.job)?.record;
            let started_at_ms =
                held.attempt.and_then(|id| self.jobs.member(id)).map(|it| it.group.attempt.started_at_ms);
            let attempts_age = started_at_ms.map(|at| Duration::from_millis(self.now.unix_ms.saturating_sub(at)));
            let target = if job.is_sweep || held.point.is_warmup() { held.point.into() } else { held.point.job.into() };
            Some(Holder { job, target, share_mib: held.share_mib, attempts_age })
        };
        let reservation = self.scheduler.reservation_on(name);
        let occupants = |gpu| {
            let there = allocations.iter().filter(|held| held.node_gpus.is_some() || held.site.gpus.contains(&gpu));
            let mut holders = Vec::from_iter(there.filter_map(holder));
            holders.dedup_by(|one, other| one.share_mib.is_none() && one.target == other.target);
            let reserved_for = reservation.as_ref().filter(|(_, gpus)| gpus.contains(&gpu)).map(|(job, _)| *job);
            Occupants { holders, reserved_for }
        };
        self.nodes.describe(name, &self.live, occupants)
    }

    pub(crate) fn list_nodes(&self) -> Vec<v1::Node> {
        self.nodes.names().map(|name| self.describe_node(name)).collect()
    }

    pub(crate) fn list_usage(&self) -> Vec<Usage> {
        self.users.list_usage(self.jobs.running(), self.now.unix_ms)
    }

    pub(crate) fn census(&self) -> Census {
        let mut backlogs = BTreeMap::from([(Owner::ADMIN_NAME, Backlog::default())]);
        for job in self.jobs.records() {
            let counts = job.progress.counts;
            let backlog = backlogs.entry(job.owner.name()).or_default();
            backlog.jobs += u64::from(counts[State::Pending] > 0);
            backlog.pending_points += u64::from(counts[State::Pending]);
            backlog.running_points += u64::from(counts[State::Running]);
        }
        let mut users = Vec::new();
        for usage in self.list_usage() {
            let backlog = backlogs.remove(usage.user.as_str()).unwrap_or_default();
            users.push((usage, backlog));
        }
        for (name, backlog) in backlogs {
            users.push((Usage { user: name.to_owned(), ..Usage::default() }, backlog));
        }
        let mut progress = BTreeMap::new();
        for heartbeat in self.nodes.names().map(|name| self.live.heartbeat(name)) {
            for so_far in &heartbeat.attempts {
                let point = self.jobs.point_of_running(AttemptId(so_far.attempt));
                if let Some(job) = point.and_then(|point| self.jobs.get(point.job)) {
                    progress.insert(so_far.attempt, (JobName::of(&job.record), so_far.metrics.clone()));
                }
            }
        }
        Census {
            has_users: !self.users.is_empty(),
            nodes: self.list_nodes(),
            users,
            progress: progress.into_values().collect(),
        }
    }
}
