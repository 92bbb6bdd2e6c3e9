"""Folders of small images, and the command line to train on them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
SMALL = [
    *("--model.backbone", "test_resnet", "--model.pretrained", "false"),
    *("--data.image_size", "32", "--data.batch_size", "8"),
    *("--trainer.enable_progress_bar", "false", "--trainer.precision", "32-true", "--trainer.accelerator", "cpu"),
]


def photo(path, colour=(128, 128, 128), size=(48, 40), seed=0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).normal(0, 30, (size[1], size[0], 3))
    Image.fromarray((np.array(colour) + noise).clip(0, 255).astype(np.uint8)).save(path)
    return path


def photos(root, each=10, colours=COLOURS, suffix="png"):
    for name, colour in colours.items():
        for number in range(each):
            photo(Path(root) / name / f"{name}{number}.{suffix}", colour, seed=[number, *str(root).encode()[-5:]])
    return Path(root)


def main(args):
    from rgc_lightning import cli  # only here, because `make gpu-check` uses this file without jsonargparse

    cli.main(args)


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def picture(seed, size=(96, 64)):
    """Return smooth blobs of colour, which survive resizing and compression as a photo does."""
    blobs = np.random.default_rng(seed).integers(20, 235, (8, 8, 3), np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def run(command, *args):
    """Run a command that makes or continues a run, and return that run's folder."""
    main([command, *map(str, args)])
    return max(Path("runs").glob("*/metrics.json"), key=lambda path: path.stat().st_mtime_ns).parent


def error_of(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, args)])
    assert stop.value.code == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def fit(root, *args, epochs=1):
    return run("fit", "--data.root", root, *SMALL, "--trainer.max_epochs", epochs, *args)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
