"""What a classifier got right and wrong, image by image."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, override

import torch
from PIL import Image
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

from rgc_lightning.finetune.confusions import Confusions, matrices
from rgc_lightning.images.listing import Sample
from rgc_lightning.images.thumbnails import read_thumbnails
from rgc_lightning.output.pages import as_base64, write_page
from rgc_lightning.output.spreadsheet import Cell, write_csv
from rgc_lightning.training.evaluation import Evaluation
from rgc_lightning.training.intervals import Interval, accuracy_interval

CONFUSION_MATRIX, WORST_MISTAKES = "report/confusion_matrix", "report/worst_mistakes"


class ClassifierOutcome(NamedTuple):
    path: str
    label: str
    predicted: str
    probability: float  # of the predicted class
    label_probability: float


class OutputsOutcome(NamedTuple):
    path: str
    label: str
    predicted: str
    predictions: list[float]  # a probability or a value for each output
    targets: list[float]

    @staticmethod
    def stack(outcomes: Sequence["OutputsOutcome"]) -> tuple[Tensor, Tensor]:
        """Return the predictions [N, K] and the targets [N, K]."""
        predictions, targets = torch.tensor([each[-2:] for each in outcomes], dtype=torch.float64).unbind(1)
        return predictions, targets


class ImageEvaluation[Outcome: (ClassifierOutcome, OutputsOutcome)](Evaluation[Outcome]):
    """Reads the outputs that an `ImageClassifier`'s steps return, and shows the worst mistakes."""

    @abstractmethod
    def _mistakes(self) -> list[Outcome]:
        """Return the outcomes that are wrong, worst first."""

    def worst_mistakes(self, most: int) -> list[tuple[Outcome, Image.Image]]:
        worst = self._mistakes()[:most]
        return list(zip(worst, read_thumbnails(self.folder, [each.path for each in worst], self.decoding), strict=True))

    @override
    def page_values(self, pictures: int) -> dict[str, Any]:
        return {
            "sections": "finetune/sections.html.jinja",
            "wrong": len(self._mistakes()),
            "total": len(self.outcomes),
            "mistakes": [(outcome, as_base64(image)) for outcome, image in self.worst_mistakes(pictures)],
        }

    @override
    def media(self) -> dict[str, Any]:
        import wandb

        mistakes = [
            wandb.Image(image, caption=f"{outcome.label}, taken for {outcome.predicted}")
            for outcome, image in self.worst_mistakes(24)
        ]
        return {WORST_MISTAKES: mistakes} if mistakes else {}

    def _write_images(self, folder: Path, header: Sequence[str], rows: Iterator[Sequence[Cell]]) -> None:
        """Write mistakes.html, and predictions.csv with each outcome's cells between its path and its error."""
        lines = [[outcome.path, *next(rows), None] for outcome in self.outcomes]
        lines += [[path, *[None] * len(header), reason] for path, reason in self.unreadable.items()]
        write_csv(folder / "predictions.csv", ["path", *header, "error"], lines)
        values = self.page_values(pictures=48)
        write_page(folder / "mistakes.html", "finetune/mistakes.html.jinja", title="Worst mistakes", **values)


class ClassifierEvaluation(ImageEvaluation[ClassifierOutcome]):
    """For one class for each image."""

    @override
    def _keep(self, logits: Tensor, batch: Any) -> Tensor:
        chances = logits.softmax(1)
        probability, predicted = chances.max(1)
        return torch.stack([predicted, probability, chances.gather(1, batch[1][:, None])[:, 0]], 1)

    @override
    def _outcome(self, sample: Sample, row: Any) -> ClassifierOutcome:
        predicted, *chances = row
        return ClassifierOutcome(sample.path, sample.label, self.class_names[int(predicted)], *chances)

    @override
    def figures(self) -> dict[str, float]:
        return {"calibration_error": self.calibration_error()}

    @override
    def interval(self) -> Interval:
        return accuracy_interval(1 - len(self._mistakes()) / len(self.outcomes), self.groups)

    @override
    def page_values(self, pictures: int) -> dict[str, Any]:
        confusions = matrices(self.confusions(), self.class_names)
        return super().page_values(pictures) | {"confusions": confusions, "recalls": self.recalls()}

    def recalls(self) -> list[tuple[str, int, float]]:
        """Return each class that has images, with their number and its recall, worst first."""
        pairs, images = self.confusions(), Counter(outcome.label for outcome in self.outcomes)
        recalls = [(label, count, pairs[label, label] / count) for label, count in images.items()]
        return sorted(recalls, key=lambda row: row[2])

    def confusions(self) -> Confusions:
        """Return the number of images for each pair of true and predicted class that occurs."""
        return Counter((outcome.label, outcome.predicted) for outcome in self.outcomes)

    def calibration_error(self) -> float:
        """Return the expected calibration error of the predicted class, in 15 bins."""
        confidence = torch.tensor([outcome.probability for outcome in self.outcomes])
        correct = torch.tensor([outcome.label == outcome.predicted for outcome in self.outcomes])
        return float(binary_calibration_error(confidence, correct.long(), n_bins=15))

    @override
    def _mistakes(self) -> list[ClassifierOutcome]:
        wrong = (outcome for outcome in self.outcomes if outcome.label != outcome.predicted)
        return sorted(wrong, key=lambda outcome: outcome.label_probability)

    @override
    def write_report(self, folder: Path) -> None:
        """Write predictions.csv, per_class.csv, confusions.csv and mistakes.html."""
        self._write_images(folder, ClassifierOutcome._fields[1:], (outcome[1:] for outcome in self.outcomes))
        write_csv(folder / "per_class.csv", ["label", "images", "recall"], self.recalls())
        confused = [(*pair, count) for pair, count in self.confusions().most_common() if pair[0] != pair[1]]
        write_csv(folder / "confusions.csv", ["label", "predicted", "images"], confused)

    @override
    def media(self) -> dict[str, Any]:
        """Return the confusion matrix and the worst mistakes."""
        import wandb

        # Only the cells that occur: `wandb.plot.confusion_matrix` makes a row for every pair of classes.
        columns: list[Any] = ["Actual", "Predicted", "nPredictions"]
        table = wandb.Table(columns, [[*pair, count] for pair, count in self.confusions().items()])
        chart = wandb.plot_table(
            "wandb/confusion_matrix/v1", table, {name: name for name in columns}, {"title": "Confusions"}
        )
        return {CONFUSION_MATRIX: chart} | super().media()
