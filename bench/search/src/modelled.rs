//! The 128 points of `examples/power-sweep.yaml`, on a model of a server whose latency and power depend on the point.

use crate::replay::{Layout, Measurement, Task, median};
use berth_search::Direction;

const START_SECONDS: f64 = 120.0;
const REQUESTS: f64 = 500.0;
const TOKENS_PER_REQUEST: f64 = 200.0;
const IDLE_WATTS: f64 = 60.0;
const WATTS: [f64; 4] = [175.0, 150.0, 125.0, 100.0];
const LAYOUTS: [(u32, &[f64]); 3] = [
    (4, &[0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0]),
    (2, &[0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0, 2.25, 2.5]),
    (1, &[0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0, 1.125, 1.25]),
];

/// Each seed gives another server.
struct Server {
    /// In requests a second, on one GPU at the highest limit.
    capacity: f64,
    /// These are the exponents with which capacity grows.
    by_gpus: f64,
    by_watts: f64,
    /// The bound, as a multiple of an idle server's latency on one GPU.
    patience: f64,
}

impl Server {
    fn new(random: &mut fastrand::Rng) -> Server {
        let mut between = |low: f64, high: f64| low + (high - low) * random.f64();
        Server {
            capacity: between(0.9, 1.4),
            by_gpus: between(0.75, 1.1),
            by_watts: between(0.3, 0.9),
            patience: between(2.5, 6.0),
        }
    }

    fn measure(&self, gpus: u32, watts: f64, rate: f64) -> Measurement {
        let speed = f64::from(gpus).powf(self.by_gpus) * (watts / WATTS[0]).powf(self.by_watts);
        let capacity = self.capacity * speed;
        let served = rate.min(capacity);
        let seconds = REQUESTS / served;
        // Latency is a queue's, and past the capacity it grows with the backlog.
        let latency = 1.0 / (1.0 - (rate / capacity).min(0.97)) / speed.sqrt() + (seconds - REQUESTS / rate);
        let power = f64::from(gpus) * (IDLE_WATTS + (watts - IDLE_WATTS) * (served / capacity).sqrt());
        Measurement {
            load: rate,
            strain: latency / self.patience,
            score: power / (served * TOKENS_PER_REQUEST),
            seconds,
        }
    }

    fn task(&self) -> Task {
        let mut layouts = Vec::new();
        for watts in WATTS {
            for (gpus, rates) in LAYOUTS {
                let measurements = rates.iter().map(|rate| self.measure(gpus, watts, *rate)).collect();
                layouts.push(Layout { server: gpus, gpus, measurements });
            }
        }
        Task { layouts, direction: Direction::Min, start_seconds: START_SECONDS }
    }
}

/// The script starts a server for each point.
fn script_gpu_seconds(task: &Task) -> f64 {
    let of = |layout: &Layout| {
        layout.measurements.iter().map(|it| START_SECONDS + it.seconds).sum::<f64>() * f64::from(layout.gpus)
    };
    task.layouts.iter().map(of).sum()
}

/// Draws from the normal distribution, by Box and Muller's method.
fn normal(random: &mut fastrand::Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

const SERVERS: u64 = 200;

#[derive(Default)]
struct Tally {
    exact: u64,
    within_5_percent: u64,
    /// How often one pass over the whole grid, with the same noise, names the true best.
    grid_exact: u64,
    shares: Vec<f64>,
}

fn tally(noise: f64, rounds: u32) -> Tally {
    let mut tally = Tally::default();
    for seed in 0..SERVERS {
        let mut random = fastrand::Rng::with_seed(seed);
        let task = Server::new(&mut random).task();
        let mut factor = || (noise * normal(&mut random)).exp();
        let answer = task.search(rounds, &mut factor);
        tally.exact += u64::from(task.shortfall(&answer) == 0.0);
        tally.within_5_percent += u64::from(task.shortfall(&answer) <= 0.05);
        tally.shares.push(answer.gpu_seconds / script_gpu_seconds(&task));
        let seen = task.measurements().map(|it| (it.strain * factor(), it.score * factor(), it.score));
        let named = seen.filter(|(strain, ..)| *strain <= 1.0).min_by(|a, b| a.1.total_cmp(&b.1));
        tally.grid_exact += u64::from(named.map(|(.., score)| score) == task.best());
    }
    tally
}

pub fn report() {
    println!(
        "| noise | `repeat` | the true best | within 5% of it | the script names the true best | GPU time over the script's: median, most |"
    );
    println!("| ---: | ---: | ---: | ---: | ---: | ---: |");
    for (noise, rounds) in [(0.0, 1), (0.05, 1), (0.05, 3), (0.05, 5)] {
        let Tally { exact, within_5_percent, grid_exact, shares } = tally(noise, rounds);
        let most = shares.iter().copied().fold(0.0, f64::max);
        let (percent, median) = (noise * 100.0, median(shares));
        println!(
            "| {percent}% | {rounds} | {exact} of {SERVERS} | {within_5_percent} | {grid_exact} | {median:.2}, {most:.2} |"
        );
    }
}

#[test]
fn without_noise_the_search_finds_the_grids_best_for_a_fifth_of_the_gpu_time() {
    let Tally { exact, shares, .. } = tally(0.0, 1);
    assert!(exact == SERVERS && shares.iter().all(|share| *share <= 0.2));
}
