//! `ctl web`, with curl and with Chromium.

use crate::results::has_browser;
use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, Daemon, FakeNvml, Shell, free_address, has_program, repository, wait_until};
use serde_json::Value;

pub const MAKE_CERTIFICATE: &str = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem \
    -out cert.pem -subj /CN=berth.test -addext subjectAltName=DNS:berth.test 2>&1";

/// Serves a lab as `$SITE`, without a token of its own. The command `get PATH` is curl for it.
fn serve_a_lab(shell: &mut Shell) -> Daemon {
    let address = free_address();
    let (host, port) = address.split_once(':').unwrap();
    shell.export("SITE", format!("https://berth.test:{port}"));
    shell.export("SITE_HOST", host);
    shell.ok(MAKE_CERTIFICATE);
    shell.write("bin/get", &format!("#!/bin/sh\npath=$1; shift\nexec curl -sS --cacert cert.pem --resolve berth.test:{port}:{host} \"$@\" \"$SITE$path\""));
    let serve =
        format!("env -u BERTH_TOKEN ctl web --listen {address} --url $SITE --tls-cert cert.pem --tls-key key.pem");
    let daemon = shell.spawn("web.log", &serve);
    shell.await_line("web.log");
    daemon
}

/// Gives the status and the body.
fn request(shell: &Shell, route: &str, flags: &str) -> (u16, String) {
    let (method, path) = route.split_once(' ').unwrap();
    let said = shell.ok(&format!("get '{path}' -X {method} -w '%{{http_code}}' {flags}"));
    let (body, status) = said.split_at(said.len() - 3);
    (status.parse().unwrap(), body.to_owned())
}

/// Gives curl's flags for the session.
fn sign_in(shell: &Shell, token: &str) -> String {
    format!("--oauth2-bearer {}", shell.json(&format!("get /api/session --data-binary \"{token}\""))["session"])
}

const OPEN: [&str; 8] = [
    "GET /",
    "GET /jobs",
    "GET /jobs/1",
    "GET /results",
    "GET /compare",
    "GET /web.js",
    "GET /web.css",
    "GET /icon.svg",
];
const FOR_USERS: [&str; 4] = ["GET /api/caller", "GET /api/cluster", "GET /api/jobs", "GET /api/jobs/1"];
const FOR_THE_OWNER: [&str; 12] = [
    "GET /api/jobs/1.1",
    "GET /api/jobs/1/points",
    "GET /api/jobs/1.1/log",
    "GET /api/jobs/1.1/readings",
    "GET /api/results?jobs=1",
    "GET /api/compare?base=1&new=1",
    "POST /api/jobs/1.1/downloads",
    "POST /api/jobs/1.1/downloads?outputs=true",
    "POST /api/jobs/2/hold",
    "POST /api/jobs/2/release",
    "POST /api/jobs/3/retry",
    "POST /api/jobs/1/cancel",
];

#[test]
fn every_route_gives_each_caller_only_what_ctl_would() {
    let Some(mut cluster) = Cluster::simulated(1).with_users().filter(|_| has_program("curl")) else { return };
    cluster.ok(
        "ann submit --wait --sweep p=PRIVATE --metric 'm=(7)' --run 'echo PRIVATE 7 | tee $BERTH_OUTPUT_DIR/x.html'",
    );
    cluster.ok(
        "ann submit --gpus 9 --allow-unplaceable -- echo PRIVATE; ann submit --wait --run 'echo PRIVATE; false'; true",
    );
    let _web = serve_a_lab(&mut cluster);
    let [admin, ann, bob] = ["$BERTH_TOKEN", "$ANN", "$BOB"].map(|token| sign_in(&cluster, token));
    let revoked = sign_in(&cluster, "$(ctl users add carl)");
    cluster.ok("ctl users remove carl");
    wait_until("the session ends", || request(&cluster, "GET /api/caller", &revoked).0 == 401);
    for token in ["$(cat ../controller/join.token)", "${ANN}x", "", "é"] {
        assert_eq!(request(&cluster, "POST /api/session", &format!("--data-binary \"{token}\"")).0, 401, "{token}");
    }

    for route in OPEN.iter().chain(&FOR_USERS).chain(&FOR_THE_OWNER).chain(&["POST /api/session", "GET /downloads/x"]) {
        assert_eq!(request(&cluster, route, &format!("{admin} -H 'Origin: https://other.test'")).0, 403, "{route}");
        assert_eq!(request(&cluster, route, &format!("{admin} -H 'Host: other.test'")).0, 421, "{route}");
    }
    for route in OPEN {
        let (status, headers) = request(&cluster, route, "-o /dev/null -D -");
        assert!(status == 200 && headers.contains("default-src 'none'") && headers.contains("nosniff"), "{route}");
    }
    for route in FOR_USERS.iter().chain(&FOR_THE_OWNER) {
        for stranger in ["", "--oauth2-bearer $ANN", "--oauth2-bearer $(cat ../controller/join.token)", &revoked] {
            assert_eq!(request(&cluster, route, stranger).0, 401, "{route} with {stranger}");
        }
        // The owner asks first, so that an answer which was kept would show.
        let (status, body) = request(&cluster, route, &ann);
        assert_eq!(status, 200, "{route}: {body}");
        let (status, body) = request(&cluster, route, &bob);
        assert_eq!(status, if FOR_USERS.contains(route) { 200 } else { 403 }, "{route}: {body}");
        assert!(!body.contains("PRIVATE"), "{route}: {body}");
    }
    cluster.run("ctl wait 3");
    for route in FOR_USERS.iter().chain(&FOR_THE_OWNER) {
        assert_eq!(request(&cluster, route, &admin).0, 200, "{route}");
    }

    let ticket = cluster.json(&format!("get '/api/jobs/1.1/downloads?outputs=true' -X POST {ann}"))["url"].take();
    assert_eq!(cluster.ok(&format!("get {ticket} -D headers | tar -xO --wildcards '*x.html'")), "PRIVATE 7");
    assert_has(cluster.read("headers"), "attachment; filename");
    assert_eq!(request(&cluster, &format!("GET {}", ticket.as_str().unwrap()), "").0, 404);
    for (route, status, cause) in [
        ("GET /api/jobs/99", 404, "99"),
        ("GET /api/jobs/x", 400, "a job's number"),
        ("GET /api/jobs?state=done", 400, "the states are"),
        ("GET /api/results?jobs=1&where=q%3E", 400, "q>"),
    ] {
        let found = request(&cluster, route, &ann);
        assert!(found.0 == status && found.1.contains(cause), "{route}: {found:?}");
    }
    request(&cluster, "DELETE /api/session", &ann);
    assert_eq!(request(&cluster, "GET /api/jobs", &ann).0, 401);
}

#[test]
fn pages_of_jobs_leave_none_out_whether_they_wait_or_have_ended() {
    if !has_program("curl") {
        return;
    }
    let mut cluster = Cluster::new(None);
    cluster
        .ok("for n in {1..120}; do ctl submit --allow-unplaceable -- true; done; ctl cancel $(seq 1 3 120) {90..120}");
    let _web = serve_a_lab(&mut cluster);
    let session = sign_in(&cluster, "$BERTH_TOKEN");
    let list = |state: &str| {
        let mut ids = Vec::<u32>::new();
        loop {
            let before = ids.last().unwrap_or(&999);
            let page = cluster.json(&format!("get '/api/jobs?state={state}&before={before}' {session}"));
            ids.extend(
                page["jobs"].as_array().unwrap().iter().map(|job| job["id"].as_str().unwrap().parse::<u32>().unwrap()),
            );
            if page["has_older"] == false {
                return ids;
            }
        }
    };
    let newest_first = |keep: fn(&u32) -> bool| Vec::from_iter((1..=120).rev().filter(keep));
    assert_eq!(list(""), newest_first(|_| true));
    assert_eq!(list("pending"), newest_first(|id| id % 3 != 1 && *id < 90));
    assert_eq!(list("cancelled"), newest_first(|id| id % 3 == 1 || *id >= 90));
}

#[test]
fn a_link_works_once_and_a_lab_is_never_served_in_the_clear() {
    let cluster = Cluster::simulated(1);
    if !has_program("curl") {
        return;
    }
    let _web = cluster.spawn("links", "ctl web 2>/dev/null");
    let link = cluster.await_line("links");
    let (site, key) = link.split_once("/#key=").unwrap();
    let sign_in = |key: &str| -> Value { cluster.json(&format!("curl -sS {site}/api/session --data-binary {key}")) };
    assert_has(&sign_in("$BERTH_TOKEN")["error"], "the last one");
    let session = sign_in(key)["session"].take();
    assert_has(&sign_in(key)["error"], "has been used");
    assert!(sign_in("$(tail -1 links | cut -d= -f2)")["session"].is_string());
    let ask = |flags: &str| cluster.json(&format!("curl -sS {site}/api/cluster --oauth2-bearer {session} {flags}"));
    assert_eq!(ask("")["free"], 1);
    assert_has(&ask("-H 'Host: rebound.test'")["error"], "only as localhost");

    let address = free_address();
    assert_has(cluster.fails(2, &format!("ctl web --listen {address} --url https://berth.test")), "--tls-cert");
    assert_has(
        cluster.fails(2, &format!("ctl web --listen {address} --url http://berth.test --proxy ::1")),
        "https://",
    );
    let _lab =
        cluster.spawn("lab", &format!("ctl web --listen {address} --url https://berth.test --proxy 127.0.9.0/24"));
    cluster.await_line("lab");
    let from =
        |source: &str| cluster.run(&format!("curl -fsS --interface {source} -H 'Host: berth.test' {address}")).status;
    assert!(from("127.0.9.1") == 0 && from("127.0.8.1") != 0);
}

const SWEEP: &str = r#"
name: rates
sweep:
  label: ['<img src=x onerror=alert(1)>', plain]
  rate: [1, 2, 4, 8]
max_parallel: 1
run: |
  echo "<script>alert(1)</script> speed $((rate * GAIN + ${#label}))" | tee $BERTH_OUTPUT_DIR/out.html
  [ $BERTH_POINT != 8 ] || { until [ -e go ]; do sleep 0.02; done; echo finished; }
metrics: {tokens_per_s: 'speed (\d+)'}
"#;

#[test]
fn two_users_work_on_every_page_in_a_browser() {
    let nvmls = [FakeNvml::new(4), FakeNvml::new(4)];
    let Some(mut cluster) = Cluster::new(None).with_users().filter(|_| has_browser()) else { return };
    cluster.add_nvml_agent("gpu-01", &nvmls[0]);
    cluster.add_nvml_agent("gpu-02", &nvmls[1]);
    nvmls[1].set(0, "utilization", 0);
    nvmls[0].set(3, "used_mib", 71_000);
    cluster.write("sweep.yaml", SWEEP);
    let stay = AWAIT_GO.replace("go", "never");
    cluster.ok(&format!(
        "bob submit --name notebook --node gpu-02 --gpu-ids 0 --run '{stay}'
        touch go; ann submit -f sweep.yaml --name '<b>base</b>' --node gpu-01 --env GAIN=100 --wait; rm go
        ann submit -f sweep.yaml --node gpu-01 --env GAIN=200
        bob submit --name finetune --node gpu-02 --gpus 2 --timeout 4h --run '{stay}'
        ann submit --name serve-70b --node gpu-02 --gpus 4 -- true"
    ));
    let _web = serve_a_lab(&mut cluster);
    let screenshots = std::env::var("BERTH_SCREENSHOTS").unwrap_or_default();
    cluster.ok(&format!("/usr/bin/python3 -B {}/tests/browser/check_web.py {screenshots}", repository().display()));
}
