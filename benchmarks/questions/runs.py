"""What the three benchmarks here share: a `solve` of some files, and the features that it saw."""

import csv
import logging
import warnings

import torch

from benchmarks.race.entries import timed
from rgc_lightning.finetune.features import Features
from rgc_lightning.runs.run import Run

warnings.filterwarnings("ignore")
logging.disable(logging.WARNING)


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return path


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def solve(table, size, cache="cache", **settings):
    """Return the finished run, which keeps its cache beside `table`, and its seconds."""
    data = {"root": table, "val_fraction": 0, "image_size": size, "cache_dir": str(table.parent / cache)}
    trainer = {"default_root_dir": str(table.parent), "enable_progress_bar": False}

    def work():
        run = Run({"preset": "solve", "data": data, "trainer": trainer} | settings)
        run.execute()
        return run

    return timed(work)


def features_of(run):
    """Return the training images' features, as they are and as the head reads them, and the data set."""
    dataset, network = run.datamodule.dataset("train"), run.model.network
    source = Features(run.model, run.datamodule, [dataset], run.trainer.precision_plugin)
    features = source.of(dataset, range(len(dataset)))
    with torch.no_grad():
        return features, network.forward_head(features, pre_logits=True)[:, network.scale != 0], dataset
