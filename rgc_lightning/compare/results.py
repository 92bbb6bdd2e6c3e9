"""A study's curves, and the figures that answer whether RGC is worth it."""

import statistics
from typing import NamedTuple

from rgc_lightning.compare.arms import BASELINE
from rgc_lightning.compare.measures import ACCURACY, Measure
from rgc_lightning.training.curve import SECONDS

Curve = list[dict[str, float]]


class ArmRuns(NamedTuple):
    arm: str
    lr: float | None  # None where `fit` chose it
    curves: dict[int, Curve]  # by seed

    def values(self, key: str) -> list[tuple[float, ...]]:
        """Return the seeds' values at each validation that all of them reached."""
        return list(zip(*([point[key] for point in curve] for curve in self.curves.values()), strict=False))

    def means(self, key: str) -> list[float]:
        return [statistics.fmean(values) for values in self.values(key)]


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


def summarise(results: list[ArmRuns], measure: Measure = ACCURACY) -> list[Summary]:
    target = next(_at(runs, -1, measure.score)[0] for runs in results if runs.arm == BASELINE)
    summaries = []
    for runs in results:
        curve = zip(runs.means(measure.score), runs.means("step"), runs.means(SECONDS), strict=True)
        beyond = ((round(step), seconds) for score, step, seconds in curve if score >= target - 1e-6)
        reached = next(beyond, (None, None))
        scores = *_at(runs, 0, measure.score), *_at(runs, -1, measure.score)
        summaries.append(Summary(runs.arm, runs.lr, len(runs.curves), *scores, _at(runs, -1, SECONDS)[0], *reached))
    return summaries


def verdict(summaries: list[Summary], measure: Measure = ACCURACY) -> str:
    """Say in words how RGC did against RAND."""
    rand, rgc = (next(each for each in summaries if each.arm == arm) for arm in (BASELINE, "rgc"))
    lead = rgc.final_score - rand.final_score
    ending = f"RGC ends {100 * abs(lead):.1f} points {'behind' if lead < 0 else 'ahead of'} RAND"
    if rand.final_score_std is None or rgc.final_score_std is None:
        ending += " (one seed, so the noise is unknown)"
    elif abs(lead) <= 2 * ((rand.final_score_std**2 + rgc.final_score_std**2) / rgc.seeds) ** 0.5:
        ending += ", which is within the noise between seeds"
    if rand.steps_to_target == 0:
        return f"{ending}. RAND ends no better than it starts, so there is no time to compare."
    if rgc.seconds_to_target is None or rand.seconds_to_target is None:
        return f"{ending}. It never reaches RAND's final {measure.noun}, so it saves no time on this run."
    speed = rand.seconds_to_target / rgc.seconds_to_target
    pace = f"{speed:.1f}x as fast as" if speed >= 1.05 else "no sooner than"
    return f"{ending}. It reaches RAND's final {measure.noun} {pace} RAND does, the feature pass included."


def _at(runs: ArmRuns, index: int, key: str) -> tuple[float, float | None]:
    values = [curve[index][key] for curve in runs.curves.values()]
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None
