//! Which ticks get a heartbeat. The controller of a large cluster asks for fewer. No I/O.

use berth_proto::v1::GpuReading;
use std::time::Duration;

pub const TICK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pace {
    ticks_to_skip: u32,
    /// The readings of the ticks since the last heartbeat.
    skipped: Vec<Vec<GpuReading>>,
}

impl Pace {
    pub fn set_interval(&mut self, seconds: u32) {
        self.ticks_to_skip = seconds.saturating_sub(1);
    }

    /// How much longer than a tick it is from one heartbeat to the next.
    pub fn pause(&self) -> Duration {
        TICK * self.ticks_to_skip
    }

    /// Gives the readings to send, if a heartbeat is due. They have the highest utilization since the last one, or a
    /// job that works in bursts could be stopped as idle.
    pub fn tick(&mut self, mut readings: Vec<GpuReading>) -> Option<Vec<GpuReading>> {
        if self.skipped.len() < self.ticks_to_skip as usize {
            self.skipped.push(readings);
            return None;
        }
        for earlier in self.skipped.drain(..).flatten() {
            if let Some(reading) = readings.iter_mut().find(|reading| reading.index == earlier.index) {
                reading.utilization_pct =
                    reading.utilization_pct.map(|now| now.max(earlier.utilization_pct.unwrap_or(0)));
            }
        }
        Some(readings)
    }
}

#[test]
fn a_slower_pace_skips_heartbeats_but_no_burst_of_work() {
    let mut pace = Pace::default();
    let tick = |pace: &mut Pace, percent| {
        pace.tick(vec![GpuReading { utilization_pct: Some(percent), ..Default::default() }])?[0].utilization_pct
    };
    assert_eq!([7, 0].map(|percent| tick(&mut pace, percent)), [Some(7), Some(0)]);
    pace.set_interval(3);
    assert_eq!(
        [0, 90, 0, 0, 0, 0].map(|percent| tick(&mut pace, percent)),
        [None, None, Some(90), None, None, Some(0)]
    );
    assert_eq!(pace.pause(), 2 * TICK);
}
