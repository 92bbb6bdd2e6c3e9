"""Leave-one-out predictions for every row of a feature matrix."""

import torch
from torch import Tensor

from rgc_lightning.gaussian.depths import RowSpan
from rgc_lightning.gaussian.discriminant import whitening
from rgc_lightning.gaussian.summary import group_blocks
from rgc_lightning.gaussian.tuning import search_ridge

_WIDEST = 2048
_RIDGES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)  # over a row's mean squared length; float32 bears no smaller one


def held_out_predictions(features: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
    """Predict each row's `targets` [N, K] by ridge regression on the `features` [N, D] of all other `groups` [N].

    The result is exact if N or D is at most 2,048. Otherwise the features are projected onto the span of 2,048 rows.
    The ridge is the one with the least error in these same predictions.
    """
    centred = features - features.mean(0)
    centred /= (torch.linalg.vector_norm(centred) / len(centred) ** 0.5).clamp(min=1e-30)
    is_whole = len(centred) <= _WIDEST
    span = RowSpan(centred if is_whole else centred[torch.linspace(0, len(centred) - 1, _WIDEST).long()])
    coordinates = span.basis_coordinates if is_whole else span.coordinates(centred)
    # Centred rows sum to zero, which tells a fit where the missing one is. A constant feature takes that away.
    coordinates = torch.cat([coordinates, torch.ones_like(coordinates[:, :1])], 1)
    mean = targets.mean(0)
    deviations, blocks = (targets - mean).to(coordinates), group_blocks(groups)
    whiten = whitening(coordinates.T @ coordinates, coordinates, many=False)

    def attempt(ridge: float) -> tuple[Tensor, Tensor]:
        (rows,) = whiten(ridge)
        errors = deviations - rows @ (rows.T @ deviations)
        for block in blocks:
            errors[block] = _without_own_group(rows[block], errors[block])
        return errors.square().sum(1), errors

    return targets - search_ridge(attempt, 1.0, _RIDGES, start=0.3)[1]


def _without_own_group(rows: Tensor, errors: Tensor) -> Tensor:
    """Return (I - H)^-1 `errors` [G, M, K] for each group's block H of the hat matrix, from whitened `rows`."""
    size, width = rows.shape[1:]
    if size <= width:
        return torch.linalg.solve_ex(torch.eye(size) - rows @ rows.mT, errors).result
    # By Woodbury's identity, so that a large group costs no more than its rows.
    return errors + rows @ torch.linalg.solve_ex(torch.eye(width) - rows.mT @ rows, rows.mT @ errors).result
