//! The clients' service, call by call.

use super::{Answer, Service, Stream, store_failed, stream};
use crate::leader::{Command, Leader};
use crate::submission::check_key;
use berth_proto::v1::{self, cluster_server::Cluster};
use tonic::{Request, Response};

#[tonic::async_trait]
impl Cluster for Service {
    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Answer<Response<v1::SubmitResponse>> {
        self.leader()?;
        let reuse = request.get_ref().reuse;
        let mut job = self.0.storage.prepare(request.into_inner()).await?;
        if let Some(old) = reuse {
            let old = self.job_record(v1::Target { job: old, point: None }).await?;
            job.reused =
                self.0.reusable_points(&old, &job.plan, &job.environment.directory).await.map_err(store_failed)?;
        }
        self.ask(|reply| Command::Submit(Box::new(job), reply)).await.map(Response::new)
    }

    async fn cancel(&self, request: Request<v1::Target>) -> Answer<Response<v1::CancelResponse>> {
        self.ask(|reply| Command::Cancel(request.into_inner(), reply)).await.map(Response::new)
    }

    async fn retry(&self, request: Request<v1::RetryRequest>) -> Answer<Response<v1::RetryResponse>> {
        let v1::RetryRequest { target, key } = request.into_inner();
        check_key(&key)?;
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

    type ReadOutputsStream = Stream<v1::LogChunk>;

    async fn read_outputs(
        &self,
        request: Request<v1::ReadOutputsRequest>,
    ) -> Answer<Response<Self::ReadOutputsStream>> {
        stream(|sink| self.clone().send_outputs(request.into_inner(), sink))
    }

    async fn remove_jobs(&self, request: Request<v1::RemoveJobsRequest>) -> Answer<Response<v1::RemoveJobsResponse>> {
        check_key(&request.get_ref().key)?;
        self.remove(request.into_inner()).await.map(|()| Response::new(v1::RemoveJobsResponse {}))
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Answer<Response<v1::Node>> {
        self.ask(|reply| Command::Drain(request.into_inner(), reply)).await.map(Response::new)
    }

    async fn remove_node(&self, request: Request<v1::RemoveNodeRequest>) -> Answer<Response<v1::RemoveNodeResponse>> {
        check_key(&request.get_ref().key)?;
        self.ask(|reply| Command::RemoveNode(request.into_inner(), reply)).await.map(Response::new)
    }

    type BackupStream = Stream<v1::LogChunk>;

    async fn backup(&self, _: Request<v1::BackupRequest>) -> Answer<Response<Self::BackupStream>> {
        let service = self.clone();
        stream(|sink| async move {
            let _no_housekeeping = service.0.housekeeping.read().await;
            let (chunks, mut written) = tokio::sync::mpsc::channel(2);
            service.ask(|reply| Command::Delete(Vec::new(), reply)).await?;
            let write = async { crate::backup::write(&service.0.storage, chunks).await.map_err(store_failed) };
            let send = async {
                while let Some(data) = written.recv().await {
                    sink.send(v1::LogChunk { data, ..Default::default() }).await?;
                }
                Ok(())
            };
            tokio::try_join!(write, send)?;
            // A successor's housekeeping could have removed objects that the records name.
            service.ask(|reply| Command::Delete(Vec::new(), reply)).await
        })
    }
}
