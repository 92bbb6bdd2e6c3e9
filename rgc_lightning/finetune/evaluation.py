"""What a classifier got right and wrong, image by image."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error
from typing_extensions import override

from rgc_lightning.images.listing import Sample
from rgc_lightning.images.photo import read_photo
from rgc_lightning.output.pages import as_base64, write_page
from rgc_lightning.output.spreadsheet import write_csv
from rgc_lightning.training.evaluation import Evaluation

CONFUSION_MATRIX, WORST_MISTAKES = "report/confusion_matrix", "report/worst_mistakes"
_THUMBNAIL = 224


class ClassifierOutcome(NamedTuple):
    path: str
    label: str
    predicted: str
    probability: float  # of the predicted class
    label_probability: float


class ClassifierEvaluation(Evaluation[ClassifierOutcome]):
    """Reads the logits that an `ImageClassifier`'s steps return."""

    @override
    def _keep(self, logits: Tensor, batch: Any) -> Tensor:
        chances = logits.softmax(1)
        probability, predicted = chances.max(1)
        return torch.stack([predicted, probability, chances.gather(1, batch[1][:, None])[:, 0]], 1)

    @override
    def _rows(self, kept: list[Tensor]) -> Iterator[list[float]]:
        return iter(torch.cat(kept).tolist())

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

    def worst_mistakes(self, most: int = 48) -> list[tuple[ClassifierOutcome, Image.Image]]:
        wrong = [outcome for outcome in self.outcomes if outcome.label != outcome.predicted]
        worst = []
        for outcome in sorted(wrong, key=lambda outcome: outcome.label_probability)[:most]:
            image = read_photo(self.folder / outcome.path, _THUMBNAIL, self.decoding).image
            image.thumbnail((_THUMBNAIL, _THUMBNAIL))
            worst.append((outcome, image))
        return worst

    @override
    def write_report(self, folder: Path) -> None:
        """Write predictions.csv, per_class.csv, confusions.csv and mistakes.html."""
        rows: list[Any] = [(*outcome, None) for outcome in self.outcomes]
        rows += [(path, None, None, None, None, reason) for path, reason in self.unreadable.items()]
        write_csv(folder / "predictions.csv", [*ClassifierOutcome._fields, "error"], rows)

        pairs, images = self.confusions(), Counter(outcome.label for outcome in self.outcomes)
        recalls = [(label, count, pairs[label, label] / count) for label, count in images.items()]
        write_csv(folder / "per_class.csv", ["label", "images", "recall"], sorted(recalls, key=lambda row: row[2]))
        confused = [(label, other, count) for (label, other), count in pairs.most_common() if label != other]
        write_csv(folder / "confusions.csv", ["label", "predicted", "images"], confused)
        write_page(
            folder / "mistakes.html",
            "finetune/mistakes.html.jinja",
            title="Worst mistakes",
            wrong=sum(count for *_, count in confused),
            total=len(self.outcomes),
            mistakes=[(outcome, as_base64(image)) for outcome, image in self.worst_mistakes()],
        )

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
        mistakes = [
            wandb.Image(image, caption=f"{outcome.label}, taken for {outcome.predicted}")
            for outcome, image in self.worst_mistakes(24)
        ]
        return {CONFUSION_MATRIX: chart} | ({WORST_MISTAKES: mistakes} if mistakes else {})
