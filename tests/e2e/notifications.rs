//! Messages to chats and webhooks.

use crate::{assert_has, column};
use berth_tests::{
    Cluster, Daemon, FakeNvml, Replicas, Shell, files_with, free_address, installed, repository, wait_until,
};
use serde_json::{Value, json};

/// Gives it with its URL.
fn receiver(shell: &Shell) -> Option<(Daemon, String)> {
    let (python, address) = (installed("python/bin/python")?, free_address());
    let script = repository().join("tests/webhook_receiver.py");
    let daemon = shell.spawn("heard", &format!("{} {} {address}", python.display(), script.display()));
    shell.await_line("heard");
    Some((daemon, format!("http://{address}")))
}

fn heard(shell: &Shell, path: &str) -> Vec<Value> {
    let all = shell.read("heard");
    let all = all.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    all.filter(|it| it["path"].as_str().is_some_and(|it| it.starts_with(path))).collect()
}

/// Waits for so many, and gives their bodies.
#[track_caller]
fn await_messages(shell: &Shell, path: &str, count: usize) -> Vec<Value> {
    wait_until(&format!("{path} has {count} messages"), || heard(shell, path).len() >= count);
    let parse = |body: &str| serde_json::from_str(body).unwrap_or_else(|_| body.into());
    heard(shell, path).iter().map(|it| parse(it["body"].as_str().unwrap())).collect()
}

#[test]
fn a_job_sends_one_signed_message_with_its_verdict_and_its_answer() {
    let cluster = Cluster::simulated(2);
    let Some((_receiver, url)) = receiver(&cluster) else { return };
    assert_has(cluster.fails(2, "ctl submit --notify lab -- true"), "ctl notify add");
    assert_has(cluster.fails(2, "ctl notify add lab hooks.example.org/x"), "http");
    cluster.ok(&format!("echo {url}/hook/T0P-5ECRET | ctl notify add lab - > secret"));
    assert_has(cluster.fails(2, "ctl submit --notify lap -- true"), "the destinations are lab");
    for job in [
        "notify: {to: lab, on: failure}\nrun: 'true'",
        "notify: {to: lab, on: failure}\nrun: exit 3",
        "notify: lab\nsweep: {n: [1, 2, 3, 4]}\nrun: echo $n\nmetrics: {ms: '(.)'}\nsearch: {axis: n, within: ms <= 3}",
    ] {
        cluster.results(&cluster.submit(job));
    }
    cluster.ok("ctl notify test lab");
    let messages = await_messages(&cluster, "/hook", 3);
    assert_eq!(column(&messages, "/type"), "job.ended job.ended test");
    assert_eq!(column(&heard(&cluster, "/hook"), "/is_genuine"), "true true true");
    assert_has(&messages[0]["text"], "failed, with the exit status 3");
    assert_eq!(messages[1]["data"]["answer"], json!([{"id": "3.3", "params": {"n": "3"}, "metrics": {"ms": 3.0}}]));

    assert!(!cluster.ok("ctl notify list --json; ctl events").contains("T0P-5ECRET"));
    assert_eq!(files_with(&cluster.state("controller"), "T0P-5ECRET"), [""; 0]);
    assert!(!cluster.controller.log().contains("T0P-5ECRET"));
}

#[test]
fn chats_get_text_that_cannot_mention_or_link_and_hear_of_faults() {
    let nvml = FakeNvml::new(2);
    let cluster = Cluster::on_nvml(&nvml);
    let Some((_receiver, url)) = receiver(&cluster) else { return };
    for (kind, pointer) in [("slack", "/text"), ("discord", "/content"), ("ntfy", "")] {
        cluster.ok(&format!("ctl notify add {kind} {url}/{kind} --kind {kind}"));
        cluster.ok(&format!("ctl submit --wait --notify {kind} --name '@all <!here> evil.org' -- true"));
        let text = column(&await_messages(&cluster, &format!("/{kind}"), 1), pointer);
        assert_has(&text, "(_all __here_ evil·org, of ");
        assert!(text.ends_with("succeeded."), "{text}");
    }
    cluster.ok(&format!("ctl notify add ops {url}/ops --kind slack --faults"));
    nvml.set(1, "xid", 79);
    assert_has(&await_messages(&cluster, "/ops", 1)[0]["text"], "Xid 79");
    cluster.ok("ctl undrain a --gpu 1");
    assert_has(&await_messages(&cluster, "/ops", 2)[1]["text"], "has recovered");
    assert_eq!(heard(&cluster, "/slack").len(), 1);
}

#[test]
fn a_destination_that_hangs_redirects_or_is_gone_holds_up_nothing_and_is_listed() {
    let cluster = Cluster::simulated(1);
    let Some((_receiver, url)) = receiver(&cluster) else { return };
    let nowhere = format!("http://{}", free_address());
    for (name, url) in [("silent", &url), ("moved", &url), ("gone", &nowhere), ("well", &url)] {
        cluster.ok(&format!("ctl notify add {name} {url}/{name}; ctl submit --wait --notify {name} -- true"));
    }
    await_messages(&cluster, "/well", 1);
    for problem in ["can't be reached", "307 Temporary Redirect, which isn't followed", "didn't answer within 15 s"] {
        wait_until(problem, || cluster.ok("ctl notify list").contains(problem));
    }
    assert!(heard(&cluster, "/elsewhere").is_empty());
    cluster.ok(&format!("ctl notify add moved {url}/mended"));
    assert_eq!(await_messages(&cluster, "/mended", 1)[0]["data"]["id"], "2");
}

#[test]
fn a_message_that_its_leader_could_not_send_comes_from_the_next() {
    let Some(mut all) = Replicas::start(Shell::default(), None) else { return };
    let Some((_receiver, url)) = receiver(&all) else { return };
    all.add_agent("a", &["--simulate-gpus", "1"]);
    all.ok(&format!("touch down; ctl notify add lab {url}/hook > secret; ctl submit --wait --notify lab -- true"));
    await_messages(&all, "/hook", 1);
    let leader = all.await_all_candidates()[0];
    all.controllers[leader].daemon.kill();
    all.ok("rm down");
    wait_until("it has arrived", || heard(&all, "/hook").iter().any(|it| it["status"] == 200));
    let tries = heard(&all, "/hook");
    assert!(tries.iter().all(|it| it["id"] == tries[0]["id"] && it["is_genuine"] == true), "{tries:?}");
}
