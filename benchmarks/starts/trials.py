"""One fine-tuning run, and the CSV that remembers them all."""

import contextlib
import csv
import gc
import io
from functools import cache
from typing import NamedTuple

import lightning as L

from benchmarks.measuring import RESULTS, hardware, now
from benchmarks.splits import images_of
from benchmarks.training import score, trainer_for
from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.runs.settings import PRESETS, nest

TRIALS = RESULTS / "starts.csv"
# The head's multiplier, and the callback's options if there is a callback.
STARTS = {
    "rand1": (1, None),
    "rand10": (10, None),
    "rand100": (100, None),
    "probe": (1, {"solver": "logistic", "calibration": "predictive", "norm_stats": "running"}),
    "paper": (1, nest(PRESETS["paper"])["rgc"]),
    "rgc": (None, {}),
}


class Cell(NamedTuple):
    hardware: str
    dataset: str
    backbone: str
    size: int
    batch: int
    optimizer: str
    steps: int


class Trial(NamedTuple):
    start: str
    lr: float
    seed: int
    val: float  # per cent; NaN where it was not needed
    test: float
    seconds: float


def read_trials():
    """Return the trials of each cell."""
    cells = {}
    with contextlib.suppress(FileNotFoundError), TRIALS.open(newline="") as file:
        for row in csv.DictReader(file):
            cell, trial = (kind(*(cast(row[k]) for k, cast in kind.__annotations__.items())) for kind in (Cell, Trial))
            cells.setdefault(cell, []).append(trial)
    return cells


def trial_of(data, cell, start, lr, seed, val_to_beat=-1.0):
    """Return the saved trial, or run and save it.

    Seed 0 tunes: it is validated, and tested only if it beats `val_to_beat`. Later seeds are only tested.
    """
    for trial in read_trials().get(cell, []):
        if trial[:3] == (start, lr, seed):
            return trial
    with contextlib.redirect_stdout(io.StringIO()):
        model, seconds = _train(data, cell, start, lr, seed)
        images = _images(data, cell.dataset, cell.size, 128)
        val = score(model, images, "val") if seed == 0 else float("nan")
        test = score(model, images, "test") if seed or val > val_to_beat else float("nan")
    trial = Trial(start, lr, seed, val, test, round(seconds, 2))
    with TRIALS.open("a", newline="") as file:
        header = [] if file.tell() else [Cell._fields + Trial._fields]
        csv.writer(file, lineterminator="\n").writerows([*header, cell + trial])
    print(*cell[1:], *trial, flush=True)
    return trial


def cell_here(*settings):
    return Cell(hardware(), *settings)


class Stopwatch(L.Callback):
    """Times the feature pass and the steps. It has to be the first callback."""

    def on_fit_start(self, trainer, pl_module):
        self.started = now()

    def on_fit_end(self, trainer, pl_module):
        self.seconds = now() - self.started


@cache
def _images(data, dataset, size, batch):
    return images_of(data, dataset, size, batch_size=batch)


def _train(data, cell, start, lr, seed):
    gc.collect()  # earlier models sit in reference cycles, and collecting them should not fall on this run's clock
    L.seed_everything(seed, verbose=False)
    multiplier, options = STARTS[start]
    model = ImageClassifier(cell.backbone, optimizer=cell.optimizer, lr=lr, head_lr_multiplier=multiplier)
    callbacks = [watch := Stopwatch(), *([] if options is None else [RGCHeadInit(**options)])]
    length = {"max_steps": cell.steps} if cell.steps else {"max_epochs": 0}
    trainer = trainer_for(model, limit_val_batches=0, callbacks=callbacks, **length)
    trainer.fit(model, _images(data, cell.dataset, cell.size, cell.batch))
    return model, watch.seconds
