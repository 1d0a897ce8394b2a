//! What `ctl top` knows, and what each key does to it.

use berth_proto::v1::{self, State, Target};
use crossterm::event::{KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use ratatui::widgets::TableState;
use std::time::{Duration, Instant};

pub const LOG_LINES: usize = 1000;
const LOG_BYTES: usize = 256 << 10;
const PAGE: isize = 10;
const MESSAGE_LASTS: Duration = Duration::from_secs(8);

/// What the loop is to do next.
pub enum Action {
    Quit,
    Suspend,
    OpenLog(Target),
    CloseLog,
    Cancel(Target),
    Say(String),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pane {
    Gpus,
    #[default]
    Jobs,
}

pub struct Log {
    pub target: Target,
    pub tail: Vec<u8>,
    /// How many lines lie below the screen.
    pub scrolled: usize,
}

/// A GPU, or a node that has none.
pub struct GpuRow<'a> {
    pub node: &'a v1::Node,
    pub gpu: Option<(&'a v1::GpuInfo, &'a v1::node::Gpu)>,
}

#[derive(Default)]
pub struct Model {
    pub overview: v1::Overview,
    pub updated_at: Option<Instant>,
    pub pane: Pane,
    pub gpu_table: TableState,
    pub job_table: TableState,
    pub log: Option<Log>,
    /// Fixed when the key is pressed, since the rows may move before the answer.
    pub to_cancel: Option<Target>,
    message: Option<(String, Instant)>,
}

impl Model {
    pub fn update(&mut self, mut overview: v1::Overview) {
        let is_waiting =
            |job: &v1::Job| job.points.is_none_or(|points| points.running == 0) || job.state() == State::Pending;
        let place = |job: &v1::Job| (job.is_held, job.queue_position.unwrap_or(u32::MAX));
        overview.jobs.sort_by_key(|job| (is_waiting(job).then(|| place(job)), job.id));
        let chosen = self.chosen_job().and_then(|chosen| overview.jobs.iter().position(|job| job.id == chosen.id));
        self.overview = overview;
        self.updated_at = Some(Instant::now());
        if let Some(row) = chosen {
            self.job_table.select(Some(row));
        }
        self.step(0);
    }

    pub fn gpu_rows(&self) -> impl Iterator<Item = GpuRow<'_>> {
        self.overview.nodes.iter().flat_map(|node| {
            let gpus = node.inventory.iter().flat_map(|inventory| &inventory.gpus).zip(&node.gpus).map(Some);
            gpus.chain(node.gpus.is_empty().then_some(None)).map(move |gpu| GpuRow { node, gpu })
        })
    }

    pub fn job(&self, id: u64) -> Option<&v1::Job> {
        self.overview.jobs.iter().find(|job| job.id == id)
    }

    pub fn chosen_job(&self) -> Option<&v1::Job> {
        self.overview.jobs.get(self.job_table.selected()?)
    }

    pub fn chosen_gpu(&self) -> Option<GpuRow<'_>> {
        self.gpu_rows().nth(self.gpu_table.selected()?)
    }

    fn chosen(&self) -> Option<Target> {
        match (&self.log, self.pane) {
            (Some(log), _) => Some(log.target),
            (None, Pane::Gpus) => self.chosen_gpu()?.gpu?.1.holder,
            (None, Pane::Jobs) => self.chosen_job().map(|job| Target { job: job.id, point: None }),
        }
    }

    pub fn say(&mut self, text: String) {
        self.message = Some((text, Instant::now()));
    }

    pub fn message(&self) -> Option<&str> {
        self.message.as_ref().filter(|(_, at)| at.elapsed() < MESSAGE_LASTS).map(|(text, _)| text.as_str())
    }

    pub fn open_log(&mut self, target: Target) {
        self.log = Some(Log { target, tail: Vec::new(), scrolled: 0 });
    }

    pub fn add_to_log(&mut self, data: &[u8]) {
        let Some(log) = &mut self.log else { return };
        log.tail.extend(data);
        log.tail.drain(..log.tail.len().saturating_sub(LOG_BYTES));
        if log.scrolled > 0 {
            log.scrolled += data.iter().filter(|byte| **byte == b'\n').count();
        }
    }

    fn step(&mut self, rows: isize) {
        if let Some(log) = &mut self.log {
            log.scrolled = log.scrolled.saturating_add_signed(-rows);
            return;
        }
        let lengths = [self.gpu_rows().count(), self.overview.jobs.len()];
        let tables = [(Pane::Gpus, &mut self.gpu_table), (Pane::Jobs, &mut self.job_table)];
        for ((pane, table), length) in tables.into_iter().zip(lengths) {
            let row = table.selected().unwrap_or(0).saturating_add_signed(if pane == self.pane { rows } else { 0 });
            table.select(length.checked_sub(1).map(|last| row.min(last)));
        }
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        if key.kind == KeyEventKind::Release {
            return None;
        }
        self.message = None;
        let to_cancel = self.to_cancel.take();
        let no_job = || Action::Say("no job is chosen".to_owned());
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Some(Action::Quit),
            KeyCode::Char('z') if key.modifiers == KeyModifiers::CONTROL => return Some(Action::Suspend),
            KeyCode::Char('y' | 'Y') => return to_cancel.map(Action::Cancel),
            _ if to_cancel.is_some() => {}
            KeyCode::Char('q') | KeyCode::Esc if self.log.take().is_some() => return Some(Action::CloseLog),
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Char('l') | KeyCode::Enter if self.log.is_none() => {
                return Some(self.chosen().map_or_else(no_job, Action::OpenLog));
            }
            KeyCode::Char('c') => {
                self.to_cancel = self.chosen();
                return self.to_cancel.is_none().then(no_job);
            }
            KeyCode::Tab | KeyCode::BackTab => {
                self.pane = if self.pane == Pane::Jobs { Pane::Gpus } else { Pane::Jobs }
            }
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-PAGE),
            KeyCode::PageDown => self.step(PAGE),
            KeyCode::Home => self.step(-isize::MAX),
            KeyCode::End => self.step(isize::MAX),
            _ => {}
        }
        None
    }
}
