"""Ridge regression from a summary of the features, with exact leave-one-out."""

import torch
from torch import Tensor

from rgc_lightning.devices import send
from rgc_lightning.gaussian.discriminant import Fit, LinearHead, Ridge, solve, whitening
from rgc_lightning.gaussian.summary import FeatureSummary, group_blocks, in_blocks
from rgc_lightning.gaussian.tuning import search_ridge

# An output with under this share of the largest variance is taken to be in another unit, and counts like the largest.
_OTHER_UNIT = 1e-4


class LeastSquares:
    """Regresses the real targets of `summary` on its features. An unknown target counts as its output's mean.

    That shrinks an output by its share of known targets, which is undone if targets are `missing_at_random`.

    Attributes:
        centre: The mean of the features [D].
        mean: The mean of each output's known targets [K].
        cross: The covariance of each output with the features [K, D].
    """

    def __init__(self, summary: FeatureSummary, missing_at_random: bool = True) -> None:
        self.count, self.centre = summary.statistics.mass[0], summary.statistics.means[0]
        self.covariance, self._sample = summary.statistics.covariance, summary.sample
        with_targets, with_masks = summary.totals.T.chunk(2)
        self.known = with_masks[:, -1]
        self.mean = with_targets[:, -1] / self.known.clamp(min=1)
        self.cross = (with_targets - self.mean[:, None] * with_masks)[:, :-1] / self.count
        self._dilution = self.count / self.known.clamp(min=1) if missing_at_random else torch.ones_like(self.known)

    def fit(self, ridge: Ridge) -> Fit:
        """Return the head that minimises the mean squared error plus `ridge` times its squared weights.

        "auto" is the ridge with the least held-out squared error, summed over the outputs.
        """
        blocks = group_blocks(self._sample.groups.cpu())
        unit = float(self.covariance.diagonal().mean() + 1e-12 * self.centre.square().mean()) or 1.0
        if sum(map(len, blocks)) < 2:
            ridge = unit if ridge == "auto" else ridge
            return Fit(self._solve(ridge), ridge, None)

        rows = self._sample.at(send(torch.cat([block.flatten() for block in blocks]), self.centre.device))
        known = rows.weights > 0
        deviations = (rows.targets - self.mean).where(known, 0)
        variances = deviations.square().mean(0)
        is_other_unit = (variances > 0) & (variances < _OTHER_UNIT * variances.max())
        importance = known * (variances.max() / variances).where(is_other_unit, 1)
        whiten = whitening(self.covariance, rows.features - self.centre, self.cross, many=ridge == "auto")

        def attempt(ridge: float) -> tuple[Tensor, Tensor]:
            features, cross = whiten(ridge)
            errors = in_blocks(deviations - features @ cross.T, blocks)
            parts = list(map(self._held_out_errors, in_blocks(features, blocks), errors))
            predicted = (deviations - torch.cat(parts)) * self._dilution
            return (importance * (deviations - predicted).square()).sum(1), self.mean + predicted

        ridge, outputs = search_ridge(attempt, unit) if ridge == "auto" else (ridge, attempt(ridge)[1])
        return Fit(self._solve(ridge), float(ridge), rows._replace(features=outputs))

    def _solve(self, ridge: float) -> LinearHead:
        weight = solve(self.cross * self._dilution[:, None], self.covariance, ridge).weight
        return LinearHead(weight, self.mean - weight @ self.centre)

    def _held_out_errors(self, features: Tensor, errors: Tensor) -> Tensor:
        """Return (I - H)^-1 `errors` [G, M, K] for each group's block H of the hat matrix, from whitened `features`."""
        hat = (1 + features @ features.mT) / self.count
        slack = (1 + 1e-12) * torch.eye(hat.shape[1], dtype=hat.dtype, device=hat.device) - hat
        return (torch.linalg.inv_ex(slack).inverse @ errors).flatten(0, 1)
