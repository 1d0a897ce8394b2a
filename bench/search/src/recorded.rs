//! Tasks on LLM-Pilot's measurements: for one model, the best GPUs and number of users within two latency bounds.

use crate::replay::{Layout, Measurement, Task, median};
use berth_search::Direction;
use std::collections::{BTreeMap, HashMap};

const TABLE: &str = include_str!("../data/llm-pilot.csv");

type Row = HashMap<String, String>;

fn number(row: &Row, column: &str) -> f64 {
    row[column].parse().unwrap_or(f64::INFINITY)
}

struct Question {
    /// Each is a column with its bound.
    bounds: [(&'static str, f64); 2],
    score: fn(&Row) -> f64,
}

fn tokens_per_gpu(row: &Row) -> f64 {
    number(row, "output_tokens_per_s") / number(row, "gpus")
}

fn tasks(question: &Question, least_points: usize) -> Vec<Task> {
    let mut models = BTreeMap::<String, BTreeMap<(String, u32), Vec<Measurement>>>::new();
    for row in csv::Reader::from_reader(TABLE.as_bytes()).deserialize::<Row>() {
        let row = row.expect("the table is well formed");
        let strain = question.bounds.iter().map(|(column, bound)| number(&row, column) / bound).fold(0.0, f64::max);
        let measurement =
            Measurement { load: number(&row, "users"), strain, score: (question.score)(&row), seconds: 120.0 };
        let layouts = models.entry(row["model"].clone()).or_default();
        layouts.entry((row["gpu"].clone(), number(&row, "gpus") as u32)).or_default().push(measurement);
    }
    let mut tasks = Vec::new();
    for layouts in models.into_values() {
        let layout = |(((_, gpus), measurements), server)| Layout { server, gpus, measurements };
        let layouts = layouts.into_iter().zip(0..).map(layout).collect();
        tasks.push(Task { layouts, direction: Direction::Max, start_seconds: 120.0 });
    }
    tasks.retain(|task| task.measurements().count() >= least_points && task.best().is_some());
    tasks
}

/// The six models with over 50 points, each under a tight and a loose pair of bounds.
fn twelve_tasks() -> Vec<Task> {
    let question =
        |(ttft, itl)| Question { bounds: [("p95_ttft_ms", ttft), ("p50_itl_ms", itl)], score: tokens_per_gpu };
    [(500.0, 40.0), (2000.0, 60.0)].into_iter().flat_map(|bounds| tasks(&question(bounds), 51)).collect()
}

/// Other percentiles and bounds, on all models with several layouts.
fn other_tasks(score: fn(&Row) -> f64) -> Vec<Task> {
    let mut all = Vec::new();
    for (first, later) in [("p50_ttft_ms", "p50_itl_ms"), ("p99_ttft_ms", "p95_itl_ms")] {
        for ttft in [300.0, 1000.0, 5000.0, 20_000.0] {
            for itl in [30.0, 50.0, 100.0, 200.0] {
                all.extend(tasks(&Question { bounds: [(first, ttft), (later, itl)], score }, 24));
            }
        }
    }
    all
}

fn shuffled(tasks: &[Task], orders: u64) -> Vec<Task> {
    let mut all = Vec::new();
    for seed in 0..orders {
        let mut random = fastrand::Rng::with_seed(seed);
        for mut task in tasks.iter().cloned() {
            random.shuffle(&mut task.layouts);
            all.push(task);
        }
    }
    all
}

struct Tally {
    within_5_percent: usize,
    median_runs: f64,
}

fn tally(tasks: &[Task]) -> Tally {
    let answers = Vec::from_iter(tasks.iter().map(|task| (task, task.search(1, || 1.0))));
    Tally {
        within_5_percent: answers.iter().filter(|(task, answer)| task.shortfall(answer) <= 0.05).count(),
        median_runs: median(answers.iter().map(|(_, answer)| answer.runs.into()).collect()),
    }
}

pub fn report() {
    println!("| tasks | within 5% of the best | median runs | bisection | the grid |");
    println!("| --- | ---: | ---: | ---: | ---: |");
    for (name, tasks) in [
        ("the twelve", twelve_tasks()),
        ("the twelve, with their layouts in 20 random orders", shuffled(&twelve_tasks(), 20)),
        ("other bounds", shuffled(&other_tasks(tokens_per_gpu), 1)),
        (
            "other bounds, most tokens a second in all",
            shuffled(&other_tasks(|row| number(row, "output_tokens_per_s")), 1),
        ),
    ] {
        let Tally { within_5_percent, median_runs } = tally(&tasks);
        let bisection = median(tasks.iter().map(|task| task.bisection_runs().into()).collect());
        let grid = median(tasks.iter().map(|task| task.measurements().count() as f64).collect());
        println!("| {name} | {within_5_percent} of {} | {median_runs} | {bisection} | {grid} |", tasks.len());
    }
}

#[test]
fn the_search_ends_near_the_best_after_a_quarter_of_the_grid() {
    let tasks = twelve_tasks();
    let Tally { within_5_percent, median_runs } = tally(&tasks);
    assert!(tasks.len() == 12 && within_5_percent >= 11 && median_runs <= 18.0, "{within_5_percent} {median_runs}");
}
