//! Sums up the requests as they end, in memory that doesn't grow with their number.

mod latencies;
mod trend;

use crate::events::Reply;
use crate::schedule::Schedule;
use crate::workers::{Finished, Order};
use berth_spec::load::{METRICS, Settings, Slo, Summary, Window};
use latencies::{Latencies, PERCENTILES, milliseconds};
use serde::Serialize;
use std::io::{self, Write};
use std::time::{Duration, Instant};
use trend::Trend;

/// With more than this share of its requests failed, a load has.
const MOST_FAILED: f64 = 0.01;
/// A load that has failed already is given up after this many failures in a row.
const HOPELESS: u64 = 100;
/// With these many requests and none above it, a percentile holds with 95% confidence.
const NEEDED: [(&str, u64); 3] = [("p90, p95 and p99 rest", 29), ("p95 and p99 rest", 59), ("p99 rests", 299)];
const TOLERATED_LAG_MS: f64 = 10.0;
/// A lag or a difference in length that is below this share isn't worth a warning.
const NEGLIGIBLE: f64 = 0.05;
/// Made-up prompts may begin alike by chance.
const CACHED_BY_CHANCE: u32 = 16;

/// One line of `requests.jsonl`. Its times count from the start of the load.
#[derive(Default, Serialize)]
struct Line {
    request: u32,
    due_s: f64,
    sent_s: f64,
    ttft_ms: Option<f64>,
    tpot_ms: Option<f64>,
    e2e_ms: Option<f64>,
    input_tokens: Option<u32>,
    output_tokens: Option<u32>,
    error: Option<String>,
}

/// A sum that has no value once any of its parts is unknown.
#[derive(Default)]
struct Sum {
    total: f64,
    is_in_doubt: bool,
}

impl Sum {
    fn add(&mut self, part: Option<f64>) {
        self.total += part.unwrap_or(0.0);
        self.is_in_doubt |= part.is_none();
    }

    fn get(&self) -> Option<f64> {
        (!self.is_in_doubt).then_some(self.total)
    }
}

/// Token counts as they were asked for, and as the server has given them.
#[derive(Default)]
struct Lengths {
    asked: f64,
    got: f64,
}

impl Lengths {
    fn add(&mut self, asked: Option<u32>, got: Option<u32>) {
        if let Some((asked, got)) = asked.zip(got) {
            self.asked += f64::from(asked);
            self.got += f64::from(got);
        }
    }

    /// Gives the percentage that was got, if that is far from all.
    fn mismatch(&self) -> Option<f64> {
        ((self.got - self.asked).abs() > NEGLIGIBLE * self.asked).then(|| (100.0 * self.got / self.asked).round())
    }
}

#[derive(Default)]
struct Counts {
    completed: u64,
    failed: u64,
    failed_in_a_row: u64,
    first_failure: Option<String>,
    good: Sum,
    input_tokens: Sum,
    output_tokens: Sum,
    /// These are the output tokens that arrived within the window.
    window_tokens: Sum,
    /// These were in the server's cache, and shouldn't have been.
    cached_tokens: f64,
    inputs: Lengths,
    outputs: Lengths,
    ttft: Latencies,
    tpot: Latencies,
    itl: Latencies,
    e2e: Latencies,
    lag: Latencies,
    waits: Trend,
    totals: Trend,
}

pub struct Tally<'a> {
    slo: Option<Slo>,
    planned: Option<u32>,
    may_end_early: bool,
    log: &'a mut dyn Write,
    began: Instant,
    last_end: Instant,
    window_begin: Instant,
    window_end: Option<Instant>,
    is_steady: bool,
    counts: Counts,
}

fn rounded(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

fn meets(slo: Slo, line: &Line) -> Option<f64> {
    let keeps = |bound: Option<f64>, value: Option<f64>| bound.is_none_or(|bound| value.unwrap_or(0.0) <= bound);
    let is_good =
        keeps(slo.ttft_ms, line.ttft_ms) && keeps(slo.tpot_ms, line.tpot_ms) && keeps(slo.e2e_ms, line.e2e_ms);
    (slo.tpot_ms.is_none() || line.output_tokens.is_some()).then_some(u8::from(is_good).into())
}

impl<'a> Tally<'a> {
    pub fn new(settings: &Settings, schedule: &Schedule, may_end_early: bool, log: &'a mut dyn Write) -> Tally<'a> {
        let (counts, now) = (Counts::default(), Instant::now());
        Tally {
            slo: settings.slo,
            planned: schedule.requests(),
            may_end_early,
            log,
            began: now,
            last_end: now,
            window_begin: now,
            window_end: None,
            is_steady: false,
            counts,
        }
    }

    pub fn start(&mut self) -> Instant {
        self.began = Instant::now();
        self.began
    }

    pub fn begin_window(&mut self, at: Instant, is_steady: bool) {
        (self.window_begin, self.is_steady) = (at, is_steady);
        self.counts.window_tokens = Sum::default();
    }

    pub fn end_window(&mut self, at: Instant) {
        self.window_end = Some(at);
    }

    fn add_reply(&mut self, order: &Order, start: Instant, reply: &Reply, line: &mut Line) {
        let Reply { chunks, usage, finish_reason } = reply;
        let (Some(&first), Some(&last)) = (chunks.first(), chunks.last()) else { return };
        let counts = &mut self.counts;
        let is_whole = finish_reason.as_deref() == Some("length");
        line.output_tokens = usage.completion_tokens.or(is_whole.then_some(order.prompt.output_tokens));
        line.input_tokens = usage.prompt_tokens.or(order.prompt.input_tokens);
        let (ttft, e2e) = (first - start, last - start);
        let tpot = line.output_tokens.and_then(|tokens| (last - first).checked_div(tokens.saturating_sub(1)));
        [line.ttft_ms, line.e2e_ms, line.tpot_ms] =
            [Some(ttft), Some(e2e), tpot].map(|it| it.map(milliseconds).map(rounded));

        counts.completed += 1;
        counts.failed_in_a_row = 0;
        counts.ttft.add(ttft);
        counts.e2e.add(e2e);
        if let Some(tpot) = tpot {
            counts.tpot.add(tpot);
        }
        for pair in chunks.windows(2) {
            counts.itl.add(pair[1] - pair[0]);
        }
        counts.good.add(self.slo.and_then(|slo| meets(slo, line)));
        counts.input_tokens.add(line.input_tokens.map(f64::from));
        counts.output_tokens.add(line.output_tokens.map(f64::from));
        counts.inputs.add(order.prompt.input_tokens, usage.prompt_tokens);
        counts.outputs.add(Some(order.prompt.output_tokens), line.output_tokens);
        let cached = usage.prompt_tokens_details.and_then(|details| details.cached_tokens);
        if let Some((cached, shared)) = cached.zip(order.prompt.shared_tokens) {
            counts.cached_tokens += f64::from(cached.saturating_sub(shared + CACHED_BY_CHANCE));
        }
        // A chunk may carry several tokens, so a reply's are spread evenly over its chunks.
        let is_inside = |at: &&Instant| **at >= self.window_begin && self.window_end.is_none_or(|end| **at < end);
        let share = chunks.iter().filter(is_inside).count() as f64 / chunks.len() as f64;
        counts.window_tokens.add(line.output_tokens.map(|tokens| f64::from(tokens) * share));
        if let Some((due, planned)) = order.due.zip(self.planned) {
            let share = f64::from(order.number) / f64::from(planned);
            counts.waits.add(share, due - self.began, ttft);
            counts.totals.add(share, due - self.began, e2e);
        }
    }

    pub fn add(&mut self, finished: Finished) -> io::Result<()> {
        let Finished { order, sent, ended, result, .. } = finished;
        let start = order.due.unwrap_or(sent);
        let seconds = |at: Instant| rounded((at - self.began).as_secs_f64());
        let mut line =
            Line { request: order.number + 1, due_s: seconds(start), sent_s: seconds(sent), ..Line::default() };
        self.last_end = self.last_end.max(ended);
        self.counts.lag.add(sent.saturating_duration_since(order.released));
        match result {
            Ok(reply) => self.add_reply(&order, start, &reply, &mut line),
            Err(failure) => {
                self.counts.failed += 1;
                self.counts.failed_in_a_row += 1;
                let words = line.error.insert(format!("the server {failure}"));
                self.counts.first_failure.get_or_insert_with(|| words.clone());
            }
        }
        serde_json::to_writer(&mut *self.log, &line)?;
        self.log.write_all(b"\n")
    }

    fn has_failed(&self, out_of: u64) -> bool {
        self.counts.failed as f64 > MOST_FAILED * out_of as f64
    }

    pub fn is_hopeless(&self) -> bool {
        let Counts { completed, failed, failed_in_a_row, .. } = self.counts;
        failed_in_a_row >= HOPELESS && self.has_failed(self.planned.map_or(completed + failed, u64::from))
    }

    fn warnings(&self) -> Vec<String> {
        let counts = &self.counts;
        let mut warnings = Vec::new();
        let lag = counts.lag.percentile_ms(99).unwrap_or(0.0);
        if lag > TOLERATED_LAG_MS.max(NEGLIGIBLE * counts.ttft.percentile_ms(50).unwrap_or(0.0)) {
            warnings.push(
                "the client lagged, by `client_lag_ms`, so latencies may be too high: give it more CPU".to_owned(),
            );
        }
        if counts.waits.is_growing() || counts.totals.is_growing() {
            warnings.push("the queue was still growing, so a longer run would show higher latencies".to_owned());
        }
        if let Some((which, needed)) = NEEDED.iter().find(|(_, needed)| counts.completed < *needed) {
            warnings.push(format!("{which} on too few requests: fewer than {needed}"));
        }
        if counts.output_tokens.is_in_doubt || counts.input_tokens.is_in_doubt {
            warnings.push("the server sends no `usage`, so what rests on counts of tokens is null".to_owned());
        }
        if let Some(percent) = counts.inputs.mismatch() {
            warnings.push(format!("by the server's count, prompts had {percent}% of the tokens that were asked for"));
        }
        if let Some(percent) = counts.outputs.mismatch() {
            let cause = if self.may_end_early { ", since the server doesn't take `ignore_eos`" } else { "" };
            warnings.push(format!("replies had {percent}% of the tokens that were asked for{cause}"));
        }
        if counts.cached_tokens > NEGLIGIBLE * counts.input_tokens.total {
            warnings.push("the server had prompts in its cache already: remove `seed`, or empty the cache".to_owned());
        }
        warnings
    }

    /// They are in the order of [`METRICS`].
    fn values(&self) -> Vec<Option<f64>> {
        let counts = &self.counts;
        let mut values = vec![Some(counts.completed as f64), Some(counts.failed as f64)];
        if counts.completed == 0 {
            return values;
        }
        let seconds = (self.last_end - self.began).max(Duration::from_nanos(1)).as_secs_f64();
        let all_tokens =
            counts.input_tokens.get().zip(counts.output_tokens.get()).map(|(input, output)| input + output);
        let totals = [Some(counts.completed as f64), counts.output_tokens.get(), all_tokens, counts.good.get()];
        values.extend(totals.map(|total| total.map(|total| total / seconds)));
        let tpot = counts.output_tokens.get().and(Some(&counts.tpot));
        for latencies in [Some(&counts.ttft), tpot, Some(&counts.itl), Some(&counts.e2e)] {
            values.push(latencies.and_then(Latencies::mean_ms));
            values.extend(PERCENTILES.map(|percent| latencies?.percentile_ms(percent)));
        }
        values.push(counts.lag.percentile_ms(99));
        values
    }

    pub fn finish(self) -> io::Result<Summary> {
        self.log.flush()?;
        let Counts { completed, failed, .. } = self.counts;
        let values = self.values().into_iter().map(|value| value.map(rounded)).chain(std::iter::repeat(None));
        let mut summary =
            Summary { metrics: METRICS.map(str::to_owned).into_iter().zip(values).collect(), ..Summary::default() };
        let failures = self
            .counts
            .first_failure
            .as_ref()
            .map(|first| format!("{failed} of {} requests failed, the first since {first}", completed + failed));
        if completed > 0 {
            summary.warnings = self.warnings();
            let seconds = self.window_end.map(|end| (end - self.window_begin).as_secs_f64());
            let output_tokens_per_s =
                self.counts.window_tokens.get().zip(seconds).map(|(tokens, seconds)| tokens / seconds);
            summary.window = Some(Window { output_tokens_per_s, is_steady: self.is_steady });
        }
        if self.has_failed(completed + failed) {
            summary.failure = failures;
        } else {
            summary.warnings.extend(failures);
        }
        Ok(summary)
    }
}
