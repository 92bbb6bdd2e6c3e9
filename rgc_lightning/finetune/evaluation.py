"""What a model got right and wrong, image by image."""

import base64
import io
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error
from typing_extensions import override

from rgc_lightning.callback.solving import ranks_of
from rgc_lightning.finetune.data.dataset import ImageSet
from rgc_lightning.finetune.data.decode import open_image
from rgc_lightning.finetune.pages import write_page
from rgc_lightning.finetune.spreadsheet import write_csv

_THUMBNAIL = 224


class Outcome(NamedTuple):
    path: str
    label: str
    predicted: str
    probability: float  # of the predicted class
    label_probability: float


class Evaluation(Callback):
    """Keeps the outcome for each image of the latest validation or test of an `ImageClassifier`."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self.unreadable: dict[str, str] = {}
        self._folder = Path()
        self._rows: list[Tensor] = []

    @override
    def on_validation_batch_end(
        self, trainer: Trainer, module: LightningModule, logits: Any, batch: Any, *_: Any
    ) -> None:
        chances = logits.softmax(1)
        probability, predicted = chances.max(1)
        self._rows.append(torch.stack([predicted, probability, chances.gather(1, batch[1][:, None])[:, 0]], 1))

    @override
    def on_test_batch_end(self, *args: Any) -> None:
        self.on_validation_batch_end(*args)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collect(trainer, trainer.val_dataloaders, pl_module.class_names)

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collect(trainer, trainer.test_dataloaders, pl_module.class_names)

    def confusions(self) -> Counter[tuple[str, str]]:
        """Return the number of images for each pair of true and predicted class that occurs."""
        return Counter((outcome.label, outcome.predicted) for outcome in self.outcomes)

    def calibration_error(self) -> float:
        """Return the expected calibration error of the predicted class, in 15 bins."""
        confidence = torch.tensor([outcome.probability for outcome in self.outcomes])
        correct = torch.tensor([outcome.label == outcome.predicted for outcome in self.outcomes])
        return float(binary_calibration_error(confidence, correct.long(), n_bins=15))

    def worst_mistakes(self, most: int = 48) -> list[tuple[Outcome, Image.Image]]:
        wrong = [outcome for outcome in self.outcomes if outcome.label != outcome.predicted]
        worst = []
        for outcome in sorted(wrong, key=lambda outcome: outcome.label_probability)[:most]:
            image = open_image(self._folder / outcome.path, _THUMBNAIL)
            image.thumbnail((_THUMBNAIL, _THUMBNAIL))
            worst.append((outcome, image))
        return worst

    def write_report(self, folder: Path) -> None:
        """Write predictions.csv, per_class.csv, confusions.csv and mistakes.html."""
        rows: list[Any] = [(*outcome, None) for outcome in self.outcomes]
        rows += [(path, None, None, None, None, reason) for path, reason in self.unreadable.items()]
        write_csv(folder / "predictions.csv", [*Outcome._fields, "error"], rows)

        pairs, images = self.confusions(), Counter(outcome.label for outcome in self.outcomes)
        recalls = [(label, count, pairs[label, label] / count) for label, count in images.items()]
        write_csv(folder / "per_class.csv", ["label", "images", "recall"], sorted(recalls, key=lambda row: row[2]))
        confused = [(label, other, count) for (label, other), count in pairs.most_common() if label != other]
        write_csv(folder / "confusions.csv", ["label", "predicted", "images"], confused)
        write_page(
            folder / "mistakes.html",
            "finetune/pages/mistakes.html.jinja",
            title="Worst mistakes",
            wrong=sum(count for *_, count in confused),
            total=len(self.outcomes),
            mistakes=[(outcome, _as_base64(image)) for outcome, image in self.worst_mistakes()],
        )

    def _collect(self, trainer: Trainer, loader: Any, names: Any) -> None:
        dataset: ImageSet = loader.dataset
        rows, self._rows = dict(zip(loader.sampler, torch.cat(self._rows).tolist(), strict=False)), []
        for share in ranks_of(trainer).gather(rows):
            rows = rows | share
        self._folder, self.unreadable = dataset.folder, dataset.unreadable
        self.outcomes = [
            Outcome(dataset.samples[index].path, dataset.samples[index].label, names[int(predicted)], *chances)
            for index, (predicted, *chances) in sorted(rows.items())
        ]


def _as_base64(image: Image.Image) -> str:
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return base64.b64encode(jpeg.getvalue()).decode()
