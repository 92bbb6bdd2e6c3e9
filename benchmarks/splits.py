"""The four data sets, each with a training, a validation and a test split."""

import csv
import tempfile
from functools import cache
from pathlib import Path

from rgc_lightning.finetune import ImageDataModule

VAL_FRACTION = 0.15


@cache
def root_of(data, name):
    """Return the `--data.root` of a set. RSSCN7 comes unsplit, so it gets a CSV with 30% of each class as test."""
    if (data / name / "test").is_dir():
        return data / name
    table = Path(tempfile.mkdtemp()) / f"{name}.csv"
    # Validation shares are nested, so what a share of 70% leaves over is in none of the smaller ones.
    parts = (ImageDataModule(data / name, val_fraction=share).samples for share in (0.2, 0.7))
    with table.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for small, large in zip(*parts, strict=True):
            split = "test" if large.split == "train" else small.split
            writer.writerow([(data / name / small.path).absolute(), small.label, split])
    return table


def images_of(data, name, size, **settings):
    return ImageDataModule(root_of(data, name), size, val_fraction=VAL_FRACTION, **settings)
