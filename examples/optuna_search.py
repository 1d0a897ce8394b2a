"""Lets Optuna choose the points, and Berth run them, four at a time. It needs the wheel and optuna, and no GPU.

ctl up --simulate-gpus 4
python examples/optuna_search.py
"""

import optuna

import berth


def objective(trial: optuna.Trial) -> float:
    job = berth.submit(
        {
            "name": f"trial-{trial.number}",
            "env": {"BATCH": trial.suggest_int("batch", 1, 32)},
            # This stands in for a benchmark, whose best batch is 20.
            "run": 'echo "Throughput: $((BATCH * (40 - BATCH)))"',
            "metrics": {"tokens_per_s": r"Throughput: (\S+)"},
        }
    )
    trial.set_user_attr("job", job.id)
    value = job.results()[0]["metrics"]["tokens_per_s"] if job.wait() == "succeeded" else None
    # Optuna takes NaN for a trial that has failed.
    return float("nan") if value is None else value


study = optuna.create_study(direction="maximize")
study.optimize(objective, n_trials=16, n_jobs=4)
print(f"batch {study.best_params['batch']} gives {study.best_value:g} in job {study.best_trial.user_attrs['job']}")
