//! Reads jobs and points from the store, and asks the leader only why they wait.

use super::{pages, views};
use crate::auth::Role;
use crate::error::Error;
use crate::grpc::{Rpc, Sink, store_failed};
use crate::leader::LeaderHandle;
use crate::leader::jobs::{LiveJob, check_target, orders};
use crate::storage::Storage;
use crate::storage::points::{PointReader, get_point};
use crate::storage::records;
use berth_model::{Attempt, JobId, JobRecord, PointId, PointRecord, Target, WARMUP_POINT};
use berth_proto::store::v1::Definition;
use berth_proto::v1;
use berth_scheduler::Reasons;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

const PAGE: usize = 500;

#[derive(Clone)]
pub(crate) struct JobReader {
    pub(super) storage: Arc<Storage>,
    pub(super) leader: LeaderHandle,
    pub(super) retain: Option<Duration>,
}

/// A job that is to be shown. If it isn't a sweep and its point's record is missing here, that is read.
pub(super) struct Listed {
    pub record: JobRecord,
    pub only_point: Option<PointRecord>,
}

impl From<JobRecord> for Listed {
    fn from(record: JobRecord) -> Listed {
        Listed { record, only_point: None }
    }
}

impl From<&LiveJob> for Listed {
    fn from(job: &LiveJob) -> Listed {
        Listed { record: job.record.clone(), only_point: job.only_point() }
    }
}

impl JobReader {
    pub fn new(storage: Arc<Storage>, leader: LeaderHandle, retain: Option<Duration>) -> JobReader {
        JobReader { storage, leader, retain }
    }

    pub(super) async fn job_record(&self, target: Target) -> Rpc<JobRecord> {
        self.leader.inbox_for_client()?;
        let record = records::get_job(&self.storage.db, target.job).await.map_err(store_failed)?;
        let record = record.ok_or(Error::NoSuchJob(target.job))?;
        check_target(&record, target)?;
        Ok(record)
    }

    pub(super) async fn own_job(&self, role: &Role, target: Target) -> Rpc<JobRecord> {
        let job = self.job_record(target).await?;
        role.check_owns(&job)?;
        Ok(job)
    }

    pub(super) async fn point_record(&self, point: PointId) -> Rpc<Option<PointRecord>> {
        get_point(&self.storage.db, point).await.map_err(store_failed)
    }

    /// Gives each with its point's number, in the order of the points.
    pub(super) async fn running_attempts(&self, target: Target) -> Rpc<Vec<(u32, Attempt)>> {
        let running = self.leader.inspect(move |leader| {
            let all = leader.jobs().get(target.job).into_iter().flat_map(|job| job.running_attempts());
            all.filter(|(point, _)| target.includes(*point)).map(|(point, attempt)| (point, attempt.clone())).collect()
        });
        Ok(running.await?)
    }

    /// Nodes delete output directories by the same rule.
    fn hide_pruned_outputs(&self, job: &JobRecord, attempts: &mut [v1::Attempt]) {
        for attempt in attempts {
            self.hide_pruned_outputs(job, &mut attempt.members);
            if !attempt.has_outputs || !attempt.outputs_left_out.is_empty() {
                continue;
            }
            let of_node = self.leader.live.heartbeat(&attempt.node).retain_ms.map(Duration::from_millis);
            if of_node.or(self.retain).is_some_and(|period| job.has_expired(period, berth_host::unix_time_ms())) {
                attempt.output_dir.clear();
            }
        }
    }

    /// The jobs must be in the order of their ids.
    pub(super) async fn job_views(&self, listed: Vec<Listed>, role: &Role) -> Rpc<Vec<v1::Job>> {
        let mut jobs = Vec::new();
        let mut points = PointReader::from_job(&self.storage.db, JobId(0));
        let is_alone = listed.len() == 1;
        for Listed { record, only_point } in listed {
            let only_point = match only_point {
                None if !record.is_sweep && is_alone => self.point_record(record.id.point(1)).await?,
                None if !record.is_sweep => {
                    let all = points.points_of(record.id).await.map_err(store_failed)?;
                    all.into_iter().find(|(number, _)| *number == 1).map(|(_, point)| point)
                }
                known => known,
            };
            let mut job = views::job(&record, only_point);
            self.hide_pruned_outputs(&record, &mut job.attempts);
            job.may_use = role.may_use(&record);
            if !job.may_use {
                views::redact(&mut job);
            }
            jobs.push(job);
        }
        let waits = |job: &v1::Job| job.points.is_some_and(|points| points.pending + points.running > 0);
        if !jobs.iter().any(waits) {
            return Ok(jobs);
        }
        let with_reasons = self.leader.inspect(move |leader| {
            let mut known = Reasons::default();
            for job in jobs.iter_mut().filter(|job| waits(job)) {
                let id = JobId(job.id);
                job.priority = leader.jobs().get(id).map_or(0, |live| live.settings().priority);
                job.time_limits = leader.time_limits(id.into());
                if let Some(why) = leader.why_waiting(id.into(), &mut known) {
                    job.reason = why.to_string();
                }
            }
            jobs
        });
        Ok(with_reasons.await?)
    }

    pub(super) async fn job_view(&self, record: &JobRecord, role: &Role) -> Rpc<v1::Job> {
        Ok(self.job_views(vec![record.clone().into()], role).await?.pop().unwrap_or_default())
    }

    pub(super) async fn describe_job(&self, request: v1::GetJobRequest, role: Role) -> Rpc<v1::Job> {
        let record = self.job_record(JobId(request.job).into()).await?;
        let mut job = self.job_view(&record, &role).await?;
        if !job.state().has_ended() {
            job = self
                .leader
                .inspect(move |leader| {
                    leader.add_outlook(&mut job);
                    job
                })
                .await?;
        }
        if request.with_definition {
            role.check_owns(&record)?;
            let plan = self.storage.plan(&record.definition).await.map_err(store_failed)?;
            Definition { job_file: job.job_file, job_json: job.job_json } =
                self.storage.blob(&record.definition).await.map_err(store_failed)?;
            job.param_names = plan.spec.param_names().into_iter().map(str::to_owned).collect();
            for metric in &plan.spec.metrics {
                if let berth_spec::MetricSource::Expr(expr) = &metric.source {
                    job.metric_expressions.push(v1::Pair { name: metric.name.clone(), value: expr.text.clone() });
                }
            }
            job.metric_units = record.metric_units.clone();
            job.metric_names = plan.spec.metric_names().into_iter().map(str::to_owned).collect();
        }
        Ok(job)
    }

    /// `numbers` is for a target that is a whole job.
    pub(super) async fn send_points(
        self,
        target: Target,
        numbers: Range<u32>,
        role: Role,
        sink: Sink<v1::PointPage>,
    ) -> Rpc<()> {
        let job = self.own_job(&role, target).await?;
        let plan = self.storage.plan(&job.definition).await.map_err(store_failed)?;
        let view = |number, record| {
            let mut point = views::point(&job, number, record);
            point.params = orders::pairs(&plan.params(number));
            point.repeat = plan.round(number);
            self.hide_pruned_outputs(&job, &mut point.attempts);
            point
        };
        if let Some(number) = target.point {
            let mut point = view(number, self.point_record(job.id.point(number)).await?);
            if !point.state().has_ended() && number != WARMUP_POINT {
                let look = self.leader.inspect(move |leader| {
                    (leader.why_waiting(target, &mut Reasons::default()), leader.time_limits(target))
                });
                let (why, time_limits) = look.await?;
                point.reason = why.map(|why| why.to_string()).unwrap_or_default();
                point.time_limits = time_limits;
            }
            return sink.send(v1::PointPage { points: vec![point] }).await;
        }
        let mut reader = PointReader::within_job(&self.storage.db, job.id.point(numbers.start));
        let end = numbers.end.min(plan.total() + 1);
        let mut next = None;
        let mut points = Vec::new();
        let mut bytes = 0;
        for number in numbers.start..end {
            if next.is_none() {
                next = reader.next().await.map_err(store_failed)?;
            }
            let point = view(number, next.take_if(|(id, _)| id.point == number).map(|(_, record)| record));
            bytes += prost::Message::encoded_len(&point);
            points.push(point);
            if points.len() == PAGE || bytes > pages::PAGE_BYTES || number + 1 == end {
                bytes = 0;
                sink.send(v1::PointPage { points: std::mem::take(&mut points) }).await?;
            }
        }
        Ok(())
    }
}
