//! Whether requests took longer and longer, which shows that the server was sent more than it can serve.

use std::time::Duration;

const FEWEST_IN_A_QUARTER: u32 = 3;
/// Latency must grow by this share of the time that passes, which is the share by which the rate is too high.
const LEAST_SLOPE: f64 = 0.03;
const LEAST_FACTOR: f64 = 1.25;

#[derive(Clone, Copy, Default)]
struct Quarter {
    requests: u32,
    due_seconds: f64,
    latency_seconds: f64,
}

#[derive(Default)]
pub struct Trend([Quarter; 4]);

impl Trend {
    /// `share` says where the request stands among all, from 0 to below 1.
    pub fn add(&mut self, share: f64, due: Duration, latency: Duration) {
        let quarter = &mut self.0[(share * 4.0) as usize];
        quarter.requests += 1;
        quarter.due_seconds += due.as_secs_f64();
        quarter.latency_seconds += latency.as_secs_f64();
    }

    /// The first quarter is left out, since any queue grows from nothing.
    pub fn is_growing(&self) -> bool {
        let [_, second, third, fourth] = self.0.map(|it| it.latency_seconds / f64::from(it.requests));
        let [_, second_due, _, fourth_due] = self.0.map(|it| it.due_seconds / f64::from(it.requests));
        self.0.iter().all(|quarter| quarter.requests >= FEWEST_IN_A_QUARTER)
            && (second < third && third < fourth)
            && fourth > LEAST_FACTOR * second
            && fourth - second > LEAST_SLOPE * (fourth_due - second_due)
    }
}
