"""Whether an arm is better or faster than RAND: a paired test over seeds and validation images."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from rgc_lightning.compare.measures import Measure
from rgc_lightning.compare.results import ArmRuns, Curve
from rgc_lightning.training.curve import SECONDS

_ERROR = 0.025  # of each of the two intervals, so that both hold with a probability of 95%
_POWER = 0.84  # standard errors beyond the margin, for an 80% chance of finding a lead
_SMALLEST_LEAD = 0.01  # that is worth more runs: one point, or 1% of a score that is not a share
_MOST_SEEDS = 20


class Verdict(NamedTuple):
    """A lead is positive where the arm is better. A figure is None where the runs cannot give it."""

    arm: str
    lead: float
    lead_low: float | None
    lead_high: float | None
    speed_up: float | None
    speed_up_low: float | None
    speed_up_high: float | None
    text: str


class _Noise(NamedTuple):
    """The variance of one seed's lead, in three parts."""

    seeds: int
    images: int
    blocks: int  # how many image scores a run has
    training: float  # that would remain on an endless validation set
    unshared: float  # from images on which the arms differ anew with each seed
    shared: float  # from images on which they differ with every seed, which more seeds do not average out

    def variances(self, seeds: int, growth: int) -> tuple[float, float]:
        """Return the mean lead's variance from `seeds` seeds, and from `growth` times as many images."""
        return (self.training + self.unshared / growth) / seeds, self.shared / growth

    def margins(self, seeds: int, growth: int = 1) -> tuple[float, float]:
        """Return the half-widths from both sources. They add in squares (Banerjee's interval, which errs wide)."""
        from_seeds, from_images = self.variances(seeds, growth)
        return _t(seeds) * math.sqrt(from_seeds), _t(self.blocks * growth) * math.sqrt(from_images)


def judge(runs: ArmRuns, baseline: ArmRuns, measure: Measure, images: int) -> Verdict:
    """Compare `runs` with the `baseline`'s on the same seeds, and on the same `images` validation images."""
    finals = np.array([each.at(-1, measure.score) for each in (runs, baseline)])
    leads, unit = measure.sign * (finals[0] - finals[1]), " points" if measure.is_share else ""
    lead, seeds = float(leads.mean()), len(leads)
    ending = f"{measure.format(abs(lead))}{unit} {'behind' if lead < 0 else 'ahead of'} {baseline.title}"
    if seeds < 2 or images < 2:
        text = f"The data cannot tell: {runs.title} was {ending}'s final {measure.noun}, but one seed or one image does"
        text += " not show the noise. That takes about 5 seeds, and 100 validation images or more."
        return Verdict(runs.arm, lead, None, None, None, None, None, text)

    noise = _estimate_noise(leads, finals, runs.image_scores + baseline.image_scores, images, measure)
    margin = math.hypot(*noise.margins(seeds))
    low, high = lead - margin, lead + margin
    interval = f"(lead from {measure.format(low)} to {measure.format(high)})"
    smallest = _SMALLEST_LEAD * (1 if measure.is_share else abs(finals[1].mean()))
    if low > 0 or high < 0:
        text = f"{runs.title} ends {ending} {interval}."
    elif abs(lead) + margin < smallest:
        text = f"{runs.title} ends level with {baseline.title} {interval}."
    else:
        size = max(abs(lead), smallest)
        text = f"The data cannot tell whether {runs.title} or {baseline.title} ends better {interval}. "
        text += f"Showing a lead of {measure.format(size)}{unit} would take {_needed(noise, size)}."

    if high < 0:
        return Verdict(runs.arm, lead, low, high, None, None, None, f"{text} So it saves no time.")
    if measure.sign * (finals[1].mean() - np.mean(baseline.at(0, measure.score))) <= 0:
        text += f" {baseline.title} ends no better than it starts, so there is no time to compare."
        return Verdict(runs.arm, lead, low, high, None, None, None, text)
    speed, slowest, fastest = _speed_up(runs, baseline, measure, noise.margins(seeds)[1])
    goal, interval = f"the final {measure.noun} of the weaker arm", f"(speed-up from {slowest:.3g} to {fastest:.3g})"
    if slowest > 1 or fastest < 1:
        pace = f"{speed:.3g} times as fast as" if speed > 1 else f"in {1 / speed:.3g} times the time of"
        text += f" {runs.title} reaches {goal} {pace} {baseline.title} {interval}."
    else:
        text += f" The data cannot tell which is the first to reach {goal} {interval}."
    return Verdict(runs.arm, lead, low, high, speed, slowest, fastest, text)


def _t(samples: int) -> float:
    return float(stdtrit(samples - 1, 1 - _ERROR / 2))


def _estimate_noise(
    leads: np.ndarray, finals: np.ndarray, scores: list[list[float]], images: int, measure: Measure
) -> _Noise:
    seeds, blocks = len(leads), len(scores[0])
    if blocks > 1 and all(len(each) == blocks for each in scores):
        covariance = np.cov(np.subtract(scores[:seeds], scores[seeds:])) / blocks  # [seeds, seeds], over the images
        shared = max(0.0, covariance[~np.eye(seeds, dtype=bool)].mean())
        unshared = float(covariance.diagonal().mean() - shared)
    else:  # as if the arms erred on unrelated images, which overstates the noise
        shared, unshared, blocks = (finals * (1 - finals)).mean(1).sum() / images, 0.0, images
    if measure.is_share:
        shared += 1 / images**2  # arms that agree on every image here may still differ on the next one
    total = leads.var(ddof=1)
    return _Noise(seeds, images, blocks, max(0.0, total - unshared), min(total, unshared), shared)


def _needed(noise: _Noise, lead: float) -> str:
    """Return the fewest images, and then the fewest seeds, that would probably show `lead`."""
    for growth in (1, 2, 3, 5, 10, 20, 50, 100):
        for seeds in range(noise.seeds, max(_MOST_SEEDS, 2 * noise.seeds) + 1):
            error = math.sqrt(sum(noise.variances(seeds, growth)))
            if math.hypot(*noise.margins(seeds, growth)) + _POWER * error <= lead:
                return f"about {seeds} seeds and {growth * noise.images:,} validation images"
    return f"more than {seeds} seeds or {growth * noise.images:,} validation images"


def _speed_up(runs: ArmRuns, baseline: ArmRuns, measure: Measure, margin: float) -> tuple[float, float, float]:
    """Return the geometric mean over seeds of the baseline's seconds over the arm's, and its interval.

    The goal is the lower of a seed's two final scores, so that both runs reach it. The interval allows for any moment
    between two validations, and for a shift of the arm's curve by `margin`, as other validation images could cause.
    """

    def log_ratios(shift: float) -> np.ndarray:
        """Return [seeds, 3]: the estimate, the least and the most that the validations allow."""
        ratios = []
        for own, other in zip(runs.curves.values(), baseline.curves.values(), strict=True):
            goal = min(measure.sign * own[-1][measure.score] + shift, measure.sign * other[-1][measure.score])
            (earliest, likely, latest), times = _times_to(goal - shift, own, measure), _times_to(goal, other, measure)
            ratios.append([times[1] / likely, times[0] / latest, times[2] / earliest])
        return np.log(ratios)

    logs = np.stack([log_ratios(shift) for shift in (0, -margin, margin)])
    seeds, means = logs.shape[1], logs.mean(1)
    errors = _t(seeds) * logs.std(1, ddof=1) / math.sqrt(seeds)
    return math.exp(means[0, 0]), math.exp((means - errors).min()), math.exp((means + errors).max())


def _times_to(goal: float, curve: Curve, measure: Measure) -> tuple[float, float, float]:
    """Return the seconds of the last validation short of `goal`, an interpolation, and those of the first beyond it."""
    scores = [measure.sign * point[measure.score] for point in curve]
    after = int(np.argmax(np.array(scores) >= goal - 1e-6))
    around = [max(after - 1, 0), after]
    seconds = [curve[index][SECONDS] for index in around]
    return seconds[0], float(np.interp(goal, [scores[index] for index in around], seconds)), seconds[1]
