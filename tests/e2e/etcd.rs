//! Berth and the etcd that it is given: its history, its rights, its certificates and its passing states.

use crate::assert_has;
use berth_tests::{Cluster, Etcd, Shell, free_address, has_program, wait_until};
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use tonic::body::Body;
use tonic::transport::server::TcpConnectInfo;
use tonic::{Code, Status};
use tower::ServiceExt;

const UNCOMPACTED: &str =
    "nothing has compacted etcd's history, so its database will fill up: start etcd with --auto-compaction-retention";

fn start(shell: Shell, etcd: Etcd) -> Cluster {
    let mut cluster = Cluster::in_shell(shell, Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.ok("ctl submit --wait --repeat 3 -- true");
    cluster
}

fn warnings(cluster: &Cluster) -> String {
    cluster.run("ctl nodes").stderr.lines().filter(|line| line.starts_with("warning")).collect()
}

#[test]
fn by_default_berth_compacts_only_an_etcd_that_is_its_own_alone() {
    for other_key in ["/a", "/berth2/records/cluster", "zebra"] {
        let Some(etcd) = Etcd::start_newer("http", &[]) else { return };
        etcd.ctl(&["put", other_key, "first"]).unwrap();
        let mut cluster = start(Shell::default(), etcd);
        wait_until("it says that it doesn't", || warnings(&cluster).contains("it holds keys that aren't Berth's"));
        assert_has(cluster.run("ctl doctor").stdout, UNCOMPACTED);
        let has_history =
            |cluster: &Cluster| cluster.etcd.as_ref().unwrap().ctl(&["get", "--rev", "2", other_key]).is_some();
        assert!(has_history(&cluster));
        if other_key == "zebra" {
            cluster.etcd.as_ref().unwrap().ctl(&["del", other_key]).unwrap();
            cluster.controller.restart();
            wait_until("it compacts", || !has_history(&cluster));
        }
    }
}

/// As the manual sets it up: a user with rights on the prefix alone.
fn with_auth(variables: &[(&str, String)], compacts: Option<&str>) -> Option<Cluster> {
    let etcd = Etcd::start_newer("http", variables)?;
    for command in [
        "user add root:r",
        "role add root",
        "user grant-role root root",
        "user add berth:secret",
        "role add berth",
        "role grant-permission berth --prefix readwrite /berth/",
        "user grant-role berth berth",
        "auth enable",
    ] {
        etcd.ctl(&Vec::from_iter(command.split(' '))).expect(command);
    }
    let mut shell = Shell::default();
    shell.export("BERTH_ETCD_USER", "berth");
    shell.export("BERTH_ETCD_PASSWORD", "secret");
    compacts.inspect(|value| shell.export("BERTH_ETCD_COMPACT", value));
    Some(start(shell, etcd))
}

#[test]
fn where_only_root_may_compact_berth_says_so_until_etcd_does_it_itself() {
    let Some(cluster) = with_auth(&[], Some("true")) else { return };
    wait_until("it says so", || warnings(&cluster).contains("it lets only a user with the root role compact"));
    assert_has(warnings(&cluster), UNCOMPACTED);

    let Some(cluster) = with_auth(&[("ETCD_AUTO_COMPACTION_RETENTION", "1s".to_owned())], None) else { return };
    let etcd = cluster.etcd.as_ref().unwrap();
    let as_root = |arguments: &[&str]| etcd.ctl(&[&["--user", "root:r"], arguments].concat());
    wait_until("history has left etcd", || {
        as_root(&["get", "--rev", "2", "x"]).is_none()
            && as_root(&["get", "--prefix", "/berth/records/points/"]).unwrap().is_empty()
    });
    wait_until("there is no warning", || warnings(&cluster).is_empty());
    as_root(&["user", "add", "other:x"]).unwrap();
    cluster.ok("ctl submit --wait -- true");
    assert_eq!(cluster.controller.log().matches("leading").count(), 1);
}

#[test]
fn certificates_that_are_renewed_in_place_are_used_without_a_restart() {
    let mut shell = Shell::default();
    if !has_program("openssl") {
        return;
    }
    let ip = free_address().split_once(':').unwrap().0.to_owned();
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let issue = format!(
        "{request} -subj /CN=ca -keyout ca.key -out ca.pem &&
         {request} -subj /O=test -CA ca.pem -CAkey ca.key -keyout own.key -out own.pem \
           -addext subjectAltName=IP:{ip} -addext basicConstraints=CA:FALSE"
    );
    shell.ok(&issue);
    let mut variables = Vec::new();
    for (file, of_etcd, of_etcdctl, of_berth) in [
        ("ca.pem", "ETCD_TRUSTED_CA_FILE", "ETCDCTL_CACERT", "BERTH_ETCD_CACERT"),
        ("own.pem", "ETCD_CERT_FILE", "ETCDCTL_CERT", "BERTH_ETCD_CERT"),
        ("own.key", "ETCD_KEY_FILE", "ETCDCTL_KEY", "BERTH_ETCD_KEY"),
    ] {
        let path = shell.path(file).display().to_string();
        shell.export(of_berth, &path);
        variables.extend([(of_etcd, path.clone()), (of_etcdctl, path)]);
    }
    let Some(etcd) = Etcd::start_newer("https", &variables) else { return };
    let mut cluster = start(shell, etcd);
    cluster.ok(&issue);
    cluster.etcd.as_mut().unwrap().daemon.restart();
    cluster.ok("ctl submit --wait -- true");
}

#[derive(Default)]
struct Interference {
    /// The answer to every second transaction.
    refusal: Option<(Code, &'static str)>,
    transactions: u32,
    compactions: u32,
    connections: BTreeSet<Option<SocketAddr>>,
}

/// Stands in for an etcd that is overloaded, or a learner of 3.6. Gives its URL.
async fn interfere(etcd: &Etcd, shared: Arc<Mutex<Interference>>) -> String {
    let upstream = tonic::transport::Endpoint::new(etcd.url.clone()).unwrap().connect().await.unwrap();
    let pass_on = move |request: http::Request<Body>| {
        let mut state = shared.lock().unwrap();
        state.connections.insert(request.extensions().get::<TcpConnectInfo>().unwrap().remote_addr());
        let is_a_transaction = request.uri().path().ends_with("/Txn");
        state.transactions += u32::from(is_a_transaction);
        state.compactions += u32::from(request.uri().path().ends_with("/Compact"));
        let refusal = state.refusal.filter(|_| is_a_transaction && state.transactions.is_multiple_of(2));
        let upstream = upstream.clone();
        async move {
            match refusal {
                Some((code, message)) => Ok(Status::new(code, message).into_http()),
                None => upstream.oneshot(request).await,
            }
        }
    };
    let address = free_address();
    let server = tonic::transport::Server::builder().serve(address.parse().unwrap(), tower::service_fn(pass_on));
    tokio::spawn(server);
    format!("http://{address}")
}

#[tokio::test(flavor = "multi_thread")]
async fn passing_states_cost_no_election_and_an_idle_cluster_keeps_its_connection() {
    let Some(etcd) = Etcd::start() else { return };
    let state = Arc::<Mutex<Interference>>::default();
    let mut shell = Shell::default();
    shell.export("BERTH_ETCD", interfere(&etcd, state.clone()).await);
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    wait_until("it has compacted", || state.lock().unwrap().compactions > 0);
    for (code, message) in [
        (Code::ResourceExhausted, "etcdserver: too many requests"),
        (Code::FailedPrecondition, "etcdserver: rpc not supported for learner"),
        (Code::InvalidArgument, "etcdserver: revision of auth store is old"),
    ] {
        // Only the last is a reason to connect again.
        assert_eq!(state.lock().unwrap().connections.len(), 1);
        state.lock().unwrap().refusal = Some((code, message));
        cluster.ok("ctl submit --wait --repeat 3 -- true");
    }
    assert_eq!(cluster.controller.log().matches("leading").count(), 1);
}
