//! Every call of the API against every kind of token.

use crate::AWAIT_GO;
use berth_client::{Connection, Dialer, Token};
use berth_proto::v1::{self, agents_client::AgentsClient, cluster_client::ClusterClient};
use berth_tests::{Cluster, repository};
use tokio_stream::once;
use tonic::{Code, Response, Status, Streaming};

/// Those who get past the check of their rights.
const ADMIN: &[&str] = &["admin"];
const OWNER: &[&str] = &["admin", "owner"];
const CLIENTS: &[&str] = &["admin", "owner", "other user"];
const AGENTS: &[&str] = &["join"];

/// Those that change the cluster come last.
const CALLS: [(&str, &[&str]); 39] = [
    ("FindJob", CLIENTS),
    ("WatchCluster", CLIENTS),
    ("GetJob", CLIENTS),
    ("ListJobs", CLIENTS),
    ("WatchJob", CLIENTS),
    ("ListNodes", CLIENTS),
    ("GetUsage", CLIENTS),
    ("GetCaller", CLIENTS),
    ("ListEvents", CLIENTS),
    ("GetPolicy", CLIENTS),
    ("ListDestinations", CLIENTS),
    ("GetPoints", OWNER),
    ("ReadCheckpoint", AGENTS),
    ("UploadSnapshot", CLIENTS),
    ("ListPoints", OWNER),
    ("ReadLog", OWNER),
    ("StreamReadings", OWNER),
    ("ReadOutputs", OWNER),
    ("Attach", OWNER),
    ("ListUsers", ADMIN),
    ("Backup", ADMIN),
    ("Attend", AGENTS),
    ("UploadLog", AGENTS),
    ("UploadOutputs", AGENTS),
    ("ReadSnapshot", AGENTS),
    ("Tunnel", AGENTS),
    ("FindPrunable", AGENTS),
    ("Submit", CLIENTS),
    ("UpdateJob", OWNER),
    ("Cancel", OWNER),
    ("Retry", OWNER),
    ("RemoveJobs", OWNER),
    ("SetPolicy", ADMIN),
    ("ChangeDestination", ADMIN),
    ("Drain", ADMIN),
    ("RemoveNode", ADMIN),
    ("ChangeUser", ADMIN),
    ("RotateJoinToken", ADMIN),
    ("RotateAdminToken", ADMIN),
];

async fn first<T>(response: Result<Response<Streaming<T>>, Status>) -> Result<(), Status> {
    response?.into_inner().message().await.map(drop)
}

/// Job 1 has ended, and job 2 runs.
async fn call(name: &str, connection: Connection) -> Result<(), Status> {
    let (mut api, mut agents) = (ClusterClient::new(connection.clone()), AgentsClient::new(connection));
    let ([ended, running], key) = ([1, 2].map(|job| v1::Target { job, point: None }), berth_host::random_id().unwrap());
    let (target, node) = (Some(running), "a".to_owned());
    match name {
        "GetJob" => api.get_job(v1::GetJobRequest { job: 2, with_definition: false }).await.map(drop),
        "FindJob" => api.find_job(v1::FindJobRequest::default()).await.map(drop),
        "WatchCluster" => first(api.watch_cluster(v1::WatchClusterRequest::default()).await).await,
        "ListJobs" => first(api.list_jobs(v1::ListJobsRequest::default()).await).await,
        "WatchJob" => first(api.watch_job(v1::WatchJobRequest { target, with_points: false }).await).await,
        "ListNodes" => api.list_nodes(v1::ListNodesRequest {}).await.map(drop),
        "GetUsage" => api.get_usage(v1::GetUsageRequest::default()).await.map(drop),
        "GetCaller" => api.get_caller(v1::GetCallerRequest {}).await.map(drop),
        "ListEvents" => first(api.list_events(v1::ListEventsRequest::default()).await).await,
        "GetPolicy" => api.get_policy(v1::GetPolicyRequest {}).await.map(drop),
        "SetPolicy" => api.set_policy(v1::Policy::default()).await.map(drop),
        "ListDestinations" => api.list_destinations(v1::ListDestinationsRequest {}).await.map(drop),
        "ChangeDestination" => api.change_destination(v1::ChangeDestinationRequest::default()).await.map(drop),
        "GetPoints" => first(api.get_points(v1::GetPointsRequest { job: 2, first: 1, count: 1 }).await).await,
        "ReadCheckpoint" => first(agents.read_checkpoint(v1::Checkpoint::default()).await).await,
        "UploadSnapshot" => first(api.upload_snapshot(once(v1::SnapshotUpload::default())).await).await,
        "ListPoints" => first(api.list_points(running).await).await,
        "ReadLog" => first(api.read_log(v1::ReadLogRequest { target: Some(ended), ..Default::default() }).await).await,
        "StreamReadings" => first(api.stream_readings(running).await).await,
        "ReadOutputs" => {
            first(api.read_outputs(v1::ReadOutputsRequest { target: Some(ended), ..Default::default() }).await).await
        }
        "Attach" => {
            let opening =
                Some(v1::Opening { kind: Some(v1::opening::Kind::Ports(Default::default())), ..Default::default() });
            first(api.attach(once(v1::AttachRequest { target, opening, ..Default::default() })).await).await
        }
        "ListUsers" => api.list_users(v1::ListUsersRequest {}).await.map(drop),
        "Backup" => first(api.backup(v1::BackupRequest {}).await).await,
        "Attend" => first(agents.attend(once(v1::Report::default())).await).await,
        "UploadLog" => first(agents.upload_log(once(v1::LogUpload::default())).await).await,
        "UploadOutputs" => agents.upload_outputs(once(v1::OutputsUpload::default())).await.map(drop),
        "ReadSnapshot" => first(agents.read_snapshot(v1::ReadSnapshotRequest::default()).await).await,
        "Tunnel" => first(agents.tunnel(once(v1::Frame::default())).await).await,
        "Submit" => api
            .submit(v1::SubmitRequest { key, job_json: r#"{"run": "true"}"#.into(), ..Default::default() })
            .await
            .map(drop),
        "UpdateJob" => {
            api.update_job(v1::UpdateJobRequest { job: 2, held: Some(true), ..Default::default() }).await.map(drop)
        }
        "Cancel" => api.cancel(running).await.map(drop),
        "Retry" => api.retry(v1::RetryRequest { target: Some(ended), key }).await.map(drop),
        "RemoveJobs" => api.remove_jobs(v1::RemoveJobsRequest { jobs: vec![1], key }).await.map(drop),
        "Drain" => api.drain(v1::DrainRequest { node, ..Default::default() }).await.map(drop),
        "RemoveNode" => api.remove_node(v1::RemoveNodeRequest { node, key }).await.map(drop),
        "ChangeUser" => {
            let (change, user) = (
                v1::change_user_request::Change::Remove.into(),
                Some(v1::User { name: "bob".into(), ..Default::default() }),
            );
            api.change_user(v1::ChangeUserRequest { change, user, key }).await.map(drop)
        }
        "RotateJoinToken" => api.rotate_join_token(v1::RotateJoinTokenRequest { key }).await.map(drop),
        "RotateAdminToken" => api.rotate_admin_token(v1::RotateAdminTokenRequest { key }).await.map(drop),
        "FindPrunable" => agents.find_prunable(v1::FindPrunableRequest::default()).await.map(drop),
        _ => unreachable!(),
    }
}

#[test]
fn the_table_has_every_call() {
    let sources = ["cluster", "agent"]
        .map(|name| std::fs::read_to_string(repository().join(format!("proto/berth/v1/{name}.proto"))).unwrap())
        .concat();
    let declared = sources.lines().filter_map(|line| Some(line.trim().strip_prefix("rpc ")?.split_once('(')?.0));
    assert_eq!(std::collections::BTreeSet::from_iter(declared), CALLS.iter().map(|(name, _)| *name).collect());
}

#[tokio::test]
async fn a_call_without_the_right_token_is_refused_and_changes_nothing() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok(&format!("ann submit --wait -- false; ann submit --run 'echo > begun; {AWAIT_GO}'"));
    cluster.await_line("begun");
    let mut forged = Token::parse(&cluster.variables["ANN"]).unwrap();
    forged.secret[0] ^= 1;
    let tokens = [
        ("owner", cluster.variables["ANN"].clone()),
        ("other user", cluster.variables["BOB"].clone()),
        ("admin", cluster.variables["BERTH_TOKEN"].clone()),
        ("join", cluster.ok("cat ../controller/join.token")),
        ("invalid", forged.reveal()),
        ("invalid", cluster.ok("ctl users add eve; ctl users remove eve")),
    ];
    let mut connections = Vec::new();
    for (kind, token) in tokens {
        connections.push((kind, Dialer::new(&cluster.variables["BERTH_ADDR"], &token).unwrap().dial().await.unwrap()));
    }
    let state = || {
        cluster.ok("export BERTH_TOKEN=$(cat ../controller/admin.token); echo $BERTH_TOKEN; ctl jobs --all --json; ctl users list; ctl nodes --json | grep -o '\"state\": *\"[a-z]*'; cat ../controller/join.token")
    };
    let before = state();
    for are_allowed in [false, true] {
        for (name, allowed) in CALLS {
            for (kind, connection) in connections.iter().filter(|(kind, _)| allowed.contains(kind) == are_allowed) {
                let refusal = call(name, connection.clone())
                    .await
                    .err()
                    .filter(|status| matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied));
                let expected = if *kind == "invalid" { Code::Unauthenticated } else { Code::PermissionDenied };
                assert_eq!(refusal.as_ref().map(Status::code), (!are_allowed).then_some(expected), "{name} as {kind}");
                assert!(refusal.is_none_or(|status| status.message().len() > 20), "{name} as {kind}");
            }
        }
        assert_eq!(state() == before, !are_allowed);
    }
}
