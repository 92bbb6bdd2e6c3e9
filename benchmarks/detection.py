"""RAND against RGC for detectors on BCCD: mAP@0.5 before the first step, and against seconds.

python -m benchmarks.detection --data DIR [--cells detr ...]

DIR holds bccd, and cifar100 and rsscn7 for the collages. Runs that results/detection.json holds are not repeated.
"""

import argparse
import contextlib
import io
import time
from pathlib import Path
from typing import NamedTuple

import lightning as L
from matplotlib.figure import Figure

from benchmarks.detection_source import pretrain
from benchmarks.measuring import quiet_trainer, record, recorded
from rgc_lightning import RGCHeadInit
from rgc_lightning.compare.arms import ARMS
from rgc_lightning.detection import DetectionDataModule, ObjectDetector
from rgc_lightning.training.curve import SECONDS, ValidationCurve

PLOT = Path(__file__).parents[1] / "docs/images/detection.png"
COLOURS = {"rand": "#d55e00", "rgc": "#0072b2"}
BATCH = 2
SCORED_STEPS = (8, 16, 32, 64, 128, 192, 256)
SHORT_STEPS, SHORT_PASS = [64], 48  # a run of a quarter of the steps, and the images that RGC reads for it


class Cell(NamedTuple):
    title: str
    model: dict
    image_size: int
    rates: tuple[float, ...]
    from_collages: bool = False


LIGHT = {"backbone": "resnet18", "fpn_channels": 64}
PROPOSALS = {
    **{f"rpn_pre_nms_top_n_{mode}": 300 for mode in ("train", "test")},
    **{f"rpn_post_nms_top_n_{mode}": 100 for mode in ("train", "test")},
    "box_batch_size_per_image": 64,
}
FASTER_RCNN = {"architecture": "faster_rcnn", **LIGHT, "network_args": PROPOSALS}
FCOS = {"architecture": "fcos", **LIGHT}
CELLS = {
    "detr": Cell("DETR, from COCO", {"architecture": "detr"}, 320, (1e-4, 3e-4)),
    "faster_rcnn": Cell("Faster R-CNN, from ImageNet", FASTER_RCNN, 256, (3e-4, 1e-3)),
    "fcos": Cell("FCOS, from ImageNet", FCOS, 256, (3e-4, 1e-3)),
    "faster_rcnn_collages": Cell("Faster R-CNN, from collages", FASTER_RCNN, 256, (3e-4, 1e-3), True),
    "fcos_collages": Cell("FCOS, from collages", FCOS, 256, (3e-4, 1e-3), True),
}


class SwappedSplits(DetectionDataModule):
    """Draws the curve on the test split, and leaves the validation split, which chooses the rate, to `test`."""

    def val_dataloader(self):
        return super().test_dataloader()

    def test_dataloader(self):
        return super().val_dataloader()


class ScoreAt(L.Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_start(self, trainer, *args):
        trainer.val_check_batch = next(step for step in self.steps if step > trainer.global_step)


def train(data, cell, arm, lr, scored_steps, **rgc):
    """Return a run's mAP@0.5 on the test split against steps and seconds, and its last on the validation split."""
    L.seed_everything(0, verbose=False)
    steps = scored_steps[-1]
    model, curve = ObjectDetector(**cell.model, lr=lr, head_lr_multiplier=ARMS[arm].grid[0][1]), ValidationCurve()
    images = SwappedSplits(data / "bccd", image_size=cell.image_size, batch_size=BATCH)
    trainer = quiet_trainer(
        callbacks=[curve, ScoreAt(scored_steps), *([RGCHeadInit(**rgc)] if arm == "rgc" else [])],
        precision="bf16-mixed",
        num_sanity_val_steps=-1,
        check_val_every_n_epoch=None,
        **({"max_steps": steps} if steps else {"max_epochs": 0}),
    )
    started = time.process_time(), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, images)
        [validation] = trainer.test(model, images, verbose=False)
    cpu_share = (time.process_time() - started[0]) / (time.perf_counter() - started[1])  # under 1 on a busy core
    columns = {"steps": "step", "seconds": SECONDS, "test": "val/map_50"}
    lists = {name: [round(point[key], 3) for point in curve.points] for name, key in columns.items()}
    return {"lr": lr, "val": validation["test/map_50"], "cpu_share": cpu_share, **lists}


def measured(case, *args, **kwargs):
    if case not in recorded("detection"):
        record("detection", case, **train(*args, **kwargs))
    return recorded("detection")[case]


def measure_cell(data, name, cell):
    """Return each arm's run at its best rate, and a run at that rate with a schedule of a quarter of the steps."""
    if not any(case.startswith(f"{name} ") for case in recorded("detection")):
        train(data, cell, "rand", cell.rates[0], [2])  # or the first run would pay for loading the kernels
    runs = {}
    for arm in COLOURS:
        tried = [measured(f"{name} {arm} {lr:g}", data, cell, arm, lr, SCORED_STEPS) for lr in cell.rates]
        best = max(tried, key=lambda run: run["val"])
        short = measured(f"{name} {arm} short", data, cell, arm, best["lr"], SHORT_STEPS, max_samples=SHORT_PASS)
        runs[arm] = best, short
    return runs


def print_rows(title, runs):
    target = runs["rand"][0]["test"][-1]
    for arm, (run, short) in runs.items():
        reached = next(
            (f"{at:.0f} s" for at, score in zip(run["seconds"], run["test"], strict=True) if score >= target), "never"
        )
        ends = [f"{each['test'][-1]:.3f} in {each['seconds'][-1]:.0f} s" for each in (run, short)]
        start = f"{ARMS[arm].title} | {run['lr']:g} | {run['test'][0]:.3f}"
        print(f"| {title} | {start} | {ends[0]} | {reached} | {ends[1]} |")


def plot(cells):
    figure = Figure(figsize=(11, 6), layout="constrained")
    layout = [["detr", "faster_rcnn", "fcos"], ["legend", "faster_rcnn_collages", "fcos_collages"]]
    panels = figure.subplot_mosaic(layout, sharey=True)
    for name, runs in cells.items():
        axes = panels[name]
        for arm, (run, short) in runs.items():
            axes.plot(run["seconds"], run["test"], ".-", color=COLOURS[arm], label=ARMS[arm].title)
            label = f"{ARMS[arm].title}, end of a run of a quarter of the steps"
            axes.plot(short["seconds"][-1], short["test"][-1], "D", color=COLOURS[arm], mfc="white", label=label)
        axes.set(title=CELLS[name].title, xlabel="Seconds, the feature pass included", ylabel="Test mAP@0.5")
        axes.set(xlim=(0, None), ylim=(0, 1))
        axes.tick_params(labelleft=True)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels["legend"].legend(*panels["detr"].get_legend_handles_labels(), loc="center", frameon=False)
    panels["legend"].axis("off")
    figure.savefig(PLOT, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cells", nargs="+", choices=["start", *CELLS], default=["start", *CELLS])
    parser.add_argument("--sources", type=Path, default=Path("runs/collages"), help="where their detectors are kept")
    options = parser.parse_args()

    if "start" in options.cells:
        for arm in COLOURS:
            measured(f"start {arm}", options.data, CELLS["detr"], arm, 0.0, [0])
    cells = {}
    for name, cell in CELLS.items():
        if name in options.cells:
            if cell.from_collages:
                source = options.sources / f"{name}.ckpt"
                pretrain(options.data, cell.model, source)
                cell = cell._replace(model=cell.model | {"weights": str(source)})
            cells[name] = measure_cell(options.data, name, cell)
            print_rows(cell.title, cells[name])
    if cells.keys() == CELLS.keys():
        plot(cells)


if __name__ == "__main__":
    main()
