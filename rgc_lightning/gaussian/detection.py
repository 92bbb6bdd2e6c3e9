"""From a detector's rows to its classification layer: each class against the background, judged on held-out images."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rgc_lightning.gaussian.fit import FitOptions, Priors, Solution
from rgc_lightning.gaussian.folds import FOLDS, ImageFolds, WeightedRows
from rgc_lightning.gaussian.scoring import Scoring
from rgc_lightning.gaussian.solve import LinearHead, cholesky
from rgc_lightning.gaussian.statistics import ClassStatistics

_FIRST_RIDGE = 0.1  # times the mean variance, as are those that follow it
_SMALLER_RIDGES, _LARGER_RIDGES = (0.01, 1e-3, 1e-4, 1e-5), (1, 10, 100)
_ABSENT_ODDS = 0.01  # where torchvision starts every class of a one-stage detector
_FRESH_ROW = 0.5  # about the length of a new nn.Linear's rows


class _Gaussians:
    """A Gaussian for each output of the layer, and one for the background of all anchors."""

    def __init__(self, statistics: ClassStatistics, scoring: Scoring, priors: Priors) -> None:
        mass = statistics.mass.view(scoring.anchors, scoring.cells)
        means = statistics.means.view(scoring.anchors, scoring.cells, -1)
        background_mass = mass[:, scoring.background]
        self.background = background_mass @ means[:, scoring.background] / background_mass.sum().clamp(min=1e-30)
        mass[:, scoring.background], means[:, scoring.background] = background_mass.mean(), self.background

        mass, means = mass[:, : scoring.classes].flatten(), means[:, : scoring.classes].flatten(0, 1)
        self.present = (mass > 0) & background_mass.any()
        self.gaps = (means - self.background).where(self.present[:, None], 0)
        self.log_odds = (mass / background_mass.mean()).log().where(self.present & (priors == "empirical"), 0)
        self.covariance = statistics.covariance

    def solve(self, ridge: float) -> LinearHead:
        """Return the log odds of each output against the background; zero for an output with no rows."""
        weight = torch.cholesky_solve(self.gaps.T, cholesky(self.covariance, ridge)).T
        return LinearHead(weight, self.log_odds - (weight * (self.background + self.gaps / 2)).sum(1))


class _Trial(NamedTuple):
    ridge: float
    scale: float
    shift: float
    loss: float
    accuracy: float


class _Judge:
    """Scores each sampled row by the Gaussians `of_fold` [its fold], where they know its class."""

    def __init__(self, of_fold: list[_Gaussians], rows: WeightedRows, scoring: Scoring) -> None:
        present = torch.stack([gaussians.present.view(scoring.anchors, -1) for gaussians in of_fold])
        usable, labels = present[rows.folds, rows.cells // scoring.cells], rows.cells % scoring.cells
        is_object = labels != scoring.background
        knows_class = usable.gather(1, labels.clamp(max=scoring.classes - 1)[:, None])[:, 0]
        judged = knows_class.where(is_object, usable.any(1))
        self._of_fold, self._scoring = of_fold, scoring
        self._rows = WeightedRows(*(column[judged] for column in rows))
        self._usable, self._is_object = usable[judged], is_object[judged]
        self.has_objects = bool(self._is_object.any())

    def attempt(self, ridge: float) -> _Trial:
        scoring, (features, cells, weights, folds) = self._scoring, self._rows
        logits = weights.new_empty(self._usable.shape)
        for fold, gaussians in enumerate(self._of_fold):
            own = folds == fold
            logits[own] = scoring.logits(*gaussians.solve(ridge), features[own], cells[own])
        is_object_class = torch.arange(scoring.classes, device=cells.device) != scoring.background
        correct = logits.masked_fill(~(self._usable & is_object_class), -torch.inf).argmax(1) == cells % scoring.cells
        accuracy = float(weights[correct].sum() / weights[self._is_object].sum())
        return _Trial(ridge, *scoring.calibrate(logits, cells, weights, self._usable), accuracy)

    def best_attempt(self, unit: float) -> _Trial:
        """Walk downhill in the calibrated loss, over ridges that are multiples of `unit`."""
        best = first = self.attempt(_FIRST_RIDGE * unit)
        for direction in (_SMALLER_RIDGES, _LARGER_RIDGES):
            for factor in direction:
                if (tried := self.attempt(factor * unit)).loss >= best.loss:
                    break
                best = tried
            if best is not first:
                break
        return best


def fit_detector_head(summary: ImageFolds, options: FitOptions, longest_row: float = math.inf) -> Solution:
    """Fit a detector's classification layer. Its accuracy is that of naming the class of a held-out object row.

    If it is to be trained and its rows exceed `longest_row`, it is drawn towards the priors until they are as new.
    """
    scoring, rows = summary.scoring, summary.sample
    whole = _Gaussians(summary.statistics(), scoring, options.priors)
    unit = float(whole.covariance.diagonal().mean()) + 1e-9 * float(whole.gaps.square().mean()) or 1.0
    ridge = unit if options.ridge == "auto" else float(options.ridge)
    scale, shift, accuracy = 1.0, 0.0, None

    others = [_Gaussians(summary.statistics(without=fold), scoring, options.priors) for fold in range(FOLDS)]
    if (judge := _Judge(others, rows, scoring)).has_objects:
        ridge, scale, shift, _, accuracy = judge.best_attempt(unit) if options.ridge == "auto" else judge.attempt(ridge)
    elif (judge := _Judge([whole] * FOLDS, rows, scoring)).has_objects:
        # No class is in two folds, so nothing can be held out.
        _, scale, shift, _, _ = judge.attempt(ridge)
    if options.calibration == "none":
        scale, shift = 1.0, 0.0

    weight, bias = whole.solve(ridge).scaled(scale)
    bias = bias + shift
    length = float((_centred(weight, scoring) if scoring.is_softmax else weight).square().sum(1).mean().sqrt())
    if options.calibration == "auto" and length > longest_row:
        softening = _FRESH_ROW / length
        weight, bias, scale = softening * weight, whole.log_odds.lerp(bias, softening), softening * scale
    # A softmax's absent classes share their odds, or many of them would outweigh the background.
    sharers = max(1, int((~whole.present).sum()) // scoring.anchors) if scoring.is_softmax else 1
    head = LinearHead(weight, bias.where(whole.present, math.log(_ABSENT_ODDS / sharers)))
    if scoring.is_softmax:
        head = LinearHead(*(_centred(part, scoring) for part in head))
    return Solution(head=head, ridge=ridge, scale=scale, held_out_accuracy=accuracy)


def _centred(part: Tensor, scoring: Scoring) -> Tensor:
    by_anchor = part.unflatten(0, (scoring.anchors, scoring.classes))
    return (by_anchor - by_anchor.mean(1, keepdim=True)).flatten(0, 1)
