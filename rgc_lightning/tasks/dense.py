"""A head on every pixel or token.

Neighbouring positions are not independent, so a few are taken from each sample, and samples are held out whole.
"""

from abc import abstractmethod
from typing import override

import torch
from torch import Tensor

from rgc_lightning.capture.layers import Head
from rgc_lightning.capture.positions import grid_of, subsample
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.devices import send
from rgc_lightning.gaussian import Rows
from rgc_lightning.tasks.classification import Classification, is_softmax_loss
from rgc_lightning.tasks.multi_label import MultiLabel
from rgc_lightning.tasks.task import (
    Conditions,
    Options,
    Response,
    RunLength,
    StepTask,
    Wiring,
    is_sigmoid_loss,
    weighted,
)

_POSITIONS = 64  # of each sample


class _Dense(StepTask):
    most_held_out = 64 * _POSITIONS

    @abstractmethod
    def _strata(self, targets: Tensor, weights: Tensor) -> tuple[Tensor, int]:
        """Return a class [B, P] for each position, by which rare ones are kept, and the class of the ignored ones."""

    @override
    def sample_limit(self, run: RunLength) -> int:
        # A picture gives many rows, and costs much. A sentence gives few.
        is_picture = isinstance(self.head.layer, torch.nn.Conv2d)
        return run.sample_limit(self.head.num_outputs, *((96, 2000, 1 / 8) if is_picture else (512, 20_000, 1 / 4)))

    @override
    def add(self, response: Response, weights: Tensor, groups: Tensor) -> None:
        targets, strengths = self.read(response)
        weights, groups = (send(each, targets.device) for each in (weights, groups))
        strengths = weighted(strengths, weights)
        strata, ignored = self._strata(targets, strengths)
        inputs = self.head.features(response.call.inputs)
        for sample in range(len(targets)):
            kept, repeats = subsample(strata[sample], ignored, _POSITIONS)
            features = grid_of(self.head.layer, [inputs[sample]]).features(kept)
            rows = features, targets[sample, kept], (repeats * strengths[sample, kept].t()).t()
            self.summaries[0].update(Rows(*rows, groups[sample].expand(len(kept))))


class DenseClassification(_Dense, Classification):
    """One class for each position: a softmax, or a single logit for a binary mask."""

    name, score_name, by_class, weighs_rows = "dense classification", "miou", False, True

    def __init__(self, head: Head, wiring: Wiring, options: Options) -> None:
        super().__init__(head, wiring, options)
        self._areas = torch.zeros(self.classes + 1, dtype=torch.int64, device=head.device)  # the ignored come last

    @classmethod
    @override
    def matches(cls, response: Response) -> bool:
        return not response.is_pooled and (is_sigmoid_loss if response.shape[2] == 1 else is_softmax_loss)(response)

    @override
    def _strata(self, targets: Tensor, weights: Tensor) -> tuple[Tensor, int]:
        strata = targets.where(weights > 0, self.classes)
        self._areas.index_add_(0, strata.flatten(), torch.ones_like(strata).flatten())
        return strata, self.classes

    @override
    def merge(self, ranks: Ranks) -> None:
        super().merge(ranks)
        self._areas = ranks.sum(self._areas)

    @override
    def _softening(self, logits: Tensor, labels: Tensor, conditions: Conditions) -> float:
        return 1.0  # positions are rarely separable, so the calibrated head leaves gradient enough

    @override
    def _score(self, logits: Tensor, rows: Rows) -> Tensor:
        predicted, nothing = logits.argmax(1), torch.zeros_like(logits[0])
        # Class weights and Dice losses favour rare classes, but mIoU counts every position alike.
        numbers = self._model.numbers
        areas, masses = (
            nothing.index_add(0, numbers, send(each, nothing.device).double())
            for each in (self._areas[:-1], self.summaries[0].totals)
        )
        weights = rows.weights * (areas / masses)[rows.targets]
        both = nothing.index_add(0, predicted, weights * (predicted == rows.targets))
        either = nothing.index_add(0, predicted, weights).index_add(0, rows.targets, weights) - both
        return (both / either).nanmean()


class DenseMultiLabel(_Dense, MultiLabel):
    """A sigmoid for each label at each position, as for overlapping masks."""

    name = "dense multi-label classification"

    @classmethod
    @override
    def matches(cls, response: Response) -> bool:
        return not response.is_pooled and is_sigmoid_loss(response)

    @override
    def _strata(self, targets: Tensor, weights: Tensor) -> tuple[Tensor, int]:
        labels = targets.shape[2]
        strongest, rarest = (targets / targets.sum(1, keepdim=True).clamp(min=1)).max(2)
        return rarest.where(strongest > 0, labels).where((weights > 0).any(2), labels + 1), labels + 1

    @override
    def _multiplicities(self, rows: Rows) -> Tensor:
        # Rare labels are oversampled. A row's least weight says how many positions it stands for, `pos_weight` aside.
        return rows.weights.where(rows.weights > 0, torch.inf).amin(1, keepdim=True)
