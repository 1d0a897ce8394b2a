//! Streams that follow a job's changes, its GPUs' readings, or the whole cluster.

use super::queries::Listed;
use super::{JobReader, pages, views};
use crate::auth::Role;
use crate::error::Error;
use crate::grpc::{Rpc, Sink, store_failed};
use crate::leader::{Command, Leader};
use crate::storage::points::PointReader;
use berth_model::{JobRecord, Member, State, Target, WARMUP_POINT};
use berth_proto::v1;
use prost::Message;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::sync::broadcast::error::RecvError;

/// Why a job waits can change with no commit, and readings always do.
const REFRESH: Duration = Duration::from_secs(1);
const JOBS_IN_OVERVIEW: usize = 200;

const POINTS_PER_UPDATE: usize = 500;

/// Gives some of the jobs that run and as many of the oldest that wait, in the order of their ids.
fn foremost_jobs(leader: &Leader) -> Vec<Listed> {
    let running = BTreeSet::from_iter(leader.jobs().running().map(|(job, _)| job.id));
    let waiting = leader.jobs().records().filter(|job| job.progress.counts[State::Pending] > 0);
    let oldest = waiting.map(|job| job.id).take(JOBS_IN_OVERVIEW);
    let chosen = BTreeSet::from_iter(running.into_iter().take(JOBS_IN_OVERVIEW).chain(oldest));
    chosen.into_iter().filter_map(|id| leader.jobs().get(id)).map(Listed::from).collect()
}

impl JobReader {
    pub(super) async fn send_overviews(
        self,
        request: v1::WatchClusterRequest,
        role: Role,
        sink: Sink<v1::Overview>,
    ) -> Rpc<()> {
        // An agent owns no job.
        let role = if request.is_public { Role::Agent } else { role };
        let interval = request.interval_ms.map_or(REFRESH, |ms| Duration::from_millis(ms.into()).max(REFRESH / 4));
        loop {
            self.leader.ask(Command::Confirm).await?;
            let (nodes, records, live) =
                self.leader.inspect(|leader| (leader.list_nodes(), foremost_jobs(leader), leader.jobs().len())).await?;
            let mut jobs = self.job_views(records, &role).await?;
            // Hundreds of jobs are in one message, so each has only its last attempt, in brief.
            for job in &mut jobs {
                job.attempts.drain(..job.attempts.len().saturating_sub(1));
                for attempt in &mut job.attempts {
                    attempt.metrics.clear();
                    attempt.warnings.clear();
                    attempt.metrics_of_warnings.clear();
                    attempt.outputs_left_out.clear();
                    attempt.members.iter_mut().for_each(views::keep_only_the_place);
                }
            }
            let with_outlooks = self.leader.inspect(move |leader| {
                for job in &mut jobs {
                    leader.add_outlook(job);
                }
                jobs
            });
            sink.send(v1::Overview { nodes, jobs: with_outlooks.await?, live_jobs: live as u64 }).await?;
            tokio::time::sleep(interval).await;
        }
    }

    pub(super) async fn send_updates(
        self,
        request: v1::WatchJobRequest,
        role: Role,
        sink: Sink<v1::JobUpdate>,
    ) -> Rpc<()> {
        let target = Target::from(request.target.unwrap_or_default());
        'snapshot: loop {
            // Subscribing first means that no change falls between the snapshot and the stream.
            let mut changes = self.leader.live.watch(target.job);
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
                    points = vec![views::point(&job, number, self.point_record(job.id.point(number)).await?)];
                }
                let point_has_ended = target.point.is_some() && points.iter().all(|point| point.state().has_ended());
                let mut parts = pages::by_size(std::mem::take(&mut points));
                let last = parts.pop().unwrap_or_default();
                for points in parts {
                    sink.send(v1::JobUpdate { job: None, points }).await?;
                }
                sink.send(v1::JobUpdate { job: Some(self.job_view(&job, &role).await?), points: last }).await?;
                if point_has_ended || job.has_ended() {
                    return Ok(());
                }
                match tokio::time::timeout(REFRESH, changes.recv()).await {
                    Ok(Ok(change)) => {
                        job = change.job.clone();
                        if request.with_points {
                            for (number, record) in &change.points {
                                points.push(views::point(&job, *number, Some(record.clone())));
                            }
                        }
                    }
                    Ok(Err(RecvError::Lagged(_))) => continue 'snapshot,
                    Ok(Err(RecvError::Closed)) => return Err(Error::Deposed(None).into()),
                    Err(_) => drop(self.leader.inbox()?),
                }
            }
        }
    }

    async fn send_recorded_points(&self, job: &JobRecord, sink: &Sink<v1::JobUpdate>) -> Rpc<()> {
        let mut reader = PointReader::within_job(&self.storage.db, job.id.point(WARMUP_POINT));
        let mut points = Vec::new();
        let mut bytes = 0;
        while let Some((id, record)) = reader.next().await.map_err(store_failed)? {
            let point = views::point(job, id.point, Some(record));
            bytes += point.encoded_len();
            points.push(point);
            if points.len() == POINTS_PER_UPDATE || bytes > pages::PAGE_BYTES {
                bytes = 0;
                sink.send(v1::JobUpdate { job: None, points: std::mem::take(&mut points) }).await?;
            }
        }
        if points.is_empty() { Ok(()) } else { sink.send(v1::JobUpdate { job: None, points }).await }
    }

    pub(super) async fn send_readings(self, target: Target, role: Role, sink: Sink<v1::Readings>) -> Rpc<()> {
        while !self.own_job(&role, target).await?.has_ended() {
            let mut points = Vec::new();
            for (point, attempt) in self.running_attempts(target).await? {
                for node in attempt.members.one_on_each_node().map(|member| &member.node) {
                    let here = attempt.members.iter().filter(|member| member.node == *node);
                    let own = Vec::from_iter(here.flat_map(Member::gpus));
                    let heartbeat = self.leader.live.heartbeat(node);
                    let progress = heartbeat.attempts.iter().find(|progress| progress.attempt == attempt.id.0);
                    points.push(v1::readings::Running {
                        point,
                        node: node.to_string(),
                        gpus: heartbeat.readings.iter().filter(|gpu| own.contains(&gpu.index)).copied().collect(),
                        metrics: progress.map(|progress| progress.metrics.clone()).unwrap_or_default(),
                        simulated: false,
                    });
                }
            }
            let marked = self.leader.inspect(move |leader| {
                for running in &mut points {
                    running.simulated = leader.nodes().inventory(&running.node).is_some_and(|it| it.is_simulated);
                }
                points
            });
            sink.send(v1::Readings { points: marked.await? }).await?;
            tokio::time::sleep(REFRESH).await;
        }
        Ok(())
    }
}
