"""The regularised Gaussian classifier of Cheng et al., "Revisit Multinomial Logistic Regression in Deep Learning"."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rgc_lightning.devices import is_host, send
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian.summary import FeatureSummary, Rows, group_blocks, in_blocks
from rgc_lightning.gaussian.tuning import brier_scores, search_ridge

Ridge = float | Literal["auto"]
Priors = Literal["empirical", "uniform"]

# Training rows resemble each other more than new ones do, which flatters a small ridge.
_STANDARD_ERRORS = 2
_WIDE = 1024  # features


class LinearHead(NamedTuple):
    weight: Tensor  # [K, D]
    bias: Tensor  # [K]

    def logits(self, features: Tensor) -> Tensor:
        """Return the outputs [N, K] for `features` [N, D]."""
        return features @ self.weight.T + self.bias

    def centred(self) -> "LinearHead":
        """Return the same softmax classifier without the part that all classes share."""
        return LinearHead(self.weight - self.weight.mean(0), self.bias - self.bias.mean())

    def scaled(self, factor: Tensor | float, shift: Tensor | float = 0.0) -> "LinearHead":
        """Return the head whose outputs are `factor` * these + `shift`. Each is one number, or [K]."""
        return LinearHead((factor * self.weight.T).T, factor * self.bias + shift)

    def at(self, outputs: Tensor) -> "LinearHead":
        return LinearHead(self.weight[outputs], self.bias[outputs])

    def where(self, outputs: Tensor, other: "LinearHead") -> "LinearHead":
        """Return this head at the `outputs` [K] that are true, and `other` at the rest."""
        return LinearHead(self.weight.where(outputs[:, None], other.weight), self.bias.where(outputs, other.bias))

    def to(self, device: torch.device | str) -> "LinearHead":
        return LinearHead(*(send(part, torch.device(device)) for part in self))


class Fit(NamedTuple):
    head: LinearHead
    ridge: float
    held_out: Rows | None  # sampled rows, with the outputs of a fit without their group in place of their features


def cholesky(covariance: Tensor, ridge: Tensor | float) -> Tensor:
    """Return the lower Cholesky factor of `covariance` [D, D] + `ridge` I."""
    regularised = covariance.clone()
    regularised.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(regularised)
    if failed:
        raise HeadInitError(f'The covariance is singular with ridge={ridge:g}. Pass a larger one, or ridge="auto".')
    return factor


def solve(means: Tensor, covariance: Tensor, ridge: Tensor | float) -> LinearHead:
    """Return the Gaussian classifier for `means` [K, D] and a shared `covariance` [D, D] (eq. 8 and 10)."""
    weight = torch.cholesky_solve(means.T, cholesky(covariance, ridge)).T
    return LinearHead(weight, -0.5 * (weight * means).sum(1))


def whitening(covariance: Tensor, *vectors: Tensor, many: bool) -> Callable[[float], list[Tensor]]:
    """Return a function from a ridge to `vectors` [N, D] whitened by `covariance` + ridge I, until its next call.

    For `many` ridges one eigendecomposition serves all. For one, a Cholesky factor is several times cheaper.
    """

    def by_cholesky(ridge: float) -> list[Tensor]:
        factor = cholesky(covariance, ridge).T
        return [torch.linalg.solve_triangular(factor, each, upper=True, left=False) for each in vectors]

    if not many:
        return by_cholesky
    variances, axes = torch.linalg.eigh(covariance)
    turned = [each @ axes for each in vectors]
    pairs = [(each, torch.empty_like(each)) for each in turned]  # new memory would cost more than the product
    return lambda ridge: [torch.mul(each, (variances.clamp(min=0) + ridge).rsqrt(), out=out) for each, out in pairs]


def held_out_logits(residuals: Tensor, labels: Tensor, means: Tensor, counts: Tensor) -> Tensor:
    """Return the logits [G * M, K] of G groups of M rows, each under the classifier fitted without its group.

    Removing a group moves its classes' means and takes a term of rank M off the scatter, which Woodbury's identity
    inverts. The result is exact up to a shift for each row. All vectors are whitened by the regularised covariance.

    Args:
        residuals: Each row minus its class mean [G, M, D].
        labels: The rows' classes [G, M].
        means: The class means [K, D].
        counts: Rows of each class in the whole fit [K].
    """
    gram, along_means, means = (residuals @ residuals.mT).double(), (residuals @ means.T).double(), means.double()
    own = labels[:, None].expand(-1, labels.shape[1], -1)
    is_classmate = (own == own.mT).to(means.dtype)
    left = (counts[labels][..., None] - is_classmate.sum(2, keepdim=True)).clamp(min=1)
    moves = means.new_zeros(*labels.shape, len(means)).scatter_(2, labels[..., None], 1 / left)

    along_rows, along_moved = gram + along_means.gather(2, own), along_means - gram @ moves
    # The scatter loses U' (I + is_classmate / left) U, for the residuals U. This is the middle factor's inverse.
    inverse = torch.eye(labels.shape[1], device=labels.device) - is_classmate / (left + is_classmate.sum(2, True))
    slack = counts.sum() * inverse - gram
    slack.diagonal(dim1=1, dim2=2).clamp_(min=1e-9)
    correction = torch.linalg.inv_ex(slack).inverse @ along_moved

    products = along_means + (means @ means.T)[labels] + along_rows.mT @ (correction - moves)
    lengths = means.square().sum(1) + (along_moved * (correction - moves) - along_means * moves).sum(1)
    return (products - 0.5 * lengths[:, None]).flatten(0, 1)


class Discriminant:
    """The Gaussian classifier for the classes that have rows in `summary`, renumbered from zero.

    Args:
        summary: Of rows with class indices.
        priors: "empirical" for the classes' shares of the weight.
        weighted: Whether held-out rows count by their weights.

    Attributes:
        counts: Rows of every class, present or not, on the CPU.
        numbers: Each class's new number, on the device.
        sample: The summary's, renumbered and in float64.
    """

    def __init__(self, summary: FeatureSummary, priors: Priors, weighted: bool = False) -> None:
        counts, device = summary.statistics.counts, summary.device
        self.counts, self.numbers = counts.cpu(), ((counts > 0).cumsum(0) - 1).clamp(min=0)
        present = send(self.counts.nonzero().flatten(), device)
        self._counts, self.means, mass = counts[present], summary.statistics.means[present], summary.totals[present]
        self.covariance, self._weighted = summary.statistics.covariance, weighted
        self.shares = self._counts.double() / self._counts.sum()
        self.centre = self.shares @ self.means
        self.log_priors = (mass / mass.sum()).log() if priors == "empirical" else torch.zeros_like(mass)
        features, labels, weights, groups = summary.sample
        self.sample = Rows(features.double(), self.numbers[labels], weights.double(), groups)

    def total_covariance(self) -> Tensor:
        spread = self.means - self.centre
        return self.covariance + (self.shares[:, None] * spread).T @ spread

    def typical_variance(self) -> float:
        """Return the unit of the ridge: the mean within-class variance, if the classes have any."""
        parts = self.covariance.diagonal(), self.shares @ (self.means - self.centre).square(), self.centre.square()
        within, between, offset = torch.stack(parts).mean(1).tolist()
        return next((variance for variance in (within, between) if variance > 1e-12 * (between + offset)), 1.0)

    def fit(self, ridge: Ridge, most_held_out: int) -> Fit:
        """Return the classifier without priors. "auto" is the ridge with the best held-out Brier score."""
        device = self.means.device
        labels, groups = torch.stack([self.sample.targets, self.sample.groups])[:, :most_held_out].cpu()
        blocks = group_blocks(groups)
        order = torch.cat([block.flatten() for block in blocks])
        # A class that lies wholly in one group cannot be predicted without it.
        _, pairs, in_group = (groups * len(self.means) + labels).unique(return_inverse=True, return_counts=True)
        scored = (in_group[pairs] < self.counts[self.counts > 0][labels])[order].nonzero().flatten()
        if not len(scored):
            ridge = self.typical_variance() if ridge == "auto" else ridge
            return Fit(solve(self.means, self.covariance, ridge), ridge, None)

        rows, scored = self.sample.at(send(order, device)), send(scored, device)
        matrices = [self.covariance, rows.features.sub_(self.means[rows.targets]), self.means - self.centre]
        count, width = int(self.counts.sum()), len(self.centre)
        # On a CPU the search is most of a wide solve. With rows to spare it is well conditioned, and float32 is enough.
        if ridge == "auto" and is_host(device) and _WIDE <= width <= count / 2:
            matrices = [each.float() for each in matrices]
        elif ridge == "auto" and len(order) == count and count + len(self.means) < 0.7 * width:
            # All the rows are here, and span few dimensions, so the search can stay within those.
            residuals, means = torch.linalg.qr(torch.cat(matrices[1:]).T, "r").R.T.split([len(order), len(self.means)])
            matrices = [residuals.T @ residuals / len(order), residuals, means]
        whiten = whitening(*matrices, many=ridge == "auto")
        judged = rows._replace(features=rows.targets).at(scored)

        def logits_at(ridge: float) -> Tensor:
            residuals, means = whiten(ridge)
            parts = zip(in_blocks(residuals, blocks), in_blocks(rows.targets, blocks), strict=True)
            return torch.cat([held_out_logits(*part, means, self._counts) for part in parts])[scored]

        def attempt(ridge: float) -> tuple[Tensor, Tensor]:
            logits, weights = logits_at(ridge), judged.weights if self._weighted else None
            return brier_scores(logits, judged.targets, self.log_priors, weights), logits

        if ridge == "auto":
            ridge, logits = search_ridge(attempt, self.typical_variance(), standard_errors=_STANDARD_ERRORS)
        else:
            logits = logits_at(ridge)
        return Fit(solve(self.means, self.covariance, ridge), float(ridge), judged._replace(features=logits))


def match_reference(head: LinearHead, reference: LinearHead) -> tuple[LinearHead, float]:
    """Give `head` the mean weight vector, mean bias and spread of `reference` (eq. 11-16), and return it with alpha.

    Equation 17 is printed upside down: eq. 14 needs the reference's spread on top.
    """
    spread, reference_spread = (float(each.centred().weight.square().sum(1).mean()) for each in (head, reference))
    is_rounding_noise = spread <= 1e-24 * float(head.weight.square().sum(1).mean())
    alpha = 1.0 if is_rounding_noise else (reference_spread / spread) ** 0.5
    weight, bias = head.centred().scaled(alpha)
    return LinearHead(weight + reference.weight.mean(0), bias + reference.bias.mean()), alpha


def absorb_bias(head: LinearHead, mean: Tensor, covariance: Tensor) -> LinearHead:
    """Return the head with no bias whose outputs are nearest to `head`'s in least squares.

    The bias moves onto the direction along which rows with this `mean` [D] and `covariance` [D, D] are closest to 1.
    """
    ridge = 1e-3 * covariance.diagonal().mean() + 1e-9 * mean.square().mean()
    constant = solve(mean[None], covariance + mean.outer(mean), ridge.where(ridge > 0, 1)).weight
    return LinearHead(head.weight + head.bias[:, None] * constant, torch.zeros_like(head.bias))
