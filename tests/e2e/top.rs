//! `ctl top`, in a real terminal of 80×24.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, FakeNvml, Terminal, signal, wait_until};
use rustix::process::Signal;

const KEYS: &str = "q quit";

fn press(terminal: &Terminal, keys: &[&str]) {
    terminal.tmux(&[&["send-keys"], keys].concat());
}

#[test]
fn top_shows_gpus_and_the_queue_and_reads_and_cancels_jobs() {
    let nvml = FakeNvml::new(4);
    nvml.set(3, "used_mib", 72_704);
    nvml.set(3, "processes", "4121 72700");
    let mut cluster = Cluster::on_nvml(&nvml);
    cluster.ok(&format!("ctl submit --name $'serve\\e[2J' --run 'printf \"10%%\\r\\e[31mloaded\\e]0;x\\a\\n\"; {AWAIT_GO}; echo later; sleep 600'"));
    cluster.ok(
        "ctl submit --name rates --gpus 2 --sweep rate=1,2,3,4 --run 'echo rate $rate; [ $rate -lt 3 ] || sleep 600'",
    );
    cluster.ok("ctl submit --name wide --gpus 4 -- true");
    let Some(terminal) = Terminal::open(&cluster) else { return };
    terminal.enter("ctl top");
    terminal.await_text("[####----] 2/4");
    let screen = terminal.screen();
    for part in [
        "1 node, 4 GPUs, 0 free; 3 jobs",
        " 37%",
        "71/80",
        "50/350",
        "pid 4121",
        "job 2.3: rates",
        "serve\\u{1b}",
        "needs 4 GPUs",
        KEYS,
    ] {
        assert_has(&screen, part);
    }

    press(&terminal, &["l"]);
    terminal.await_text("loaded");
    assert!(!terminal.screen().contains("10%"));
    cluster.write("go", "");
    terminal.await_text("later");
    press(&terminal, &["q", "Down", "l"]);
    terminal.await_text("rate 3");
    press(&terminal, &["q", "Down"]);
    terminal.await_text("wide; needs 4 GPUs");
    press(&terminal, &["c"]);
    terminal.await_text("y cancels job 3 (wide)");
    press(&terminal, &["n", "y", "Tab", "Down", "c"]);
    terminal.await_text("y cancels job 2.3");
    press(&terminal, &["y"]);
    terminal.await_text("3/4");
    assert_eq!([cluster.show("2.3")["state"].clone(), cluster.show("3")["state"].clone()], ["cancelled", "pending"]);

    for (columns, rows) in [("9", "3"), ("1", "1"), ("80", "24")] {
        terminal.tmux(&["resize-window", "-x", columns, "-y", rows]);
        press(&terminal, &["Down"]);
    }
    signal(cluster.controller.pid(), Signal::STOP);
    terminal.await_text("no word from the controller");
    signal(cluster.controller.pid(), Signal::CONT);
    terminal.await_text("1 node, 4 GPUs");
    drop(terminal);
    cluster.export("TERM", "xterm");
    assert_has(cluster.fails(2, "ctl top"), "needs a terminal");
}

#[test]
fn top_gives_the_terminal_back_however_it_ends() {
    let cluster = Cluster::simulated(1);
    let Some(terminal) = Terminal::open(&cluster) else { return };
    let is_ordinary = || terminal.tmux(&["display", "-p", "#{alternate_on}#{cursor_flag}"]).trim() == "01";
    let start = |token: &str| {
        cluster.ok("rm -f pid after");
        // Bash would mend the terminal's modes after a command that a signal ended, so they are read before it can.
        terminal.enter(&format!(
            r#"sh -c 'stty -g > before; {token} sh -c "echo \$\$ > pid; exec ctl top"; echo $? $(stty -g) > after'"#
        ));
        terminal.await_text("(simulated)");
        cluster.await_line("pid").parse().unwrap()
    };
    let assert_restored = |status: u8| {
        assert_eq!(cluster.await_line("after"), format!("{status} {}", cluster.await_line("before")));
        wait_until("the ordinary screen is back", is_ordinary);
    };
    for key in ["q", "C-c"] {
        start("");
        press(&terminal, &[key]);
        assert_restored(0);
    }
    for (ending, status) in [(Signal::TERM, 143), (Signal::INT, 130), (Signal::HUP, 129)] {
        signal(start(""), ending);
        assert_restored(status);
    }
    start(&format!("BERTH_TOKEN={}", cluster.ok("ctl users add ann")));
    cluster.ok("ctl users remove ann");
    assert_restored(1);
    terminal.await_text("error: ");

    terminal.enter("clear; sh -c 'echo $$ > last; exec ctl top'");
    terminal.await_text(KEYS);
    press(&terminal, &["C-z"]);
    terminal.await_text("Stopped");
    assert!(is_ordinary());
    terminal.enter("fg");
    terminal.await_text("(simulated)");
    let pid = cluster.await_line("last").parse().unwrap();
    drop(terminal);
    wait_until("it ends with its terminal", || !berth_tests::is_running(pid));
}
