"""What leave-one-out predictions say for each task: a score, and how doubtful each label is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import compress
from typing import ClassVar, override

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.finetune.multilabel import THRESHOLD, mean_average_precision
from rgc_lightning.finetune.regression import r2_by_target
from rgc_lightning.gaussian.held_out import leave_out_classes, leave_out_numbers
from rgc_lightning.gaussian.tuning import BinaryCrossEntropy, CrossEntropy, calibrate
from rgc_lightning.images.labels import JOINER
from rgc_lightning.images.listing import Task

_SHARPENINGS = (1, 1.25, 1.5, 2, 3)
_WRONG_SHARES = torch.logspace(-4, math.log10(0.5), 16, dtype=torch.float64, device="cpu")[:, None]


class HeldOut(ABC):
    """Predicts each image from the `features` [N, D] and `targets` of all images outside its group.

    Attributes:
        score_name: The name of `score` in a table.
        are_judged: Whether other groups say anything about each image [N].
    """

    score_name: ClassVar[str]

    def __init__(self, features: Tensor, targets: Tensor, groups: Tensor, names: list[str]) -> None:
        self._targets, self._names = targets, names
        self.are_judged = self._judged(groups)
        if self.are_judged.any():
            self._predict(features, groups)

    def score(self, rows: Sequence[int]) -> float:
        """Return the task's metric over the images at `rows`. Higher is better."""
        judged = torch.tensor(rows)[self.are_judged[list(rows)]]
        return self._score(judged) if len(judged) else 0.0

    def suspects(self) -> list[tuple[int, str, float]]:
        """Return each judged image's row, suggested label and probability of a wrong label, likeliest first."""
        if not self.are_judged.any():
            return []
        log_odds, suggested = self._doubts()
        order, chances = log_odds.argsort(descending=True, stable=True), log_odds.sigmoid().tolist()
        return [(row, suggested[row], chances[row]) for row in order[self.are_judged[order]].tolist()]

    def _judged(self, groups: Tensor) -> Tensor:
        return (groups != groups[0]).any().expand(len(groups))

    @abstractmethod
    def _predict(self, features: Tensor, groups: Tensor) -> None: ...

    @abstractmethod
    def _score(self, rows: Tensor) -> float: ...

    @abstractmethod
    def _doubts(self) -> tuple[Tensor, list[str]]:
        """Return the log odds [N] that each given label is wrong, and the label that the other images suggest."""


class _Classes(HeldOut):
    score_name = "accuracy"

    @override
    def _judged(self, groups: Tensor) -> Tensor:
        classes = torch.stack([self._targets, groups]).unique(dim=1)[0]
        return (classes.bincount()[self._targets] > 1) & (classes != classes[0]).any()

    @override
    def _predict(self, features: Tensor, groups: Tensor) -> None:
        self._present, self._labels, counts = self._targets.unique(return_inverse=True, return_counts=True)
        judged, log_priors = self.are_judged, counts.double().log()
        logits = leave_out_classes(features, self._labels, groups, judged)
        scale = calibrate(logits[judged], CrossEntropy(self._labels[judged], log_priors)).scale
        self._logits = scale * logits + log_priors

    @override
    def _score(self, rows: Tensor) -> float:
        return float((self._logits[rows].argmax(1) == self._labels[rows]).double().mean())

    @override
    def _doubts(self) -> tuple[Tensor, list[str]]:
        given = self._labels[:, None]
        margins = (self._logits - self._logits.gather(1, given)).scatter_(1, given, -math.inf)
        against = [(factor * margins).logsumexp(1) for factor in _SHARPENINGS]
        suggested = [self._names[index] for index in self._present[self._logits.argmax(1)].tolist()]
        return _wrong_label_odds(against, len(self._present) - 1, self.are_judged), suggested


class _Labels(HeldOut):
    score_name = "map"

    @override
    def _predict(self, features: Tensor, groups: Tensor) -> None:
        outputs, positives = leave_out_numbers(features, self._targets, groups).double(), self._targets.double()
        scale, shift, _ = calibrate(outputs, BinaryCrossEntropy(positives, 1 - positives).smoothed())
        self._logits = outputs * scale + shift

    @override
    def _score(self, rows: Tensor) -> float:
        return float(mean_average_precision(self._logits[rows].sigmoid(), self._targets[rows].long()))

    @override
    def _doubts(self) -> tuple[Tensor, list[str]]:
        """An image is as doubtful as the most doubtful of its labels, present or absent."""
        against = self._logits * (1 - 2 * self._targets)
        log_odds = _wrong_label_odds([factor * against for factor in _SHARPENINGS], 1, self.are_judged)
        are_on = (self._logits.sigmoid() >= THRESHOLD).tolist()
        return log_odds.amax(1), [JOINER.join(sorted(compress(self._names, row))) for row in are_on]


class _Numbers(HeldOut):
    score_name = "r2"
    # The odds assume that errors are normal, and that one label in twenty is wrong by five times as much.
    _WRONG_SHARE, _WIDENING = 0.05, 5

    @override
    def _predict(self, features: Tensor, groups: Tensor) -> None:
        targets = self._targets.double()
        low, high = targets.quantile(targets.new_tensor([0.05, 0.95]), 0)
        # Outliers are drawn in, so that they spoil neither their neighbours' predictions nor the score.
        self._bounded = targets.clamp(2 * low - high, 2 * high - low).where(high > low, targets)
        mean, std = self._bounded.mean(0), self._bounded.std(0, correction=0).clamp(min=1e-300)
        self._values = leave_out_numbers(features, (self._bounded - mean) / std, groups) * std + mean

    @override
    def _score(self, rows: Tensor) -> float:
        return float(r2_by_target(self._values[rows], self._bounded[rows]).mean())

    @override
    def _doubts(self) -> tuple[Tensor, list[str]]:
        errors = (self._values - self._targets).abs()
        # A mean would let one mistyped number hide the others, and a median is zero if most of the numbers are.
        spread = errors.minimum(errors.quantile(0.95, 0)).square().mean(0).sqrt().clamp(min=1e-300)
        prior = math.log(self._WRONG_SHARE / (1 - self._WRONG_SHARE) / self._WIDENING)
        log_odds = prior + (errors / spread).amax(1).square() * (1 - self._WIDENING**-2) / 2
        return log_odds, [JOINER.join(f"{value:.6g}" for value in row) for row in self._values.tolist()]


def _wrong_label_odds(candidates: list[Tensor], others: int, judged: Tensor) -> Tensor:
    """Return the log odds that each label is wrong, if some share of them was swapped for one of `others` at random.

    `candidates` are a model's log odds against the labels, ever sharper, since calibrating on wrong labels softens it.
    The share and the candidate are those under which the `judged` rows' labels are likeliest.
    """
    kept, swapped = (1 - _WRONG_SHARES).log(), (_WRONG_SHARES / others).log()
    likelihoods = [
        torch.logaddexp(kept + F.logsigmoid(-against), swapped + F.logsigmoid(against)).sum(1)
        for against in (each[judged].flatten()[: 2**20] for each in candidates)
    ]
    candidate, share = divmod(int(torch.cat(likelihoods).argmax()), len(_WRONG_SHARES))
    return candidates[candidate] + swapped[share] - kept[share]


HELD_OUT: dict[Task, type[HeldOut]] = {"multiclass": _Classes, "multilabel": _Labels, "regression": _Numbers}
