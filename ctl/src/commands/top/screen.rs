//! The terminal, while `ctl top` has it. It is given back on a return, an error and a panic alike.

use anyhow::{Context, Result};
use crossterm::cursor::Show;
use ratatui::{DefaultTerminal, Frame};
use rustix::process::{Signal, getpid, kill_process};
use std::mem::ManuallyDrop;

/// Never dropped, since ratatui would then panic on a terminal that has hung up.
pub struct Screen(ManuallyDrop<DefaultTerminal>);

fn give_back() {
    let _ = ratatui::try_restore();
    let _ = crossterm::execute!(std::io::stdout(), Show);
}

impl Screen {
    pub fn enter() -> Result<Screen> {
        let terminal = ratatui::try_init().inspect_err(|_| give_back()).context("can't use the terminal")?;
        Ok(Screen(ManuallyDrop::new(terminal)))
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> Result<()> {
        self.0.draw(draw).map(drop).context("can't write to the terminal")
    }

    /// Returns once the shell lets the process go on.
    pub fn suspend(&mut self) -> Result<()> {
        give_back();
        kill_process(getpid(), Signal::STOP)?;
        self.0 = ManuallyDrop::new(ratatui::try_init().context("can't use the terminal")?);
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}
