"""An arm's curves, and their means over the seeds."""

import statistics
from typing import NamedTuple

from rgc_lightning.compare.arms import Trial
from rgc_lightning.compare.measures import Measure
from rgc_lightning.training.curve import SECONDS

Curve = list[dict[str, float]]


class ArmRuns(NamedTuple):
    arm: str
    title: str
    trial: Trial  # the one that was chosen
    tried: dict[Trial, float]  # each trial's final score on the first seed
    curves: dict[int, Curve]  # by seed
    image_scores: list[list[float]]  # of the last validation, for each seed; empty where a run kept none

    def values(self, key: str) -> list[tuple[float, ...]]:
        """Return the seeds' values at each validation that all of them reached."""
        return list(zip(*([point[key] for point in curve] for curve in self.curves.values()), strict=False))

    def means(self, key: str) -> list[float]:
        return [statistics.fmean(values) for values in self.values(key)]

    def at(self, index: int, key: str) -> list[float]:
        return [curve[index][key] for curve in self.curves.values()]


class Summary(NamedTuple):
    """Means over the seeds, with standard deviations. The target is RAND's mean final score."""

    arm: str
    lr: float | None
    seeds: int
    initial_score: float
    initial_score_std: float | None
    final_score: float
    final_score_std: float | None
    seconds: float
    steps_to_target: int | None  # None if the mean curve never reaches it
    seconds_to_target: float | None


def summarise(runs: ArmRuns, baseline: ArmRuns, measure: Measure) -> Summary:
    target = statistics.fmean(baseline.at(-1, measure.score))
    curve = zip(runs.means(measure.score), runs.means("step"), runs.means(SECONDS), strict=True)
    beyond = ((round(step), seconds) for score, step, seconds in curve if measure.sign * (score - target) >= -1e-6)
    scores = *_spread(runs.at(0, measure.score)), *_spread(runs.at(-1, measure.score))
    seconds = statistics.fmean(runs.at(-1, SECONDS))
    return Summary(runs.arm, runs.trial.lr, len(runs.curves), *scores, seconds, *next(beyond, (None, None)))


def _spread(values: list[float]) -> tuple[float, float | None]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None
