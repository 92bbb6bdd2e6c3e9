"""From a summary of the features to a finished head: ridge, solve, priors and scale."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from rgc_lightning.gaussian.leave_one_out import leave_one_out_logits
from rgc_lightning.gaussian.logistic import refine
from rgc_lightning.gaussian.scale import brier_scores, fit_scale, predictive_scale
from rgc_lightning.gaussian.solve import LinearHead, absorb_bias, cholesky, match_reference, solve_factored
from rgc_lightning.gaussian.summary import FeatureSummary, Rows

Calibration = Literal["auto", "predictive", "pretrained", "none"]
Priors = Literal["empirical", "uniform"]
Solver = Literal["gaussian", "logistic"]

_RIDGES = [1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1, 2, 4, 10, 100]  # times the mean variance
_STANDARD_ERRORS = 2
_HELD_OUT_ROWS = 4096
_REPORTED_ROWS = 1024  # enough when they only give the report's accuracy
_HELD_OUT_LOGITS = 2**22
_LOGISTIC_VALUES = 2**26  # features or logits, whichever are more
# A head that is sharp enough to predict with leaves little gradient to fine-tune on; see docs/method.md.
_TRAINING_SMOOTHING = 0.1
_SOFTENING, _SOFTENING_UNDER_BATCH_STATISTICS = 0.5, 0.25


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """How a head is fitted to features. `RGCHeadInit` documents the fields."""

    ridge: float | Literal["auto"] = "auto"
    calibration: Calibration = "auto"
    priors: Priors = "empirical"
    solver: Solver = "gaussian"

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(type(self)).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                raise ValueError(f"Expected `{name}` to be one of {get_args(hint)}, got {getattr(self, name)!r}.")
        if self.ridge != "auto" and not (isinstance(self.ridge, int | float) and 0 <= self.ridge < math.inf):
            raise ValueError(f'Expected `ridge` to be "auto" or a number of at least 0, got {self.ridge!r}.')

    def sample_rows(self, num_features: int, num_classes: int) -> int:
        """Return how many rows `fit_head` needs beside the statistics."""
        if self.solver == "logistic":
            return max(_held_out_rows(num_classes), _LOGISTIC_VALUES // max(num_features, num_classes, 256))
        is_tuned = self.ridge == "auto" or self.calibration in ("auto", "predictive")
        return min(_held_out_rows(num_classes), _HELD_OUT_ROWS if is_tuned else _REPORTED_ROWS)


def _held_out_rows(num_classes: int) -> int:
    return max(256, min(_HELD_OUT_ROWS, _HELD_OUT_LOGITS // num_classes))


class Solution(NamedTuple):
    head: LinearHead
    ridge: float
    scale: float
    held_out_accuracy: float | None  # None when no class has a second row


class _Problem:
    """The classes that have rows, renumbered, and the sampled rows that can be left out of them."""

    def __init__(self, summary: FeatureSummary, priors: Priors) -> None:
        counts = summary.statistics.counts
        self.present = counts > 0
        self.counts = counts[self.present]
        self.means = summary.statistics.means[self.present]
        self.covariance = summary.statistics.covariance
        self.shares = self.counts.double() / self.counts.sum()
        self.centre = self.shares @ self.means
        self.centred_means = self.means - self.centre
        mass = summary.class_mass[self.present]
        self.log_priors = (mass / mass.sum()).log() if priors == "empirical" else torch.zeros_like(mass)

        features, labels = summary.sample
        self.sample = Rows(features, (self.present.cumsum(0) - 1)[labels])
        has_classmate = (counts[labels] > 1).nonzero().flatten()[: _held_out_rows(len(counts))]
        self.labels = self.sample.labels[has_classmate]
        self.residuals = features[has_classmate] - self.means[self.labels]

    def typical_variance(self) -> float:
        """Return the unit of the ridge: the mean within-class variance, if the classes have any."""
        within = float(self.covariance.diagonal().mean())
        between = float(self.shares @ self.centred_means.square().mean(1))
        noise = 1e-12 * float(self.centre.square().mean())
        return next((variance for variance in (within, between) if variance > 1e-12 * between + noise), 1.0)

    def held_out_logits(self, factor: Tensor) -> Tensor:
        residuals, means = (
            torch.linalg.solve_triangular(factor.T, rows, upper=True, left=False)
            for rows in (self.residuals, self.centred_means)
        )
        return leave_one_out_logits(residuals.square().sum(1), residuals @ means.T, means, self.labels, self.counts)

    def total_covariance(self) -> Tensor:
        return self.covariance + (self.shares[:, None] * self.centred_means).T @ self.centred_means


def fit_head(
    summary: FeatureSummary,
    options: FitOptions,
    reference: LinearHead | None = None,
    bias: bool = True,
    batch_statistics: bool = False,
) -> Solution:
    """Fit a head to `summary`.

    `reference` serves `calibration="pretrained"`. Without `bias` the bias is zero. `batch_statistics` says that the
    backbone will train with them, in which case `calibration="auto"` is softer.
    """
    problem = _Problem(summary, options.priors)
    can_hold_out = len(problem.labels) > 0
    if options.ridge != "auto":
        ridge, logits = float(options.ridge), None
    elif can_hold_out:
        ridge, logits = _choose_ridge(problem)
    else:
        ridge, logits = problem.typical_variance(), None

    factor = cholesky(problem.covariance, ridge)
    head = solve_factored(problem.means, factor)
    if logits is None:
        logits = problem.held_out_logits(factor) if can_hold_out else head.logits(problem.sample.features)
    labels = problem.labels if can_hold_out else problem.sample.labels
    if options.solver == "logistic" and problem.sample.labels.bincount().max() > 1 and problem.centred_means.any():
        start = head.centred().scaled(predictive_scale(logits, labels, problem.log_priors))
        head, (logits, labels) = refine(start, problem.sample, problem.total_covariance())

    scale, softening = 1.0, 1.0
    if options.calibration in ("auto", "predictive"):
        scale = predictive_scale(logits, labels, problem.log_priors)
        head = head.centred().scaled(scale)
    head, logits = LinearHead(head.weight, head.bias + problem.log_priors), scale * logits + problem.log_priors
    if options.calibration == "auto":
        # The priors are softened too. At full strength they would outweigh the features and change the predictions.
        softening = _SOFTENING_UNDER_BATCH_STATISTICS if batch_statistics else _SOFTENING
        softening *= fit_scale(logits, labels, 0 * problem.log_priors, _TRAINING_SMOOTHING)
    correct = logits.argmax(1) == labels

    head, scale = _add_absent_classes(head.scaled(softening), problem.present), scale * softening
    if not bias:
        head = absorb_bias(head.centred(), problem.centre, problem.total_covariance())
    if options.calibration == "pretrained":
        if reference is None:
            raise ValueError('calibration="pretrained" needs a `reference` head.')
        head, scale = match_reference(head, LinearHead(*(part.to(head.weight) for part in reference)))
    return Solution(head, ridge, scale, float(correct.double().mean()) if can_hold_out else None)


def _choose_ridge(problem: _Problem) -> tuple[float, Tensor]:
    """Return the ridge with the best leave-one-out Brier score, and its logits."""
    variances, axes = torch.linalg.eigh(problem.covariance)
    residuals, means = problem.residuals @ axes, problem.centred_means @ axes
    squares, unit = residuals.square(), problem.typical_variance()

    def attempt(ridge: float) -> tuple[Tensor, float, Tensor]:
        precisions = 1 / (variances.clamp(min=0) + ridge)
        lengths, along_means = squares @ precisions, residuals @ (means * precisions).T
        logits = leave_one_out_logits(lengths, along_means, means * precisions.sqrt(), problem.labels, problem.counts)
        return brier_scores(logits, problem.labels, problem.log_priors), ridge, logits

    # The score has one valley in practice, so walk downhill from the middle rather than try every ridge.
    best, place = attempt(unit), _RIDGES.index(1)
    for direction in (_RIDGES[place - 1 :: -1], _RIDGES[place + 1 :]):
        for factor in direction:
            gains = best[0] - (tried := attempt(factor * unit))[0]
            # Training rows resemble each other more than new ones do, which flatters a small ridge. So a step down has
            # to gain more than its noise.
            noise = _STANDARD_ERRORS * gains.std(correction=0) / len(gains) ** 0.5 if factor < 1 else 0
            if gains.mean() <= noise:
                break
            best = tried
        if best[1] != unit:
            break
    return best[1:]


def _add_absent_classes(head: LinearHead, present: Tensor) -> LinearHead:
    """Put each class with no rows just under the average class: never predicted, yet near enough to be learned."""
    weight = head.weight.mean(0).repeat(len(present), 1)
    bias = (head.bias.mean() - math.log(2)).repeat(len(present))
    weight[present], bias[present] = head
    return LinearHead(weight, bias)
