//! Reads jobs and points from the store, and asks the leader only why they wait.

use super::{Answer, Service, Sink, store_failed};
use crate::access::Role;
use crate::records::{self, ENDED, LIVE, Pages};
use crate::{convert, views};
use berth_proto::store::v1::{Definition, JobRecord, PointRecord};
use berth_proto::v1;
use berth_scheduler::JobId;
use berth_spec::WARMUP_POINT;
use std::collections::BTreeMap;

const POINTS_PER_PAGE: usize = 500;

impl Service {
    pub(super) async fn point_record(&self, job: u64, point: u32) -> Answer<Option<PointRecord>> {
        records::get(&self.0.storage.archive, &records::point_key(job, point)).await.map_err(store_failed)
    }

    pub(super) async fn job_views(&self, records: &[JobRecord], role: &Role) -> Answer<Vec<v1::Job>> {
        let mut jobs = Vec::new();
        for record in records {
            let only_point = if record.is_sweep { None } else { self.point_record(record.id, 1).await? };
            let mut job = views::job(record, only_point);
            if !role.may_use(record) {
                views::redact(&mut job);
            }
            jobs.push(job);
        }
        let waits = |job: &v1::Job| job.points.is_some_and(|points| points.pending + points.running > 0);
        if !jobs.iter().any(waits) {
            return Ok(jobs);
        }
        self.inspect(move |leader| {
            for job in jobs.iter_mut().filter(|job| waits(job)) {
                job.priority = leader.priority(JobId(job.id)).unwrap_or_default();
                job.reason = leader.reason(JobId(job.id), None).unwrap_or(std::mem::take(&mut job.reason));
            }
            jobs
        })
        .await
    }

    pub(super) async fn job_view(&self, record: &JobRecord, role: &Role) -> Answer<v1::Job> {
        Ok(self.job_views(std::slice::from_ref(record), role).await?.pop().unwrap_or_default())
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
            job.job_file = self.0.storage.blob::<Definition>(&record.definition).await.map_err(store_failed)?.job_file;
            job.param_names = plan.spec.param_names().into_iter().map(str::to_owned).collect();
            for metric in &plan.spec.metrics {
                if let berth_spec::MetricSource::Expr(expr) = &metric.source {
                    job.metric_expressions.push(v1::Pair { name: metric.name.clone(), value: expr.text.clone() });
                }
            }
            job.metric_names = plan.spec.metric_names().into_iter().map(str::to_owned).collect();
        }
        Ok(job)
    }

    pub(super) async fn send_jobs(self, with_ended: bool, role: Role, sink: Sink<v1::JobPage>) -> Answer<()> {
        self.inspect(|_| ()).await?;
        // Live jobs are read first: one that ends meanwhile is then seen twice, and not never.
        let (mut live, mut pages) = (BTreeMap::new(), Pages::new(&self.0.storage.archive, LIVE, 0));
        while let Some(page) = pages.next::<JobRecord>().await.map_err(store_failed)? {
            live.extend(page);
        }
        let mut pages = Pages::new(&self.0.storage.archive, ENDED, 0);
        let mut is_last = false;
        while !is_last {
            let page = if with_ended { pages.next::<JobRecord>().await.map_err(store_failed)? } else { None };
            is_last = page.is_none();
            let mut merged = BTreeMap::from_iter(page.unwrap_or_default());
            let later = live.split_off(&merged.last_key_value().map_or(u64::MAX, |(id, _)| id + 1));
            merged.extend(std::mem::replace(&mut live, later));
            for records in Vec::from_iter(merged.into_values()).chunks(POINTS_PER_PAGE) {
                sink.send(v1::JobPage { jobs: self.job_views(records, &role).await? }).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn send_points(self, target: v1::Target, role: Role, sink: Sink<v1::PointPage>) -> Answer<()> {
        let job = self.own_job(&role, target).await?;
        let plan = self.0.storage.plan(&job.definition).await.map_err(store_failed)?;
        let view = |number, record| v1::Point {
            params: convert::pairs(&plan.params(number)),
            ..views::point(&job, number, record)
        };
        if let Some(number) = target.point {
            let mut point = view(number, self.point_record(job.id, number).await?);
            if !point.state().has_ended() && number != WARMUP_POINT {
                let why = self.inspect(move |leader| leader.reason(JobId(target.job), Some(number)));
                point.reason = why.await?.unwrap_or_default();
            }
            return sink.send(v1::PointPage { points: vec![point] }).await;
        }
        let mut pages = Pages::new(&self.0.storage.archive, records::points_prefix(job.id), 1);
        let mut recorded = BTreeMap::<u64, PointRecord>::new();
        let mut points = Vec::new();
        for number in 1..=plan.total() {
            if recorded.is_empty() {
                recorded.extend(pages.next().await.map_err(store_failed)?.unwrap_or_default());
            }
            points.push(view(number, recorded.remove(&number.into())));
            if points.len() == POINTS_PER_PAGE || number == plan.total() {
                sink.send(v1::PointPage { points: std::mem::take(&mut points) }).await?;
            }
        }
        Ok(())
    }
}
