"""The coordinates of a page's SVG charts. Importing matplotlib would take longer than all the rest of a page."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Point = tuple[float, float]


class Axis:
    """Maps `values` to shares from 0 to 1, between round numbers."""

    def __init__(self, title: str, values: Sequence[float], is_whole: bool = False) -> None:
        low, high = min(values, default=0), max(values, default=1)
        rough = max((high - low or abs(high) / 10 or 1) / 5, 1 if is_whole else 0)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
        first, last = (first, last) if last > first else (first - 1, first + 1)
        self.title, self._start, self._length = title, first * step, (last - first) * step
        self.ticks = [(self.share(each * step), f"{each * step:.10g}") for each in range(first, last + 1)]

    def share(self, value: float) -> float:
        return (value - self._start) / self._length


class Chart(NamedTuple):
    x: Axis
    y: Axis
    points: list[Point]  # as shares of the axes
    marked: Point | None = None
    is_curve: bool = True  # if not, dots around the diagonal


def curve(title: str, points: Iterable[Point], marked_step: float | None) -> Chart:
    """Return a chart of values by step."""
    points = _finite(points)
    x, y = Axis("Step", [step for step, _ in points], is_whole=True), Axis(title, [value for _, value in points])
    placed = {step: (x.share(step), y.share(value)) for step, value in points}
    return Chart(x, y, list(placed.values()), None if marked_step is None else placed.get(marked_step))


def scatter(name: str, points: Iterable[Point]) -> Chart:
    """Return a chart of predicted against true values, on equal axes."""
    points = _finite(points)
    x, y = (Axis(f"{kind} {name}", [value for each in points for value in each]) for kind in ("True", "Predicted"))
    return Chart(x, y, [(x.share(true), y.share(predicted)) for true, predicted in points], is_curve=False)


def _finite(points: Iterable[Point]) -> list[Point]:
    return [point for point in points if all(map(math.isfinite, point))]
