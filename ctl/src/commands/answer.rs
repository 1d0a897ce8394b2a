//! Puts a search's answer in words: what it found, what that cost, and what is still open.

use crate::commands::results;
use crate::output::{joined, readable};
use berth_client::Client;
use berth_model::text::{plural, short_list, show_duration};
use berth_proto::v1::{self, Target};
use berth_results::{Results, Row};
use berth_spec::{Direction, Expr, Plan, Search};
use indexmap::IndexSet;
use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

const MAX_ANSWERS: usize = 50;

pub struct Line {
    pub label: &'static str,
    pub text: String,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.label, self.text)
    }
}

struct Subject<'a> {
    results: &'a Results,
    plan: &'a Plan,
    search: &'a Search,
    job: u64,
}

impl Subject<'_> {
    fn id(&self, point: u32) -> Target {
        Target { job: self.job, point: self.plan.spec.is_sweep.then_some(point) }
    }

    fn describe(&self, point: u32, row: Option<&&Row>) -> String {
        let names = IndexSet::<&str>::from_iter(self.search.expressions().rev().flat_map(Expr::names));
        let metric =
            |name: &str| Some(format!("{name}={}", readable(row?.metric(self.results.metrics.get_index_of(name)?))));
        let metrics = joined(names.into_iter().filter_map(metric), " ");
        let gives = if metrics.is_empty() { metrics } else { format!(" gives {metrics}") };
        format!("{}{gives} ({})", self.plan.params(point), self.id(point))
    }

    fn question(&self) -> String {
        let Search { axis, within, best, .. } = self.search;
        let goal = match best {
            Some(best) if best.direction == Direction::Max => format!("the most {}", best.expr.text),
            Some(best) => format!("the least {}", best.expr.text),
            None => format!("each series' highest {axis}"),
        };
        goal + &within.as_ref().map_or(" that succeeds".to_owned(), |within| format!(" within {}", within.text))
    }
}

/// Gives nothing unless the job is a search that has ended. `results` has the job, with its definition, and its rows.
pub fn statement(results: &Results, job: &v1::Job) -> Vec<Line> {
    let Some((answer, plan)) = job.answer.as_ref().and_then(|it| Some((it, Plan::from_json(&job.job_json).ok()?)))
    else {
        return Vec::new();
    };
    let Some((search, grid)) = plan.spec.search.as_deref().zip(plan.search()) else { return Vec::new() };
    let subject = Subject { results, plan: &plan, search, job: job.id };
    let rows = HashMap::<u32, &Row>::from_iter(
        results.rows.iter().filter(|row| row.id.job == job.id).map(|row| (row.id.point.unwrap_or(1), row)),
    );
    let mut lines = Vec::new();
    let mut say = |label, text: String| lines.push(Line { label, text });
    say("search", subject.question());
    for point in answer.points.iter().take(MAX_ANSWERS) {
        say("answer", subject.describe(*point, rows.get(point)));
    }
    match answer.points.len() {
        0 if search.best.is_some() && rows.values().any(|row| is_within(results, row)) => {
            say("answer", "none, since no point within has a value to compare".to_owned())
        }
        0 => {
            let assumption = format!("more `{}` is taken to make that harder", search.axis);
            say("answer", format!("none, since no point that ran is within, and {assumption}"))
        }
        count if count > MAX_ANSWERS => {
            say("answer", format!("and {} more, which `ctl show {} --json` lists", count - MAX_ANSWERS, job.id))
        }
        count if search.best.is_none() && count < grid.series().len() => {
            let answered = IndexSet::<usize>::from_iter(answer.points.iter().map(|point| grid.series_of(*point)));
            let others = grid.series().iter().enumerate().filter(|(series, _)| !answered.contains(series));
            let starts = short_list(others.map(|(_, series)| plan.params(series.steps[0].point)));
            say("answer", format!("none for the series from: {starts}"))
        }
        _ => {}
    }
    let time = show_duration(Duration::from_secs_f64(answer.gpu_seconds));
    let failed = rows.values().filter(|row| row.has_failed()).count();
    let failures = if failed > 0 { format!("; {failed} failed, which counts as outside") } else { String::new() };
    say("cost", format!("{} of {}, and {time} of GPU time{failures}", answer.runs, plural(plan.total(), "point")));
    if !answer.open.is_empty() {
        let cause = if answer.is_over_budget { "the budget has run out" } else { "some points couldn't run" };
        let next = short_list(answer.open.iter().map(|point| plan.params(*point)));
        say("open", format!("{cause}, and {} series could still change the answer, at: {next}", answer.open.len()));
        if answer.is_over_budget {
            say("next", format!("to go on, submit it again with `--reuse {}`", job.id));
        }
    }
    lines
}

pub fn is_within(results: &Results, row: &Row) -> bool {
    results.metrics.get_index_of(berth_spec::WITHIN).and_then(|column| row.metric(column)) == Some(1.0)
}

/// For another user's job, that is only the ids.
pub async fn fetch(client: &Client, job: &v1::Job) -> Vec<Line> {
    let Some(answer) = &job.answer else { return Vec::new() };
    match results::fetch(client, &[Target { job: job.id, point: None }], false).await {
        Ok(results) => statement(&results, &results.jobs[0]),
        Err(_) => vec![Line { label: "answer", text: short_list(ids(job, answer)) }],
    }
}

pub fn ids(job: &v1::Job, answer: &v1::Answer) -> Vec<String> {
    answer
        .points
        .iter()
        .map(|point| Target { job: job.id, point: job.is_sweep.then_some(*point) }.to_string())
        .collect()
}
