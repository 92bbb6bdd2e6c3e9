"""What a classifier got right and wrong, image by image."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error
from typing_extensions import override

from rgc_lightning.images.listing import Sample
from rgc_lightning.images.photo import read_photo
from rgc_lightning.output.pages import as_base64, write_page
from rgc_lightning.output.spreadsheet import Cell, write_csv
from rgc_lightning.training.evaluation import Evaluation

CONFUSION_MATRIX, WORST_MISTAKES = "report/confusion_matrix", "report/worst_mistakes"
_THUMBNAIL = 224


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


_Outcome = TypeVar("_Outcome", ClassifierOutcome, OutputsOutcome)


class _ImageEvaluation(Evaluation[_Outcome]):
    """Reads the outputs that an `ImageClassifier`'s steps return, and shows the worst mistakes."""

    @abstractmethod
    def _mistakes(self) -> list[_Outcome]:
        """Return the outcomes that are wrong, worst first."""

    @override
    def _rows(self, kept: list[Tensor]) -> Iterator[list[float]]:
        return iter(torch.cat(kept).tolist())

    def worst_mistakes(self, most: int = 48) -> list[tuple[_Outcome, Image.Image]]:
        worst = []
        for outcome in self._mistakes()[:most]:
            image = read_photo(self.folder / outcome.path, _THUMBNAIL, self.decoding).image
            image.thumbnail((_THUMBNAIL, _THUMBNAIL))
            worst.append((outcome, image))
        return worst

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
        write_page(
            folder / "mistakes.html",
            "finetune/mistakes.html.jinja",
            title="Worst mistakes",
            wrong=len(self._mistakes()),
            total=len(self.outcomes),
            mistakes=[(outcome, as_base64(image)) for outcome, image in self.worst_mistakes()],
        )


class ClassifierEvaluation(_ImageEvaluation[ClassifierOutcome]):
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

    def confusions(self) -> Counter[tuple[str, str]]:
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
        pairs, images = self.confusions(), Counter(outcome.label for outcome in self.outcomes)
        recalls = [(label, count, pairs[label, label] / count) for label, count in images.items()]
        write_csv(folder / "per_class.csv", ["label", "images", "recall"], sorted(recalls, key=lambda row: row[2]))
        confused = [(label, other, count) for (label, other), count in pairs.most_common() if label != other]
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


class OutputsEvaluation(_ImageEvaluation[OutputsOutcome]):
    """For tasks that have a target for each output."""

    class_columns: ClassVar[tuple[str, ...]]  # of per_class.csv

    def _predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    @abstractmethod
    def _text(self, predictions: Sequence[float]) -> str:
        """Return one image's `predictions` in the form of its label."""

    @abstractmethod
    def _errors(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return how wrong each image is [N], or zero if it is right."""

    @abstractmethod
    def _table(self) -> tuple[list[str], Iterator[Sequence[Cell]]]:
        """Return the columns and the rows of predictions.csv."""

    @abstractmethod
    def _class_rows(self, predictions: Tensor, targets: Tensor) -> Sequence[Sequence[Cell]]:
        """Return the rows of per_class.csv, worst first."""

    @override
    def _keep(self, outputs: Tensor, batch: Any) -> Tensor:
        return torch.stack([self._predictions(outputs), batch[1].view_as(outputs)], 1)

    @override
    def _outcome(self, sample: Sample, row: Any) -> OutputsOutcome:
        return OutputsOutcome(sample.path, sample.label, self._text(row[0]), *row)

    @override
    def _mistakes(self) -> list[OutputsOutcome]:
        errors, order = self._errors(*OutputsOutcome.stack(self.outcomes)).sort(descending=True)
        return [self.outcomes[index] for index in order[errors > 0].tolist()]

    @override
    def write_report(self, folder: Path) -> None:
        """Write predictions.csv, per_class.csv and mistakes.html."""
        self._write_images(folder, *self._table())
        write_csv(folder / "per_class.csv", self.class_columns, self._class_rows(*OutputsOutcome.stack(self.outcomes)))
