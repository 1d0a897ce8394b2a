//! One GPU's energy over a window, from its counter at the two ends and its power in between. No I/O.
//!
//! The counter is the better sensor, but moves in steps about 100 ms apart, and loses energy when anyone reads it.
//! Power is often a mean over the last second, so it lags. Each is used to narrow down and to check the other.

use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// Half the counter's usual period: a value that is read is on average this old.
const MEAN_STEP_AGE_S: f64 = 0.05;
/// Over a shorter window, the steps of the counter and the lag of power would each be off by over a tenth.
const SHORTEST_S: f64 = 1.0;
/// Samples further apart than this say nothing of the time between them.
const LONGEST_GAP: Duration = Duration::from_secs(3);
const AGREEMENT: f64 = 0.10;
/// Power that stays within this share of itself counts as steady.
const STEADY: f64 = 0.05;

/// Integrates samples of power.
#[derive(Clone, Copy, Default)]
pub struct PowerLog {
    last: Option<(Duration, f64)>,
    joules: f64,
    /// The least and the most power.
    range: Option<(f64, f64)>,
    has_gap: bool,
}

impl PowerLog {
    /// A driver that is asked too soon after another reader may answer 0, which no running GPU draws.
    pub fn add(&mut self, at: Duration, watts: Option<f64>) {
        let Some(watts) = watts.filter(|watts| *watts > 0.0) else { return };
        if let Some((then, before)) = self.last {
            let Some(interval) = at.checked_sub(then) else { return };
            self.joules += (before + watts) / 2.0 * interval.as_secs_f64();
            self.has_gap |= interval > LONGEST_GAP;
        }
        let (least, most) = self.range.unwrap_or((watts, watts));
        self.range = Some((least.min(watts), most.max(watts)));
        self.last = Some((at, watts));
    }

    /// A log that begins at `at`, with the power that this one has last seen.
    pub fn restarted_at(&self, at: Duration) -> PowerLog {
        let mut log = PowerLog::default();
        log.add(at, self.watts(at));
        log.has_gap = log.last.is_none();
        log
    }

    /// For a window that began before this agent did.
    pub fn with_gap(self) -> PowerLog {
        PowerLog { has_gap: true, ..self }
    }

    pub fn watts(&self, at: Duration) -> Option<f64> {
        self.last.filter(|(then, _)| at.saturating_sub(*then) <= LONGEST_GAP).map(|(_, watts)| watts)
    }

    pub fn joules(&self, until: Duration) -> Option<f64> {
        // It is negative if a sample has come in since the window's end.
        let since_last = until.as_secs_f64() - self.last?.0.as_secs_f64();
        if self.has_gap { None } else { Some(self.joules + self.watts(until)? * since_last) }
    }
}

/// The sensors at one end of a window.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Mark {
    /// On the clock that counts from boot.
    pub at: Duration,
    pub counter: Option<f64>,
    pub watts: Option<f64>,
}

impl Mark {
    /// For up to a second after this one, without reading the counter. `begin` is the window's.
    pub fn carried_to(self, at: Duration, begin: &Mark, log: &PowerLog) -> Mark {
        let so_far =
            self.counter.zip(begin.counter).map(|(now, first)| (now - first) / (self.at - begin.at).as_secs_f64());
        let rate = log.watts(at).or(so_far).filter(|watts| watts.is_finite());
        let counter = self.counter.zip(rate).map(|(joules, watts)| joules + watts * (at - self.at).as_secs_f64());
        Mark { at, counter, watts: log.watts(at) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Energy {
    Measured(f64),
    /// The sensors differ by more than their steps and their lag explain.
    Disputed {
        counted: f64,
        integrated: f64,
    },
    TooShort,
    Unknown,
}

impl Energy {
    /// `log` covers the window, and its power is a mean over `lag_s`.
    pub fn between(begin: &Mark, end: &Mark, log: &PowerLog, lag_s: f64) -> Energy {
        let seconds = end.at.saturating_sub(begin.at).as_secs_f64();
        let rise = end.watts.zip(begin.watts).map_or(0.0, |(last, first)| last - first);
        let swing = log.range.map_or(0.0, |(least, most)| most - least);
        let integrated = log.joules(end.at).map(|joules| joules + rise * lag_s / 2.0);
        let is_steady = integrated.is_some() && end.watts.is_some_and(|watts| swing <= STEADY * watts);
        // A counter that is stuck or was reset is as good as none.
        let step = end.counter.zip(begin.counter).map(|(last, first)| last - first).filter(|joules| *joules > 0.0);
        let counted = step.map(|joules| joules + rise * MEAN_STEP_AGE_S);
        match (counted, integrated) {
            (None, None) if end.counter.is_none() || seconds >= SHORTEST_S => Energy::Unknown,
            _ if seconds < SHORTEST_S && !is_steady => Energy::TooShort,
            (Some(counted), Some(integrated)) => {
                let leeway = MEAN_STEP_AGE_S * (begin.watts.unwrap_or(0.0) + end.watts.unwrap_or(0.0));
                let within_leeway = integrated.clamp(counted - leeway, counted + leeway);
                if (within_leeway - integrated).abs() > AGREEMENT * integrated + swing * lag_s / 4.0 {
                    return if seconds < SHORTEST_S {
                        Energy::TooShort
                    } else {
                        Energy::Disputed { counted, integrated }
                    };
                }
                // Steady power tells where within its steps the counter stood. Changing power only hints at it.
                Energy::Measured(if is_steady { within_leeway } else { (within_leeway + counted) / 2.0 })
            }
            (counted, integrated) => counted.or(integrated).map_or(Energy::Unknown, Energy::Measured),
        }
    }

    /// Reads by other programs, and a reset, can only lower the counter.
    pub fn joules(self) -> Option<f64> {
        match self {
            Energy::Measured(joules) => Some(joules),
            Energy::Disputed { counted, integrated } => Some(counted.max(integrated)),
            Energy::TooShort | Energy::Unknown => None,
        }
    }
}

/// A GPU's energy since it was first read, for dashboards. It never goes back, even if the counter does.
#[derive(Default)]
pub struct Odometer {
    pub joules: Option<f64>,
    last: Option<(Instant, Option<f64>)>,
}

impl Odometer {
    pub fn add(&mut self, at: Instant, watts: Option<f64>, counter: Option<f64>) {
        let (then, before) = self.last.replace((at, counter)).unwrap_or((at, counter));
        let counted = counter.zip(before).map(|(now, before)| now - before).filter(|step| *step >= 0.0);
        let step = counted.or(watts.map(|watts| watts * (at - then).as_secs_f64()));
        self.joules = step.map(|step| self.joules.unwrap_or(0.0) + step).or(self.joules);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A GPU that draws `before`, and then each of `during` for an equal part of the window.
    struct Card {
        before: f64,
        during: Vec<f64>,
        seconds: f64,
        /// Of its counter's steps.
        phase: f64,
        /// The share of the energy that the counter keeps, if there is one.
        counted: Option<f64>,
    }

    impl Card {
        fn new(before: f64, during: &[f64], seconds: f64) -> Card {
            Card { before, during: during.to_vec(), seconds, phase: 0.04, counted: Some(1.0) }
        }

        fn joules(&self, until: f64) -> f64 {
            let part = self.seconds / self.during.len() as f64;
            let drawn =
                self.during.iter().zip(0..).map(|(watts, n)| watts * (until - part * f64::from(n)).clamp(0.0, part));
            self.before * until.min(0.0) + drawn.sum::<f64>()
        }

        fn mark(&self, at: f64) -> Mark {
            let stepped = ((at + self.phase) / 0.1).floor() * 0.1 - self.phase;
            // The read at the window's start has cost 10 ms.
            let lost = if at > 0.0 { self.joules(0.01) } else { 0.0 };
            let counter = self.counted.map(|share| 5000.0 + share * (self.joules(stepped) - lost));
            Mark { at: Duration::from_secs_f64(at), counter, watts: Some(self.joules(at) - self.joules(at - 1.0)) }
        }

        fn energy(&self) -> Energy {
            let mut log = PowerLog::default();
            for at in (0..).map(|n| f64::from(n) * 0.125).take_while(|at| *at < self.seconds).chain([self.seconds]) {
                log.add(Duration::from_secs_f64(at), self.mark(at).watts);
            }
            Energy::between(&self.mark(0.0), &self.mark(self.seconds), &log, 1.0)
        }

        fn error(&self) -> f64 {
            (self.energy().joules().unwrap() / self.joules(self.seconds) - 1.0).abs()
        }
    }

    #[test]
    fn changing_power_is_within_5_percent_over_3_s_and_2_percent_over_20_s_at_any_phase_of_the_counter() {
        let mut random = fastrand::Rng::with_seed(1);
        for (seconds, bound) in [(3.0, 0.05), (20.0, 0.02)].repeat(2000) {
            let during: Vec<f64> = (0..random.usize(1..=3)).map(|_| random.u32(100..=400).into()).collect();
            let card = Card::new(random.u32(50..=400).into(), &during, seconds + random.f64() * 0.1);
            let card = Card { phase: random.f64() * 0.1, ..card };
            assert!(matches!(card.energy(), Energy::Measured(_)) && card.error() < bound, "{} {during:?}", card.before);
        }
    }

    #[test]
    fn power_stands_in_for_a_counter_that_is_absent_stuck_or_reset_and_its_lag_is_made_up_for() {
        for counted in [None, Some(0.0), Some(-1.0)] {
            assert!(Card { counted, ..Card::new(50.0, &[400.0], 3.0) }.error() < 0.01);
        }
    }

    #[test]
    fn a_counter_that_others_have_read_down_is_noticed_and_not_believed() {
        for (seconds, share) in [(3.0, 0.7), (20.0, 0.87)] {
            let card = Card { counted: Some(share), ..Card::new(50.0, &[400.0], seconds) };
            assert!(matches!(card.energy(), Energy::Disputed { .. }) && card.error() < 0.01);
        }
        let close = Card { counted: Some(0.96), ..Card::new(200.0, &[200.0], 100.0) }.energy();
        assert!(matches!(close, Energy::Measured(joules) if (joules / 19_200.0 - 1.0).abs() < 0.002));
    }

    #[test]
    fn under_a_second_only_steady_power_gives_a_number() {
        assert_eq!(Card::new(50.0, &[400.0], 0.5).energy(), Energy::TooShort);
        assert!([0.02, 0.5].into_iter().all(|seconds| Card::new(50.0, &[50.0], seconds).error() < 0.01));
    }

    #[test]
    fn a_gap_in_the_samples_is_not_bridged_and_a_zero_is_no_sample() {
        let mut log = PowerLog::default();
        for (second, watts) in [(0, 100.0), (1, 0.0), (2, 100.0)] {
            log.add(Duration::from_secs(second), Some(watts));
        }
        assert_eq!(log.joules(Duration::from_secs(3)), Some(300.0));
        assert_eq!(log.joules(Duration::from_millis(1500)), Some(150.0));
        log.add(Duration::from_secs(9), Some(100.0));
        assert_eq!(log.joules(Duration::from_secs(9)), None);
    }

    #[test]
    fn the_odometer_goes_on_through_a_reset_of_the_counter() {
        let mut odometer = Odometer::default();
        let began = Instant::now();
        odometer.add(began, None, None);
        assert_eq!(odometer.joules, None);
        for (second, joules) in [(0, Some(900.0)), (1, Some(1000.0)), (2, Some(5.0)), (3, Some(105.0)), (4, None)] {
            odometer.add(began + Duration::from_secs(second), Some(70.0), joules);
        }
        assert_eq!(odometer.joules, Some(100.0 + 70.0 + 100.0 + 70.0));
    }
}
