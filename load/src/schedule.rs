//! When each request is due, and when sending stops. No I/O.

use crate::dataset::Dataset;
use crate::error::Error;
use berth_spec::load::Settings;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Gamma};
use std::time::Duration;

const MAX_AT_ONCE: u32 = 100_000;

pub struct Schedule {
    /// These are seconds from the start. Without them, a request goes out as soon as there is room for it.
    times: Option<Box<dyn Iterator<Item = f64>>>,
    requests: Option<u32>,
    duration: Option<Duration>,
}

/// As vLLM does, it stretches the gaps to end at `count / rate`, so that each run has exactly its rate.
fn paced(count: u32, rate: f64, burstiness: Option<f64>, seed: u64) -> Box<dyn Iterator<Item = f64>> {
    let gamma = burstiness.and_then(|shape| Gamma::new(shape, 1.0).ok());
    let gaps = move || {
        let mut random = StdRng::seed_from_u64(seed);
        (0..count).map(move |_| gamma.map_or(1.0, |gamma| gamma.sample(&mut random).max(f64::MIN_POSITIVE)))
    };
    // They are drawn twice, so that none need be kept.
    let total: f64 = gaps().sum();
    Box::new(gaps().scan(0.0, move |sum, gap| {
        *sum += gap;
        Some(*sum / total * f64::from(count) / rate)
    }))
}

impl Schedule {
    pub fn new(settings: &Settings, dataset: Option<&Dataset>, mut random: StdRng) -> Result<Schedule, Error> {
        let trace = dataset.map_or(&[][..], |dataset| &dataset.arrivals);
        let (requests, duration) = settings.extent();
        match (settings.rate.zip(requests), trace.is_empty()) {
            (Some(_), false) => Err(Error::Input("a trace has its own times: remove `rate`".to_owned())),
            (None, false) => {
                let in_time = |time: &f64| settings.duration.is_none_or(|limit| *time <= limit.as_secs_f64());
                let most = settings.requests.map_or(usize::MAX, |most| most as usize);
                let times = Vec::from_iter(trace.iter().map(|arrival| arrival.time).take_while(in_time).take(most));
                Ok(Schedule {
                    requests: Some(times.len() as u32),
                    times: Some(Box::new(times.into_iter())),
                    duration: None,
                })
            }
            (Some((rate, count)), true) => Ok(Schedule {
                times: Some(paced(count, rate, settings.burstiness, random.random())),
                requests,
                duration,
            }),
            (None, true) if settings.concurrency.is_none() && requests.is_none_or(|count| count > MAX_AT_ONCE) => {
                Err(Error::Input("all requests would go out at once: add `rate` or `concurrency`".to_owned()))
            }
            (None, true) => Ok(Schedule { times: None, requests, duration }),
        }
    }

    pub fn requests(&self) -> Option<u32> {
        self.requests
    }

    pub fn has_times(&self) -> bool {
        self.times.is_some()
    }

    pub fn next_time(&mut self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.times.as_mut()?.next()?).ok()
    }

    /// Gives how far the sending has come. At 1, it is over.
    pub fn progress(&self, sent: u32, elapsed: Duration) -> f64 {
        let by_count = self.requests.map(|requests| f64::from(sent) / f64::from(requests));
        by_count.into_iter().chain(self.duration.map(|duration| elapsed.div_duration_f64(duration))).fold(0.0, f64::max)
    }
}

#[test]
fn gaps_have_the_rate_exactly_and_the_spread_of_their_burstiness() {
    for (burstiness, spread) in [(None, 0.0), (Some(1.0), 1.0), (Some(0.25), 2.0)] {
        let times = Vec::from_iter(paced(100_000, 50.0, burstiness, 1));
        let squares: f64 = times.windows(2).map(|pair| ((pair[1] - pair[0]) * 50.0 - 1.0).powi(2)).sum();
        assert!((times[99_999] - 2000.0).abs() < 1e-6 && ((squares / 1e5).sqrt() - spread).abs() < 0.05);
    }
}
