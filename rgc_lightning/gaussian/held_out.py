"""Leave-one-out predictions for every row of a feature matrix, where a summary has them only for a sample.

They are exact if there are at most 2,048 rows or features. Otherwise the features are projected onto the span of 2,048
rows. The ridge is the one that does best in these same predictions.
"""

import torch
from torch import Tensor

from rgc_lightning.gaussian.depths import RowSpan
from rgc_lightning.gaussian.discriminant import held_out_logits, whitening
from rgc_lightning.gaussian.summary import group_blocks, places_in_class
from rgc_lightning.gaussian.tuning import brier_scores, search_ridge

_WIDEST = 2048
_LARGEST_GROUP = 1024  # leaving a group out costs the cube of its size, so a larger one is left out in parts
_RIDGES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)  # over a row's mean squared length; float32 bears no smaller one


def leave_out_classes(features: Tensor, labels: Tensor, groups: Tensor, judged: Tensor) -> Tensor:
    """Return the Gaussian classifier's logits [N, K] for each row, from the `features` [N, D] of all other `groups`.

    Every class has a row among `labels` [N]. The logits hold no priors, and mean nothing unless the row is `judged`.
    """
    coordinates, counts, blocks = _coordinates(features), labels.bincount(), _blocks(groups)
    means = coordinates.new_zeros(len(counts), coordinates.shape[1]).index_add_(0, labels, coordinates)
    means /= counts[:, None]
    residuals = coordinates.sub_(means[labels])
    whiten = whitening(residuals.T @ residuals / len(labels), residuals, means, many=False)

    def attempt(ridge: float) -> tuple[Tensor, Tensor]:
        (rows, centres), logits = whiten(ridge), torch.empty(len(labels), len(counts), dtype=torch.float64)
        for block in blocks:
            logits[block.flatten()] = held_out_logits(rows[block], labels[block], centres, counts)
        return brier_scores(logits[judged], labels[judged], counts.double().log()), logits

    return search_ridge(attempt, 1 / len(labels), _RIDGES, start=1)[1]


def leave_out_numbers(features: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
    """Predict each row's `targets` [N, K] by ridge regression on the `features` [N, D] of all other `groups` [N]."""
    coordinates = _coordinates(features)
    # Centred rows sum to zero, which tells a fit where the missing one is. A constant feature takes that away.
    coordinates = torch.cat([coordinates, torch.ones_like(coordinates[:, :1])], 1)
    deviations, blocks = (targets - targets.mean(0)).to(coordinates), _blocks(groups)
    whiten = whitening(coordinates.T @ coordinates, coordinates, many=False)

    def attempt(ridge: float) -> tuple[Tensor, Tensor]:
        (rows,) = whiten(ridge)
        errors = deviations - rows @ (rows.T @ deviations)
        for block in blocks:
            hat = rows[block] @ rows[block].mT
            errors[block] = torch.linalg.solve_ex(torch.eye(block.shape[1]) - hat, errors[block]).result
        return errors.square().sum(1), errors

    return targets - search_ridge(attempt, 1.0, _RIDGES, start=0.3)[1]


def _coordinates(features: Tensor) -> Tensor:
    """Return `features` centred, at a mean squared length of 1, and in at most `_WIDEST` dimensions."""
    centred = features - features.mean(0)
    centred /= (torch.linalg.vector_norm(centred) / len(centred) ** 0.5).clamp(min=1e-30)
    is_basis = torch.zeros(len(centred), dtype=torch.bool)
    is_basis[torch.linspace(0, len(centred) - 1, min(len(centred), _WIDEST)).round().long()] = True
    span = RowSpan(centred[is_basis])
    coordinates = centred.new_empty(len(centred), span.width)
    coordinates[is_basis] = span.basis_coordinates
    for rows in (~is_basis).nonzero()[:, 0].split(_WIDEST):
        coordinates[rows] = span.coordinates(centred[rows])
    return coordinates


def _blocks(groups: Tensor) -> list[Tensor]:
    """Return the rows of groups of one size [G, M], a bounded number at a time."""
    parts = groups * len(groups) + places_in_class(groups) // _LARGEST_GROUP
    return [part for block in group_blocks(parts) for part in block.split(_WIDEST // block.shape[1])]
