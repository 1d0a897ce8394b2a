//! Standard error: notes, and progress bars where it is a terminal.

use super::plain;
use indicatif::{ProgressBar, ProgressStyle};
use std::cell::RefCell;
use std::io::{self, Write};
use std::time::Duration;

const REDRAW: Duration = Duration::from_millis(200);

type Taker = Box<dyn Fn(String)>;

thread_local! {
    /// Whatever draws on the terminal takes the notes, so that they don't tear its picture. A client has one thread.
    static TAKER: RefCell<Option<Taker>> = const { RefCell::new(None) };
}

pub fn note(message: impl std::fmt::Display) {
    let text = super::joined(message.to_string().lines().map(plain), "\n");
    TAKER.with_borrow(|taker| match taker {
        Some(take) => take(text),
        None => write_note(&text),
    })
}

fn write_note(text: &str) {
    let paint = |line: &str| match line.split_once(": ") {
        Some((label @ "error", rest)) => format!("{}: {rest}", console::style(label).for_stderr().red().bold()),
        Some((label @ "warning", rest)) => format!("{}: {rest}", console::style(label).for_stderr().yellow().bold()),
        Some((label @ "hint", rest)) => format!("{}: {rest}", console::style(label).for_stderr().bold()),
        _ => line.to_owned(),
    };
    let _ = writeln!(io::stderr(), "{}", super::joined(text.lines().map(paint), "\n"));
}

/// Notes go to standard error again once this is dropped.
pub struct Diversion(());

pub fn divert_notes(take: impl Fn(String) + 'static) -> Diversion {
    TAKER.set(Some(Box::new(take)));
    Diversion(())
}

impl Drop for Diversion {
    fn drop(&mut self) {
        TAKER.take();
    }
}

/// Drawn only on a terminal, and cleared when it is dropped.
pub struct Bar {
    drawn: ProgressBar,
    _notes: Diversion,
}

impl Bar {
    /// `template` is indicatif's.
    pub fn new(template: &str) -> Bar {
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let drawn = ProgressBar::no_length().with_style(style.progress_chars("#>-"));
        if !drawn.is_hidden() {
            drawn.enable_steady_tick(REDRAW);
        }
        let behind = drawn.clone();
        Bar { drawn, _notes: divert_notes(move |text| behind.suspend(|| write_note(&text))) }
    }

    pub fn of_bytes(what: &str, total: u64) -> Bar {
        let bar = Bar::new("{prefix} [{bar:20}] {bytes}/{total_bytes}, about {eta} left");
        bar.set_prefix(what.to_owned());
        bar.set_length(total);
        bar
    }
}

impl std::ops::Deref for Bar {
    type Target = ProgressBar;

    fn deref(&self) -> &ProgressBar {
        &self.drawn
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.drawn.finish_and_clear();
    }
}
