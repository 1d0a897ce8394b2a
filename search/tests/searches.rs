//! Searches on made-up curves, whose right answers come from looking at every point.

use berth_model::{Answer, State};
use berth_search::{Budget, Cost, Direction, Finding, Grid, Search, Series, Step};
use std::collections::BTreeSet;
use std::sync::Arc;

const SEEDS: u64 = 300;

/// A series' load may rise to `limit`, and `scale` tells its scores from the others'.
struct Layout {
    limit: f64,
    scale: f64,
}

type Shape = fn(&Layout, f64) -> f64;

struct World {
    layouts: Vec<Layout>,
    loads: Vec<f64>,
    shape: Shape,
    has_excess: bool,
}

const THROUGHPUT: Shape = |layout, load| layout.scale * load / (1.0 + load / layout.limit);
const GOODPUT: Shape = |layout, load| if load <= layout.limit { layout.scale * load } else { 0.0 };
const ENERGY: Shape = |layout, load| layout.scale * (0.1 + 1.0 / load);
const LATENCY: Shape = |layout, load| layout.scale * (1.0 + load);
const PROFIT: Shape = |layout, load| layout.scale * load - 20.0;
const SQUARE: Shape = |layout, load| layout.scale * load * load;

impl World {
    fn new(seed: u64, shape: Shape) -> World {
        let mut random = fastrand::Rng::with_seed(seed);
        let count = random.usize(1..=40);
        let loads = Vec::from_iter(
            (0..count).map(|n| if seed.is_multiple_of(2) { n as f64 + 1.0 } else { 1.3f64.powi(n as i32) }),
        );
        let layout = |_| Layout {
            limit: loads[random.usize(..count)] * (0.8 + random.f64() / 2.0),
            scale: 1.0 + random.f64() * 3.0,
        };
        World { layouts: (0..1 + seed % 9).map(layout).collect(), loads, shape, has_excess: !seed.is_multiple_of(5) }
    }

    fn len(&self) -> u32 {
        (self.layouts.len() * self.loads.len()) as u32
    }

    fn finding(&self, point: u32) -> Finding {
        let index = ((point - 1) % self.len()) as usize;
        let (layout, load) = (&self.layouts[index / self.loads.len()], self.loads[index % self.loads.len()]);
        let excess = self.has_excess.then(|| 2.0 * (load / layout.limit).ln());
        Finding { is_within: load <= layout.limit, excess, score: Some((self.shape)(layout, load)) }
    }

    fn search(&self, rounds: u32, best: Option<Direction>, budget: Option<Budget>) -> Search {
        let series = |number: usize| {
            let points = (number * self.loads.len()) as u32 + 1..;
            let steps = points.zip(&self.loads).map(|(point, value)| Step { point, value: *value });
            Series { steps: steps.collect(), server: None, gpus: 2 }
        };
        Search::new(Arc::new(Grid::new((0..self.layouts.len()).map(series).collect(), rounds, best, budget)))
    }

    fn best(&self, direction: Direction) -> Option<f64> {
        let scores =
            (1..=self.len()).map(|point| self.finding(point)).filter(|it| it.is_within).flat_map(|it| it.score);
        scores.reduce(if direction == Direction::Max { f64::max } else { f64::min })
    }
}

const COST: Cost = Cost { gpu_seconds: 20.0, run_seconds: 10.0, start_seconds: 0.0 };

/// Runs up to `width` points at once, which end in a random order. Gives the answer, and the points in that order.
fn run(mut search: Search, width: usize, seed: u64, mut measure: impl FnMut(u32) -> Finding) -> (Answer, Vec<u32>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut running, mut ended) = (Vec::new(), Vec::new());
    loop {
        while running.len() < width
            && let Some(point) = search.open().first()
        {
            search.set_state(*point, State::Running);
            running.push(*point);
        }
        if running.is_empty() {
            return (search.answer(), ended);
        }
        let point = running.swap_remove(random.usize(..running.len()));
        search.note(point, measure(point), Some(COST));
        search.set_state(point, State::Succeeded);
        ended.push(point);
    }
}

#[test]
fn it_finds_the_grids_best_whichever_way_the_score_goes_and_in_whatever_order_runs_end() {
    use Direction::*;
    let goals = [(THROUGHPUT, Max), (GOODPUT, Max), (ENERGY, Min), (LATENCY, Min), (PROFIT, Max), (SQUARE, Max)];
    for (goal, (shape, direction)) in goals.into_iter().enumerate() {
        for seed in 0..SEEDS {
            let world = World::new(seed, shape);
            let width = 1 + seed as usize % 4;
            let (answer, ran) = run(world.search(1, Some(direction), None), width, seed, |point| world.finding(point));
            let found = answer.points.first().and_then(|point| world.finding(*point).score);
            assert_eq!((found, answer.open), (world.best(direction), vec![]), "goal {goal}, seed {seed}, ran {ran:?}");
        }
    }
}

#[test]
fn it_finds_a_peak_that_lies_well_within_the_bounds() {
    for peak in 1..=40 {
        let mut world = World::new(0, |layout, load| 100.0 / (1.0 + (load / layout.scale).ln().abs()));
        world.loads = (1..=64).map(f64::from).collect();
        world.layouts = vec![Layout { limit: 50.0, scale: peak.into() }];
        let (answer, ran) = run(world.search(1, Some(Direction::Max), None), 1, 0, |point| world.finding(point));
        assert!(answer.points == [peak] && ran.len() <= 20, "{peak}: {ran:?}");
    }
}

#[test]
fn without_a_goal_it_finds_each_series_last_point_within_in_few_runs() {
    for seed in 0..SEEDS {
        let world = World::new(seed, THROUGHPUT);
        let measure = |point| Finding { score: None, ..world.finding(point) };
        let (answer, ran) = run(world.search(1, None, None), 3, seed, measure);
        let steps = world.loads.len() as u32;
        let is_last =
            |point: &u32| measure(*point).is_within && (point.is_multiple_of(steps) || !measure(point + 1).is_within);
        assert_eq!(answer.points, Vec::from_iter((1..=world.len()).filter(is_last)), "seed {seed}");
        assert!(ran.len() <= world.layouts.len() * (5 + steps.ilog2() as usize), "seed {seed}: {ran:?}");
    }
}

#[test]
fn one_that_is_built_anew_from_the_results_makes_the_same_choices() {
    for seed in 0..SEEDS / 10 {
        let world = World::new(seed, ENERGY);
        let (_, ran) = run(world.search(3, Some(Direction::Min), None), 1, seed, |point| world.finding(point));
        for (count, next) in ran.iter().enumerate() {
            let mut search = world.search(3, Some(Direction::Min), None);
            for point in BTreeSet::from_iter(&ran[..count]) {
                search.set_state(*point, State::Succeeded);
                search.note(*point, world.finding(*point), Some(COST));
            }
            assert_eq!(search.open().first(), Some(next));
        }
    }
}

#[test]
fn a_budget_is_kept_and_the_answer_says_what_is_still_open() {
    let world = World::new(8, THROUGHPUT);
    for budget in [Budget::Points(5), Budget::GpuSeconds(119.0)] {
        let (answer, _) = run(world.search(1, Some(Direction::Max), Some(budget)), 4, 0, |point| world.finding(point));
        assert!(answer.runs == 5 && answer.is_over_budget && !answer.open.is_empty(), "{answer:?}");
    }
}

#[test]
fn repeats_put_right_a_close_verdict_and_a_lucky_score_and_go_to_the_winner() {
    let layouts = vec![Layout { limit: 6.1, scale: 1.0 }, Layout { limit: 6.1, scale: 0.98 }];
    let world = World { layouts, loads: (1..=10).map(f64::from).collect(), shape: SQUARE, has_excess: true };
    let measure = |point| match point {
        6 => Finding { is_within: false, excess: Some(0.01), ..world.finding(6) },
        16 => Finding { score: Some(36.5), ..world.finding(16) },
        _ => world.finding(point),
    };
    assert_eq!(run(world.search(1, Some(Direction::Max), None), 1, 0, measure).0.points, [16]);
    let (answer, ran) = run(world.search(3, Some(Direction::Max), None), 1, 0, measure);
    assert!(matches!(answer.points[..], [26 | 46]) && ran.len() <= 14, "{answer:?} {ran:?}");
}

#[test]
fn a_point_that_fails_is_outside_and_one_that_is_cancelled_is_passed_over_but_stays_open() {
    let layouts = vec![Layout { limit: 99.0, scale: 1.0 }];
    let world = World { layouts, loads: (1..=10).map(f64::from).collect(), shape: SQUARE, has_excess: true };
    let mut search = world.search(1, None, None);
    search.set_state(7, State::Cancelled);
    while let Some(&point) = search.open().first() {
        search.note(point, world.finding(point), Some(COST));
        search.set_state(point, if point > 7 { State::Failed } else { State::Succeeded });
    }
    let answer = search.answer();
    assert_eq!((answer.points, answer.open), (vec![6], vec![7]));
}

#[test]
fn it_finds_a_peak_below_its_first_run_after_which_the_score_collapses() {
    let floors: [Shape; 3] = [
        |layout, load| if load <= layout.scale { 100.0 * load } else { 0.0 },
        |layout, load| if load <= layout.scale { 100.0 * load } else { 5.0 },
        |layout, load| if load <= layout.scale { 100.0 * load } else { 50.0 - load },
    ];
    for (floor, shape) in floors.into_iter().enumerate() {
        for (first, second) in (1..=24).flat_map(|first| (1..=24).map(move |second| (first, second))) {
            let layouts = [first, second].map(|peak| Layout { limit: 30.0, scale: peak.into() }).into();
            let world = World { layouts, loads: (1..=40).map(f64::from).collect(), shape, has_excess: true };
            let (answer, ran) = run(world.search(1, Some(Direction::Max), None), 1, 0, |point| world.finding(point));
            let found = world.finding(answer.points[0]).score;
            assert_eq!(found, world.best(Direction::Max), "floor {floor}, peaks {first} and {second}, ran {ran:?}");
        }
    }
}
