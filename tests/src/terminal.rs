//! A real terminal: a tmux server of the test's own, with bash in one window of 80×24.

use crate::{Shell, has_program, wait_until};

pub struct Terminal<'a>(&'a Shell);

impl Terminal<'_> {
    pub fn open(shell: &Shell) -> Option<Terminal<'_>> {
        let terminal = has_program("tmux").then(|| Terminal(shell))?;
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", "env", "PS1=outside$ ", "bash", "--norc"]);
        terminal.await_text("outside$");
        Some(terminal)
    }

    pub fn tmux(&self, arguments: &[&str]) -> String {
        let mut command = self.0.command("tmux");
        let output = command.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.state("tmux")).args(arguments).output();
        String::from_utf8_lossy(&output.unwrap().stdout).into_owned()
    }

    pub fn enter(&self, line: &str) {
        self.tmux(&["send-keys", "-l", &format!("{line}\r")]);
    }

    pub fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p", "-J"])
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) {
        wait_until(&format!("the terminal shows `{text}`"), || self.screen().contains(text));
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the terminal\n{}", self.screen());
        }
        self.tmux(&["kill-server"]);
    }
}
