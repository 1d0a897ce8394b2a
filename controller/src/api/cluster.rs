//! The clients' service, call by call.

use super::{Answer, Service, Sink, Stream, ask, store_failed, stream};
use crate::api::submission::check_key;
use crate::auth::{ADMIN, Caller, Role};
use crate::leader::{Command, Leader};
use berth_proto::v1::{self, cluster_server::Cluster};
use tonic::{Request, Response, Streaming};
use tracing::Instrument;

fn with_role<T>(request: Request<T>) -> Answer<(Role, T)> {
    Ok((Caller::of(&request)?.role, request.into_inner()))
}

fn from_admin<T>(request: Request<T>) -> Answer<T> {
    with_role(request).and_then(|(role, request)| role.check_is_admin().map(|()| request))
}

#[tonic::async_trait]
impl Cluster for Service {
    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Answer<Response<v1::SubmitResponse>> {
        let (role, request) = with_role(request)?;
        let span = tracing::info_span!("accept", trace_id = tracing::field::Empty);
        let span = berth_proto::trace::under(&request.traceparent, span);
        self.accept(request, role).instrument(span).await.map(Response::new)
    }

    async fn cancel(&self, request: Request<v1::Target>) -> Answer<Response<v1::CancelResponse>> {
        let (role, target) = with_role(request)?;
        let response = self.ask(|reply| Command::Cancel(role.clone(), target, reply)).await?;
        if response.had_ended {
            self.own_job(&role, target).await?;
        }
        Ok(Response::new(response))
    }

    async fn retry(&self, request: Request<v1::RetryRequest>) -> Answer<Response<v1::RetryResponse>> {
        let (role, v1::RetryRequest { target, key }) = with_role(request)?;
        check_key(&key)?;
        let (target, leader) = (target.unwrap_or_default(), self.leader()?);
        self.own_job(&role, target).await?;
        let retry = self.0.storage.prepare_retry(role, target, key).await?;
        ask(&leader, |reply| Command::Retry(Box::new(retry), reply)).await.map(Response::new)
    }

    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Answer<Response<v1::Job>> {
        let (role, request) = with_role(request)?;
        self.describe_job(request, role).await.map(Response::new)
    }

    async fn find_job(&self, request: Request<v1::FindJobRequest>) -> Answer<Response<v1::Target>> {
        let (role, request) = with_role(request)?;
        self.look_up(request, role).await.map(Response::new)
    }

    type WatchClusterStream = Stream<v1::Overview>;

    async fn watch_cluster(
        &self,
        request: Request<v1::WatchClusterRequest>,
    ) -> Answer<Response<Self::WatchClusterStream>> {
        stream(request, |_, role, sink| self.clone().send_overviews(role, sink))
    }

    type ListJobsStream = Stream<v1::JobPage>;

    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Answer<Response<Self::ListJobsStream>> {
        stream(request, |request, role, sink| self.clone().send_jobs(request, role, sink))
    }

    type ListPointsStream = Stream<v1::PointPage>;

    async fn list_points(&self, request: Request<v1::Target>) -> Answer<Response<Self::ListPointsStream>> {
        stream(request, |target, role, sink| self.clone().send_points(target, role, sink))
    }

    type WatchJobStream = Stream<v1::JobUpdate>;

    async fn watch_job(&self, request: Request<v1::WatchJobRequest>) -> Answer<Response<Self::WatchJobStream>> {
        stream(request, |request, role, sink| self.clone().send_updates(request, role, sink))
    }

    type ReadLogStream = Stream<v1::LogChunk>;

    async fn read_log(&self, request: Request<v1::ReadLogRequest>) -> Answer<Response<Self::ReadLogStream>> {
        stream(request, |request, role, sink| self.clone().send_log(request, role, sink))
    }

    type StreamReadingsStream = Stream<v1::Readings>;

    async fn stream_readings(&self, request: Request<v1::Target>) -> Answer<Response<Self::StreamReadingsStream>> {
        stream(request, |target, role, sink| self.clone().send_readings(target, role, sink))
    }

    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Answer<Response<v1::ListNodesResponse>> {
        let (role, _) = with_role(request)?;
        let warnings = if role == Role::Admin { self.0.housekeeping.complaints.borrow().clone() } else { Vec::new() };
        Ok(Response::new(v1::ListNodesResponse { nodes: self.inspect(Leader::list_nodes).await?, warnings }))
    }

    type ReadOutputsStream = Stream<v1::LogChunk>;

    async fn read_outputs(
        &self,
        request: Request<v1::ReadOutputsRequest>,
    ) -> Answer<Response<Self::ReadOutputsStream>> {
        stream(request, |request, role, sink| self.clone().send_outputs(request, role, sink))
    }

    async fn remove_jobs(&self, request: Request<v1::RemoveJobsRequest>) -> Answer<Response<v1::RemoveJobsResponse>> {
        let (role, request) = with_role(request)?;
        check_key(&request.key)?;
        self.remove(request, role).await.map(|note| Response::new(v1::RemoveJobsResponse { note }))
    }

    async fn update_job(&self, request: Request<v1::UpdateJobRequest>) -> Answer<Response<v1::UpdateJobResponse>> {
        let (role, mut request) = with_role(request)?;
        request.timeout_ms = request.timeout_ms.map(|ms| ms.min(berth_spec::units::MAX_DURATION.as_millis() as u64));
        self.own_job(&role, v1::Target { job: request.job, point: None }).await?;
        self.ask(|reply| Command::Update(role, request, reply)).await.map(Response::new)
    }

    type UploadSnapshotStream = Stream<v1::SnapshotReceipt>;

    async fn upload_snapshot(
        &self,
        request: Request<Streaming<v1::SnapshotUpload>>,
    ) -> Answer<Response<Self::UploadSnapshotStream>> {
        stream(request, |parts, role, sink| self.clone().receive_snapshot(parts, role, sink))
    }

    type AttachStream = Stream<v1::Frame>;

    async fn attach(&self, request: Request<Streaming<v1::AttachRequest>>) -> Answer<Response<Self::AttachStream>> {
        stream(request, |requests, role, sink| self.clone().attach_client(requests, role, sink))
    }

    async fn get_usage(&self, request: Request<v1::GetUsageRequest>) -> Answer<Response<v1::GetUsageResponse>> {
        let (role, _) = with_role(request)?;
        let caller = if role == Role::Admin { ADMIN } else { role.owner() }.to_owned();
        let (users, known) = self.inspect(|leader| (leader.list_usage(), leader.list_users())).await?;
        let lacks_account = known.iter().any(|user| user.name == role.owner() && user.unix_account.is_empty());
        Ok(Response::new(v1::GetUsageResponse { caller, users, lacks_account, time_ms: berth_proto::unix_time_ms() }))
    }

    async fn change_user(&self, request: Request<v1::ChangeUserRequest>) -> Answer<Response<v1::ChangeUserResponse>> {
        let request = from_admin(request)?;
        check_key(&request.key)?;
        self.ask(|reply| Command::ChangeUser(request, reply)).await.map(Response::new)
    }

    async fn list_users(&self, request: Request<v1::ListUsersRequest>) -> Answer<Response<v1::ListUsersResponse>> {
        from_admin(request)?;
        Ok(Response::new(v1::ListUsersResponse { users: self.inspect(Leader::list_users).await? }))
    }

    async fn rotate_join_token(
        &self,
        request: Request<v1::RotateJoinTokenRequest>,
    ) -> Answer<Response<v1::RotateJoinTokenResponse>> {
        let token = self.rotate_token(Role::Agent, from_admin(request)?.key).await?;
        Ok(Response::new(v1::RotateJoinTokenResponse { token }))
    }

    async fn rotate_admin_token(
        &self,
        request: Request<v1::RotateAdminTokenRequest>,
    ) -> Answer<Response<v1::RotateAdminTokenResponse>> {
        let token = self.rotate_token(Role::Admin, from_admin(request)?.key).await?;
        Ok(Response::new(v1::RotateAdminTokenResponse { token }))
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Answer<Response<v1::Node>> {
        let request = from_admin(request)?;
        self.ask(|reply| Command::Drain(request, reply)).await.map(Response::new)
    }

    async fn remove_node(&self, request: Request<v1::RemoveNodeRequest>) -> Answer<Response<v1::RemoveNodeResponse>> {
        let request = from_admin(request)?;
        check_key(&request.key)?;
        self.ask(|reply| Command::RemoveNode(request, reply)).await.map(Response::new)
    }

    type BackupStream = Stream<v1::LogChunk>;

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Answer<Response<Self::BackupStream>> {
        stream(request, |_, role, sink| self.clone().send_backup(role, sink))
    }
}

impl Service {
    async fn rotate_token(&self, whose: Role, key: String) -> Answer<String> {
        check_key(&key)?;
        let token = self.ask(|reply| Command::RotateToken(whose, key, reply)).await?;
        let _ = self.0.publish_tokens().await;
        Ok(token)
    }

    async fn accept(&self, request: v1::SubmitRequest, role: Role) -> Answer<v1::SubmitResponse> {
        self.0.live.note_call();
        let leader = self.leader()?;
        let reuse = request.reuse;
        let mut job = self.0.storage.prepare(request, &role).await?;
        let mut why_none_reused = String::new();
        if let Some(old) = reuse {
            job.reused_from = Some((old, self.0.storage.recall(old).await.map_err(store_failed)?));
            let old = self.own_job(&role, v1::Target { job: old, point: None }).await?;
            why_none_reused = self.0.reuse_points(&old, &mut job).await.map_err(store_failed)?.unwrap_or_default();
        }
        let response = ask(&leader, |reply| Command::Submit(Box::new(job), reply)).await?;
        if response.refusal.is_none() {
            tracing::info!("job {} is queued", response.job);
        }
        Ok(v1::SubmitResponse { why_none_reused, ..response })
    }

    async fn send_backup(self, role: Role, sink: Sink<v1::LogChunk>) -> Answer<()> {
        role.check_is_admin()?;
        let _no_housekeeping = self.0.housekeeping.turn.read().await;
        let (chunks, mut written) = tokio::sync::mpsc::channel(2);
        self.ask(Command::Confirm).await?;
        let write =
            async { crate::storage::backup::write(&self.0.storage, &self.0.logs, chunks).await.map_err(store_failed) };
        let send = async {
            while let Some(data) = written.recv().await {
                sink.send(v1::LogChunk { data, ..Default::default() }).await?;
            }
            Ok(())
        };
        if let (false, ()) = tokio::try_join!(write, send)? {
            let note = "some outputs were still on their way from their nodes, and aren't in this backup".to_owned();
            sink.send(v1::LogChunk { note, ..Default::default() }).await?;
        }
        // A successor's housekeeping could have removed objects that the records name.
        self.ask(Command::Confirm).await
    }
}
