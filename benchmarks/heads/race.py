"""How soon RGC reaches the score that a tuned random head has after 100 steps. It resumes from its results.

python -m benchmarks.heads.race --data DATA [--problems text ...]
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.heads.problems import PROBLEMS
from benchmarks.heads.training import train
from benchmarks.measuring import climb, measured
from rgc_lightning import RGCHeadInit

ARMS = {"rand": list, "rgc": lambda: [RGCHeadInit()]}
SEEDS = (1, 2, 3)  # tuning has seed 0
STEPS = 100
# A run with a schedule of its own, which with the pass takes a third of the time, or for segmentation half.
SHORT_STEPS = {"multi_label": 15, "regression": 15, "text": 10, "unet": 35, "stages": 30}
FULLY_TUNED = ("multi_label", "regression")  # elsewhere RGC takes RAND's rate, and its multiplier or a tenth of it
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
MULTIPLIERS, FIRST_MULTIPLIERS = (0.1, 1, 10, 100, 1000), {"rand": 10, "rgc": 1}


def run(data, name, arm, steps, lr, multiplier, seed):
    """Return a run's seconds and scores: at its end on the validation split for seed 0, else on the test split."""
    split, scored = ("test", (0, steps) if (arm, steps) == ("rgc", STEPS) else (steps,)) if seed else ("val", (steps,))
    case = f"{name} {arm} {steps} steps {lr:g} x{multiplier:g} seed {seed} {split}"
    return measured(
        "heads_race", case, lambda: train(PROBLEMS[name], data, ARMS[arm](), lr, multiplier, split, scored, seed)
    )


def tune(data, name, arm):
    """Return the learning rate and the head's multiplier with the best final score on the validation split."""

    def score(lr, multiplier):
        return run(data, name, arm, STEPS, lr, multiplier, 0)["scores"][-1]

    lr = climb(RATES, PROBLEMS[name].first_lr, lambda lr: score(lr, FIRST_MULTIPLIERS[arm]))
    return lr, climb(MULTIPLIERS, FIRST_MULTIPLIERS[arm], lambda multiplier: score(lr, multiplier))


def compare(data, name, steps, settings):
    """Print a row for each arm that has `settings`, from runs of `steps`."""
    # The arms take turns, so that a change in the machine's speed meets both.
    runs = [{arm: run(data, name, arm, steps, *each, seed) for arm, each in settings.items()} for seed in SEEDS]
    for arm, (lr, multiplier) in settings.items():
        seconds, scores = (np.array([each[arm][column] for each in runs]).T for column in ("seconds", "scores"))
        points = [
            f"{y.mean():.1f} ± {y.std(ddof=1):.1f} in {x.mean():.1f} s" for x, y in zip(seconds, scores, strict=True)
        ]
        print(f"| {PROBLEMS[name].title} | {arm.upper()} | {steps} | {lr:g} x{multiplier:g} | {' | '.join(points)} |")


def race(data, name):
    rand = tune(data, name, "rand")

    def score(steps, lr, multiplier):
        return run(data, name, "rgc", steps, lr, multiplier, 0)["scores"][-1]

    if name in FULLY_TUNED:
        lr, multiplier = tune(data, name, "rgc")
    else:
        lr, multiplier = rand[0], max((rand[1], rand[1] / 10), key=lambda each: score(STEPS, rand[0], each))
    compare(data, name, STEPS, {"rand": rand, "rgc": (lr, multiplier)})
    if name in FULLY_TUNED:
        lr = climb(RATES, PROBLEMS[name].first_lr, lambda each: score(SHORT_STEPS[name], each, multiplier))
    compare(data, name, SHORT_STEPS[name], {"rgc": (lr, multiplier)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    options = parser.parse_args()
    for problem in options.problems:
        race(options.data, problem)
