"""RAND against RGC for detectors on chess pieces: mAP@0.5 before the first step, and against CPU seconds.

python -m benchmarks.detection --data DATA [--cells detr ...]

DATA holds chess12. Runs that results/detection.json holds are not repeated.
"""

import argparse
import contextlib
import io
import time
from pathlib import Path
from typing import NamedTuple

import lightning as L

from benchmarks.measuring import measured, quiet_trainer, recorded
from rgc_lightning import RGCHeadInit
from rgc_lightning.compare.arms import ARMS
from rgc_lightning.detection import DetectionDataModule, ObjectDetector
from rgc_lightning.training.curve import ValidationCurve

TITLES = {"rand": "RAND", "rgc": "RGC", "classes": "RGC, classes only"}
CLASS_LAYERS = ("classification_head.cls_logits", "class_labels_classifier")
BATCH = 2
LONG, SHORT = (64, 128, 256), (40,)  # the steps that are scored; with the pass, the short run takes about a third


class Cell(NamedTuple):
    title: str
    model: dict
    image_size: int
    rates: tuple[float, ...]


LIGHT = {"backbone": "resnet18", "fpn_channels": 64}
CELLS = {
    "fcos": Cell("FCOS, from ImageNet", {"architecture": "fcos", **LIGHT}, 256, (1e-4, 3e-4)),
    "detr": Cell("DETR, from COCO", {"architecture": "detr"}, 320, (3e-4,)),
}


class SwappedSplits(DetectionDataModule):
    """Draws the curve on the test split, and leaves the validation split, which chooses the rate, to `test`."""

    def val_dataloader(self):
        return super().test_dataloader()

    def test_dataloader(self):
        return super().val_dataloader()


class ScoreAt(L.Callback):
    """Validates at `steps`, and notes the CPU seconds from fit start until each validation, less the earlier ones'."""

    def __init__(self, steps):
        self.steps, self.seconds = steps, []

    def on_fit_start(self, *args):
        self._origin = time.process_time()

    def on_train_batch_start(self, trainer, *args):
        trainer.val_check_batch = next(step for step in self.steps if step > trainer.global_step)

    def on_validation_start(self, *args):
        self.seconds.append(round(time.process_time() - self._origin, 2))

    def on_validation_end(self, *args):
        self._origin = time.process_time() - self.seconds[-1]


def train(data, cell, arm, lr, scored_steps, seed=0):
    """Return a run's mAP@0.5 on the test split against steps and seconds, and its last on the validation split."""
    L.seed_everything(seed, verbose=False)
    images = SwappedSplits(data / "chess12", image_size=cell.image_size, batch_size=BATCH)
    multiplier = ARMS["rand" if arm == "rand" else "rgc"].grid[0][1]
    model = ObjectDetector(
        **cell.model, num_classes=images.num_classes, image_size=cell.image_size, lr=lr, head_lr_multiplier=multiplier
    )
    class_layer = next(name for name, _ in model.named_modules() if name.endswith(CLASS_LAYERS))
    solvers = [] if arm == "rand" else [RGCHeadInit(class_layer if arm == "classes" else None)]
    clock, curve = ScoreAt(scored_steps), ValidationCurve()
    trainer = quiet_trainer(
        callbacks=[clock, curve, *solvers],
        precision="bf16-mixed",
        num_sanity_val_steps=-1,
        check_val_every_n_epoch=None,
        max_steps=scored_steps[-1],
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, images)
        [validation] = trainer.test(model, images, verbose=False)
    steps, scores = ([round(point[key], 3) for point in curve.points] for key in ("step", "val/map_50"))
    return {"lr": lr, "val": validation["test/map_50"], "steps": steps, "seconds": clock.seconds, "test": scores}


def measure_cell(data, name, cell):
    """Print a row for each run. RAND's long run and RGC's short one each choose a rate on the validation split."""

    def best(arm, scored_steps, rates):
        cases = {f"{name} {arm} {scored_steps[-1]} steps {lr:g}": lr for lr in rates}
        runs = [
            measured("detection", case, lambda: train(data, cell, arm, lr, scored_steps)) for case, lr in cases.items()
        ]
        run = max(runs, key=lambda run: run["val"])
        points = zip(run["steps"], run["test"], run["seconds"], strict=True)
        curve = ", ".join(f"{score:.3f} at step {step:.0f} ({seconds:.0f} s)" for step, score, seconds in points)
        print(f"| {cell.title} | {TITLES[arm]} | {run['lr']:g} | {curve} |")
        return [run["lr"]]

    if not any(case.startswith(f"{name} ") for case in recorded("detection")):
        train(data, cell, "rand", cell.rates[0], [2])  # or the first run would pay for loading the kernels
    best("rand", LONG, cell.rates)
    rate = best("rgc", SHORT, cell.rates)
    if name != "detr":  # whose box layer is trained, and whose steps are slow
        best("rgc", LONG, rate)
        best("classes", SHORT, rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    options = parser.parse_args()
    for name in options.cells:
        measure_cell(options.data, name, CELLS[name])


if __name__ == "__main__":
    main()
