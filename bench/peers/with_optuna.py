"""Runs Optuna's TPE on the twelve tasks of `bench/search`. Use the Python that `install FOLDER optuna` brings.

TPE can't tell when to stop, so it gets two figures: where it stands after as many runs as Berth takes, and how many it
needs when it is told that it has arrived. A point that it asks for again costs nothing.
"""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import optuna

TABLE = Path(__file__).parents[1] / "search/data/llm-pilot.csv"
BOUNDS = [(500, 40), (2000, 60)]
SEEDS = 20
MOST_TRIALS = 300
Row = dict[str, str]


def runs_until_near_the_best(rows: list[Row], ttft: int, itl: int, seed: int) -> float:
    def score(row: Row) -> float:
        is_within = float(row["p95_ttft_ms"] or "inf") <= ttft and float(row["p50_itl_ms"] or "inf") <= itl
        return float(row["output_tokens_per_s"]) / int(row["gpus"]) if is_within else 0.0

    scores = {(f"{row['gpu']} x {row['gpus']}", int(row["users"])): score(row) for row in rows}
    layouts = sorted({layout for layout, _ in scores})
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    seen = set()
    for _ in range(MOST_TRIALS):
        trial = study.ask()
        point = (trial.suggest_categorical("layout", layouts), 2 ** trial.suggest_int("log_users", 0, 7))
        seen.add(point)
        if scores.get(point, 0.0) >= 0.95 * max(scores.values()):
            return len(seen)
        study.tell(trial, scores.get(point, 0.0))
    return float("inf")


def main() -> None:
    budget = int(sys.argv[1]) if len(sys.argv) > 1 else 16
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    models = defaultdict(list)
    for row in csv.DictReader(TABLE.read_text().splitlines()):
        models[row["model"]].append(row)
    tasks = [(rows, *bounds) for rows in models.values() if len(rows) > 50 for bounds in BOUNDS]
    runs = [runs_until_near_the_best(*task, seed) for task in tasks for seed in range(SEEDS)]
    near = sum(count <= budget for count in runs)
    print(f"Optuna {optuna.__version__}: {near} of {len(runs)} within 5% after {budget} runs")
    print(f"told when it has arrived, it needs a median of {statistics.median(runs)}")


if __name__ == "__main__":
    main()
