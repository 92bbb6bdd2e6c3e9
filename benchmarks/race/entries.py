"""The contestants. Each goes from image files to a model, which is then scored off the clock."""

import contextlib
import gc
import io
import os
import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.measuring import now
from benchmarks.race.baseline import classes_of, loader_of, precision_of, train_stock
from benchmarks.race.cells import BATCH_SIZE, MIN_CROP_AREA, splits_of, write_table
from benchmarks.stock import pretrained
from rgc_lightning.devices import default_device
from rgc_lightning.runs.run import Run

DEVICE = default_device()


def timed(work):
    """Return what `work` returns, and its wall-clock and CPU seconds."""
    gc.collect()  # earlier models sit in reference cycles, and collecting them should not fall on this clock
    wall, cpu = now(), sum(os.times()[:4])
    with contextlib.redirect_stdout(io.StringIO()):
        result = work()
    return result, {"seconds": now() - wall, "cpu_seconds": sum(os.times()[:4]) - cpu}


class Track:
    """One cell's images. Every entry returns a function from a batch of images to logits, in the order of `classes`."""

    def __init__(self, data, cell):
        self.cell, self.splits = cell, splits_of(data, cell.dataset)
        self.classes, self._precision = classes_of(self.splits), precision_of(cell)
        self._backbone = pretrained(cell.backbone, cell.size, num_classes=0)
        self._batches = lru_cache(lambda split: list(loader_of(cell, self.splits, split, self._backbone)))

    def stock(self, epochs, lr, multiplier, seed=0):
        return train_stock(self.cell, self.splits, epochs, lr, multiplier, seed).to(DEVICE).eval()

    def ours(self, settings, seed=0):
        """Run `solve` or `fit` with an empty cache. Like the stock script, it is given no validation images."""
        with tempfile.TemporaryDirectory() as folder:
            table = write_table({"train": self.splits["train"]}, Path(folder, "train.csv"))
            data = {"root": table, "val_fraction": 0, "image_size": self.cell.size, "cache_dir": f"{folder}/cache"}
            data |= {"batch_size": BATCH_SIZE, "min_crop_area": MIN_CROP_AREA}
            trainer = {"default_root_dir": folder, "enable_progress_bar": False}
            given = {"data": data, "trainer": trainer, "model.backbone": self.cell.backbone, "seed_everything": seed}
            run = Run(given | settings)
            run.execute()
        model = run.model.to(DEVICE).eval()
        return lambda images: model(images)[:, [model.class_names.index(name) for name in self.classes]]

    def bare_loop(self):
        """Load the backbone, decode the training images, and return the backbone and their features."""
        backbone = pretrained(self.cell.backbone, self.cell.size, num_classes=0).to(DEVICE).eval()
        return backbone, self.outputs(backbone, loader_of(self.cell, self.splits, "train", backbone))

    def probe(self):
        """Fit logistic regression to the last layer, with the penalty that is best on the validation split."""
        backbone, (features, labels) = self.bare_loop()
        unseen, truth = self.outputs(backbone, loader_of(self.cell, self.splits, "val", backbone))
        scaler = StandardScaler().fit(features)
        fits = (LogisticRegression(alpha=0.1**power, max_iter=500) for power in range(-3, 3))
        fits = [fit.fit(scaler.transform(features), labels) for fit in fits]
        best = max(fits, key=lambda fit: fit.score(scaler.transform(unseen), truth))
        return lambda images: torch.tensor(best.predict_proba(scaler.transform(backbone(images).float().cpu())))

    @torch.inference_mode()
    def outputs(self, model, batches):
        dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self._precision)
        with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
            pairs = [(model(x.to(DEVICE, memory_format=torch.channels_last)).float().cpu(), y) for x, y in batches]
        return [torch.cat(column) for column in zip(*pairs, strict=True)]

    def score(self, model, split="test"):
        """Return the accuracy in per cent, and one bit for each image, from which paired errors follow."""
        logits, labels = self.outputs(model, self._batches(split))
        hits = (logits.argmax(1) == labels).numpy()
        return {"accuracy": 100 * float(hits.mean()), "images": len(hits), "hits": np.packbits(hits).tobytes().hex()}
