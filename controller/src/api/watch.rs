//! Streams that follow a job's changes, its GPUs' readings, or the whole cluster.

use super::{Answer, Service, Sink, not_leading, pages, store_failed};
use crate::api::views;
use crate::auth::Role;
use crate::leader::Command;
use crate::storage::records::{self, Pages};
use berth_proto::store::v1::{JobRecord, PointRecord};
use berth_proto::v1;
use berth_scheduler::JobId;
use std::time::Duration;
use tokio::sync::broadcast::error::RecvError;

/// Why a job waits can change with no commit, and readings always do.
const REFRESH: Duration = Duration::from_secs(1);
const JOBS_IN_OVERVIEW: usize = 200;

impl Service {
    pub(super) async fn send_overviews(self, role: Role, sink: Sink<v1::Overview>) -> Answer<()> {
        loop {
            self.ask(Command::Confirm).await?;
            let (nodes, (records, live)) =
                self.inspect(|leader| (leader.list_nodes(), leader.foremost_jobs(JOBS_IN_OVERVIEW))).await?;
            let mut jobs = self.job_views(records, &role).await?;
            // Hundreds of jobs are in one message, so each has only its last attempt, in brief.
            for job in &mut jobs {
                job.attempts.drain(..job.attempts.len().saturating_sub(1));
                for attempt in &mut job.attempts {
                    attempt.metrics.clear();
                    attempt.warnings.clear();
                    attempt.outputs_left_out.clear();
                }
            }
            let with_outlooks = self.inspect(move |leader| {
                jobs.iter_mut().for_each(|job| leader.add_outlook(job));
                jobs
            });
            sink.send(v1::Overview { nodes, jobs: with_outlooks.await?, live_jobs: live as u64 }).await?;
            tokio::time::sleep(REFRESH).await;
        }
    }

    pub(super) async fn send_updates(
        self,
        request: v1::WatchJobRequest,
        role: Role,
        sink: Sink<v1::JobUpdate>,
    ) -> Answer<()> {
        let target = request.target.unwrap_or_default();
        'snapshot: loop {
            // Subscribing first means that no change falls between the snapshot and the stream.
            let mut changes = self.0.live.watch(target.job);
            let mut job = self.job_record(target).await?;
            if request.with_points || target.point.is_some() {
                role.check_owns(&job)?;
            }
            if request.with_points && target.point.is_none() {
                self.send_recorded_points(&job, &sink).await?;
            }
            let mut points = Vec::new();
            loop {
                if let Some(number) = target.point {
                    points = vec![views::point(&job, number, self.point_record(job.id, number).await?)];
                }
                let point_has_ended = target.point.is_some() && points.iter().all(|point| point.state().has_ended());
                let mut parts = pages::by_size(std::mem::take(&mut points));
                let last = parts.pop().unwrap_or_default();
                for points in parts {
                    sink.send(v1::JobUpdate { job: None, points }).await?;
                }
                sink.send(v1::JobUpdate { job: Some(self.job_view(&job, &role).await?), points: last }).await?;
                if point_has_ended || job.final_state().has_ended() {
                    return Ok(());
                }
                match tokio::time::timeout(REFRESH, changes.recv()).await {
                    Ok(Ok(change)) => {
                        job = change.job.clone();
                        let changed = change.points.iter().filter(|_| request.with_points);
                        points
                            .extend(changed.map(|(number, record)| views::point(&job, *number, Some(record.clone()))));
                    }
                    Ok(Err(RecvError::Lagged(_))) => continue 'snapshot,
                    Ok(Err(RecvError::Closed)) => return Err(not_leading()),
                    Err(_) => drop(self.leader()?),
                }
            }
        }
    }

    async fn send_recorded_points(&self, job: &JobRecord, sink: &Sink<v1::JobUpdate>) -> Answer<()> {
        let mut pages = Pages::new(&self.0.storage.db, records::points_prefix(job.id), 0);
        while let Some(page) = pages.next::<PointRecord>().await.map_err(store_failed)? {
            let points =
                page.into_iter().map(|(number, record)| views::point(job, number as u32, Some(record))).collect();
            for points in pages::by_size(points) {
                sink.send(v1::JobUpdate { job: None, points }).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn send_readings(self, target: v1::Target, role: Role, sink: Sink<v1::Readings>) -> Answer<()> {
        while !self.own_job(&role, target).await?.final_state().has_ended() {
            let running = self.inspect(move |leader| {
                let attempts = leader.running_attempts(JobId(target.job)).into_iter();
                attempts
                    .map(|(point, attempt)| (point, leader.is_simulated(&attempt.node), attempt))
                    .collect::<Vec<_>>()
            });
            let reading = |(point, simulated, attempt): (u32, bool, v1::Attempt)| {
                let heartbeat = self.0.live.heartbeat(&attempt.node);
                let gpus =
                    heartbeat.readings.iter().filter(|gpu| attempt.gpu_ids.contains(&gpu.index)).copied().collect();
                let progress = heartbeat.attempts.iter().find(|progress| progress.attempt == attempt.id);
                let metrics = progress.map(|progress| progress.metrics.clone()).unwrap_or_default();
                v1::readings::Running { point, node: attempt.node, gpus, metrics, simulated }
            };
            let chosen =
                running.await?.into_iter().filter(|(point, ..)| target.point.is_none_or(|only| only == *point));
            sink.send(v1::Readings { points: chosen.map(reading).collect() }).await?;
            tokio::time::sleep(REFRESH).await;
        }
        Ok(())
    }
}
