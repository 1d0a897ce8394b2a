//! The clients' service, call by call.

use super::JobReader;
use super::attach::Attachments;
use super::backup::Backups;
use super::read_log::LogReader;
use super::removal::Removals;
use super::submits::Submits;
use crate::agents::Tunnels;
use crate::auth::{Caller, Role};
use crate::grpc::{Rpc, Stream, stream};
use crate::housekeeping::Housekeeping;
use crate::leader::submission::check_key;
use crate::leader::{Command, Leader, LeaderHandle};
use crate::storage::logs::Logs;
use crate::telemetry::Telemetry;
use berth_model::{JobId, Owner, Target};
use berth_proto::v1::{self, cluster_server::Cluster};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tonic::{Request, Response, Streaming};
use tracing::Instrument;

pub(crate) struct ClusterService {
    leader: LeaderHandle,
    jobs: JobReader,
    logs: LogReader,
    submits: Submits,
    removals: Removals,
    attachments: Attachments,
    backups: Backups,
    housekeeping: Arc<Housekeeping>,
    /// The token files are there.
    data_dir: PathBuf,
}

fn with_role<T>(request: Request<T>) -> Rpc<(Role, T)> {
    Ok((Caller::of(&request)?.role, request.into_inner()))
}

/// Gives which admin it is, for the events.
fn from_admin<T>(request: Request<T>) -> Rpc<(Owner, T)> {
    let (role, request) = with_role(request)?;
    role.check_is_admin()?;
    Ok((role.owner(), request))
}

#[tonic::async_trait]
impl Cluster for ClusterService {
    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Rpc<Response<v1::SubmitResponse>> {
        let (role, request) = with_role(request)?;
        let span = tracing::info_span!("accept", trace_id = tracing::field::Empty);
        let span = berth_proto::trace::under(&request.traceparent, span);
        self.submits.submit(request, role).instrument(span).await.map(Response::new)
    }

    async fn cancel(&self, request: Request<v1::Target>) -> Rpc<Response<v1::CancelResponse>> {
        let (role, target) = with_role(request)?;
        let target = Target::from(target);
        let response = self.leader.ask(|reply| Command::Cancel { role: role.clone(), target, reply }).await?;
        if response.had_ended {
            self.jobs.own_job(&role, target).await?;
        }
        Ok(Response::new(response))
    }

    async fn retry(&self, request: Request<v1::RetryRequest>) -> Rpc<Response<v1::RetryResponse>> {
        let (role, request) = with_role(request)?;
        self.submits.retry(request, role).await.map(Response::new)
    }

    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Rpc<Response<v1::Job>> {
        let (role, request) = with_role(request)?;
        self.jobs.describe_job(request, role).await.map(Response::new)
    }

    async fn find_job(&self, request: Request<v1::FindJobRequest>) -> Rpc<Response<v1::Target>> {
        let (role, request) = with_role(request)?;
        self.jobs.look_up(request, role).await.map(Response::new)
    }

    type WatchClusterStream = Stream<v1::Overview>;

    async fn watch_cluster(
        &self,
        request: Request<v1::WatchClusterRequest>,
    ) -> Rpc<Response<Self::WatchClusterStream>> {
        stream(request, |request, role, sink| self.jobs.clone().send_overviews(request, role, sink))
    }

    type ListJobsStream = Stream<v1::JobPage>;

    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Rpc<Response<Self::ListJobsStream>> {
        stream(request, |request, role, sink| self.jobs.clone().send_jobs(request, role, sink))
    }

    type ListPointsStream = Stream<v1::PointPage>;

    async fn list_points(&self, request: Request<v1::Target>) -> Rpc<Response<Self::ListPointsStream>> {
        stream(request, |target, role, sink| self.jobs.clone().send_points(target.into(), 1..u32::MAX, role, sink))
    }

    type GetPointsStream = Stream<v1::PointPage>;

    async fn get_points(&self, request: Request<v1::GetPointsRequest>) -> Rpc<Response<Self::GetPointsStream>> {
        stream(request, |v1::GetPointsRequest { job, first, count }, role, sink| {
            self.jobs.clone().send_points(
                JobId(job).into(),
                first.max(1)..first.max(1).saturating_add(count),
                role,
                sink,
            )
        })
    }

    type WatchJobStream = Stream<v1::JobUpdate>;

    async fn watch_job(&self, request: Request<v1::WatchJobRequest>) -> Rpc<Response<Self::WatchJobStream>> {
        stream(request, |request, role, sink| self.jobs.clone().send_updates(request, role, sink))
    }

    type ReadLogStream = Stream<v1::LogChunk>;

    async fn read_log(&self, request: Request<v1::ReadLogRequest>) -> Rpc<Response<Self::ReadLogStream>> {
        stream(request, |request, role, sink| self.logs.clone().send_log(request, role, sink))
    }

    type StreamReadingsStream = Stream<v1::Readings>;

    async fn stream_readings(&self, request: Request<v1::Target>) -> Rpc<Response<Self::StreamReadingsStream>> {
        stream(request, |target, role, sink| self.jobs.clone().send_readings(target.into(), role, sink))
    }

    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Rpc<Response<v1::ListNodesResponse>> {
        let (role, _) = with_role(request)?;
        let warnings = if role.is_admin() { self.housekeeping.complaints.borrow().clone() } else { Vec::new() };
        Ok(Response::new(v1::ListNodesResponse { nodes: self.leader.inspect(Leader::list_nodes).await?, warnings }))
    }

    type ReadOutputsStream = Stream<v1::LogChunk>;

    async fn read_outputs(&self, request: Request<v1::ReadOutputsRequest>) -> Rpc<Response<Self::ReadOutputsStream>> {
        stream(request, |request, role, sink| self.logs.clone().send_outputs(request, role, sink))
    }

    async fn remove_jobs(&self, request: Request<v1::RemoveJobsRequest>) -> Rpc<Response<v1::RemoveJobsResponse>> {
        let (role, request) = with_role(request)?;
        check_key(&request.key)?;
        self.removals.remove(request, role).await.map(|note| Response::new(v1::RemoveJobsResponse { note }))
    }

    async fn update_job(&self, request: Request<v1::UpdateJobRequest>) -> Rpc<Response<v1::UpdateJobResponse>> {
        let (role, mut request) = with_role(request)?;
        request.timeout_ms = request.timeout_ms.map(|ms| ms.min(berth_spec::units::MAX_DURATION.as_millis() as u64));
        let job = JobId(request.job);
        self.jobs.own_job(&role, job.into()).await?;
        self.leader.ask(|reply| Command::Update { role, job, overrides: request.into(), reply }).await?;
        Ok(Response::new(v1::UpdateJobResponse {}))
    }

    type UploadSnapshotStream = Stream<v1::SnapshotReceipt>;

    async fn upload_snapshot(
        &self,
        request: Request<Streaming<v1::SnapshotUpload>>,
    ) -> Rpc<Response<Self::UploadSnapshotStream>> {
        stream(request, |parts, role, sink| self.submits.clone().receive_snapshot(parts, role, sink))
    }

    type AttachStream = Stream<v1::Frame>;

    async fn attach(&self, request: Request<Streaming<v1::AttachRequest>>) -> Rpc<Response<Self::AttachStream>> {
        stream(request, |requests, role, sink| self.attachments.clone().attach_client(requests, role, sink))
    }

    async fn get_usage(&self, request: Request<v1::GetUsageRequest>) -> Rpc<Response<v1::GetUsageResponse>> {
        let (role, request) = with_role(request)?;
        self.jobs.usage(request, role).await.map(Response::new)
    }

    async fn get_caller(&self, request: Request<v1::GetCallerRequest>) -> Rpc<Response<v1::Caller>> {
        let (role, _) = with_role(request)?;
        Ok(Response::new(v1::Caller { name: role.owner().to_string(), is_admin: role.is_admin() }))
    }

    type ListEventsStream = Stream<v1::EventPage>;

    async fn list_events(&self, request: Request<v1::ListEventsRequest>) -> Rpc<Response<Self::ListEventsStream>> {
        stream(request, |request, _, sink| self.jobs.clone().send_events(request, sink))
    }

    async fn get_policy(&self, request: Request<v1::GetPolicyRequest>) -> Rpc<Response<v1::GetPolicyResponse>> {
        let (role, _) = with_role(request)?;
        Ok(Response::new(self.leader.inspect(move |leader| leader.policy_for(&role.owner())).await?))
    }

    async fn set_policy(&self, request: Request<v1::Policy>) -> Rpc<Response<v1::SetPolicyResponse>> {
        let (by, policy) = from_admin(request)?;
        self.leader.ask(|reply| Command::SetPolicy(by, policy, reply)).await?;
        Ok(Response::new(v1::SetPolicyResponse {}))
    }

    async fn list_destinations(
        &self,
        _: Request<v1::ListDestinationsRequest>,
    ) -> Rpc<Response<v1::ListDestinationsResponse>> {
        let records = self.leader.inspect(|leader| leader.destinations().all().clone()).await?;
        let destinations =
            records.iter().map(|(name, record)| self.housekeeping.deliveries.describe(name, record)).collect();
        Ok(Response::new(v1::ListDestinationsResponse { destinations }))
    }

    async fn change_destination(
        &self,
        request: Request<v1::ChangeDestinationRequest>,
    ) -> Rpc<Response<v1::ChangeDestinationResponse>> {
        let (by, request) = from_admin(request)?;
        check_key(&request.key)?;
        Ok(Response::new(self.leader.ask(|reply| Command::ChangeDestination(by, request, reply)).await?))
    }

    async fn change_user(&self, request: Request<v1::ChangeUserRequest>) -> Rpc<Response<v1::ChangeUserResponse>> {
        let (by, request) = from_admin(request)?;
        check_key(&request.key)?;
        Ok(Response::new(self.leader.ask(|reply| Command::ChangeUser(by, request, reply)).await?))
    }

    async fn list_users(&self, request: Request<v1::ListUsersRequest>) -> Rpc<Response<v1::ListUsersResponse>> {
        from_admin(request)?;
        Ok(Response::new(v1::ListUsersResponse { users: self.leader.inspect(|leader| leader.users().list()).await? }))
    }

    async fn rotate_join_token(
        &self,
        request: Request<v1::RotateJoinTokenRequest>,
    ) -> Rpc<Response<v1::RotateJoinTokenResponse>> {
        let (by, request) = from_admin(request)?;
        let token = self.rotate_token(by, Role::Agent, request.key).await?;
        Ok(Response::new(v1::RotateJoinTokenResponse { token }))
    }

    async fn rotate_admin_token(
        &self,
        request: Request<v1::RotateAdminTokenRequest>,
    ) -> Rpc<Response<v1::RotateAdminTokenResponse>> {
        let (by, request) = from_admin(request)?;
        let token = self.rotate_token(by, Role::Admin, request.key).await?;
        Ok(Response::new(v1::RotateAdminTokenResponse { token }))
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Rpc<Response<v1::Node>> {
        let (by, request) = from_admin(request)?;
        Ok(Response::new(self.leader.ask(|reply| Command::Drain(by, request, reply)).await?))
    }

    async fn remove_node(&self, request: Request<v1::RemoveNodeRequest>) -> Rpc<Response<v1::RemoveNodeResponse>> {
        let (by, request) = from_admin(request)?;
        check_key(&request.key)?;
        Ok(Response::new(self.leader.ask(|reply| Command::RemoveNode(by, request, reply)).await?))
    }

    type BackupStream = Stream<v1::LogChunk>;

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Rpc<Response<Self::BackupStream>> {
        stream(request, |_, role, sink| self.backups.clone().send_backup(role, sink))
    }
}

impl ClusterService {
    pub fn new(
        jobs: JobReader,
        logs: &Arc<Logs>,
        housekeeping: &Arc<Housekeeping>,
        telemetry: &Arc<Telemetry>,
        tunnels: Arc<Tunnels>,
        data_dir: &Path,
    ) -> ClusterService {
        ClusterService {
            leader: jobs.leader.clone(),
            logs: LogReader { jobs: jobs.clone(), logs: logs.clone() },
            submits: Submits { jobs: jobs.clone(), logs: logs.clone() },
            removals: Removals { jobs: jobs.clone(), housekeeping: housekeeping.clone(), telemetry: telemetry.clone() },
            attachments: Attachments { jobs: jobs.clone(), tunnels, housekeeping: housekeeping.clone() },
            backups: Backups {
                storage: jobs.storage.clone(),
                logs: logs.clone(),
                leader: jobs.leader.clone(),
                housekeeping: housekeeping.clone(),
            },
            housekeeping: housekeeping.clone(),
            data_dir: data_dir.to_owned(),
            jobs,
        }
    }

    async fn rotate_token(&self, by: Owner, whose: Role, key: String) -> Rpc<String> {
        check_key(&key)?;
        let token = self.leader.ask(|reply| Command::RotateToken { by, whose, key, reply }).await?;
        let _ = self.jobs.storage.publish_tokens(&self.data_dir).await;
        Ok(token)
    }
}
