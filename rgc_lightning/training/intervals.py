"""95% intervals for a score, from the choice of the images that it was measured on.

`groups` has an id for each image. Copies of a photo, or the images of one patient, share one and count as one.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

Interval = tuple[float, float]
Metric = Callable[[Sequence[Any]], float]
_QUANTILE, _BLOCKS, _FEWEST_GROUPS = 0.975, 10, 5


def jackknife(
    metric: Metric, items: Sequence[Any], groups: Sequence[int] | None = None, most: int = _BLOCKS
) -> list[float]:
    """Return the jackknife's pseudo-values of `metric`, for up to `most` blocks of `items` that hold whole groups."""
    places = np.unique(np.arange(len(items)) if groups is None else groups, return_inverse=True)[1] % most
    blocks, whole = len(set(places)), metric(items)
    rests = ([items[index] for index in np.flatnonzero(places != block).tolist()] for block in range(blocks))
    return [blocks * whole - (blocks - 1) * metric(rest) for rest in rests if rest]


def accuracy_interval(accuracy: float, groups: Sequence[int]) -> Interval:
    """Return Wilson's interval."""
    return _wilson(accuracy, _effective_count(groups), float(ndtri(_QUANTILE)))


def share_interval(metric: Metric, groups: Sequence[int]) -> Interval | None:
    """Return Wilson's interval at the jackknife's variance, for a `metric` from 0 to 1 of some images' indices."""
    if not (estimate := _estimate(metric, groups)):
        return None
    share, error, t = estimate
    is_informative = error > 0 and 0 < share < 1  # a perfect score has no variance, but is not certain
    return _wilson(share, share * (1 - share) / error**2 if is_informative else _effective_count(groups), t)


def r2_interval(metric: Metric, groups: Sequence[int]) -> Interval | None:
    """Return the jackknife's interval, taken on log(1 - R²) because that is a ratio of variances."""
    if not (estimate := _estimate(lambda images: math.log(max(1 - metric(images), 1e-12)), groups)):
        return None
    log, error, t = estimate
    return -float(np.expm1(log + t * error)), -float(np.expm1(log - t * error))


def _estimate(metric: Metric, groups: Sequence[int]) -> tuple[float, float, float] | None:
    """Return the metric, its standard error and Student's quantile."""
    if len(set(groups)) < _FEWEST_GROUPS:
        return None
    images = range(len(groups))
    values = np.array(jackknife(metric, images, groups))
    error = float(values.std(ddof=1)) / math.sqrt(len(values))
    return (metric(images), error, float(stdtrit(len(values) - 1, _QUANTILE))) if math.isfinite(error) else None


def _effective_count(groups: Sequence[int]) -> float:
    """Return Kish's sample size, as if the images of a group were all right or all wrong."""
    return len(groups) ** 2 / sum(size**2 for size in Counter(groups).values())


def _wilson(share: float, count: float, quantile: float) -> Interval:
    weight = quantile**2 / count
    centre, margin = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max((centre - margin) / (1 + weight), 0.0), min((centre + margin) / (1 + weight), 1.0)
