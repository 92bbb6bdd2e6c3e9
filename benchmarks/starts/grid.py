"""Tune and run every start on every data set, backbone and budget. It resumes from results/starts.csv.

python -m benchmarks.starts.grid --data DATA
"""

import argparse
import itertools
from pathlib import Path

import timm
import torch

from benchmarks.splits import DATASETS
from benchmarks.starts.trials import STARTS, cell_here, trial_of
from rgc_lightning.finetune.optimization import default_learning_rate
from rgc_lightning.training.network import batch_norms

ON_GPU = torch.cuda.is_available()
BACKBONES = ["mobilenetv3_small_100", "vit_tiny_patch16_224", "resnet18"]
GPU_BACKBONES = ["resnet50", "convnext_tiny.in12k_ft_in1k", "vit_small_patch14_dinov2"]
SEEDS = (0, 1, 2)
FULLY_TUNED_STEPS = 100


def climb_rates(score, first, climb=True):
    """Return the `score` of `first` and of half of it, by rate.

    With `climb`, the search goes on in factors of two until the best rate has a neighbour on each side.
    """
    scores, wanted = {}, [first, first / 2]
    while wanted:
        scores |= {lr: score(lr) for lr in wanted}
        best = max(scores, key=scores.get)
        wanted = [lr for lr in (best * 2, best / 2) if climb and lr not in scores]
    return scores


def tune(data, cell, start, first, climb):
    """Return the best trial on validation."""
    trials = []

    def validate(lr):
        trials.append(trial_of(data, cell, start, lr, SEEDS[0], max((each.val for each in trials), default=-1.0)))
        return trials[-1].val

    climb_rates(validate, first, climb)
    return max(trials, key=lambda trial: trial.val)


def run_pair(data, settings, budgets, starts, first):
    """Run the budgets of one data set and backbone, each starting its search at the rate that won the one before."""
    _, backbone, _, _, optimizer = settings
    network = timm.create_model(backbone, pretrained=True)
    starts = [start for start in starts if start != "paper" or network.num_classes]  # it needs a pretrained head
    first = first or default_learning_rate(network, optimizer, bool(batch_norms(network)), float("inf"))
    rates = dict.fromkeys(starts, first)
    if "rgc" in starts:  # with no steps there is nothing to tune, and nothing random
        trial_of(data, cell_here(*settings, 0), "rgc", first, SEEDS[0])
    for steps in budgets:
        cell, climb = cell_here(*settings, steps), steps <= FULLY_TUNED_STEPS or ON_GPU
        best = {start: tune(data, cell, start, rates[start], climb) for start in starts}
        rates |= {start: trial.lr for start, trial in best.items()}
        random = [start for start in starts if start.startswith("rand")]
        losers = set(random) - {"rand10", max(random, key=lambda start: best[start].val, default=None)}
        for start, seed in itertools.product(starts, SEEDS[1:]):
            if start not in losers:
                trial_of(data, cell, start, rates[start], seed)
        if steps >= FULLY_TUNED_STEPS and not ON_GPU:
            starts = [start for start in starts if start not in losers]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--datasets", nargs="+", default=DATASETS)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES + GPU_BACKBONES * ON_GPU)
    parser.add_argument("--budgets", nargs="+", type=int, default=[30, 100, 400, 1200])
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--optimizer", choices=["adamw", "sgd"], default="adamw")
    parser.add_argument("--first_lr", type=float, help="where the search starts; by default, at the model's rate")
    parser.add_argument("--size", type=int, default=224 if ON_GPU else 64)
    parser.add_argument("--batch", type=int, default=64 if ON_GPU else 16)
    options = parser.parse_args()
    for backbone, dataset in itertools.product(options.backbones, options.datasets):
        settings = dataset, backbone, options.size, options.batch, options.optimizer
        run_pair(options.data, settings, options.budgets, options.starts, options.first_lr)
