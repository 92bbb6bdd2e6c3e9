"""Tune the stock script on each cell's validation split. It resumes from its results.

taskset -c 0 python -m benchmarks.race.baseline --data DATA
"""

import itertools
import json

import lightning as L
import timm
import torch

from benchmarks.measuring import RESULTS, data_folder, quiet_trainer
from benchmarks.race.cells import BATCH_SIZE, CELLS, MIN_CROP_AREA, ON_GPU, splits_of
from benchmarks.stock import StockClassifier, stock_loader
from rgc_lightning.devices import default_device
from rgc_lightning.finetune.network import unfuse_attention
from rgc_lightning.training.network import best_precision

TUNING = RESULTS / "race_tuning.json"  # accuracies alone, which hold on any machine
RATES = {
    "ResNet-18": (1e-3, 3e-3, 1e-2),
    "ResNet-50": (3e-4, 1e-3, 3e-3),
    "ViT-Tiny": (1e-4, 3e-4, 1e-3),
    "MobileNetV3": (3e-4, 1e-3, 3e-3),
}
MULTIPLIERS = (1, 10)


def classes_of(splits):
    return sorted({path.parent.name for path in splits["train"]})


def precision_of(cell):
    with torch.device("meta"):
        return best_precision(timm.create_model(cell.backbone), default_device())


def loader_of(cell, splits, split, network, train=False):
    crops = {"scale": (MIN_CROP_AREA, 1.0)} if train else {}
    return stock_loader(splits[split], network, cell.size, BATCH_SIZE, train, classes=classes_of(splits), **crops)


def train_stock(cell, splits, epochs, lr, multiplier, seed=0):
    """Return the stock module after a whole schedule of `epochs`."""
    L.seed_everything(seed, verbose=False)
    module = StockClassifier(cell.backbone, len(classes_of(splits)), cell.size, lr, multiplier)
    precision = precision_of(cell)
    if not ON_GPU and precision != "32-true":
        unfuse_attention(module, cell.size)
    trainer = quiet_trainer(max_epochs=epochs, precision=precision)
    trainer.fit(module, loader_of(cell, splits, "train", module.model, train=True))
    return module


def tuning_scores(cell):
    """Return the validation accuracy of each (epochs, learning rate, head multiplier) that has been tried."""
    rows = json.loads(TUNING.read_text()).get(str(cell), {}) if TUNING.exists() else {}
    return {tuple(json.loads(f"[{setting}]")): accuracy for setting, accuracy in rows.items()}


def best_setting(cell, epochs):
    scores = tuning_scores(cell)
    return max((setting for setting in scores if setting[0] == epochs), key=scores.get)[1:]


def tune(cell, splits):
    """Try three rates by two multipliers at 3 epochs, then the best and its better neighbour at 1 and at 10."""

    def score(*setting):
        if setting not in tuning_scores(cell):
            module = train_stock(cell, splits, *setting)
            validation = loader_of(cell, splits, "val", module.model)
            accuracy = round(100 * module.trainer.validate(module, validation, verbose=False)[0]["val/acc"], 2)
            results = json.loads(TUNING.read_text()) if TUNING.exists() else {}
            results.setdefault(str(cell), {})[", ".join(map(str, setting))] = accuracy
            TUNING.write_text(json.dumps(results, indent=1) + "\n")
            print(cell, setting, accuracy, flush=True)
        return tuning_scores(cell)[setting]

    rates = RATES[cell.network]
    lr, multiplier = max(itertools.product(rates, MULTIPLIERS), key=lambda setting: score(3, *setting))
    adjacent = [rate for index, rate in enumerate(rates) if abs(index - rates.index(lr)) == 1]
    neighbour = max(adjacent, key=lambda rate: score(3, rate, multiplier))
    for epochs, rate in itertools.product((1, 10), (lr, neighbour)):
        score(epochs, rate, multiplier)


if __name__ == "__main__":
    data = data_folder(__doc__)
    for cell in CELLS:
        tune(cell, splits_of(data, cell.dataset))
