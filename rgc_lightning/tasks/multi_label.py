"""Any number of labels for each sample, with a sigmoid for each."""

import math
from typing import override

import torch
from torch import Tensor

from rgc_lightning.gaussian import LinearHead, Rows
from rgc_lightning.gaussian.least_squares import LeastSquares
from rgc_lightning.gaussian.tuning import BinaryCrossEntropy, calibrate
from rgc_lightning.tasks.regression import Regression
from rgc_lightning.tasks.task import Conditions, Response, is_sigmoid_loss

_FAR = 8  # a logit at which a sigmoid has all but saturated, and bfloat16 still has a gradient
_LEAK = 1 / (math.exp(_FAR) - 1)


class MultiLabel(Regression):
    """Ridge regression on the labels, then Platt scaling of each label's held-out predictions."""

    name, score_name, rescales_batches = "multi-label classification", "map", True

    @classmethod
    @override
    def matches(cls, response: Response) -> bool:
        return response.is_pooled and not response.call.feeds_layer and is_sigmoid_loss(response)

    @override
    def read(self, response: Response) -> tuple[Tensor, Tensor]:
        # Binary cross-entropy's gradient is negative * sigmoid - positive * (1 - sigmoid), with `pos_weight` included.
        low, middle, high = map(response.at_logit, (-_FAR, 0, _FAR))
        leak = (high - low) * _LEAK
        positive, negative = (leak - low).clamp(min=0), (high + leak).clamp(min=0)
        # A Dice loss has no gradient far out, so there the side is read from the middle.
        positive, negative = (
            torch.maximum(positive, negative - 2 * middle).where(middle < 0, positive),
            torch.maximum(negative, positive + 2 * middle).where(middle > 0, negative),
        )
        weights = positive + negative
        self.counts["not finite"] += weights.isnan().any(2).sum()
        return (positive / weights).nan_to_num().round(decimals=3), weights

    @override
    def _present(self, model: LeastSquares) -> Tensor:
        return model.mean > 0

    @override
    def _calibrated(self, head: LinearHead, rows: Rows, conditions: Conditions) -> tuple[LinearHead, Tensor]:
        positives, negatives = (rows.weights.double() * share for share in (rows.targets, 1 - rows.targets))
        loss = BinaryCrossEntropy(positives, negatives).smoothed()
        scale, shift, least = calibrate(rows.features, loss)
        prior = torch.zeros_like(shift) + loss.first_shift()
        skill = 1 - least.sum() / loss.expand(rows.features, 0 * scale, prior).value.sum()
        if conditions.calibration == "none":
            scale, shift = torch.ones_like(scale), torch.zeros_like(shift)
        else:
            shift = shift - prior * (self.options.priors == "uniform")
            scale, shift = scale / self.wiring.gain, shift / self.wiring.gain
        figures = torch.stack([scale.median(), _mean_average_precision(rows, self._multiplicities(rows)), skill])
        return head.scaled(scale, shift), figures

    def _multiplicities(self, rows: Rows) -> Tensor:
        """Return how much each of `rows` counts in the score [R, 1]."""
        return torch.ones_like(rows.weights[:, :1])


def _mean_average_precision(rows: Rows, multiplicities: Tensor) -> Tensor:
    """Return the mean over the labels that have a positive row, for `rows` whose features are predictions."""
    order = rows.features.argsort(0, descending=True)
    counts = (multiplicities.double() * (rows.weights > 0)).gather(0, order)
    hits = (rows.targets >= 0.5).gather(0, order) * counts
    precisions = hits.cumsum(0) / counts.cumsum(0).clamp(min=1e-30)
    return ((precisions * hits).sum(0) / hits.sum(0)).nanmean()
