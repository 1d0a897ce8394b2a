//! The checks of the cluster that commands would use.

use super::{Finding, ok, problem, warning};
use crate::cluster;
use crate::local::Home;
use anyhow::Result;
use berth_client::Api;
use berth_client::{ConnectError, Dialer};
use berth_host::unix_time_ms;
use berth_model::text::{joined, plural, show_duration};
use berth_proto::MAX_MESSAGE_BYTES;
use berth_proto::v1::{self, node::gpu::State};
use std::time::Duration;
use tokio::time::timeout;
use tonic::{Code, Status};

const TIMEOUT: Duration = Duration::from_secs(5);
const CLOCK_TOLERANCE_MS: u64 = 2000;
const MOST_NAMED: usize = 5;
const NEW_TOKEN: &str = "use the controller's admin.token, or one from `ctl users add`, in `ctl login` or BERTH_TOKEN";

fn dialer() -> Result<Option<Dialer>> {
    match cluster::named()? {
        Some(dialer) => Ok(Some(dialer)),
        None if !Home::location()?.exists() => Ok(None),
        None => Home::find()?.dialer_if_running(),
    }
}

pub async fn check() -> Vec<Finding> {
    let mut dialer = match dialer() {
        Ok(Some(dialer)) => dialer,
        Ok(None) => return vec![ok("controller", "none is named, so the first command starts this machine's own")],
        Err(error) => return vec![problem("token", format!("{error:#}"), NEW_TOKEN)],
    };
    let api = match dialer.dial().await {
        Ok(connection) => Api::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES),
        Err(error @ ConnectError::OtherCluster(_)) => return vec![problem("token", error.to_string(), NEW_TOKEN)],
        Err(error) => {
            let fix = "check BERTH_ADDR or your `ctl login`, that `ctl controller` runs there, and the firewall";
            return vec![problem("controller", error.to_string(), fix)];
        }
    };
    let reached = ok("controller", format!("{} answers", dialer.address()));
    match timeout(TIMEOUT, ask(api)).await.unwrap_or_else(|_| Err(Status::unavailable("it doesn't answer calls"))) {
        Ok(findings) => [reached].into_iter().chain(findings).collect(),
        Err(status) if matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied) => {
            vec![reached, problem("token", status.message(), NEW_TOKEN)]
        }
        Err(status) => {
            vec![problem("controller", status.message(), "look at the controllers' logs, and at their etcd")]
        }
    }
}

async fn ask(mut api: Api) -> Result<Vec<Finding>, Status> {
    let asked_ms = unix_time_ms();
    let usage = api.get_usage(v1::GetUsageRequest::default()).await?.into_inner();
    let clocks = clocks(asked_ms, usage.time_ms, unix_time_ms());
    let v1::ListNodesResponse { nodes, warnings } = api.list_nodes(v1::ListNodesRequest {}).await?.into_inner();
    let needs_account = |node: &v1::Node| {
        node.inventory.iter().flat_map(|inventory| &inventory.enforced).any(|what| what == "accounts")
    };
    let name = &usage.caller;
    let token = if usage.lacks_account && nodes.iter().any(needs_account) {
        let found = format!("you are {name}, with no Unix account, so agents that are root refuse your jobs");
        problem("token", found, format!("ask the admin for `ctl users update {name} --unix ACCOUNT`"))
    } else {
        ok("token", format!("you are {name}"))
    };
    let stores =
        warnings.into_iter().map(|found| warning("stores", found, "the leading controller tries again every 5 s"));
    Ok([token, clocks, health(&nodes)].into_iter().chain(stores).collect())
}

fn clocks(asked_ms: u64, theirs_ms: u64, answered_ms: u64) -> Finding {
    let behind = theirs_ms.saturating_sub(answered_ms);
    let ahead = asked_ms.saturating_sub(theirs_ms);
    if behind.max(ahead) <= CLOCK_TOLERANCE_MS {
        return ok("clocks", "this machine and the controller agree");
    }
    let gap = Duration::from_millis(behind.max(ahead));
    let side = if ahead > 0 { "ahead of" } else { "behind" };
    let found =
        format!("this machine is {} {side} the controller, so times and estimates will look wrong", show_duration(gap));
    warning("clocks", found, "run `timedatectl set-ntp true` on both")
}

fn health(nodes: &[v1::Node]) -> Finding {
    let trouble = |node: &v1::Node| {
        let sick = node.gpus.iter().find(|gpu| matches!(gpu.state(), State::Unhealthy | State::Unknown));
        let why = sick.map_or_else(|| crate::commands::nodes::reason(node), |gpu| gpu.reason.clone());
        let why = if node.reachable { why } else { "unreachable".to_owned() };
        (!why.is_empty()).then(|| format!("{}: {why}", node.name))
    };
    match &Vec::from_iter(nodes.iter().filter_map(trouble).take(MOST_NAMED))[..] {
        _ if nodes.is_empty() => warning("nodes", "none has joined", "start `ctl agent` on each machine with GPUs"),
        [] => ok("nodes", format!("{} in order", plural(nodes.len(), "node"))),
        troubles => warning("nodes", joined(troubles, "; "), "see `ctl nodes`, and run `ctl doctor` on that node"),
    }
}

#[test]
fn a_slow_answer_is_no_wrong_clock() {
    assert_eq!(clocks(10_000, 14_000, 19_000).state, "ok");
    assert!(clocks(10_000, 70_100, 10_100).found.contains("1m behind"));
    assert!(clocks(10_000, 5_000, 10_100).found.contains("5s ahead of"));
}
