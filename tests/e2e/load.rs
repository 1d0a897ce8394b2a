//! `ctl load` and the `load` field, against a server whose true figures are known.

use crate::{assert_has, column};
use berth_tests::{Cluster, Daemon, FakeNvml, Image, Shell, files_with, free_address, repository, wait_until};
use serde_json::{Value, json};
use std::collections::HashSet;

/// Gives the command that starts the stand-in.
pub fn stand_in(address: &str, flags: &str) -> String {
    format!("/usr/bin/python3 {}/tests/stand_in.py {address} {flags}", repository().display())
}

fn has_python() -> bool {
    berth_tests::has("Debian's python3", std::path::Path::new("/usr/bin/python3").exists())
}

/// The server is at `$URL`, and `seen` gets its requests.
fn serve(shell: &mut Shell, flags: &str) -> Option<Daemon> {
    has_python().then_some(())?;
    let address = free_address();
    shell.ok("rm -f seen server.log");
    shell.export("URL", format!("http://{address}"));
    let server = shell.spawn("server.log", &stand_in(&address, &format!("--log seen {flags}")));
    wait_until("the stand-in listens", || server.log().contains("listening"));
    Some(server)
}

fn lines(shell: &Shell, file: &str) -> Vec<Value> {
    shell.read(file).lines().map(|line| line.parse().unwrap()).collect()
}

fn number(metrics: &Value, name: &str) -> f64 {
    metrics[name].as_f64().unwrap_or_else(|| panic!("{name} has no value in {metrics}"))
}

fn distinct(rows: &[Value], pointer: &str) -> usize {
    HashSet::<&Value>::from_iter(rows.iter().filter_map(|row| row.pointer(pointer))).len()
}

#[test]
fn the_metrics_follow_from_the_requests_and_a_chunk_may_hold_several_tokens() {
    let mut shell = Shell::default();
    let Some(_server) = serve(&mut shell, "--ttft-ms 50 --gap-ms 20 --tokens-per-chunk 2") else { return };
    let load = "ctl load --url $URL/v1/ --concurrency 4 --requests 12 --input-tokens 100 --output-tokens 10";
    let metrics = shell.json(&format!("{load} --api chat --slo ttft_ms=49 -o out --json"));
    let requests = lines(&shell, "out/requests.jsonl");
    assert_eq!((&metrics["completed"], &metrics["failed_requests"], requests.len()), (&json!(12), &json!(0), 12));
    let get = |name: &str| number(&metrics, name);
    let decoding = get("mean_e2e_ms") - get("mean_ttft_ms");
    assert!(requests.iter().all(|request| number(request, "ttft_ms") >= 50.0 && number(request, "e2e_ms") >= 130.0));
    for (name, truth) in [
        ("mean_ttft_ms", requests.iter().map(|request| number(request, "ttft_ms")).sum::<f64>() / 12.0),
        ("mean_tpot_ms", decoding / 9.0),
        ("mean_itl_ms", decoding / 4.0),
        ("output_tokens_per_s", get("requests_per_s") * 10.0),
        ("total_tokens_per_s", get("requests_per_s") * 110.0),
        ("goodput_per_s", 0.0),
    ] {
        assert!((get(name) - truth).abs() < 1e-3, "{name} isn't {truth} in {metrics}");
    }
    let outcome = shell.run(load);
    assert_has(outcome.stdout, "ttft_ms");
    assert_has(outcome.stderr, "p90, p95 and p99 rest on too few requests");
}

#[test]
fn latency_counts_from_when_a_request_was_due_so_a_cap_hides_no_queue() {
    let mut shell = Shell::default();
    let Some(_server) = serve(&mut shell, "--ttft-ms 100") else { return };
    let outcome = shell
        .run("ctl load --url $URL --rate 100 --burstiness inf --concurrency 1 --requests 20 --output-tokens 3 --json");
    // The last is due after 0.2 s, and can't be served before 2 s.
    assert!(number(&outcome.stdout.parse().unwrap(), "p99_ttft_ms") > 1750.0, "{outcome:?}");
    assert_has(outcome.stderr, "the queue was still growing");
}

#[test]
fn prompts_have_their_length_whatever_the_server_can_do_and_are_fresh_without_a_seed() {
    let mut shell = Shell::default();
    let load = "ctl load --url $URL --requests 5 --input-tokens 301 --output-tokens 4";
    for (server, api) in [
        ("", "completions"),
        ("", "chat"),
        ("--lacks tokenize", "completions"),
        ("--lacks ids", "completions"),
        ("--lacks ids tokenize --tokens-per-word 2", "chat"),
    ] {
        let Some(_server) = serve(&mut shell, server) else { return };
        shell.ok(&format!("{load} --api {api} && {load} --api {api}"));
        let seen = lines(&shell, "seen");
        assert_eq!(column(&seen, "/input_tokens"), ["301"; 10].join(" "), "{server} {api}");
        assert_eq!(distinct(&seen, if api == "chat" { "/messages" } else { "/prompt" }), 10);
    }
    let _server = serve(&mut shell, "");
    shell.ok(&format!(r#"for run in 1 2; do {load} --seed 7 --prefix-tokens 200 --body '{{"top_k": 5}}'; done"#));
    let seen = lines(&shell, "seen");
    assert_eq!([distinct(&seen, "/prompt"), distinct(&seen, "/prompt/0"), distinct(&seen, "/prompt/199")], [5, 1, 1]);
    assert_eq!(seen[9]["top_k"], 5);
}

#[test]
fn what_a_server_doesnt_tell_is_null_and_what_it_cuts_short_is_said() {
    let mut shell = Shell::default();
    let load = "ctl load --url $URL --requests 3 --output-tokens 10 --json";
    let Some(_server) = serve(&mut shell, "--lacks usage") else { return };
    let metrics = shell.json(load);
    assert!(metrics["output_tokens_per_s"].is_null() && metrics["mean_tpot_ms"].is_null(), "{metrics}");
    assert_has(shell.run(load).stderr, "the server sends no `usage`");
    let _server = serve(&mut shell, "--lacks ignore_eos");
    assert_has(shell.run(load).stderr, "replies had 50% of the tokens that were asked for");
}

#[test]
fn a_server_that_cant_be_used_gives_one_line_and_no_numbers() {
    let mut shell = Shell::default();
    shell.export("OPENAI_API_KEY", "sk-wrong-secret");
    for (flags, words) in [
        ("--key right", "Incorrect API key: Bearer …; check the key in OPENAI_API_KEY"),
        ("--fault no-stream", "doesn't stream"),
        ("--fault broken", "sent a broken event: {oops"),
        ("--fault error", "sent an error: the engine has died"),
        ("--fault cut", "cut a stream short"),
        ("--fault cut --every 1", "cut a stream short"),
        ("--fault hang --every 1", "hadn't finished a reply after 5s"),
    ] {
        let Some(_server) = serve(&mut shell, flags) else { return };
        let outcome = shell.run("ctl load --url $URL --requests 4 --output-tokens 4 --request-timeout 5s --json");
        assert_eq!(
            (outcome.status, outcome.stdout.as_str(), outcome.stderr.lines().count()),
            (1, "", 1),
            "{outcome:?}"
        );
        assert_has(outcome.stderr, words);
    }
    assert_has(shell.fails(1, "ctl load --url $URL"), "Connection refused");
    assert_has(shell.fails(2, "ctl load --url $URL --rate -1"), "a number above 0, or `inf`");
}

#[test]
fn a_cut_stream_has_failed_and_over_one_percent_of_them_fail_the_load() {
    let mut shell = Shell::default();
    for (every, status, failed) in [(100, 0, 2), (50, 1, 4)] {
        let Some(_server) = serve(&mut shell, &format!("--fault cut --every {every}")) else { return };
        let outcome = shell.run("ctl load --url $URL --concurrency 2 --requests 200 --output-tokens 3 --json");
        let metrics: Value = outcome.stdout.parse().unwrap();
        assert_eq!((outcome.status, &metrics["failed_requests"]), (status, &json!(failed)));
        assert_has(
            outcome.stderr,
            &format!("{failed} of 200 requests failed, the first since the server cut a stream"),
        );
    }
}

#[test]
fn a_request_that_the_server_drops_has_failed_and_a_stopped_load_leaves_its_lines() {
    let mut shell = Shell::default();
    let Some(_server) = serve(&mut shell, "--fault drop --every 20") else { return };
    let outcome = shell.run("ctl load --url $URL --concurrency 1 --requests 60 --output-tokens 3 --json");
    assert_has(outcome.stderr, "3 of 60 requests failed");
    assert_eq!(lines(&shell, "seen").len(), 60);

    let _server = serve(&mut shell, "--fault hang --every 3");
    let mut load = shell.spawn("load.log", "ctl load --url $URL --concurrency 1 --output-tokens 3 -o out");
    wait_until("two requests are written down", || shell.read("out/requests.jsonl").matches('\n').count() == 2);
    load.kill();
    shell.fails(1, &format!("ctl load --url {} -o out", free_address()));
    assert_eq!(lines(&shell, "out/requests.jsonl").len(), 2);
}

#[test]
fn data_sets_give_their_prompts_lengths_and_times_and_a_wrong_one_names_its_line() {
    let mut shell = Shell::default();
    let Some(_server) = serve(&mut shell, "") else { return };
    let turns = |reply: &str| {
        let system = json!({"from": "system", "value": "you are a harbour master"});
        json!({"conversations": [system, {"from": "human", "value": "what is a berth for"}, {"value": reply}]})
    };
    shell.write("sharegpt.json", &format!("{:#}", json!([turns("a ship lies there at night"), turns("no")])));
    shell.ok("ctl load --url $URL --dataset sharegpt.json --requests 2");
    let seen = lines(&shell, "seen");
    assert_eq!((column(&seen, "/max_tokens").as_str(), distinct(&seen, "/prompt")), ("6 6", 2));
    assert_has(&seen[0]["prompt"], "what is a berth for");

    let arrival =
        |ms: u32, ids: [u32; 2]| json!({"timestamp": ms, "input_length": 32, "output_length": 3, "hash_ids": ids});
    shell.write("trace.jsonl", &format!("\u{feff}{}\r\n\r\n{}\r\n", arrival(7300, [1, 3]), arrival(7000, [1, 2])));
    shell.ok("rm seen; ctl load --url $URL --dataset trace.jsonl -o out");
    assert_eq!(column(&lines(&shell, "out/requests.jsonl"), "/due_s"), "0.0 0.3");
    let prompts = Vec::from_iter(lines(&shell, "seen").iter().map(|seen| seen["prompt"].as_array().unwrap().clone()));
    assert!(prompts[0][..16] == prompts[1][..16] && prompts[0][16..] != prompts[1][16..] && prompts[0].len() == 32);

    for (entry, cause) in [
        (r#"{"prompt": "private words"#, "line 3: it isn't JSON"),
        (r#"{"question": "private words"}"#, "line 3: each entry needs `prompt`"),
        (r#"{"prompt": "private words", "output_tokens": 0}"#, "line 3: `output_tokens` must be"),
    ] {
        shell.write("wrong.jsonl", &format!("{{\"prompt\": \"a\"}}\n\n{entry}\n"));
        let said = shell.fails(2, "ctl load --url $URL --dataset wrong.jsonl");
        assert!(said.contains(cause) && !said.contains("private"), "{said}");
    }
}

#[test]
fn joules_per_token_are_those_that_each_token_costs() {
    if !has_python() {
        return;
    }
    let nvml = FakeNvml::new(1);
    let cluster = Cluster::on_nvml(&nvml);
    let server = stand_in("127.0.0.1:$BERTH_PORT", "--ttft-ms 100 --gap-ms 30 --joules $joules");
    let rows = cluster.results(&cluster.submit(&format!(
        "sweep: [{{joules: 2, users: 4, rate: inf}}, {{joules: 3, users: inf, rate: 5}}]\nserver: {{run: {server}}}
load: {{concurrency: $users, rate: $rate, duration: 7s, input_tokens: 8, output_tokens: 16}}"
    )));
    for (row, joules) in rows.iter().zip([2.0, 3.0]) {
        let metrics = &row["metrics"];
        assert!((number(metrics, "j_per_token") / joules - 1.0).abs() < 0.08, "{row}");
        assert!(number(metrics, "measured_s") < number(metrics, "duration_s") - 0.5, "{row}");
    }
    assert_eq!(rows[1]["metrics"]["completed"], 35);
    assert_eq!(cluster.ok("ctl pull 1.2 -o out >/dev/null; wc -l < out/requests.jsonl"), "35");

    cluster.ok("ctl metrics 1.1 --json > readings");
    let readings = lines(&cluster, "readings");
    let (last, earlier) = readings.split_last().unwrap();
    assert_eq!(
        (&last["state"], &last["metrics"]["completed"]),
        (&json!("succeeded"), &rows[0]["metrics"]["completed"])
    );
    assert!(earlier.len() >= 6 && earlier.iter().all(|line| line["state"] == "running"), "{readings:?}");
    assert!(earlier.iter().any(|line| line["gpus"][0]["power_w"].as_f64() > Some(20.0)), "{readings:?}");
    assert!(readings.is_sorted_by_key(|line| line["time"].as_str()));
}

#[test]
fn no_prompt_and_no_key_is_kept_even_if_the_server_quotes_them() {
    const PROMPT: &str = "my diagnosis is strictly confidential";
    const KEY: &str = "sk-0123456789";
    let mut cluster = Cluster::simulated(1);
    let Some(_server) = serve(&mut cluster, &format!("--key {KEY} --fault quote --every 2")) else { return };
    cluster.export("OPENAI_API_KEY", KEY);
    cluster.write("prompts.jsonl", &json!({"prompt": PROMPT}).to_string());
    let row = &cluster.results(&cluster.submit("gpus: 0\nload: {url: $URL, dataset: prompts.jsonl, requests: 4}"))[0];
    assert_eq!(row["state"], "failed");
    assert_has(&row["reason"], "2 of 4 requests failed");
    assert_has(&row["reason"], "can't serve");
    cluster.ok("mkdir kept; (ctl logs 1; ctl show 1; ctl show 1 --spec; ctl pull 1 -o kept/outputs) > kept/shown");
    for place in ["controller", "a", "controller.log", "a.log", "work/kept"] {
        for secret in ["strictly confidential", KEY] {
            assert_eq!(files_with(&cluster.state(place), secret), [""; 0]);
        }
    }
}

/// Writes `www/`, from which BusyBox's httpd answers each request with two tokens.
pub const CGI_SERVER: &str = r#"mkdir -p www/cgi-bin; cat > www/cgi-bin/api <<'END'
#!/bin/sh
head -c "${CONTENT_LENGTH:-0}" >/dev/null
case $PATH_INFO in
  */models) printf 'Content-Type: application/json\r\n\r\n{"data": [{"id": "m"}]}' ;;
  *) printf 'Content-Type: text/event-stream\r\n\r\n'
     printf 'data: %s\n\n' '{"choices": [{"text": "a"}]}' '{"choices": [{"text": "b", "finish_reason": "length"}]}' '[DONE]' ;;
esac
END
chmod -R a+rx www"#;

pub const CGI_LOAD: &str = "load: {url: 'http://127.0.0.1:$BERTH_PORT/cgi-bin/api', requests: 3, output_tokens: 2}";

#[test]
fn a_load_runs_beside_a_server_in_a_container() {
    let mut cluster = Cluster::simulated(1);
    let Some(_image) = Image::build(&mut cluster).filter(|_| berth_tests::has_program("busybox")) else { return };
    cluster.ok(CGI_SERVER);
    cluster.ok("cp $(type -P busybox) $(ldd $(type -P busybox) | grep -o '/.*libresolv[^ ]*') .");
    let server = "LD_LIBRARY_PATH=. ./busybox httpd -f -h www -p 127.0.0.1:$BERTH_PORT";
    for job in
        [format!("server: {{image: $IMAGE, run: {server}}}"), format!("image: $IMAGE\nserver: {{run: {server}}}")]
    {
        let row = &cluster.results(&cluster.submit(&format!("{job}\n{CGI_LOAD}")))[0];
        assert_eq!((&row["state"], &row["metrics"]["completed"]), (&json!("succeeded"), &json!(3)), "{row}");
    }
}
