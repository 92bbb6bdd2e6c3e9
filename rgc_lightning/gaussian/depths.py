"""Weigh the depths of a network, and rotate their many features into the span of some rows.

With more features than rows, ridge regression depends on the features only through the rows' Gram matrix, which for
weighted depths is the weighted sum of each depth's. Every step here works on such matrices.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.devices import send
from rgc_lightning.gaussian.summary import Rows, group_blocks, places_in_class

# That choose the weights. Twice as many gain 0.1 points for five times the time; with more classes, few rows share one.
_MOST_ROWS, _MOST_CLASSES = 512, 64
_FEWEST_ROWS = 16  # below which the weights stay equal
_UPDATES = 2
_FIRST_NOISE, _LEAST_NOISE = 0.1, 1e-3  # in units of the rows' mean squared length
_NEGLIGIBLE = 0.1  # of an equal share
_TOP_SHARE = 0.1  # of the weight, in the top depths that one candidate goes without
_JITTER = 1e-4


def choose_scales(rows: Rows, widths: Sequence[int]) -> Tensor:
    """Return a factor [D] for the centred features of `rows` that gives them a total variance of 1, or 0 to drop one.

    The depths have these `widths`, lowest first, and the last is the network's last layer. A few fixed-point updates
    of the marginal likelihood (MacKay, 1992) propose weights. The leave-one-out error chooses among those, equal
    weights, the last layer alone, and the weights without the top depths.
    """
    centred = rows.features - rows.features.mean(0)
    variances = torch.stack([part.sum() for part in centred.square().mean(0).split(list(widths))])
    units = variances.reciprocal().where(variances > 1e-12 * variances.max(), 0)
    weights = _shares((units > 0).to(units.dtype))
    rows = _independent(rows._replace(features=centred))
    if len(rows.groups) >= _FEWEST_ROWS:
        parts = (rows.features - rows.features.mean(0)).split(list(widths), 1)
        grams = torch.stack([(part @ part.T).flatten() for part in parts]).mul_(units[:, None])
        weights = _choose_weights(grams, weights, _centred_targets(rows).to(grams.dtype), rows.groups)
    return torch.cat([scale.expand(width) for scale, width in zip((weights * units).sqrt(), widths, strict=True)])


def _choose_weights(grams: Tensor, equal: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
    """Return the best weights [L] for the flattened Gram matrices [L, N * N] of L depths, starting from `equal`."""
    blocks = [send(block, targets.device) for block in group_blocks(groups.cpu())]
    tried: list[tuple[Tensor, Tensor]] = []

    def attempt(weights: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        kernel = (weights @ grams).view(len(targets), -1).add_(1)  # the constant stands for an intercept
        kernel.diagonal().add_(noise)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(kernel).L)
        duals = inverse @ targets
        tried.append((weights, _held_out_error(inverse, duals, blocks)))
        return inverse, duals

    weights, noise = equal, grams.new_full((), _FIRST_NOISE)
    for _ in range(_UPDATES):
        inverse, duals = attempt(weights, noise)
        # MacKay's factors creep. Squared, two steps go as far as five.
        weights = weights * (grams @ (duals @ duals.T).flatten() / (grams @ inverse.flatten())).nan_to_num().square()
        noise = noise * (duals.square().sum() / inverse.diagonal().sum()).square()
        weights, noise = _shares(weights), (noise / weights.sum()).nan_to_num().clamp(_LEAST_NOISE, 1 / _LEAST_NOISE)
        weights = _shares(weights * (weights > _NEGLIGIBLE / len(weights)))
    attempt(weights, noise)
    attempt(_shares(weights * (weights.cumsum(0) - weights < 1 - _TOP_SHARE)), noise)
    attempt(_shares(F.pad(equal[-1:], (len(equal) - 1, 0))), noise)

    candidates, errors = map(torch.stack, zip(*tried, strict=True))
    return candidates[errors.nan_to_num(torch.inf).where(candidates.any(1), torch.inf).argmin()[None]][0]


def _independent(rows: Rows) -> Rows:
    """Return the first rows that differ in group or class. Copies would reward a depth just for recognising them."""
    classes = rows.targets.unique(return_inverse=True)[1] if rows.targets.ndim == 1 else torch.zeros_like(rows.groups)
    is_first = places_in_class(rows.groups * len(classes) + classes) == 0
    kept = (is_first & (classes < _MOST_CLASSES)).nonzero()[:_MOST_ROWS, 0]
    return (rows._replace(targets=classes) if rows.targets.ndim == 1 else rows).at(kept)


def _centred_targets(rows: Rows) -> Tensor:
    """Return [N, K]: one-hot classes, or real targets brought to one variance."""
    if rows.targets.ndim == 1:
        targets = F.one_hot(rows.targets, _MOST_CLASSES).double()
        return targets - targets.mean(0)
    known = rows.targets.double().where(rows.weights > 0, torch.nan)
    return F.normalize((known - known.nanmean(0)).nan_to_num(), dim=0, eps=1e-30) * len(known) ** 0.5


def _shares(weights: Tensor) -> Tensor:
    return F.normalize(weights, p=1, dim=0)


def _held_out_error(inverse: Tensor, duals: Tensor, blocks: list[Tensor]) -> Tensor:
    """Return the squared error of predicting each group from the others (Rasmussen and Williams, 2006, eq. 5.12)."""
    parts = (torch.linalg.inv_ex(inverse[block[:, :, None], block[:, None]]).inverse @ duals[block] for block in blocks)
    return torch.stack([part.square().sum() for part in parts]).sum()


class RowSpan:
    """Orthonormal coordinates for the span of `basis` [N, D], or the features themselves if they are fewer.

    A linear head that is penalised by its length lies in the span of its rows, so solving there loses nothing.
    """

    def __init__(self, basis: Tensor) -> None:
        self.width, self._basis = min(basis.shape), basis if len(basis) < basis.shape[1] else None
        if self._basis is not None:
            gram = basis @ basis.T
            regularised = gram.to(torch.float64, copy=True)
            regularised.diagonal().add_(_JITTER * gram.diagonal().mean() + 1e-30)
            self._factor = torch.linalg.cholesky(regularised).to(basis.dtype)
        self.basis_coordinates = basis if self._basis is None else self._from_products(gram)

    def coordinates(self, vectors: Tensor) -> Tensor:
        """Project `vectors` [M, D] to [M, `width`]."""
        return vectors if self._basis is None else self._from_products(vectors @ self._basis.T)

    def vectors(self, coordinates: Tensor) -> Tensor:
        """Return the vectors [M, D] in the span that have these `coordinates` [M, `width`]."""
        if self._basis is None:
            return coordinates
        return torch.linalg.solve_triangular(self._factor, coordinates, upper=False, left=False) @ self._basis

    def _from_products(self, products: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._factor.T, products, upper=True, left=False)
