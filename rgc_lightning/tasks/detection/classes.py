"""A detector's classification layer: each class against the background, judged on held-out images."""

import math
from collections.abc import Iterable
from typing import NamedTuple, override

import torch
from torch import Tensor

from rgc_lightning.capture.layers import Head
from rgc_lightning.capture.positions import Grid, subsample
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import ClassStatistics, FeatureSummary, LinearHead, Rows
from rgc_lightning.gaussian.discriminant import solve
from rgc_lightning.gaussian.tuning import BinaryCrossEntropy, CrossEntropy, Scaling, calibrate, search_ridge
from rgc_lightning.tasks.detection.adapter import DetectorAdapter
from rgc_lightning.tasks.task import Conditions, Options, RunLength, Solution, Task, Wiring

# An image has too many rows for exact leave-one-out, so the images are dealt into folds.
_FOLDS, _ROWS_IN_FOLD = 3, 4096
_RIDGES = (1e-5, 1e-4, 1e-3, 0.01, 0.1, 1, 10, 100)  # few, because each costs a solve for every fold
_PSEUDO_ERRORS = 0.1  # a whole one would outweigh all the rows that a focal loss counts as easy
_ABSENT_ODDS = 0.01  # where torchvision starts every class of a one-stage detector
_FRESH_NORM = 0.5  # about that of a new nn.Linear's weight vectors


class Predictions(NamedTuple):
    """One layer's predictions for one image."""

    grid: Grid
    labels: Tensor  # [P * anchors]
    boxes: Tensor | None = None  # [P * anchors, 4], what the box layer should give


class _Odds(NamedTuple):
    """A Gaussian for each output of the layer, and one for the background of all anchors."""

    present: Tensor  # [A * K]
    gaps: Tensor  # [A * K, D], from the background's mean
    background: Tensor  # [D]
    log_priors: Tensor  # [A * K]
    covariance: Tensor

    def solve(self, ridge: float) -> LinearHead:
        """Return the log odds of each output against the background; zero for an output with no rows."""
        weight, bias = solve(self.gaps, self.covariance, ridge)
        return LinearHead(weight, self.log_priors + bias - weight @ self.background)


class Detection(Task):
    """The layer has `anchors` times `classes` outputs.

    Rows are labelled by cell: each anchor has one for each class and, under sigmoids, one more for the background.
    """

    name, score_name = "detection", "accuracy"

    def __init__(self, head: Head, options: Options, adapter: DetectorAdapter, backbone_trains: bool) -> None:
        super().__init__(head, Wiring((head.name,), backbone_trains=backbone_trains), options)
        self.refuse_classifier_options()
        self._adapter, self._anchors, self._classes = adapter, adapter.anchors, head.num_outputs // adapter.anchors
        if head.num_outputs % adapter.anchors or adapter.background_class not in (None, *range(self._classes)):
            raise HeadInitError(
                f"`{head.name}` has {head.num_outputs} outputs, which does not fit the detector's anchors="
                f"{adapter.anchors} and background_class={adapter.background_class}. Was it replaced without updating "
                "the detector?"
            )
        self.is_softmax = adapter.background_class is not None
        self._background = self._classes if adapter.background_class is None else adapter.background_class
        self._cells = self._classes + (not self.is_softmax)
        # The background gets half of the sample, because its few hard rows carry most of its loss.
        strata = (torch.arange(self._anchors * self._cells, device="cpu") % self._cells == self._background).long()
        size = head.num_features, len(strata), _ROWS_IN_FOLD, head.device
        self.summaries = [FeatureSummary(*size, weighted=True, strata=strata) for _ in range(_FOLDS)]

    @override
    def sample_limit(self, run: RunLength) -> int:
        return run.sample_limit(self._classes, 256, 2000)

    @override
    def add(self, response: Iterable[Predictions], weights: Tensor, groups: Tensor) -> None:
        adapter, ignored = self._adapter, self._anchors * self._cells
        for (grid, labels, _), weight, image in zip(response, weights.tolist(), groups.tolist(), strict=True):
            if not (weight and len(labels)):
                continue
            is_bad = (labels < adapter.IGNORED) | (labels >= self._classes)
            self.counts["out of range"] += is_bad.sum()
            places = labels.where(labels != adapter.BACKGROUND, self._background)
            cells = places + self._cells * (torch.arange(len(labels), device=labels.device) % self._anchors)
            cells = cells.masked_fill(is_bad | (labels == adapter.IGNORED), ignored)
            kept, repeats = subsample(cells, ignored, adapter.rows_per_image)
            repeats = weight * repeats * torch.where(places[kept] == self._background, adapter.background_weight, 1.0)
            numbers = 1021 * image + torch.arange(len(kept), device=kept.device)  # a prime, to spread the sample
            rows = Rows(grid.features(kept // self._anchors), cells[kept] % ignored, repeats, numbers)
            self.summaries[image % _FOLDS].update(rows)

    @override
    def solve(self, conditions: Conditions) -> Solution:
        counts = sum(summary.statistics.counts for summary in self.summaries).cpu().view(self._anchors, -1).sum(0)  # type: ignore[union-attr]
        self._check(counts)
        whole, rows = self._odds(self.summaries), self._samples()
        unit = float(whole.covariance.diagonal().mean() + 1e-9 * whole.gaps.square().mean()) or 1.0
        ridge = unit if self.options.ridge == "auto" else float(self.options.ridge)
        others = [self._odds([each for each in self.summaries if each is not fold]) for fold in self.summaries]
        judged = [self._known_to(odds, fold) for odds, fold in zip(others, rows, strict=True)]
        can_hold_out = any((fold.targets % self._cells != self._background).any() for fold in judged)
        if not can_hold_out:  # no class is in two folds
            others, judged = [whole] * _FOLDS, [self._known_to(whole, fold) for fold in rows]
        if self.options.ridge == "auto" and can_hold_out:
            ridge, (fit, accuracy) = search_ridge(lambda r: self._attempt(others, judged, r), unit, _RIDGES, start=0.1)
        else:
            _, (fit, accuracy) = self._attempt(others, judged, ridge)

        scale, shift = (1.0, 0.0) if conditions.calibration == "none" else (float(fit.scale), float(fit.shift))
        head = whole.solve(ridge).scaled(scale, shift)
        norm = float(self._centred(head).weight.square().sum(1).mean().sqrt())
        if conditions.calibration == "auto" and norm > self._adapter.longest_row:
            softening = _FRESH_NORM / norm
            head, scale = head.scaled(softening, (1 - softening) * whole.log_priors), softening * scale
        # A softmax's absent classes share their odds, or many of them would outweigh the background.
        present = whole.present.cpu()
        sharers = max(1, int((~present).sum()) // self._anchors) if self.is_softmax else 1
        head = head.where(whole.present, head.scaled(0, math.log(_ABSENT_ODDS / sharers)))
        return Solution(
            head=self._centred(head).to("cpu"),
            ridge=ridge,
            scale=scale,
            score=float(accuracy) if can_hold_out else None,
            rows=int(counts.sum()),
            classes=self._classes,
            absent_classes=tuple((counts[: self._classes] == 0).nonzero().flatten().tolist()),
            present=present,
            descent=whole.gaps.cpu(),
        )

    @override
    def extend(self, solution: Solution, old: LinearHead, learned: Tensor) -> LinearHead | None:
        if not self.is_softmax:
            return super().extend(solution, old, learned)
        background = torch.arange(self._anchors).repeat_interleave(self._classes) * self._classes + self._background
        moved = (new - new[background] + kept[background] for new, kept in zip(solution.head, old, strict=True))
        return old.where(learned, LinearHead(*moved))

    def _check(self, counts: Tensor) -> None:
        if bad := self.counts["out of range"]:
            raise HeadInitError(f"{bad} labels are out of range: expected 0 to {self._classes - 1}.")
        if counts[self._background] == counts.sum():
            hint = f" The label {self._background} is the background's." if self.is_softmax else ""
            raise HeadInitError(
                "No prediction was matched to a box, so there is no class to solve. Check that the targets have boxes, "
                f"in the detector's format and of sizes that it can match.{hint}"
            )
        if not counts[self._background]:
            raise HeadInitError("No prediction was left as background, which each class is solved against.")

    def _odds(self, folds: list[FeatureSummary]) -> _Odds:
        statistics = ClassStatistics(self.head.num_features, self._anchors * self._cells)
        for fold in folds:
            statistics.merge(fold.statistics)
        mass, means = (each.unflatten(0, (self._anchors, -1)) for each in (statistics.mass, statistics.means))
        background_mass = mass[:, self._background].clone()
        background = background_mass @ means[:, self._background] / background_mass.sum().clamp(min=1e-30)
        mass[:, self._background], means[:, self._background] = background_mass.mean(), background
        mass, means = mass[:, : self._classes].flatten(), means[:, : self._classes].flatten(0, 1)
        present = (mass > 0) & background_mass.any()
        log_priors = (mass / background_mass.mean()).log().where(present & (self.options.priors == "empirical"), 0)
        gaps = (means - background).where(present[:, None], 0)
        return _Odds(present, gaps, background, log_priors, statistics.covariance)

    def _samples(self) -> list[Rows]:
        """Return each fold's sample, weighted so that objects and background each have their weight in the stream."""
        samples = []
        for summary in self.summaries:
            rows, cells = summary.sample, torch.arange(len(summary.totals), device=summary.device)
            side, sides = ((each % self._cells == self._background).long() for each in (rows.targets, cells))
            wanted = summary.totals.new_zeros(2).index_add_(0, sides, summary.totals)
            sampled = summary.totals.new_zeros(2).index_add_(0, side, rows.weights.double())
            samples.append(rows._replace(weights=rows.weights * (wanted / sampled)[side]))
        return samples

    def _known_to(self, odds: _Odds, rows: Rows) -> Rows:
        """Return those of `rows` that `odds` can score: of one of its classes, or background beside those."""
        present = odds.present.view(self._anchors, -1)
        is_known = present if self.is_softmax else torch.cat([present, present.any(1, keepdim=True)], 1)
        return rows.at(is_known.flatten()[rows.targets])

    def _attempt(self, models: list[_Odds], folds: list[Rows], ridge: float) -> tuple[Tensor, tuple[Scaling, Tensor]]:
        """Score each of `folds` by its model, and return the calibrated loss, the calibration and the accuracy."""
        parts, classes = [], torch.arange(self._classes, device=folds[0].targets.device)
        for odds, rows in zip(models, folds, strict=True):
            own = (rows.targets // self._cells * self._classes)[:, None] + classes
            logits = odds.solve(ridge).logits(rows.features.double()).gather(1, own)
            parts.append((logits, odds.present[own], rows.weights, rows.targets % self._cells))
        logits, usable, weights, labels = (torch.cat(column) for column in zip(*parts, strict=True))
        is_class = labels[:, None] == classes

        alpha, gamma, mass = self._adapter.focal_alpha, self._adapter.focal_gamma, weights[:, None] * usable
        sigmoids = BinaryCrossEntropy(alpha * mass * is_class, (1 - alpha) * mass * ~is_class, gamma, shared=True)
        softmax = CrossEntropy(labels, usable.double().log(), weights)
        fit = calibrate(logits, softmax if self.is_softmax else sigmoids.smoothed(_PSEUDO_ERRORS))
        is_right = logits.masked_fill(~usable | (classes == self._background), -torch.inf).argmax(1) == labels
        is_object = labels != self._background
        return fit.loss[None], (fit, (weights * (is_right & is_object)).sum() / (weights * is_object).sum())

    def _centred(self, head: LinearHead) -> LinearHead:
        by_anchor = (part.unflatten(0, (self._anchors, -1)) for part in head)
        return LinearHead(*((part - self.is_softmax * part.mean(1, keepdim=True)).flatten(0, 1) for part in by_anchor))
