//! Tokens, TLS, and what a user is told when a daemon or a client is set up wrongly.

use crate::assert_has;
use berth_client::{Dialer, Token};
use berth_proto::v1::{SubmitRequest, cluster_client::ClusterClient};
use berth_tests::{Cluster, free_address, has_program, wait_until};
use std::net::{TcpListener, TcpStream};

#[track_caller]
fn assert_one_line(said: String, part: &str) {
    assert_eq!(said.lines().count(), 1, "{said}");
    assert_has(said, part);
}

#[test]
fn a_wrong_address_or_token_gets_one_clear_line() {
    let (cluster, other) = (Cluster::new(None), Cluster::new(None));
    let jobs_with = |variables: String| cluster.fails(1, &format!("{variables} ctl jobs"));
    let mut forged = Token::parse(&cluster.variables["BERTH_TOKEN"]).unwrap();
    forged.secret[0] ^= 1;
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_one_line(jobs_with(format!("BERTH_ADDR={}", free_address())), "can't reach the controller");
    assert_one_line(jobs_with(format!("BERTH_ADDR={}", silent.local_addr().unwrap())), "no answer within 3 s");
    assert_one_line(jobs_with("BERTH_ADDR=localhost".into()), "write HOST:PORT");
    assert_one_line(jobs_with("BERTH_TOKEN=".into()), "BERTH_TOKEN isn't");
    assert_one_line(jobs_with("BERTH_TOKEN=hunter2".into()), "isn't a whole Berth token");
    assert_one_line(jobs_with(format!("BERTH_TOKEN={}", forged.reveal())), "doesn't accept this token");
    assert_one_line(jobs_with(format!("BERTH_TOKEN={}", other.variables["BERTH_TOKEN"])), "for another cluster");
    assert_one_line(jobs_with("BERTH_TOKEN=$(cat ../controller/join.token)".into()), "this is the join token");
}

#[test]
fn daemons_refuse_what_would_mix_up_their_state() {
    let cluster = Cluster::simulated(1);
    let agent =
        |flags: &str| cluster.fails(1, &format!("ctl agent --controller $BERTH_ADDR --simulate-gpus 1 {flags}"));
    assert_has(agent("--data-dir b --token-file ../controller/admin.token"), "use the controller's join.token");
    assert_has(
        agent("--data-dir b --token-file ../controller/join.token --name a"),
        "another agent is connected as `a`",
    );
    assert_has(agent("--data-dir ../a --token-file ../controller/join.token"), "another agent is using");
    cluster.write("b/agent.json", r#"{"format": 99, "instance": "0123456789"}"#);
    assert_has(agent("--data-dir b --token-file ../controller/join.token"), "upgrade this agent");

    let controller = |flags: &str| cluster.fails(1, &format!("ctl controller --listen 127.0.0.1:0 {flags}"));
    assert_has(controller("--data-dir ../controller"), "another controller is using");
    cluster.ok("mkdir copy; cp ../controller/store.redb copy");
    assert_has(controller("--data-dir copy"), "made with another key file");
}

#[tokio::test]
async fn a_submit_that_is_sent_twice_makes_one_job_even_across_a_restart() {
    let mut cluster = Cluster::simulated(1);
    let mut dialer = Dialer::new(&cluster.variables["BERTH_ADDR"], &cluster.variables["BERTH_TOKEN"]).unwrap();
    let mut submit = async |key: &str, job_json: &str| {
        let request = SubmitRequest { key: key.into(), job_json: job_json.into(), ..Default::default() };
        ClusterClient::new(dialer.dial().await.unwrap()).submit(request).await.map(|response| response.into_inner().job)
    };
    assert_eq!(submit("first key", r#"{"run": "true"}"#).await.unwrap(), 1);
    cluster.controller.restart();
    cluster.ok("ctl wait 1");
    assert_eq!(submit("first key", r#"{"run": "true"}"#).await.unwrap(), 1);
    assert_eq!(submit("second key", r#"{"run": "true"}"#).await.unwrap(), 2);
    assert_has(
        submit("third key", r#"{"run": "true", "sweep": {"PATH": 1}}"#).await.unwrap_err().message(),
        "overwrite `PATH`",
    );
}

#[test]
fn an_ingress_is_told_the_hosts_name_and_a_balancer_that_ends_tls_is_blamed() {
    let cluster = Cluster::new(None);
    let ingress = TcpListener::bind("127.0.0.1:0").unwrap();
    let command = format!("env BERTH_ADDR=localhost:{} ctl jobs", ingress.local_addr().unwrap().port());
    let mut client = cluster.spawn("said", &command);
    let (mut outside, _) = ingress.accept().unwrap();
    let mut hello = [0; 4096];
    let length = outside.peek(&mut hello).unwrap();
    assert!(hello[..length].windows(11).any(|name| name == b"\0\tlocalhost"));
    let mut inside = TcpStream::connect(&cluster.variables["BERTH_ADDR"]).unwrap();
    let (mut from, mut to) = (inside.try_clone().unwrap(), outside.try_clone().unwrap());
    std::thread::spawn(move || std::io::copy(&mut from, &mut to));
    std::thread::spawn(move || std::io::copy(&mut outside, &mut inside));
    assert_eq!(client.wait(), Some(0));

    if !has_program("openssl") {
        return;
    }
    let address = free_address();
    cluster.ok(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=balancer -keyout key -out cert",
    );
    let balancer =
        cluster.spawn("balancer.log", &format!("openssl s_server -www -alpn h2 -key key -cert cert -accept {address}"));
    wait_until("it listens", || balancer.log().contains("ACCEPT"));
    assert_one_line(
        cluster.fails(1, &format!("BERTH_ADDR={address} ctl jobs")),
        "a balancer or an ingress must pass TLS through",
    );
}
