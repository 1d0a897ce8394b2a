//! Reads jobs and points from the store, and asks the leader only why they wait.

use super::{Answer, Service, Sink, pages, store_failed};
use crate::api::views;
use crate::auth::Role;
use crate::leader::{Command, convert};
use crate::storage::records::{self, ENDED, Pages, PointReader};
use berth_proto::store::v1::{Definition, JobRecord, PointRecord};
use berth_proto::v1;
use berth_scheduler::{JobId, Reasons};
use berth_spec::WARMUP_POINT;
use std::collections::BTreeMap;

const PAGE: usize = 500;

impl Service {
    pub(super) async fn point_record(&self, job: u64, point: u32) -> Answer<Option<PointRecord>> {
        records::get(&self.0.storage.db, &records::point_key(job, point)).await.map_err(store_failed)
    }

    /// The records are in the order of their ids. Those of single points that are missing are read.
    pub(super) async fn job_views(
        &self,
        records: Vec<(JobRecord, Option<PointRecord>)>,
        role: &Role,
    ) -> Answer<Vec<v1::Job>> {
        let (mut jobs, mut points, is_alone) = (Vec::new(), PointReader::new(&self.0.storage.db), records.len() == 1);
        for (record, only_point) in records {
            let only_point = match only_point {
                None if !record.is_sweep && is_alone => self.point_record(record.id, 1).await?,
                None if !record.is_sweep => points
                    .of(record.id)
                    .await
                    .map_err(store_failed)?
                    .pop()
                    .filter(|(number, _)| *number == 1)
                    .map(|(_, point)| point),
                known => known,
            };
            let mut job = views::job(&record, only_point);
            self.hide_pruned_outputs(&record, &mut job.attempts);
            if !role.may_use(&record) {
                views::redact(&mut job);
            }
            jobs.push(job);
        }
        let waits = |job: &v1::Job| job.points.is_some_and(|points| points.pending + points.running > 0);
        if !jobs.iter().any(waits) {
            return Ok(jobs);
        }
        self.inspect(move |leader| {
            let mut known = Reasons::default();
            for job in jobs.iter_mut().filter(|job| waits(job)) {
                job.priority = leader.priority(JobId(job.id)).unwrap_or_default();
                job.reason = leader.reason(JobId(job.id), None, &mut known).unwrap_or(std::mem::take(&mut job.reason));
            }
            jobs
        })
        .await
    }

    pub(super) async fn job_view(&self, record: &JobRecord, role: &Role) -> Answer<v1::Job> {
        Ok(self.job_views(vec![(record.clone(), None)], role).await?.pop().unwrap_or_default())
    }

    pub(super) async fn describe_job(&self, request: v1::GetJobRequest, role: Role) -> Answer<v1::Job> {
        let record = self.job_record(v1::Target { job: request.job, point: None }).await?;
        let mut job = self.job_view(&record, &role).await?;
        if !job.state().has_ended() {
            job = self
                .inspect(move |leader| {
                    leader.add_outlook(&mut job);
                    job
                })
                .await?;
        }
        if request.with_definition {
            role.check_owns(&record)?;
            let plan = self.0.storage.plan(&record.definition).await.map_err(store_failed)?;
            Definition { job_file: job.job_file, job_json: job.job_json } =
                self.0.storage.blob(&record.definition).await.map_err(store_failed)?;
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

    pub(super) async fn send_jobs(
        self,
        request: v1::ListJobsRequest,
        role: Role,
        sink: Sink<v1::JobPage>,
    ) -> Answer<()> {
        // Live jobs come from this controller's memory.
        self.ask(Command::Confirm).await?;
        let (mut after, mut left) = (request.after, request.limit.map_or(usize::MAX, |limit| limit as usize));
        while let size @ 1.. = left.min(PAGE) {
            // Live jobs are read first: one that ends meanwhile is then seen twice, and not never.
            let live = self.inspect(move |leader| leader.live_jobs(after, size)).await?;
            let mut pages = Pages::new(&self.0.storage.db, ENDED, after.saturating_add(1)).of(size);
            let ended = if request.with_ended { pages.next::<JobRecord>().await.map_err(store_failed)? } else { None };
            let mut merged = BTreeMap::from_iter(ended.into_iter().flatten().map(|(id, record)| (id, (record, None))));
            merged.extend(live.into_iter().map(|job| (job.0.id, job)));
            let jobs = self.job_views(merged.into_values().take(size).collect(), &role).await?;
            let Some(last) = jobs.last() else { break };
            (after, left) = (last.id, if jobs.len() < size { 0 } else { left - size });
            for jobs in pages::by_size(jobs) {
                sink.send(v1::JobPage { jobs }).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn send_points(self, target: v1::Target, role: Role, sink: Sink<v1::PointPage>) -> Answer<()> {
        let job = self.own_job(&role, target).await?;
        let plan = self.0.storage.plan(&job.definition).await.map_err(store_failed)?;
        let view = |number, record| {
            let mut point = views::point(&job, number, record);
            point.params = convert::pairs(&plan.params(number));
            point.repeat = plan.round(number);
            self.hide_pruned_outputs(&job, &mut point.attempts);
            point
        };
        if let Some(number) = target.point {
            let mut point = view(number, self.point_record(job.id, number).await?);
            if !point.state().has_ended() && number != WARMUP_POINT {
                let why =
                    self.inspect(move |leader| leader.reason(JobId(target.job), Some(number), &mut Reasons::default()));
                point.reason = why.await?.unwrap_or_default();
            }
            return sink.send(v1::PointPage { points: vec![point] }).await;
        }
        let mut pages = Pages::new(&self.0.storage.db, records::points_prefix(job.id), 1);
        let mut recorded = BTreeMap::<u64, PointRecord>::new();
        let mut points = Vec::new();
        let mut bytes = 0;
        for number in 1..=plan.total() {
            if recorded.is_empty() {
                recorded.extend(pages.next().await.map_err(store_failed)?.unwrap_or_default());
            }
            let point = view(number, recorded.remove(&number.into()));
            bytes += prost::Message::encoded_len(&point);
            points.push(point);
            if points.len() == PAGE || bytes > pages::PAGE_BYTES || number == plan.total() {
                bytes = 0;
                sink.send(v1::PointPage { points: std::mem::take(&mut points) }).await?;
            }
        }
        Ok(())
    }
}
