"""One number or several for each image, in any unit."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics.functional import r2_score
from torchmetrics.regression import MeanAbsoluteError, R2Score

from rgc_lightning.devices import send
from rgc_lightning.finetune.evaluation import OutputsOutcome
from rgc_lightning.finetune.network import head_names
from rgc_lightning.finetune.objective import Objective, Top
from rgc_lightning.finetune.outputs_evaluation import OutputsEvaluation
from rgc_lightning.images.labels import JOINER
from rgc_lightning.output.charts import scatter
from rgc_lightning.output.spreadsheet import Cell
from rgc_lightning.training.intervals import Interval, r2_interval

_MOST_CHARTS, _MOST_DOTS = 6, 500


class _R2Score(R2Score):
    @override
    def compute(self) -> Tensor:
        return super().compute() if self.total > 1 else self.residual.new_zeros(())  # one image has no variance


class RegressionEvaluation(OutputsEvaluation):
    class_columns = ("target", "mae", "r2")

    @override
    def _text(self, predictions: Sequence[float]) -> str:
        return JOINER.join(f"{value:.6g}" for value in predictions)

    @override
    def _errors(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return ((predictions - targets) / _spread(targets)).square().sum(1)

    @override
    def _table(self) -> tuple[list[str], Iterator[Sequence[Cell]]]:
        header = [f"{kind}_{name}" for kind in ("true", "predicted") for name in self.class_names]
        return header, (_unrounded([*each.targets, *each.predictions]) for each in self.outcomes)

    @override
    def _class_rows(self, predictions: Tensor, targets: Tensor) -> Sequence[Sequence[Cell]]:
        errors, scores = (
            _unrounded((predictions - targets).abs().mean(0).tolist()),
            r2_by_target(predictions, targets).tolist(),
        )
        return sorted(zip(self.class_names, errors, scores, strict=True), key=lambda row: row[2])

    @override
    def interval(self) -> Interval | None:
        predictions, targets = OutputsOutcome.stack(self.outcomes)
        return r2_interval(lambda rows: float(r2_by_target(predictions[rows], targets[rows]).mean()), self.groups)

    @override
    def page_values(self, pictures: int) -> dict[str, Any]:
        rows: Any = self._class_rows(*OutputsOutcome.stack(self.outcomes))
        drawn, scatters = self.outcomes[:: math.ceil(len(self.outcomes) / _MOST_DOTS)], []
        for name, *_ in rows[:_MOST_CHARTS]:
            column = self.class_names.index(name)
            scatters.append(scatter(name, [(each.targets[column], each.predictions[column]) for each in drawn]))
        targets = [(name, float(error), f"{r2:.3f}") for name, error, r2 in rows]
        return super().page_values(pictures) | {"targets": targets, "scatters": scatters, "wrong": None}


class Regression(Objective):
    """Squared error. The network predicts standardised targets, so that one learning rate suits every unit."""

    score, evaluation_class, output_name = "val/r2", RegressionEvaluation, "values"

    def __init__(self, count: int, label_smoothing: float) -> None:
        super().__init__(count, label_smoothing, r2=_R2Score(), mae=MeanAbsoluteError())
        # The targets' means and standard deviations [2, K]. As buffers they would be rounded by half precision.
        self._moments: Tensor | None = None

    @override
    def forward(self, raw: Tensor) -> Tensor:
        mean, std = self._moments_on(raw.device)
        return raw.float() * std + mean

    @override
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._squared_errors(outputs, targets).mean()

    @override
    def update_metrics(self, outputs: Tensor, targets: Tensor) -> None:
        (mean, std), targets = self._moments_on(outputs.device), targets.view_as(outputs)
        self.metrics["r2"].update((outputs - mean) / std, (targets - mean) / std)  # it sums squares in float32
        self.metrics["mae"].update(outputs, targets)
        self.metrics["loss"].update(self._squared_errors(outputs, targets))

    @override
    def balanced_weights(self, targets: Tensor) -> Tensor:
        raise ValueError("Regression has no classes, so `class_weights` cannot apply to it.")

    @override
    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    @override
    def top(self, predictions: Tensor, names: list[str], top_k: int, threshold: float) -> Top:
        return list(zip(names, predictions.tolist(), strict=True))

    @override
    def columns(self, names: list[str], top_k: int) -> list[str]:
        return [f"predicted_{name}" for name in names]

    @override
    def cells(self, predictions: Tensor, top: Top) -> Sequence[Cell]:
        return _unrounded(predictions.tolist())

    @override
    def adapt_to(self, targets: Tensor) -> None:
        if self._moments is None:  # a head that is trained further keeps its scale
            self._moments = torch.stack([targets.double().mean(0), _spread(targets.double())]).float()

    @override
    def settings(self) -> dict[str, Any]:
        mean, std = self._moments_on(torch.device("cpu")).tolist()
        return {"target_mean": mean, "target_std": std}

    @override
    def load_settings(self, settings: dict[str, Any]) -> None:
        self._moments = torch.tensor([settings["target_mean"], settings["target_std"]], dtype=torch.float32)

    @override
    def folded_into(self, network: nn.Module) -> nn.Module:
        network = copy.deepcopy(network)
        for head in map(network.get_submodule, head_names(network)):
            weight, bias = head.get_parameter("weight").data, getattr(head, "bias", None)
            if bias is None:
                raise ValueError("This backbone's head has no bias to hold the targets' mean. Use --format onnx.")
            mean, std = self._moments_on(weight.device)
            weight.mul_(std.view(-1, *[1] * (weight.ndim - 1)))
            bias.data.mul_(std).add_(mean)
        return network

    def _moments_on(self, device: torch.device) -> Tensor:
        moments = torch.tensor([[0.0], [1.0]]).repeat(1, self.count) if self._moments is None else self._moments
        return send(moments, device)

    def _squared_errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = (outputs - targets.view_as(outputs)) / self._moments_on(outputs.device)[1]
        return errors.square() if self.weights is None else errors.square() * self.weights


def r2_of(outcomes: Sequence[OutputsOutcome]) -> float:
    return float(r2_by_target(*OutputsOutcome.stack(outcomes)).mean())


def r2_by_target(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return each target's R² [K]."""
    if len(targets) < 2:
        return targets.new_zeros(targets.shape[1])
    # torchmetrics takes sums of squares below a fixed bound for zero, whatever the unit.
    mean, std = targets.mean(0), _spread(targets)
    return r2_score((predictions - mean) / std, (targets - mean) / std, multioutput="raw_values").view(-1)


def _spread(targets: Tensor) -> Tensor:
    std = targets.std(0, correction=0)
    return std.where(std > 0, 1)


def _unrounded(values: list[float]) -> list[Any]:
    """A CSV rounds floats to 8 decimal places, which may be all of a small unit. These keep their digits."""
    return list(np.array(values, np.float32))
