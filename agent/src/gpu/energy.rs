//! One GPU's mean power over a run, from samples of its energy counter and its power. No I/O.
//!
//! The counter moves in steps about 100 ms apart, so its raw difference over a short run is off by percents. It is
//! exact from one step to another, though, and that is how it is used. Power is integrated wherever the counter is
//! absent, stuck, reset or coarse, but not otherwise, since newer GPUs give only its mean over the last second.

use super::device::Power;
use std::time::Instant;

/// Half the counter's usual period: a step that is seen is on average no older.
const MAX_STEP_AGE_S: f64 = 0.05;
/// After a pause this long the counter may have been stuck, so it must agree with power to be believed.
const LONG_PAUSE_S: f64 = 1.0;
const AGREEMENT: f64 = 0.25;

#[derive(Default)]
pub struct Energy {
    sampled_at_s: f64,
    watts: Option<f64>,
    counter: Option<f64>,
    /// Whether the open stretch began at a step of the counter, and so can be measured by it.
    began_at_step: bool,
    /// The stretch since the last step.
    open: Stretch,
    /// All before it that could be measured.
    measured: Stretch,
    /// The stretch before the first step, as integrated, and that step's joules, until the next step refines it.
    head: Option<(Stretch, f64)>,
    /// The last stretch, if the counter measured it and didn't pause.
    last: Option<Stretch>,
    watts_before_run: Option<f64>,
}

#[derive(Clone, Copy, Default)]
struct Stretch {
    seconds: f64,
    joules: f64,
}

impl Energy {
    /// `at_s` counts from the start of the run, and never goes back.
    pub fn add(&mut self, at_s: f64, sample: Power) {
        let interval = at_s - self.sampled_at_s;
        if at_s == 0.0 {
            self.watts_before_run = sample.watts;
        }
        let watts = match (self.watts, sample.watts) {
            (Some(before), Some(after)) => Some((before + after) / 2.0),
            (before, after) => before.or(after),
        };
        let stretch = |seconds: f64| Stretch { seconds, joules: watts.unwrap_or(0.0) * seconds };
        let step = self.counter.zip(sample.joules).map(|(before, after)| after - before).filter(|step| *step != 0.0);
        let after_step = step.map_or(0.0, |_| (interval / 2.0).min(MAX_STEP_AGE_S));
        self.open = self.open.plus(stretch(interval - after_step));
        if let Some(step) = step {
            let Stretch { seconds, joules } = std::mem::replace(&mut self.open, stretch(after_step));
            let agrees = watts.is_none() || seconds < LONG_PAUSE_S || (step - joules).abs() <= AGREEMENT * joules;
            let counted = (self.began_at_step && step > 0.0 && agrees).then_some(Stretch { seconds, joules: step });
            let is_first = self.measured.seconds == 0.0 && !self.began_at_step;
            self.measured =
                self.measured.plus(counted.or(watts.map(|_| Stretch { seconds, joules })).unwrap_or_default());
            // One stretch's length is known only to a sample or so, but the counter's period is steady.
            let period = self.last.map_or(seconds, |last| (3.0 * last.seconds + seconds) / 4.0);
            self.last = counted.filter(|_| seconds < LONG_PAUSE_S).map(|_| Stretch { seconds: period, joules: step });
            self.refine_head();
            self.head = (is_first && step > 0.0).then_some((Stretch { seconds, joules }, step));
            self.began_at_step = step > 0.0;
        }
        (self.sampled_at_s, self.watts, self.counter) =
            (at_s, sample.watts.or(self.watts), sample.joules.or(self.counter));
    }

    /// The first step covers a whole period, of which the part before the run was spent at the power of that time.
    fn refine_head(&mut self) {
        if let (Some((head, step)), Some(period), Some(before)) = (self.head, self.last, self.watts_before_run)
            && head.seconds < 1.5 * period.seconds
        {
            self.measured.joules += (step - before * (period.seconds - head.seconds).max(0.0)).max(0.0) - head.joules;
        }
    }

    /// Over a run that ended at `end_s`. `None` if the GPU measures neither, or the run was too short to tell.
    pub fn mean_watts(&self, end_s: f64) -> Option<f64> {
        let rest = (end_s - self.sampled_at_s).max(0.0);
        let tail = self.watts.map(|watts| self.open.plus(Stretch { seconds: rest, joules: watts * rest }));
        let open_s = self.open.seconds + rest;
        let at_last_rate = |last: Stretch| Stretch { seconds: open_s, joules: last.joules / last.seconds * open_s };
        let tail = self.last.filter(|last| open_s < 2.0 * last.seconds).map(at_last_rate).or(tail);
        let total = self.measured.plus(tail.unwrap_or_default());
        if total.seconds > 0.0 { Some(total.joules / total.seconds) } else { self.watts }
    }
}

impl Stretch {
    fn plus(self, other: Stretch) -> Stretch {
        Stretch { seconds: self.seconds + other.seconds, joules: self.joules + other.joules }
    }
}

/// A GPU's energy since it was first read, for dashboards. It never goes back, even if the counter does.
#[derive(Default)]
pub struct Odometer {
    pub joules: Option<f64>,
    last: Option<(Instant, Power)>,
}

impl Odometer {
    pub fn add(&mut self, at: Instant, sample: Power) {
        let (then, before) = self.last.replace((at, sample)).unwrap_or((at, sample));
        let counted = sample.joules.zip(before.joules).map(|(now, before)| now - before).filter(|step| *step >= 0.0);
        let step = counted.or(sample.watts.map(|watts| watts * (at - then).as_secs_f64()));
        self.joules = step.map(|step| self.joules.unwrap_or(0.0) + step).or(self.joules);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples a 3 s run every 25 ms.
    fn mean_watts(watts: impl Fn(f64) -> Option<f64>, joules: impl Fn(f64) -> Option<f64>) -> Option<f64> {
        let mut energy = Energy::default();
        (0..120)
            .map(|sample| f64::from(sample) * 0.025)
            .for_each(|at| energy.add(at, Power { watts: watts(at), joules: joules(at) }));
        energy.mean_watts(3.0)
    }

    fn assert_near(measured: Option<f64>, truth: f64) {
        assert!((measured.unwrap() / truth - 1.0).abs() < 0.01, "{measured:?} isn't within 1% of {truth}");
    }

    fn counter(watts: f64, period: f64, phase: f64) -> impl Fn(f64) -> Option<f64> {
        move |at| Some(5000.0 + watts * ((at + phase) / period).floor() * period)
    }

    #[test]
    fn a_stepping_counter_is_read_from_step_to_step_whatever_its_phase() {
        for phase in (0..20).map(|step| f64::from(step) * 0.0051) {
            assert_near(mean_watts(|_| Some(200.0), counter(200.0, 0.1, phase)), 200.0);
            assert_near(mean_watts(|_| None, counter(200.0, 0.1, phase)), 200.0);
            assert_near(mean_watts(|_| Some(200.0), counter(200.0, 2.0, phase * 20.0)), 200.0);
        }
    }

    #[test]
    fn the_odometer_goes_on_through_a_reset_of_the_counter() {
        let (mut odometer, began) = (Odometer::default(), Instant::now());
        odometer.add(began, Power::default());
        assert_eq!(odometer.joules, None);
        for (second, joules) in [(0, Some(900.0)), (1, Some(1000.0)), (2, Some(5.0)), (3, Some(105.0)), (4, None)] {
            odometer.add(began + std::time::Duration::from_secs(second), Power { watts: Some(70.0), joules });
        }
        assert_eq!(odometer.joules, Some(100.0 + 70.0 + 100.0 + 70.0));
    }

    #[test]
    fn the_counter_is_believed_over_a_power_reading_that_is_off() {
        assert_near(mean_watts(|_| Some(180.0), counter(200.0, 0.1, 0.04)), 200.0);
    }

    #[test]
    fn a_power_reading_that_lags_behind_the_start_of_the_run_does_no_harm() {
        for phase in (0..20).map(|step| f64::from(step) * 0.005) {
            let stepped = |at: f64| ((at + phase) / 0.1).floor() * 0.1 - phase;
            let joules = |at| Some(5000.0 + 50.0 * stepped(at) + 350.0 * stepped(at).max(0.0));
            assert_near(mean_watts(|at| Some(50.0 + 350.0 * at.min(1.0)), joules), 400.0);
        }
    }

    #[test]
    fn power_stands_in_for_a_counter_that_is_absent_stuck_or_reset() {
        let steady = counter(200.0, 0.1, 0.04);
        assert_near(mean_watts(|at| Some(100.0 * at), |_| None), 150.0);
        assert_near(mean_watts(|_| Some(200.0), |_| Some(7.0)), 200.0);
        assert_near(mean_watts(|_| Some(200.0), |at| steady(if at < 2.5 { at.min(0.5) } else { at - 2.0 })), 200.0);
        assert_near(mean_watts(|_| Some(200.0), |at| Some(steady(at)? - if at < 1.5 { 0.0 } else { 5290.0 })), 200.0);
        assert_eq!(mean_watts(|_| None, |_| Some(7.0)), None);
    }
}
