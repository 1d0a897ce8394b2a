//! The picture. Every text from the cluster passes `plain` on its way here.

use super::model::{GpuRow, Log, Model, Pane};
use crate::commands::jobs::{elapsed, nodes_of, progress, time_left};
use crate::commands::nodes::reason;
use crate::commands::time_limits;
use crate::output::{has_colour, joined, plain, readable, state_colour};
use berth_model::text::{plural, show_duration, show_mebibytes};
use berth_proto::v1::{self, node::gpu::State as GpuState};
use ratatui::Frame;
use ratatui::layout::Constraint::{self, Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::prelude::FromCrossterm;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Cell, HighlightSpacing, Paragraph, Row, Table, TableState, Wrap};
use std::time::Duration;

const STALE_AFTER: Duration = Duration::from_secs(3);
const BAR: usize = 8;
const DETAIL_LINES: u16 = 2;

pub fn draw(frame: &mut Frame, model: &mut Model) {
    let [top, body, bottom] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(frame.area());
    frame.render_widget(Line::from(plain(&headline(model))).bold(), top);
    frame.render_widget(Line::from(plain(&footer(model))).reversed(), bottom);
    if let Some(log) = &mut model.log {
        return draw_log(frame, body, log);
    }
    // Each table gets half, and what the other doesn't need.
    let gpu_lines = model.gpu_rows().count() + 2;
    let job_lines = model.overview.jobs.len().max(1) + 1;
    let room = usize::from(body.height.saturating_sub(DETAIL_LINES));
    let gpu_lines = gpu_lines.min(room.saturating_sub(job_lines).max(room / 2)) as u16;
    let [gpus, _, jobs, detail] =
        Layout::vertical([Length(gpu_lines.saturating_sub(1)), Length(1), Fill(1), Length(DETAIL_LINES)]).areas(body);

    let header = ["node", "gpu", "state", "use", "memory GiB", "power W", "holder"];
    let rows = model.gpu_rows().map(|row| gpu_cells(model, &row)).collect();
    draw_table(frame, gpus, header, rows, model.pane == Pane::Gpus, &mut model.gpu_table);
    let header = ["id", "name", "user", "state", "time", "progress, place or reason"];
    let rows = model.overview.jobs.iter().map(job_cells).collect();
    draw_table(frame, jobs, header, rows, model.pane == Pane::Jobs, &mut model.job_table);
    frame.render_widget(Paragraph::new(plain(&details(model))).wrap(Wrap { trim: true }), detail);
}

fn headline(model: &Model) -> String {
    let Some(age) = model.updated_at.map(|at| at.elapsed()) else { return "waiting for the controller".to_owned() };
    let v1::Overview { nodes, jobs, live_jobs } = &model.overview;
    if age > STALE_AFTER {
        return format!(
            "no word from the controller for {}; this is how it was",
            show_duration(Duration::from_secs(age.as_secs()))
        );
    } else if let Some(log) = &model.log {
        return format!("the log of job {} {}", log.target, model.job(log.target.job).map_or("", |job| &job.name));
    }
    let gpus = || nodes.iter().flat_map(|node| &node.gpus);
    let is_simulated = nodes.iter().flat_map(|node| &node.inventory).any(|inventory| inventory.simulated);
    format!(
        "{}, {}{}, {} free; {}{}",
        plural(nodes.len(), "node"),
        plural(gpus().count(), "GPU"),
        if is_simulated { " (simulated)" } else { "" },
        gpus().filter(|gpu| gpu.state() == GpuState::Free).count(),
        plural(*live_jobs, "job"),
        if *live_jobs > jobs.len() as u64 { format!(", {} shown", jobs.len()) } else { String::new() },
    )
}

fn footer(model: &Model) -> String {
    match (model.to_cancel, model.message()) {
        (Some(target), _) => format!(
            "y cancels job {target} ({}), and any other key keeps it",
            model.job(target.job).map_or("", |job| &job.name)
        ),
        (_, Some(message)) => message.to_owned(),
        _ if model.log.is_some() => "q back  ↑↓ scroll  End follow  c cancel".to_owned(),
        _ => "q quit  ↑↓ choose  Tab GPUs or jobs  l log  c cancel".to_owned(),
    }
}

/// The last column takes the rest of the width.
fn draw_table<const N: usize>(
    frame: &mut Frame,
    area: Rect,
    header: [&str; N],
    rows: Vec<[String; N]>,
    has_focus: bool,
    state: &mut TableState,
) {
    // After the window has grown, no row stays hidden above empty ones.
    *state.offset_mut() = state.offset().min((rows.len() + 1).saturating_sub(area.height.into()));
    let widest = usize::from(area.width / 6).max(10);
    let width = |column: usize| {
        let widths = rows.iter().map(|row| console::measure_text_width(&row[column]).min(widest));
        if column + 1 == N { Fill(1) } else { Length(widths.fold(header[column].len(), usize::max) as u16) }
    };
    let widths: [Constraint; N] = std::array::from_fn(width);
    let cell = |(text, name): (String, &str)| match state_colour(&text).filter(|_| name == "state" && has_colour()) {
        Some(colour) => Cell::new(text).fg(Color::from_crossterm(colour)),
        None => Cell::new(plain(&text)),
    };
    let table = Table::new(rows.into_iter().map(|row| Row::new(row.into_iter().zip(header).map(cell))), widths)
        .header(Row::new(header).underlined())
        .highlight_spacing(HighlightSpacing::Always)
        .highlight_symbol(if has_focus { ">" } else { " " })
        .row_highlight_style(if has_focus { Style::new().bold() } else { Style::new() });
    frame.render_stateful_widget(table, area, state);
}

fn holder(model: &Model, gpu: &v1::node::Gpu) -> String {
    match gpu.holder.and_then(|holder| model.job(holder.job)).filter(|_| gpu.shared_mib == 0) {
        Some(job) => format!("{}: {}, {}", gpu.reason, job.name, job.user),
        None => gpu.reason.clone(),
    }
}

fn gpu_cells(model: &Model, GpuRow { node, gpu }: &GpuRow) -> [String; 7] {
    let Some((info, gpu)) = gpu else {
        return [&node.name, "-", node.state(), "-", "-", "-", &reason(node)].map(str::to_owned);
    };
    let reading = gpu.reading.unwrap_or_default();
    let gib = |mib: Option<u64>| readable(mib.map(|mib| (mib as f64 / 102.4).round() / 10.0));
    let watts = |watts: Option<f64>| readable(watts.map(f64::round));
    [
        node.name.clone(),
        info.index.to_string(),
        if node.reachable { gpu.state().word() } else { node.state().to_owned() },
        reading.utilization_pct.map_or("   -".to_owned(), |percent| format!("{percent:>3}%")),
        format!("{:>4}/{}", gib(reading.memory_used_mib), gib(info.memory_total_mib)),
        format!("{:>3}/{}", watts(reading.power_w), watts(reading.power_limit_w)),
        holder(model, gpu),
    ]
}

fn job_cells(job: &v1::Job) -> [String; 6] {
    let counts = job.points.unwrap_or_default();
    let done = counts.ended() as usize;
    let total = counts.total().max(1) as usize;
    let last = match job.attempts.last() {
        _ if let Some(warning) = job.warnings.last() => warning.clone(),
        _ if job.is_sweep && (done > 0 || counts.running > 0) => {
            let rest = time_left(job).map(|left| format!(", about {left} left"));
            let rest = rest.or_else(|| (counts.running == 0).then(|| format!(", {}", job.reason)));
            format!("[{:-<BAR$}] {done}/{total}{}", "#".repeat(done * BAR / total), rest.unwrap_or_default())
        }
        Some(attempt) if job.reason.is_empty() && attempt.gpus_by_node().len() > 1 => nodes_of(attempt),
        Some(attempt) if job.reason.is_empty() => joined(
            [attempt.node.clone()].into_iter().chain(attempt.gpu_ids.first().map(|_| joined(&attempt.gpu_ids, ","))),
            &attempt.gpu_share_mib.map_or(", GPU ".to_owned(), |mib| format!(", {} of GPU ", show_mebibytes(mib))),
        ),
        _ => job.reason.replace('\n', "; "),
    };
    let last = time_limits::summary(job).map_or(last.clone(), |limits| {
        if counts.running > 0 { format!("{limits}; {last}") } else { format!("{last}; {limits}") }
    });
    [
        job.id.to_string(),
        job.name.clone(),
        job.user.clone(),
        job.state().word(),
        elapsed(job).unwrap_or("-".into()),
        last,
    ]
}

/// The chosen row in full.
fn details(model: &Model) -> String {
    let parts = match (model.pane, model.chosen_job(), model.chosen_gpu()) {
        (Pane::Jobs, Some(job), _) if job.is_sweep => vec![job.name.clone(), progress(job), job.reason.clone()],
        (Pane::Jobs, Some(job), _) => vec![job.name.clone(), job.reason.clone()],
        (Pane::Jobs, None, _) => vec!["no job waits or runs".to_owned()],
        (Pane::Gpus, _, Some(GpuRow { node, gpu: Some((info, gpu)) })) => {
            let heat = gpu.reading.and_then(|reading| reading.temperature_c).map(|degrees| format!("{degrees} °C"));
            vec![
                format!("{}, GPU {}", node.name, info.index),
                info.model.clone(),
                heat.unwrap_or_default(),
                holder(model, gpu),
            ]
        }
        (Pane::Gpus, _, Some(GpuRow { node, .. })) => vec![node.name.clone(), reason(node)],
        (Pane::Gpus, _, None) => vec!["no node has joined yet".to_owned()],
    };
    joined(parts.iter().filter(|part| !part.is_empty()), "; ").replace('\n', "; ")
}

/// Long lines are wrapped. Of a line that a progress bar redraws, the last state is shown.
fn draw_log(frame: &mut Frame, area: Rect, log: &mut Log) {
    let text = String::from_utf8_lossy(&log.tail);
    let mut rows = Vec::new();
    for line in text.lines() {
        let last_state = line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default();
        let line = plain(&console::strip_ansi_codes(last_state).replace('\t', "    "));
        let mut row = String::new();
        let mut used = 0;
        for character in line.chars() {
            let width = console::measure_text_width(character.encode_utf8(&mut [0; 4]));
            if used + width > area.width.into() {
                rows.push(std::mem::take(&mut row));
                used = 0;
            }
            row.push(character);
            used += width;
        }
        rows.push(row);
    }
    let hidden = rows.len().saturating_sub(area.height.into());
    log.scrolled = log.scrolled.min(hidden);
    let shown = rows.into_iter().skip(hidden - log.scrolled).take(area.height.into());
    frame.render_widget(Paragraph::new(Vec::from_iter(shown.map(Line::from))), area);
}
