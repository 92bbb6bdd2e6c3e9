"""Any number of labels for each image."""

from collections.abc import Iterator, Sequence
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.classification import MultilabelAveragePrecision, MultilabelF1Score
from torchmetrics.functional.classification import binary_average_precision, binary_f1_score
from torchmetrics.utilities import dim_zero_cat

from rgc_lightning.finetune.evaluation import OutputsOutcome
from rgc_lightning.finetune.objective import Objective, Top, most_likely
from rgc_lightning.finetune.outputs_evaluation import OutputsEvaluation
from rgc_lightning.images.labels import JOINER
from rgc_lightning.output.spreadsheet import Cell
from rgc_lightning.training.intervals import Interval, share_interval

THRESHOLD = 0.5


def mean_average_precision(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the mean over the labels that some image has. torchmetrics' own mean counts the others as zero."""
    columns = targets.any(0).nonzero().flatten().tolist()
    precisions = [_average_precision(probabilities[:, column], targets[:, column]) for column in columns]
    return torch.stack(precisions).mean() if precisions else probabilities.new_zeros(())


class _MeanAveragePrecision(MultilabelAveragePrecision):
    @override
    def compute(self) -> Any:
        return mean_average_precision(dim_zero_cat(self.preds), dim_zero_cat(self.target))


class MultilabelEvaluation(OutputsEvaluation):
    class_columns = ("label", "images", "average_precision", "f1")

    @override
    def _predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    @override
    def _text(self, predictions: Sequence[float]) -> str:
        pairs = zip(self.class_names, predictions, strict=True)
        return JOINER.join(sorted(name for name, chance in pairs if chance >= THRESHOLD))

    @override
    def _errors(self, predictions: Tensor, targets: Tensor) -> Tensor:
        gaps = (predictions - targets).abs()
        return gaps.where((predictions >= THRESHOLD) != targets.bool(), 0).sum(1)

    @override
    def _table(self) -> tuple[list[str], Iterator[Sequence[Cell]]]:
        header = ["label", "predicted", *(f"probability_{name}" for name in self.class_names)]
        return header, ((each.label, each.predicted, *each.predictions) for each in self.outcomes)

    @override
    def _class_rows(self, predictions: Tensor, targets: Tensor) -> Sequence[Sequence[Cell]]:
        rows = [
            (name, int(truth.sum()), float(_average_precision(chances, truth)), float(binary_f1_score(chances, truth)))
            for name, chances, truth in zip(self.class_names, predictions.T, targets.T, strict=True)
            if truth.any()
        ]
        return sorted(rows, key=lambda row: row[2])

    @override
    def interval(self) -> Interval | None:
        chances, truth = OutputsOutcome.stack(self.outcomes)
        return share_interval(lambda rows: float(mean_average_precision(chances[rows], truth[rows])), self.groups)

    @override
    def page_values(self, pictures: int) -> dict[str, Any]:
        chances, truth = OutputsOutcome.stack(self.outcomes)
        precisions: dict[Any, Any] = {name: precision for name, _, precision, _ in self._class_rows(chances, truth)}
        said, has = chances >= THRESHOLD, truth.bool()
        counts = torch.stack([said & has, ~said & has, said & ~has]).sum(1).T.tolist()
        rows = []
        for name, (found, missed, false) in zip(self.class_names, counts, strict=True):
            shares = (precisions.get(name, 0), name in precisions), (found, found + missed), (found, found + false)
            rows.append((name, *(_percent(*each) for each in shares), found, missed, false))
        rows.sort(key=lambda row: precisions.get(row[0], 2))  # labels that no image has come last
        return super().page_values(pictures) | {"labels": rows, "threshold": THRESHOLD}


class Multilabel(Objective):
    """A sigmoid for each label, under binary cross-entropy. `weights` are those of each label's positive images."""

    score, evaluation_class, predict_options = "val/map", MultilabelEvaluation, ("threshold",)

    def __init__(self, count: int, label_smoothing: float) -> None:
        f1 = MultilabelF1Score(count, THRESHOLD, average="micro", validate_args=False)
        super().__init__(count, label_smoothing, map=_MeanAveragePrecision(count, validate_args=False), f1=f1)

    @override
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs.float(), targets.float(), pos_weight=self.weights)

    @override
    def update_metrics(self, outputs: Tensor, targets: Tensor) -> None:
        for name in ("map", "f1"):
            self.metrics[name].update(outputs.sigmoid(), targets.long())
        self.metrics["loss"].update(F.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="none"))

    @override
    def balanced_weights(self, targets: Tensor) -> Tensor:
        positives = targets.sum(0)
        return (len(targets) - positives).clamp(min=1) / positives.clamp(min=1)

    @override
    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    @override
    def top(self, predictions: Tensor, names: list[str], top_k: int, threshold: float) -> Top:
        return most_likely(predictions, names, int((predictions >= threshold).sum()))

    @override
    def columns(self, names: list[str], top_k: int) -> list[str]:
        return ["label", *(f"probability_{name}" for name in names)]

    @override
    def cells(self, predictions: Tensor, top: Top) -> Sequence[Cell]:
        return [JOINER.join(name for name, _ in top), *predictions.tolist()]


def map_of(outcomes: Sequence[OutputsOutcome]) -> float:
    return float(mean_average_precision(*OutputsOutcome.stack(outcomes)))


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else ""


def _average_precision(probabilities: Tensor, targets: Tensor) -> Tensor:
    return binary_average_precision(probabilities, targets.long(), validate_args=False)
