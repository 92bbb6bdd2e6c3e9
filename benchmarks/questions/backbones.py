"""`solve --backbones auto` against each backbone's test accuracy, and against LogME. It resumes from its results.

OMP_NUM_THREADS=1 python -m benchmarks.questions.backbones --data DATA
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import kendalltau

from benchmarks.measuring import data_folder, record, recorded
from benchmarks.questions.runs import features_of, read_rows, solve
from benchmarks.race.cells import SIZES, splits_of, write_table
from benchmarks.race.entries import timed
from rgc_lightning.runs.run import Run

SIZE, TEST_IMAGES = 128, 900


def log_me(features, labels):
    """Return the mean log evidence of a Bayesian linear model of each class (You et al., 2021)."""
    rows, targets = len(features), torch.nn.functional.one_hot(labels).double()
    variances, axes = torch.linalg.eigh(features.double() @ features.double().T)
    variances, energies = variances.clamp(min=0)[:, None], (axes.T @ targets).square()
    alpha = beta = torch.ones(targets.shape[1], dtype=torch.float64)
    for _ in range(50):
        kept = beta * variances / (alpha + beta * variances)
        length = (beta**2 * variances * energies / (alpha + beta * variances) ** 2).sum(0)
        residual = ((1 - kept) ** 2 * energies).sum(0)
        alpha, beta = kept.sum(0) / (length + 1e-5), (rows - kept.sum(0)) / (residual + 1e-5)
    spread = variances / alpha + 1 / beta
    return float(-0.5 * ((2 * torch.pi * spread).log() + energies / spread).mean())


def measure(dataset, table):
    run, seconds = solve(table, SIZE, backbones=["auto"])
    ranking, tested, evidence = read_rows(run.folder / "ranking.csv"), [], {"last layer": [], "all depths": []}
    for row in ranking:
        alone, _ = solve(table, SIZE, backbones=[row["backbone"]])
        settings = {"ckpt_path": str(alone.folder), "trainer.default_root_dir": str(table.parent)}
        tested.append(100 * timed(partial(Run.execute, Run(settings, "test")))[0]["test/acc"])
        features, weighted, images = features_of(alone)
        evidence["last layer"].append(log_me(features[:, -alone.model.network.depths["last"] :], images.targets))
        evidence["all depths"].append(log_me(weighted, images.targets))
        figures = {name: float(row[name]) for name in ("accuracy", "standard_error", "images", "images_per_second")}
        record("backbones", f"{dataset} | {row['backbone']}", **figures, test=tested[-1])
    orders = {"ours": -np.arange(len(ranking))} | {f"LogME, {name}": scores for name, scores in evidence.items()}
    figures = {f"tau, {name}": kendalltau(scores, tested).statistic for name, scores in orders.items()}
    figures |= {f"points lost, {name}": max(tested) - tested[np.argmax(scores)] for name, scores in orders.items()}
    record("backbones", dataset, **seconds, **figures)


if __name__ == "__main__":
    data = data_folder(__doc__)
    for dataset in (each for each in SIZES if each not in recorded("backbones")):
        splits = splits_of(data, dataset)
        with tempfile.TemporaryDirectory() as folder:
            used = {"train": splits["train"], "test": splits["test"][:TEST_IMAGES]}
            measure(dataset, write_table(used, Path(folder, "images.csv")))
