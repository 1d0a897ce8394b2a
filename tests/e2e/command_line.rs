//! Names for ids, and what the commands do for a terminal, a pipe and an editor.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, Shell, Terminal, installed, repository, wait_until};

#[test]
fn a_name_or_last_stands_for_an_id() {
    let cluster = Cluster::simulated(4);
    assert_has(cluster.fails(2, "ctl show last"), "no job yet");
    cluster.ok("ctl submit --name llama-3.1 --sweep n=1,2 --wait -- echo {n}; ctl submit --name eval --wait -- true");
    let id = |name: &str| cluster.show(name)["id"].as_str().unwrap().to_owned();
    assert_eq!(["last", "llama-3.1", "llama-3.1.2", "eval"].map(id), ["2", "1", "1.2", "2"]);
    assert_has(cluster.fails(2, "ctl logs lama"), "none of your jobs is called `lama`");
    assert_has(cluster.fails(2, "ctl rm llama-3.1.2"), "is a point");

    let waiting = format!("ctl submit --name eval --run '{AWAIT_GO}'");
    cluster.ok(&format!("{waiting}; ctl submit --name eval --after llama-3.1 --wait -- true"));
    assert_eq!(["eval", "last"].map(id), ["3", "4"]);
    cluster.ok(&format!("{waiting} --after-any eval"));
    assert_has(&cluster.show("last")["reason"], "job 3");
    assert_has(cluster.fails(2, "ctl cancel eval"), "2 jobs called `eval` wait or run: give one's id (3, 5)");
    cluster.ok("ctl hold last && ctl update last --priority 1 && ctl release last && touch go && ctl wait last");
    cluster.ok("ctl rm last && ctl retry eval && ctl metrics last && ctl pull last && ctl report last -o r.html && ctl results last eval");
    assert_eq!(cluster.ok("ctl logs llama-3.1.2"), "2");

    let ann = format!("BERTH_TOKEN={}", cluster.ok("ctl users add ann"));
    assert_has(cluster.fails(2, &format!("{ann} ctl show eval")), "none of your jobs");
    cluster.ok(&format!("{ann} ctl submit --name hers --node absent --allow-unplaceable -- true"));
    assert_eq!(["last", "hers"].map(id), ["4", "6"]);
}

#[test]
fn a_shown_spec_submits_again_without_the_files_and_flags_that_made_it() {
    let cluster = Cluster::simulated(2);
    cluster.write("prompts", "a: $b\n010");
    cluster.write("job.yaml", "gpus: $TP\nsweep: {prompt: {lines: prompts}}\nrun: echo \"$prompt\" $rate");
    cluster.ok("TP=2 ctl submit -f job.yaml --sweep rate=0.50,2 --timeout 1:00:00 --wait; rm prompts job.yaml");
    insta::assert_snapshot!(cluster.ok("ctl show last --spec | tee again.yaml"));
    assert_has(cluster.run("ctl submit -f again.yaml --reuse last").stderr, "reused 4 of 4 points");
}

#[test]
fn a_terminal_gets_colour_bars_and_tables_that_fit() {
    let cluster = Cluster::simulated(1);
    let Some(terminal) = Terminal::open(&cluster) else { return };
    let metrics = Vec::from_iter((1..7).map(|n| format!("--metric a_long_metric_{n}='(1.*)'"))).join(" ");
    cluster.write(
        "bin/go",
        &format!("ctl submit --sweep n=1,2,3,4 {metrics} --wait --run 'echo 123456.5; [ $n = 1 ] || {AWAIT_GO}'"),
    );
    terminal.enter("go");
    terminal.await_text("[####>");
    terminal.await_text("s left  1/4 done");
    cluster.write("go", "");
    terminal.await_text("a_long_metric_6");
    let is_coloured = |command: &str| {
        terminal.enter(&format!("clear; {command}; echo end$?"));
        wait_until("it has ended", || terminal.screen().contains("end0") || terminal.screen().contains("end1"));
        // Lines that the terminal had to break are joined again here.
        assert!(terminal.screen().lines().all(|line| line.trim_end().chars().count() <= 80), "{}", terminal.screen());
        let is_coloured = terminal.tmux(&["capture-pane", "-p", "-e"]).contains("\x1b[3");
        terminal.enter("clear");
        wait_until("it is clear", || !terminal.screen().contains("end"));
        is_coloured
    };
    cluster.ok("ctl submit --name a-name-that-is-far-too-long-for-any-table-of-eighty-columns --gpus 9 --allow-unplaceable -- true");
    assert!(["ctl results 1", "ctl jobs --all", "ctl nodes", "ctl show 9"].map(is_coloured) == [true; 4]);
    assert!(
        ["NO_COLOR=1 ctl jobs --all", "NO_COLOR=1 ctl show 9", "ctl show 9 2>&1 | cat"].map(is_coloured) == [false; 3]
    );
    assert_eq!(cluster.ok("CLICOLOR_FORCE=1 COLUMNS=40 ctl results 1 | grep -vc $'\\e'"), "5");
}

#[test]
fn no_command_panics_on_a_closed_pipe() {
    let cluster = Cluster::simulated(1);
    cluster.ok("ctl submit --wait -- echo text");
    let commands = [
        "jobs --all",
        "show 1",
        "show 1 --spec",
        "logs 1",
        "results 1",
        "nodes",
        "usage",
        "metrics 1",
        "doctor",
        "schema",
        "init -",
        "completions zsh",
        "--help",
    ];
    for command in commands {
        let closed = cluster.run(&format!("exec 3> >(:); wait $!; ctl {command} >&3"));
        assert!(closed.status == 0 && !closed.stderr.contains("panic"), "{command}: {closed:?}");
    }
    cluster.fails(1, "exec 3> >(:); wait $!; ctl show 9 2>&3");
}

#[test]
fn init_never_overwrites_and_bash_completes_commands_and_flags() {
    let shell = Shell::default();
    shell.ok("ctl init");
    assert_has(shell.fails(2, "ctl init"), "already there");
    let complete = |words: &str| {
        shell.ok(&format!(
            r#"source <(ctl completions bash); COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _ctl ctl "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        ))
    };
    assert_eq!(["ctl doc", "ctl submit --dry"].map(complete), ["doctor", "--dry-run"]);
    assert_has(shell.ok("ctl man pages; cat pages/ctl-users-add.1"), "ctl users add ann");
}

#[test]
fn the_schema_accepts_the_examples_and_finds_a_wrong_field() {
    let Some(python) = installed("python/bin/python") else { return };
    let shell = Shell::default();
    shell.ok("ctl schema > schema.json; ctl init - | sed 's/^# //' > all.yaml");
    let check = format!("{} -m check_jsonschema --schemafile schema.json", python.display());
    shell.ok(&format!("{} -m check_jsonschema --check-metaschema schema.json", python.display()));
    shell.ok(&format!("{check} all.yaml {}/examples/*.yaml", repository().display()));
    for wrong in ["gpu: 2", "server: {redy: x}", "metrics: {a: {exp: b}}", "sweep: 3", "env: [A]"] {
        shell.write("wrong.yaml", &format!("run: x\n{wrong}"));
        shell.fails(1, &format!("{check} wrong.yaml"));
    }
}

#[test]
fn a_script_from_windows_or_for_slurm_gets_a_warning_and_a_failure_points_to_its_log() {
    let cluster = Cluster::simulated(1);
    cluster.write("crlf.sh", "#!/bin/sh\r\ntrue\r\n");
    assert_has(cluster.fails(127, "ctl submit --wait -- ./crlf.sh"), "Windows line endings");
    cluster.write("train.sbatch", "#SBATCH --gres=gpu:2\necho no; false");
    let said = cluster.fails(1, "ctl submit --wait --run 'cd . && bash train.sbatch'");
    assert_has(&said, "only if it is the job's own script: `ctl submit train.sbatch`");
    assert_has(&said, "`ctl logs 2` shows its output");
}
