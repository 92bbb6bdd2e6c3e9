"""How soon `rgc-lightning fit` reaches the accuracy of the stock script's ten epochs. It resumes from its results.

python -m benchmarks.starts.wall_clock --data DATA
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import lightning as L

from benchmarks.measuring import now, quiet_trainer, record, recorded
from benchmarks.splits import DATASETS, VAL_FRACTION, images_of, root_of
from benchmarks.starts.grid import BACKBONES, ON_GPU, climb_rates
from benchmarks.stock import StockClassifier, stock_loader
from benchmarks.training import score
from rgc_lightning.runs.run import Run
from rgc_lightning.training.curve import SECONDS

EPOCHS, BATCH = 10, 64


def as_class_folders(images, folder):
    """Link each split into the layout that `ImageFolder` reads. Every split gets every class, so that labels agree."""
    for split, name in itertools.product(("train", "val", "test"), images.class_names):
        (folder / split / name).mkdir(parents=True)
    for index, sample in enumerate(images.samples):
        link = folder / sample.split / sample.label / f"{index}{Path(sample.path).suffix}"
        link.symlink_to(images.listing.folder / sample.path)


def stock(case, folder, backbone, size, lr):
    case = f"{case}, stock, lr {lr:g}"
    if case not in recorded("wall_clock"):
        L.seed_everything(0, verbose=False)
        started = now()
        model = StockClassifier(backbone, len(list((folder / "train").iterdir())), size, lr)
        trainer = quiet_trainer(max_epochs=EPOCHS)
        trainer.fit(model, stock_loader(folder / "train", model.model, size, BATCH, train=True))
        seconds = now() - started
        loaders = {split: stock_loader(folder / split, model.model, size, BATCH, False) for split in ("val", "test")}
        scores = {k: 100 * trainer.validate(model, each, verbose=False)[0]["val/acc"] for k, each in loaders.items()}
        record("wall_clock", case, seconds=seconds, **scores)
    return recorded("wall_clock")[case]


class StopAt(L.Callback):
    """Notes when the fit starts, and ends it at the first validation that reaches `target` per cent."""

    def __init__(self, target):
        self.target = target

    def on_fit_start(self, trainer, pl_module):
        self.fit_started = now()

    def on_validation_end(self, trainer, pl_module):
        trainer.should_stop |= round(100 * float(trainer.callback_metrics["val/acc"]), 2) >= self.target


def ours(case, data, dataset, backbone, size, init, target):
    case = f"{case}, fit, {init}"
    if case in recorded("wall_clock"):
        return
    with tempfile.TemporaryDirectory() as scratch:  # with an empty cache, so that decoding counts
        settings = {"data.root": root_of(data, dataset), "data.val_fraction": VAL_FRACTION, "data.image_size": size}
        settings |= {"model.backbone": backbone, "init": init, "trainer.enable_progress_bar": False}
        settings |= {"data.cache_dir": f"{scratch}/cache", "trainer.default_root_dir": scratch}
        started = now()
        command = Run(settings)
        command.trainer.callbacks.insert(0, stop := StopAt(target))
        command.execute()
        point = command.curve.points[-1]
        record(
            "wall_clock",
            case,
            seconds=stop.fit_started - started + point[SECONDS],
            setup_seconds=stop.fit_started - started,
            epochs=point["step"] // command.trainer.num_training_batches if point["step"] else 0,
            reached=round(100 * point["val/acc"], 2) >= target,
            val=100 * point["val/acc"],
            test=score(command.model, command.datamodule, "test"),
        )


def run_cell(data, dataset, backbone, size, inits):
    case = f"{dataset}, {backbone}, {size} px"
    with tempfile.TemporaryDirectory() as folder:
        as_class_folders(images_of(data, dataset, size), Path(folder))
        first = 4e-3 if "resnet" in backbone else 1e-3 if "mobilenet" in backbone else 4e-4
        scores = climb_rates(lambda lr: stock(case, Path(folder), backbone, size, lr)["val"], first)
    for init in inits:
        ours(case, data, dataset, backbone, size, init, max(scores.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--datasets", nargs="+", default=DATASETS)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--size", type=int, default=224 if ON_GPU else 96)
    parser.add_argument("--inits", nargs="*", choices=["rgc", "rand"], default=["rgc", "rand"])
    options = parser.parse_args()
    for backbone, dataset in itertools.product(options.backbones, options.datasets):
        run_cell(options.data, dataset, backbone, options.size, options.inits)
