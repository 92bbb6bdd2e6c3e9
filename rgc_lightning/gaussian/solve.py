"""The closed forms of Cheng et al., "Revisit Multinomial Logistic Regression in Deep Learning"."""

from typing import NamedTuple

import torch
from torch import Tensor


class LinearHead(NamedTuple):
    weight: Tensor  # [K, D]
    bias: Tensor  # [K]

    def logits(self, features: Tensor) -> Tensor:
        """Return logits [N, K] for `features` [N, D]."""
        return features @ self.weight.T + self.bias

    def centred(self) -> "LinearHead":
        """Return the same softmax classifier without the part that all classes share."""
        return LinearHead(self.weight - self.weight.mean(0), self.bias - self.bias.mean())

    def scaled(self, factor: float) -> "LinearHead":
        return LinearHead(factor * self.weight, factor * self.bias)


def cholesky(covariance: Tensor, ridge: float) -> Tensor:
    """Return the lower Cholesky factor of `covariance` [D, D] + `ridge` I."""
    regularised = covariance.clone()
    regularised.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(regularised)
    if failed:
        raise ValueError(f'The covariance is singular with ridge={ridge:g}. Pass a larger one, or ridge="auto".')
    return factor


def solve(means: Tensor, covariance: Tensor, ridge: float) -> LinearHead:
    """Return the Gaussian classifier for `means` [K, D] and a shared `covariance` [D, D] (eq. 8 and 10)."""
    return solve_factored(means, cholesky(covariance, ridge))


def solve_factored(means: Tensor, factor: Tensor) -> LinearHead:
    """Return `solve`'s classifier from the regularised covariance's Cholesky `factor`."""
    weight = torch.cholesky_solve(means.T, factor).T
    return LinearHead(weight, -0.5 * (weight * means).sum(1))


def match_reference(head: LinearHead, reference: LinearHead) -> tuple[LinearHead, float]:
    """Give `head` the mean row, mean bias and row spread of `reference` (eq. 11-16), and return it with alpha.

    Equation 17 is printed upside down: eq. 14 needs the reference's spread on top.
    """
    spread, reference_spread = (float(each.centred().weight.square().sum(1).mean()) for each in (head, reference))
    is_rounding_noise = spread <= 1e-24 * float(head.weight.square().sum(1).mean())
    alpha = 1.0 if is_rounding_noise else (reference_spread / spread) ** 0.5
    weight, bias = head.centred().scaled(alpha)
    return LinearHead(weight + reference.weight.mean(0), bias + reference.bias.mean()), alpha


def absorb_bias(head: LinearHead, mean: Tensor, covariance: Tensor) -> LinearHead:
    """Return the head with no bias whose logits are nearest to `head`'s in least squares.

    The bias moves onto the direction along which rows with this `mean` [D] and `covariance` [D, D] are closest to 1.
    """
    ridge = 1e-3 * float(covariance.diagonal().mean()) + 1e-9 * float(mean.square().mean())
    constant = solve(mean[None], covariance + mean.outer(mean), ridge or 1.0).weight
    return LinearHead(head.weight + head.bias[:, None] * constant, torch.zeros_like(head.bias))
