"""What leave-one-out predictions say for each task: a score, and how doubtful each label is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from rgc_lightning.finetune.multilabel import THRESHOLD, mean_average_precision
from rgc_lightning.finetune.regression import r2_by_target
from rgc_lightning.gaussian.held_out import held_out_predictions
from rgc_lightning.gaussian.tuning import BinaryCrossEntropy, CrossEntropy, calibrate
from rgc_lightning.images.labels import JOINER
from rgc_lightning.images.listing import Task


class HeldOut(ABC):
    """Predicts each image from the `features` [N, D] and `targets` of all images outside its group.

    Attributes:
        score_name: The name of `score` in a table.
        are_judged: False [N] for an image that no other group can say anything about.
    """

    score_name: ClassVar[str]

    def __init__(self, features: Tensor, targets: Tensor, groups: Tensor, names: list[str]) -> None:
        self._targets, self._names = targets, names
        self.are_judged = self._judged(groups)
        self._outputs = held_out_predictions(features, self._regressed(), groups).double()

    @abstractmethod
    def score(self, rows: Sequence[int]) -> float:
        """Return the task's metric over the images at `rows`. Higher is better."""

    def suspects(self) -> list[tuple[int, str, float]]:
        """Return each judged image's row, suggested label and probability of another label, likeliest first."""
        if not self.are_judged.any():
            return []
        log_odds, suggested = self._doubts()
        order, chances = log_odds.argsort(descending=True, stable=True), log_odds.sigmoid().tolist()
        return [(row, suggested[row], chances[row]) for row in order[self.are_judged[order]].tolist()]

    @abstractmethod
    def _doubts(self) -> tuple[Tensor, list[str]]:
        """Return the log odds [N] against each given label, and the label that the other images suggest."""

    def _regressed(self) -> Tensor:
        return self._targets

    def _judged(self, groups: Tensor) -> Tensor:
        return (groups != groups[0]).any().expand(len(groups))


class _Classes(HeldOut):
    score_name = "accuracy"

    @override
    def score(self, rows: Sequence[int]) -> float:
        return float((self._outputs.argmax(1) == self._targets)[list(rows)].double().mean())

    @override
    def _doubts(self) -> tuple[Tensor, list[str]]:
        judged, offsets = self.are_judged, torch.zeros_like(self._outputs[0])
        logits = self._outputs * calibrate(self._outputs[judged], CrossEntropy(self._targets[judged], offsets)).scale
        given = self._targets[:, None]
        log_odds = logits.scatter(1, given, -math.inf).logsumexp(1) - logits.gather(1, given)[:, 0]
        return log_odds, [self._names[index] for index in logits.argmax(1).tolist()]

    @override
    def _regressed(self) -> Tensor:
        return F.one_hot(self._targets, len(self._names)).float()

    @override
    def _judged(self, groups: Tensor) -> Tensor:
        classes = torch.stack([self._targets, groups]).unique(dim=1)[0]
        return classes.bincount()[self._targets] > 1


class _Labels(HeldOut):
    score_name = "map"

    @override
    def score(self, rows: Sequence[int]) -> float:
        return float(mean_average_precision(self._logits[list(rows)].sigmoid(), self._targets[list(rows)].long()))

    @override
    def _doubts(self) -> tuple[Tensor, list[str]]:
        """An image is as doubtful as the most doubtful of its labels, present or absent."""
        logits = self._logits
        are_on = (logits.sigmoid() >= THRESHOLD).tolist()
        suggested = [JOINER.join(sorted(compress(self._names, row))) for row in are_on]
        return (logits * (1 - 2 * self._targets)).amax(1), suggested

    @cached_property
    def _logits(self) -> Tensor:
        positives = self._targets.double()
        scale, shift, _ = calibrate(self._outputs, BinaryCrossEntropy(positives, 1 - positives).smoothed())
        return self._outputs * scale + shift


class _Numbers(HeldOut):
    score_name = "r2"
    # The odds assume that errors are normal, and that one label in twenty is wrong by five times as much.
    _WRONG_SHARE, _WIDENING = 0.05, 5

    @override
    def score(self, rows: Sequence[int]) -> float:
        return float(r2_by_target(self._outputs[list(rows)], self._standardised[list(rows)]).mean())

    @override
    def _doubts(self) -> tuple[Tensor, list[str]]:
        errors = (self._values - self._targets).abs()
        # A mean would let one mistyped number hide the others, and a median is zero if most of the numbers are.
        spread = errors.minimum(errors.quantile(0.95, 0)).square().mean(0).sqrt().clamp(min=1e-300)
        prior = math.log(self._WRONG_SHARE / (1 - self._WRONG_SHARE) / self._WIDENING)
        log_odds = prior + (errors / spread).amax(1).square() * (1 - self._WIDENING**-2) / 2
        return log_odds, [JOINER.join(f"{value:.6g}" for value in row) for row in self._values.tolist()]

    @override
    def _regressed(self) -> Tensor:
        """Standardise the targets, with outliers drawn in so that they spoil neither predictions nor score."""
        targets = self._targets.double()
        low, high = targets.quantile(targets.new_tensor([0.05, 0.95]), 0)
        targets = targets.clamp(2 * low - high, 2 * high - low).where(high > low, targets)
        self._mean, self._std = targets.mean(0), targets.std(0, correction=0).clamp(min=1e-300)
        self._standardised = (targets - self._mean) / self._std
        return self._standardised

    @cached_property
    def _values(self) -> Tensor:
        return self._outputs * self._std + self._mean


HELD_OUT: dict[Task, type[HeldOut]] = {"multiclass": _Classes, "multilabel": _Labels, "regression": _Numbers}
