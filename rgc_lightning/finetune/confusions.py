"""Confusion matrices of a size that can be read."""

from collections import Counter
from typing import NamedTuple

_READABLE, _LARGEST = 24, 200  # classes: on one screen, and in a box that scrolls

Confusions = Counter[tuple[str, str]]  # images, by true and predicted class


class Matrix(NamedTuple):
    columns: list[str]
    rows: list[tuple[str, list[int]]]  # each class with its counts
    is_part: bool  # if so, a last count is of the images that were taken for any other class


def matrices(confusions: Confusions, class_names: list[str]) -> list[Matrix]:
    """Return the whole matrix. If that is large, the most confused classes come first, or instead."""
    present = {name for pair in confusions for name in pair}
    names = [name for name in class_names if name in present]
    whole = [_matrix(confusions, names, is_part=False)] if len(names) <= _LARGEST else []
    confused: dict[str, None] = {}  # ordered so that classes which are taken for each other stand together
    for pair, _ in confusions.most_common() if len(names) > _READABLE else ():
        if pair[0] != pair[1] and len(confused.keys() | {*pair}) <= _READABLE:
            confused |= dict.fromkeys(pair)
    return [_matrix(confusions, list(confused), is_part=True), *whole] if confused else whole


def _matrix(confusions: Confusions, names: list[str], is_part: bool) -> Matrix:
    places = {name: place for place, name in enumerate(names)}
    rows = {name: [0] * (len(names) + is_part) for name in names}
    for (label, predicted), count in confusions.items():
        if label in rows:
            rows[label][places.get(predicted, -1)] += count
    return Matrix(names, list(rows.items()), is_part)
