//! The clients' service, call by call.

use super::{Answer, Service, Stream, stream, submit};
use crate::leader::{Command, Leader};
use berth_proto::v1::{self, cluster_server::Cluster};
use tonic::{Request, Response};

#[tonic::async_trait]
impl Cluster for Service {
    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Answer<Response<v1::SubmitResponse>> {
        let job = self.prepare(request.into_inner()).await?;
        self.ask(|reply| Command::Submit(Box::new(job), reply)).await.map(Response::new)
    }

    async fn cancel(&self, request: Request<v1::Target>) -> Answer<Response<v1::CancelResponse>> {
        self.ask(|reply| Command::Cancel(request.into_inner(), reply)).await.map(Response::new)
    }

    async fn retry(&self, request: Request<v1::RetryRequest>) -> Answer<Response<v1::RetryResponse>> {
        let v1::RetryRequest { target, key } = request.into_inner();
        submit::check_key(&key)?;
        self.ask(|reply| Command::Retry(target.unwrap_or_default(), key, reply)).await.map(Response::new)
    }

    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Answer<Response<v1::Job>> {
        self.describe_job(request.into_inner()).await.map(Response::new)
    }

    type ListJobsStream = Stream<v1::JobPage>;

    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Answer<Response<Self::ListJobsStream>> {
        stream(|sink| self.clone().send_jobs(request.into_inner().with_ended, sink))
    }

    type ListPointsStream = Stream<v1::PointPage>;

    async fn list_points(&self, request: Request<v1::Target>) -> Answer<Response<Self::ListPointsStream>> {
        stream(|sink| self.clone().send_points(request.into_inner(), sink))
    }

    type WatchJobStream = Stream<v1::JobUpdate>;

    async fn watch_job(&self, request: Request<v1::WatchJobRequest>) -> Answer<Response<Self::WatchJobStream>> {
        stream(|sink| self.clone().send_updates(request.into_inner(), sink))
    }

    type ReadLogStream = Stream<v1::LogChunk>;

    async fn read_log(&self, request: Request<v1::ReadLogRequest>) -> Answer<Response<Self::ReadLogStream>> {
        stream(|sink| self.clone().send_log(request.into_inner(), sink))
    }

    type StreamReadingsStream = Stream<v1::Readings>;

    async fn stream_readings(&self, request: Request<v1::Target>) -> Answer<Response<Self::StreamReadingsStream>> {
        stream(|sink| self.clone().send_readings(request.into_inner(), sink))
    }

    async fn list_nodes(&self, _: Request<v1::ListNodesRequest>) -> Answer<Response<v1::ListNodesResponse>> {
        Ok(Response::new(v1::ListNodesResponse { nodes: self.inspect(Leader::list_nodes).await? }))
    }
}
