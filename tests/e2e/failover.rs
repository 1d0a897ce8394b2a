//! Three controllers on three members of etcd.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, Etcd, Replicas, Shell, free_address, has_program, is_running, wait_until};
use rustix::process::Signal;

fn with_one_node() -> Option<Replicas> {
    let mut cluster = Replicas::start(Shell::default(), None)?;
    cluster.add_agent("a", &["--simulate-gpus", "2"]);
    Some(cluster)
}

#[test]
fn any_replica_takes_any_call_and_checks_its_token() {
    let Some(mut cluster) = Replicas::start(Shell::default(), None) else { return };
    let standby = cluster.controllers[cluster.await_all_candidates()[2]].address.clone();
    cluster.add_agent("a", &["--simulate-gpus", "1", "--controller", &standby]);
    for controller in &cluster.controllers {
        let only = format!("export BERTH_ADDR={}", controller.address);
        cluster.ok(&format!("{only}; ctl submit --follow -- seq 500000 | cmp - <(seq 500000)"));
        assert_has(cluster.fails(1, &format!("{only}; ctl show 99")), "there is no job 99");
        assert_has(
            cluster.fails(1, &format!("{only}; BERTH_TOKEN=$(cat ../controller0/join.token) ctl jobs")),
            "join token",
        );
    }
    let keys = || cluster.ok("etcdctl get --prefix /berth/alive/ -w fields");
    wait_until("the node has a lease", || keys().contains("/berth/alive/a"));
    assert!(!keys().contains("\"Lease\" : 0"));
    cluster.agents[0].daemon.signal(Signal::KILL);
    wait_until("the node's lease is gone", || !keys().contains("/berth/alive/a"));
}

#[test]
fn logs_wait_and_submit_carry_on_when_the_leader_dies_freezes_or_resigns() {
    let Some(mut cluster) = with_one_node() else { return };
    for (round, signal) in [Signal::KILL, Signal::STOP, Signal::TERM].into_iter().enumerate() {
        let candidates = cluster.await_all_candidates();
        cluster.ok("rm -f go followed*");
        let id = cluster.submit(&format!("run: seq 50000; {AWAIT_GO}; seq 50001 99999; exit 42"));
        let from =
            |first: usize| format!("env BERTH_ADDR={},$BERTH_ADDR", cluster.controllers[candidates[first]].address);
        let mut followers =
            [0, 2].map(|first| cluster.spawn("log", &format!("{} ctl logs -f {id} > followed{first}", from(first))));
        let mut waiter = cluster.spawn("log", &format!("{} ctl wait {id}", from(0)));
        wait_until("both have the first half", || {
            ["followed0", "followed2"].iter().all(|file| cluster.read(file).ends_with("\n50000\n"))
        });

        cluster.controllers[candidates[0]].daemon.signal(signal);
        cluster.ok(&format!("{} ctl submit --name round{round} --wait -- true; touch go", from(0)));
        assert_eq!((waiter.wait(), followers[0].wait(), followers[1].wait()), (Some(42), Some(0), Some(0)));
        cluster
            .ok(&format!("seq 99999 | cmp - followed0 && cmp followed0 followed2 && ctl logs {id} | cmp - followed0"));
        assert_eq!(cluster.ok(&format!("ctl jobs --all | grep -c round{round}")), "1");
        assert_eq!(cluster.show(&id)["attempts"].as_array().unwrap().len(), 1);
        match signal {
            Signal::STOP => cluster.controllers[candidates[0]].daemon.signal(Signal::CONT),
            _ => cluster.controllers[candidates[0]].daemon.restart(),
        }
    }
}

#[test]
fn without_a_quorum_submits_fail_and_only_jobs_with_requeue_after_stop() {
    let Some(mut cluster) = with_one_node() else { return };
    cluster.etcd[0].daemon.signal(Signal::STOP);
    cluster.submit(&format!("run: echo $$ > patient; {AWAIT_GO}"));
    cluster.submit(&format!("requeue_after: 12s\nrun: echo $$ > leased; {AWAIT_GO}"));
    let [patient, leased] = ["patient", "leased"].map(|file| cluster.await_line(file).parse().unwrap());

    cluster.etcd[1].daemon.kill();
    assert_has(cluster.fails(1, "ctl submit --after 99 -- true"), "has no quorum");
    wait_until("the lease runs out", || !is_running(leased));
    assert!(is_running(patient));
    cluster.etcd[1].daemon.restart();
    wait_until("there is a leader", || cluster.run("ctl jobs").status == 0);
    cluster.ok("touch go; ctl wait 1 && ctl wait 2");
    assert_eq!(cluster.show("1")["attempts"].as_array().unwrap().len(), 1);
    assert_has(&cluster.show("2")["attempts"][0]["reason"], "out of contact");
}

#[test]
fn a_replica_with_another_object_store_or_key_refuses_to_start() {
    let Some(cluster) = with_one_node() else { return };
    let start =
        |flags: &str| cluster.fails(1, &format!("ctl controller --listen {} --data-dir d {flags}", free_address()));
    assert_has(start("--object-store elsewhere"), "isn't this cluster's object store");
    assert_has(start("--key-file new.key"), "made with another key file");
    assert_has(start("--key-file new.key --etcd-prefix /other"), "belongs to another cluster");
}

#[test]
fn etcd_is_reached_over_tls_with_a_client_certificate_and_a_password() {
    let mut shell = Shell::default();
    if !has_program("openssl") {
        return;
    }
    let ip = free_address().split_once(':').unwrap().0.to_owned();
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    shell.ok(&format!(
        "{request} -subj /CN=ca -keyout ca.key -out ca.pem && {request} -subj /CN=other -keyout other.key -out other.pem &&
         {request} -subj /O=test -CA ca.pem -CAkey ca.key -keyout own.key -out own.pem \
           -addext subjectAltName=IP:{ip} -addext basicConstraints=CA:FALSE"
    ));
    let [ca, certificate, key] = ["ca.pem", "own.pem", "own.key"].map(|file| shell.path(file).display().to_string());
    let variables = [
        ("ETCD_CERT_FILE", certificate.clone()),
        ("ETCD_KEY_FILE", key.clone()),
        ("ETCD_TRUSTED_CA_FILE", ca.clone()),
        ("ETCD_AUTH_TOKEN", format!("jwt,priv-key={key},sign-method=ES256,ttl=2s")),
        ("ETCDCTL_CERT", certificate.clone()),
        ("ETCDCTL_KEY", key.clone()),
        ("ETCDCTL_CACERT", ca.clone()),
    ];
    let Some(etcd) = Etcd::start_with("https", &variables) else { return };
    let set_up = "user add root:r; user add berth:secret; role add berth; role grant-permission berth --prefix readwrite /berth/; user grant-role berth berth; auth enable";
    set_up.split("; ").for_each(|command| _ = etcd.ctl(&Vec::from_iter(command.split(' '))).expect(command));
    for (name, value) in
        [("CACERT", &*ca), ("CERT", &certificate), ("KEY", &key), ("USER", "berth"), ("PASSWORD", "secret")]
    {
        shell.export(&format!("BERTH_ETCD_{name}"), value);
    }
    let controller = format!("ctl controller --listen {} --data-dir d --etcd {}", free_address(), etcd.url);
    assert_has(shell.fails(1, &format!("BERTH_ETCD_PASSWORD=wrong {controller}")), "invalid user ID or password");
    let distrustful = shell.spawn("distrustful.log", &format!("{controller} --etcd-cacert other.pem"));
    wait_until("it says why it waits", || distrustful.log().contains("certificate"));

    let mut cluster = Cluster::in_shell(shell, Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    // Longer than etcd's tokens last here.
    cluster.ok("ctl submit --wait -- sleep 4 && ctl submit --wait -- true");
}
