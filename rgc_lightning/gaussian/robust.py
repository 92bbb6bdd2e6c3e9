"""Regression under an absolute error, where skewed targets or outliers mislead least squares."""

import torch
from torch import Tensor

from rgc_lightning.gaussian.discriminant import Fit, Ridge
from rgc_lightning.gaussian.least_squares import LeastSquares
from rgc_lightning.gaussian.summary import FeatureSummary, Rows

_FENCE = 1.5  # interquartile ranges beyond the quartiles (Tukey's)
_CLEAR_GAIN = 0.1  # of the held-out error; the refit has only the sample's rows
_REWEIGHTINGS = 30


def robust_fit(fit: Fit, sample: Rows, ridge: Ridge) -> Fit:
    """Return the least-squares `fit`, but for outputs where a refit has a clearly lower held-out absolute error.

    The refit is a ridge regression on the winsorised `sample`, scaled and shifted for the least such error.
    """
    if (rows := fit.held_out) is None:
        return fit
    known = sample.targets.where(sample.weights > 0, torch.nan)
    low, high = (known.nanquantile(share, 0).nan_to_num() for share in (0.25, 0.75))
    winsorised = sample.targets.clamp(low - _FENCE * (high - low), high + _FENCE * (high - low))
    summary = FeatureSummary(sample.features.shape[1], len(low), len(known), low.device, real_targets=True)
    summary.update(sample._replace(targets=winsorised))
    summary.finish()
    head, _, held_out = LeastSquares(summary).fit(ridge)
    assert held_out is not None  # the same rows, in the same order

    targets, weights = rows.targets.double().where(rows.weights > 0, 0), rows.weights.double()
    scale, shift = _least_absolute_line(held_out.features, targets, weights)
    refitted = scale * held_out.features + shift
    before, after = ((weights * (each - targets).abs()).sum(0) for each in (rows.features, refitted))
    is_better = after < (1 - _CLEAR_GAIN) * before
    return fit._replace(
        head=head.scaled(scale, shift).where(is_better, fit.head),
        held_out=rows._replace(features=refitted.where(is_better, rows.features)),
    )


def _least_absolute_line(inputs: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's scale and shift [K] of `inputs` [R, K], by iteratively reweighted least squares."""
    errors = (inputs - targets).abs()
    floor = 1e-6 * errors.mean(0) + 1e-30
    for _ in range(_REWEIGHTINGS):
        shares = weights / errors.maximum(floor)
        shares = shares / shares.sum(0)
        centre, mean = (shares * inputs).sum(0), (shares * targets).sum(0)
        spread = inputs - centre
        # Held-out predictions of a constant run against their targets, which must not pass for a slope.
        scale = ((shares * spread * (targets - mean)).sum(0) / (shares * spread.square()).sum(0)).clamp(min=0)
        scale = scale.nan_to_num(posinf=0)
        errors = (scale * spread + mean - targets).abs()
    return scale, mean - scale * centre
