"""Fit the factored form of a gated softmax to full weights: a CP decomposition by alternating least squares."""

import torch
from torch import Tensor

_RIDGE = 1e-3  # relative; without it, pairs of factors grow without bound while cancelling each other


def factorize(
    gates: Tensor, class_factors: Tensor, hidden_factors: Tensor, sweeps: int = 100
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the class factors [C, F], hidden factors [K, F] and filters [F, D] that fit `gates` [C, K, D].

    The search starts from the given `class_factors` and `hidden_factors`, which it leaves as they are.
    """
    classes, hidden = class_factors.to(gates), hidden_factors.to(gates)
    for _ in range(sweeps):
        inputs = _least_squares(gates.flatten(0, 1).T @ (classes[:, None] * hidden).flatten(0, 1), classes, hidden)
        projected = gates @ inputs  # [C, K, F]
        hidden = _least_squares((projected * classes[:, None]).sum(dim=0), classes, inputs)
        classes = _least_squares((projected * hidden).sum(dim=1), hidden, inputs)
        # The same product at equal norms, so that one ridge, and later one learning rate, suits all three.
        norms = torch.stack([matrix.norm(dim=0) for matrix in (classes, hidden, inputs)]).clamp(min=1e-12)
        scales = norms.log().mean(dim=0).exp() / norms
        classes, hidden, inputs = classes * scales[0], hidden * scales[1], inputs * scales[2]
    return classes, hidden, inputs.T


def _least_squares(correlations: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Solve the normal equations for one factor matrix [M, F], given the two others."""
    gram = (first.T @ first) * (second.T @ second)
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return torch.linalg.solve(gram, correlations, left=False)
