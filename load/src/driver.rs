//! Sends each request at its time, and chooses the window over which energy is measured.

use crate::endpoint::Endpoint;
use crate::error::Error;
use crate::prompts::Prompts;
use crate::schedule::Schedule;
use crate::tally::Tally;
use crate::workers::{Order, Workers};
use berth_spec::load::{Settings, Summary};
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone, Copy, PartialEq)]
pub enum Edge {
    Begins,
    Ends,
}

/// A steady window leaves out the ramp and the drain. It runs from one request's start to another's, since at a low rate
/// any other two moments would hold a request too many or too few.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// No reply has ended yet, and the window is the whole run.
    Ramp,
    /// The next request begins the steady window.
    Full,
    Steady,
    Drain,
    /// Over half was sent before the first reply ended, so the window stays the whole run.
    NeverSteady,
}

struct Window<'a> {
    phase: Phase,
    announce: &'a dyn Fn(Edge),
}

impl Window<'_> {
    fn mark(&mut self, edge: Edge, phase: Phase, tally: &mut Tally<'_>) {
        (self.announce)(edge);
        match edge {
            Edge::Begins => tally.begin_window(Instant::now(), phase == Phase::Steady),
            Edge::Ends => tally.end_window(Instant::now()),
        }
        self.phase = phase;
    }
}

pub fn drive(
    settings: &Settings,
    endpoint: Arc<Endpoint>,
    mut prompts: Prompts,
    mut schedule: Schedule,
    log: &mut dyn Write,
    announce: &dyn Fn(Edge),
) -> Result<Summary, Error> {
    let most_at_once = settings.concurrency.map_or(usize::MAX, |most| most as usize);
    let mut workers = Workers::new(endpoint, settings)?;
    let mut prompt = prompts.next();
    let mut tally = Tally::new(settings, &schedule, prompts.may_end_early(), log);
    let mut window = Window { phase: Phase::Ramp, announce };
    window.mark(Edge::Begins, Phase::Ramp, &mut tally);
    let began = tally.start();
    let mut due = schedule.next_time().map(|time| began + time);
    let mut sent = 0;
    // It is there from when a request ends with no room left, until the next one is sent.
    let mut freed = None;
    loop {
        let now = Instant::now();
        let progress = schedule.progress(sent, now - began);
        let has_room = workers.in_flight() < most_at_once;
        let may_send = has_room && (progress < 1.0 || sent == 0);
        let is_due = may_send && due.is_none_or(|due| due <= now);
        let is_last_due = is_due && schedule.has_times() && Some(sent + 1) == schedule.requests();
        match window.phase {
            Phase::Full if is_due && progress <= 0.5 && !is_last_due => {
                window.mark(Edge::Begins, Phase::Steady, &mut tally)
            }
            Phase::Full if is_due => window.phase = Phase::NeverSteady,
            Phase::Steady if is_last_due || (has_room && !may_send) => {
                window.mark(Edge::Ends, Phase::Drain, &mut tally)
            }
            _ => {}
        }
        if is_due {
            let released = due.max(freed.take()).unwrap_or(now);
            workers.send(Order { number: sent, prompt, due, released })?;
            sent += 1;
            prompt = prompts.next();
            due = schedule.next_time().map(|time| began + time);
        } else if !may_send && workers.in_flight() == 0 {
            break;
        }
        // While it sends without a pause, it only takes in what has ended already.
        let deadline = if is_due { Some(now) } else { due.filter(|_| may_send) };
        if let Some(finished) = workers.next(deadline) {
            if workers.in_flight() + 1 == most_at_once {
                freed = Some(finished.ended);
            }
            if window.phase == Phase::Ramp {
                window.phase = Phase::Full;
            }
            tally.add(finished)?;
            if tally.is_hopeless() {
                break;
            }
        }
    }
    if window.phase != Phase::Drain {
        window.mark(Edge::Ends, Phase::Drain, &mut tally);
    }
    Ok(tally.finish()?)
}
