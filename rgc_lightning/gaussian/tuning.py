"""What held-out predictions choose: the ridge, and the scale and shift that calibrate logits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.devices import is_host

_RIDGES = (1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1, 2, 4, 10, 100)
# In units of the logits' spread. The floor keeps the ranking when the held-out rows show no signal.
_SMALLEST_SCALE, _LARGEST_SCALE = 0.05, 1e3
_NEWTON_STEPS = 30


def search_ridge[T](
    attempt: Callable[[float], tuple[Tensor, T]],
    unit: float,
    factors: Sequence[float] = _RIDGES,
    start: float = 1,
    standard_errors: float = 0,
) -> tuple[float, T]:
    """Return the best multiple of `unit`, and what `attempt` gave for it beside the held-out rows' losses [R].

    The loss has one valley in practice, so this walks downhill from `start` rather than trying all `factors`. A step
    to a smaller ridge has to gain more than `standard_errors`.
    """
    best, place = start, factors.index(start)
    losses, result = attempt(start * unit)
    for direction in (factors[:place][::-1], factors[place + 1 :]):
        for factor in direction:
            tried = attempt(factor * unit)
            gains = losses - tried[0]
            noise = standard_errors * gains.std(correction=0) / len(gains) ** 0.5 if factor < start else 0
            if not gains.mean() > noise:
                break
            best, (losses, result) = factor, tried
        if best != start:
            break
    return best * unit, result


class Expansion(NamedTuple):
    """A loss at a scale s and a shift b, with its first and second derivatives."""

    value: Tensor
    by_s: Tensor
    by_ss: Tensor
    by_b: Tensor | float = 0.0
    by_bb: Tensor | float = 1.0
    by_sb: Tensor | float = 0.0


class CrossEntropy(NamedTuple):
    """The loss of a softmax over scale * logits + `offsets`.

    By default the label `smoothing` is one pseudo-error, as in Platt scaling, which bounds the scale on separable rows.
    """

    labels: Tensor  # [R]
    offsets: Tensor  # [K] or [R, K]
    weights: Tensor | None = None  # [R]
    smoothing: float | None = None

    def standardise(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = logits - logits.mean(1, keepdim=True)
        spread = logits.square().mean(1).sqrt().median()  # one outlying row would set a mean
        return logits, torch.zeros_like(spread), spread

    def first_shift(self) -> Tensor | float:
        return 0.0

    def expand(self, logits: Tensor, scale: Tensor, shift: Tensor) -> Expansion:
        smoothing = 1 / (len(self.labels) + 2) if self.smoothing is None else self.smoothing
        wanted = (1 - smoothing) * logits.gather(1, self.labels[:, None])[:, 0]
        scaled = torch.addcmul(self.offsets, logits, scale)
        top = scaled.amax(1, keepdim=True)
        terms = scaled.sub_(top).exp_()
        total = terms.sum(1)
        first = terms.mul_(logits).sum(1) / total
        second = terms.mul_(logits).sum(1) / total
        each = torch.stack([total.log() + top[:, 0] - scale * wanted, first - wanted, second - first.square()])
        return Expansion(*(each.mean(1) if self.weights is None else each @ self.weights / self.weights.sum()))


class BinaryCrossEntropy(NamedTuple):
    """The loss of a sigmoid on scale * logits + shift, focal if `gamma` is above zero.

    Each column gets its own scale and shift, unless they are `shared`.
    """

    positives: Tensor  # [R, K], the weight on each logit's being high
    negatives: Tensor  # [R, K], the weight on its being low
    gamma: float = 0.0
    shared: bool = False

    def smoothed(self, errors: float = 1) -> "BinaryCrossEntropy":
        """Return the loss with Platt's pseudo-`errors` on each side, which bounds the scale on separable rows."""
        weights = (self.positives + self.negatives).clamp(min=1e-30)
        high, low = (errors * each / (self._sum(each / weights) + 2) for each in (self.positives, self.negatives))
        return self._replace(positives=self.positives - high + low, negatives=self.negatives + high - low)

    def standardise(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        known = (self.positives + self.negatives > 0).to(logits)
        count = self._sum(known).clamp(min=1)
        centre = self._sum(known * logits) / count
        return logits - centre, centre, (self._sum(known * (logits - centre).square()) / count).sqrt()

    def first_shift(self) -> Tensor | float:
        return ((self._sum(self.positives) + 1e-30) / (self._sum(self.negatives) + 1e-30)).log()

    def expand(self, logits: Tensor, scale: Tensor, shift: Tensor) -> Expansion:
        margins = scale * logits + shift
        high, low = self.positives * self._focal(margins), self.negatives * self._focal(-margins)
        slope, curvature = high[1] - low[1], high[2] + low[2]
        terms = high[0] + low[0], slope * logits, curvature * logits.square(), slope, curvature, curvature * logits
        return Expansion(*map(self._sum, terms))

    def _focal(self, margins: Tensor) -> Tensor:
        """Return -(1 - p)^gamma log p, its slope, and its curvature where that is positive, as [3, R, K]."""
        loss, right, wrong, gamma = F.softplus(-margins), margins.sigmoid(), (-margins).sigmoid(), self.gamma
        if not gamma:
            return torch.stack([loss, -wrong, right * wrong])
        curvature = right * (gamma * loss * (gamma * right - wrong) + (2 * gamma + 1) * wrong)
        return wrong**gamma * torch.stack([loss, -gamma * right * loss - wrong, curvature.clamp(min=0)])

    def _sum(self, values: Tensor) -> Tensor:
        return values.sum() if self.shared else values.sum(0)


class Scaling(NamedTuple):
    scale: Tensor
    shift: Tensor
    loss: Tensor


def calibrate(logits: Tensor, loss: CrossEntropy | BinaryCrossEntropy) -> Scaling:
    """Return the scale and shift of `logits` [R, K] that minimise `loss`, by Newton's method with step halving.

    On an accelerator it takes a fixed number of steps, which costs less than waiting to test for convergence.
    """
    logits, centre, spread = loss.standardise(logits)
    is_flat = spread < 1e-9
    spread = spread.masked_fill(is_flat, 1)
    logits = logits / spread
    point = torch.stack([torch.ones_like(spread), torch.zeros_like(spread) + loss.first_shift()])
    step, least = torch.zeros_like(point), torch.full_like(spread, torch.inf)
    best, has_converged = point, torch.zeros_like(is_flat)
    for _ in range(_NEWTON_STEPS):
        trial = point + step
        value, by_s, by_ss, by_b, by_bb, by_sb = loss.expand(logits, *trial)
        by_bb = by_bb + 1e-12
        scale = trial[0] - (by_s - by_sb * by_b / by_bb) / (by_ss - by_sb**2 / by_bb).clamp(min=1e-12)
        to_scale = scale.clamp(trial[0] / 4, trial[0] * 4).clamp(_SMALLEST_SCALE, _LARGEST_SCALE) - trial[0]
        to_shift = (-(by_b + by_sb * to_scale) / by_bb).clamp(-4 * trial[0] - 4, 4 * trial[0] + 4)
        is_better = value <= least
        point, least = trial.where(is_better, point), value.where(is_better, least)
        step = torch.stack([to_scale, to_shift]).where(is_better, step / 2)
        best = best.where(has_converged, point + step)
        has_converged = has_converged | (step.abs() < 1e-4 * point[0]).all(0)
        if is_host(step.device) and has_converged.all():
            break
    scale = best[0].masked_fill(is_flat, 1) / spread
    return Scaling(scale, best[1] - scale * centre, least)


def brier_scores(logits: Tensor, labels: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return each row's squared error in probability, less 1, once `logits` are calibrated.

    It is the criterion for regularisation: accuracy is too noisy to choose by, and cross-entropy gives up accuracy to
    soften a few confident mistakes.
    """
    chances = (calibrate(logits, CrossEntropy(labels, offsets, weights)).scale * logits + offsets).softmax(1)
    scores = chances.square().sum(1) - 2 * chances.gather(1, labels[:, None])[:, 0]
    return scores if weights is None else scores * weights
