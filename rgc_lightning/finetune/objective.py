"""All that `ImageClassifier` does differently for each task: the loss, the metrics and the predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassAccuracy

from rgc_lightning.finetune.evaluation import ClassifierEvaluation
from rgc_lightning.output.spreadsheet import Cell
from rgc_lightning.training.evaluation import Evaluation

Top = list[tuple[str, float]]  # names with their probabilities or values


class Objective(nn.Module, ABC):
    """Follows the network, and takes its raw outputs [B, K] to the model's. It adds nothing to the `state_dict`.

    Attributes:
        score: The metric that ranks checkpoints; higher is better.
        evaluation_class: What writes the report of `validate` and `test`.
        predict_options: Those of `predict` that apply.
        output_name: Of an ONNX export.
        weights: The loss's weight for each class or label, if there are any.
    """

    score: ClassVar[str]
    evaluation_class: ClassVar[type[Evaluation]]
    predict_options: ClassVar[tuple[str, ...]] = ()
    output_name: ClassVar[str] = "logits"
    weights: Tensor | None

    def __init__(self, count: int, label_smoothing: float, **metrics: Metric) -> None:
        super().__init__()
        self.count, self.label_smoothing = count, label_smoothing
        # Not `log(sync_dist=True)` for the loss, which rounds the row count of uneven ranks.
        self.metrics: Any = nn.ModuleDict({**metrics, "loss": MeanMetric(nan_strategy="disable")})
        self.register_buffer("weights", None, persistent=False)

    @override
    def forward(self, raw: Tensor) -> Tensor:
        return raw

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the training loss."""

    @abstractmethod
    def update_metrics(self, outputs: Tensor, targets: Tensor) -> None: ...

    @abstractmethod
    def balanced_weights(self, targets: Tensor) -> Tensor:
        """Return the `weights` [K] that make up for rare classes among the training `targets`."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """Return probabilities or values [B, K]."""

    @abstractmethod
    def top(self, predictions: Tensor, names: list[str], top_k: int, threshold: float) -> Top:
        """Return what is reported of one image's `predictions` [K]."""

    @abstractmethod
    def columns(self, names: list[str], top_k: int) -> list[str]:
        """Return the columns of `predict`'s CSV, between the path and the error."""

    @abstractmethod
    def cells(self, predictions: Tensor, top: Top) -> Sequence[Cell]:
        """Return one image's cells in those columns."""

    def adapt_to(self, targets: Tensor) -> None:
        """Take what is needed from the training `targets`, before the first step."""

    def settings(self) -> dict[str, Any]:
        """Return what `adapt_to` took, for a checkpoint."""
        return {}

    def load_settings(self, settings: dict[str, Any]) -> None: ...

    def folded_into(self, network: nn.Module) -> nn.Module:
        """Return a plain `network` that gives the model's outputs by itself."""
        return network


class Multiclass(Objective):
    """One class for each image, under cross-entropy."""

    score, evaluation_class, predict_options = "val/acc", ClassifierEvaluation, ("top_k",)

    def __init__(self, count: int, label_smoothing: float) -> None:
        super().__init__(count, label_smoothing, acc=MulticlassAccuracy(count, average="micro", validate_args=False))

    @override
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, self.weights, label_smoothing=self.label_smoothing)

    @override
    def update_metrics(self, outputs: Tensor, targets: Tensor) -> None:
        self.metrics["acc"].update(outputs, targets)
        self.metrics["loss"].update(F.cross_entropy(outputs, targets, reduction="none"))

    @override
    def balanced_weights(self, targets: Tensor) -> Tensor:
        counts = targets.bincount(minlength=self.count)
        # A class with no image gets none, or label smoothing would pull every row towards it.
        return (counts.sum() / counts.count_nonzero() / counts).nan_to_num(posinf=0)

    @override
    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    @override
    def top(self, predictions: Tensor, names: list[str], top_k: int, threshold: float) -> Top:
        return most_likely(predictions, names, min(top_k, len(names)))

    @override
    def columns(self, names: list[str], top_k: int) -> list[str]:
        ranks = ["", *(f"_{rank}" for rank in range(2, min(top_k, len(names)) + 1))]
        return [column + rank for rank in ranks for column in ("label", "probability")]

    @override
    def cells(self, predictions: Tensor, top: Top) -> Sequence[Cell]:
        return [cell for pair in top for cell in pair]


def most_likely(probabilities: Tensor, names: list[str], count: int) -> Top:
    best = torch.topk(probabilities, count)
    return [(names[index], chance) for index, chance in zip(best.indices.tolist(), best.values.tolist(), strict=True)]
