//! The calls that several commands make. Streams go on where they broke off.

use crate::retry::{Api, Client};
use anyhow::Result;
use berth_proto::v1::{self, Target};
use tonic::Status;

impl Client {
    pub async fn job(&self, job: u64, with_definition: bool) -> Result<v1::Job> {
        self.call(async |mut api| Ok(api.get_job(v1::GetJobRequest { job, with_definition }).await?.into_inner())).await
    }

    pub async fn usage(&self) -> Result<v1::GetUsageResponse> {
        self.call(async |mut api| Ok(api.get_usage(v1::GetUsageRequest::default()).await?.into_inner())).await
    }

    pub async fn caller(&self) -> Result<v1::Caller> {
        self.call(async |mut api| Ok(api.get_caller(v1::GetCallerRequest {}).await?.into_inner())).await
    }

    pub async fn jobs(&self, request: v1::ListJobsRequest) -> Result<Vec<v1::Job>> {
        self.call(async |mut api| {
            let mut pages = api.list_jobs(request.clone()).await?.into_inner();
            let mut jobs = Vec::new();
            while let Some(page) = pages.message().await? {
                jobs.extend(page.jobs);
            }
            Ok(jobs)
        })
        .await
    }

    /// Passes each point once, in order.
    pub async fn points(&self, target: Target, mut take: impl FnMut(v1::Point)) -> Result<()> {
        let mut last = None;
        self.call(async |mut api| {
            let mut pages = api.list_points(target).await?.into_inner();
            while let Some(page) = pages.message().await? {
                for point in page.points {
                    if Some(point.number) > last {
                        last = Some(point.number);
                        take(point);
                    }
                }
            }
            Ok(())
        })
        .await
    }

    pub async fn point(&self, target: Target) -> Result<v1::Point> {
        let mut found = v1::Point::default();
        self.points(target, |point| found = point).await.map(|()| found)
    }

    /// Passes updates until the job or point has ended, and gives the last.
    pub async fn watch(
        &self,
        target: Target,
        with_points: bool,
        mut take: impl FnMut(&v1::JobUpdate) -> Result<()>,
    ) -> Result<v1::JobUpdate> {
        self.follow(async |mut api| {
            let mut updates =
                api.watch_job(v1::WatchJobRequest { target: Some(target), with_points }).await?.into_inner();
            while let Some(update) = updates.message().await? {
                take(&update)?;
                let point_has_ended =
                    target.point.is_some() && update.points.iter().any(|point| point.state().has_ended());
                if point_has_ended || update.job.as_ref().is_some_and(|job| job.state().has_ended()) {
                    return Ok(update);
                }
            }
            Err(Status::unavailable("the controller ended the watch").into())
        })
        .await
    }

    /// Passes each byte once, in order.
    pub async fn read_log(
        &self,
        mut request: v1::ReadLogRequest,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.retry(request.follow, async |mut api| {
            let mut chunks = api.read_log(request).await?.into_inner();
            while let Some(chunk) = chunks.message().await? {
                take(&chunk.data)?;
                if !chunk.note.is_empty() {
                    self.note_once(format!("note: {}", chunk.note));
                }
                request.offset = chunk.offset + chunk.data.len() as u64;
                request.tail_lines = None;
            }
            Ok(())
        })
        .await
    }

    /// Gives the controller's note in place of readings that it doesn't have.
    pub async fn read_history(&self, target: Target, attempt: &v1::Attempt) -> Result<Result<v1::History, String>> {
        let request = v1::ReadOutputsRequest { target: Some(target), attempt: attempt.id, offset: 0, history: true };
        let mut bytes = Vec::new();
        let take = |data: &[u8]| {
            bytes.extend_from_slice(data);
            Ok(())
        };
        match self.download(request, take, |_, _| {}).await? {
            Some(note) => Ok(Err(note)),
            None => Ok(Ok(prost::Message::decode(&*bytes)?)),
        }
    }

    /// Hands on the archive of an attempt's outputs. Gives the controller's note if it has none.
    pub async fn read_outputs(
        &self,
        target: Target,
        attempt: &v1::Attempt,
        take: impl FnMut(&[u8]) -> Result<()>,
        show_bytes: impl Fn(u64, u64),
    ) -> Result<Option<String>> {
        let request = v1::ReadOutputsRequest { target: Some(target), attempt: attempt.id, offset: 0, history: false };
        self.download(request, take, show_bytes).await
    }

    async fn download(
        &self,
        mut request: v1::ReadOutputsRequest,
        mut take: impl FnMut(&[u8]) -> Result<()>,
        show_bytes: impl Fn(u64, u64),
    ) -> Result<Option<String>> {
        let download = async |mut api: Api| {
            let mut chunks = api.read_outputs(request).await?.into_inner();
            loop {
                let chunk = match chunks.message().await {
                    Err(status) if status.code() == tonic::Code::DataLoss => {
                        return Ok(Some(status.message().to_owned()));
                    }
                    Ok(None) => return Ok(None),
                    chunk => chunk?.unwrap_or_default(),
                };
                if !chunk.note.is_empty() {
                    return Ok(Some(chunk.note));
                }
                take(&chunk.data)?;
                request.offset += chunk.data.len() as u64;
                show_bytes(request.offset, chunk.length.max(request.offset));
            }
        };
        self.call(download).await
    }

    pub async fn cancel_and_wait(&self, jobs: &[v1::Job]) -> Result<()> {
        let targets = || jobs.iter().rev().map(|job| Target { job: job.id, point: None });
        for target in targets() {
            self.call(async |mut api| Ok(api.cancel(target).await?)).await?;
        }
        for target in targets() {
            self.watch(target, false, |_| Ok(())).await?;
        }
        Ok(())
    }
}
