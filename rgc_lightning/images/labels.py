"""Read a table's label cells as one class, several labels or numbers, and tell which of these they are."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from rgc_lightning.images.listing import Task, examples, in_natural_order

JOINER = "|"
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "": False}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_SEPARATORS = "|;, "
_FEWEST_TO_JUDGE = 10  # rows; in fewer, it means nothing that each has its own label


class Cells(NamedTuple):
    """The label cells of one row."""

    place: str  # the file and the line
    texts: dict[str, str]  # by column
    has_decimal_commas: bool = False  # as in a CSV with semicolons


class Labels(NamedTuple):
    task: Task
    texts: list[str]  # of each row
    declared: list[str]


def read_labels(rows: Sequence[Cells], task: Task | Literal["auto"]) -> Labels:
    """Return the `task`, or else the one that `rows` show, and the label of each row as a `Sample` holds it."""
    columns = in_natural_order({name for row in rows for name in row.texts})
    if task == "regression" or (task == "auto" and _are_numbers(rows)):
        return Labels("regression", _each(rows, lambda row: _numbers(row, columns)), columns)
    if len(columns) > 1:
        lists, declared = _each(rows, _ticked), columns
    else:
        cells = [" ".join(text.split()) for row in rows for text in row.texts.values()]
        split = _splitter(Counter(filter(None, cells)), task)
        lists, declared = [split(cell) if cell else [] for cell in cells], []
    if task == "auto":
        # A row with no tick has none of the labels, but an empty cell among single classes is a mistake.
        is_multilabel = any(len(each) > 1 or (declared and not each) for each in lists)
        _refuse_unique_labels(lists, columns[0])
    else:
        is_multilabel = task == "multilabel"
    for row, each in zip(rows, lists, strict=True):
        if problem := _problem(each, is_multilabel):
            raise ValueError(f"{row.place}: {problem}.")
    return Labels(
        "multilabel" if is_multilabel else "multiclass", [JOINER.join(sorted(each)) for each in lists], declared
    )


def parts_of(label: str) -> list[str]:
    """Return the labels or the numbers that were joined into `label`."""
    return label.split(JOINER) if label else []


@lru_cache(maxsize=256)
def truth(cell: str) -> bool | None:
    """Return what a cell such as 1, 0.0 or True says, or None if it is no such cell. An empty one is false."""
    return {1.0: True, 0.0: False}.get(_value(cell)) if _NUMBER.fullmatch(cell) else _WORDS.get(cell.lower())


def _value(number: str) -> float:
    return float(number.replace(",", "."))


def _each(rows: Iterable[Cells], read: Callable[[Cells], object]) -> list:
    results = []
    for row in rows:
        try:
            results.append(read(row))
        except ValueError as error:
            raise ValueError(f"{row.place}: {error}.") from None
    return results


def _are_numbers(rows: Sequence[Cells]) -> bool:
    """Return whether most cells are numbers, and not all of them whole. Any others are then errors."""
    texts = [text for row in rows for text in row.texts.values() if text]
    numbers = [text for text in texts if _NUMBER.fullmatch(text)]
    if len(texts) > 2 * len(numbers) or len(set(texts)) > len(set(numbers)) * 1.5:
        return False
    return any(_value(text) % 1 > 0 for text in numbers)


def _numbers(row: Cells, columns: list[str]) -> str:
    numbers = []
    for text in (row.texts.get(name, "") for name in columns):
        if "," in text and not row.has_decimal_commas:
            raise ValueError(
                f"{text!r} may be a number or a list. Write numbers as 1234.5, or pass --data.task multilabel"
            )
        if not _NUMBER.fullmatch(text) or not math.isfinite(number := _value(text)):
            raise ValueError(f"expected a number, got {text!r}. If these are classes, pass --data.task multiclass")
        numbers.append(repr(number))
    return JOINER.join(numbers)


def _ticked(row: Cells) -> list[str]:
    for name, text in row.texts.items():
        if truth(text) is None:
            raise ValueError(f"expected 0 or 1 under {name!r}, got {text!r}. For numbers, pass --data.task regression")
    return [name for name, text in row.texts.items() if truth(text)]


def _splitter(cells: Counter[str], task: str) -> Callable[[str], list[str]]:
    """Return what takes a cell to its labels."""
    if cells and all(cell.startswith("[") and cell.endswith("]") for cell in cells):
        return _bracketed
    separator = next((each for each in _SEPARATORS if any(each in cell for cell in cells)), None)

    def split(cell: str) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, cell.split(separator)))))

    if separator and (task == "multilabel" or (task == "auto" and _are_lists(cells, split, separator))):
        return split
    return lambda cell: [cell]


def _bracketed(cell: str) -> list[str]:
    """Split a list as JSON, Python or NumPy prints it."""
    quoted = [match[2] for match in re.finditer(r"""(["'])(.*?)\1""", cell)]
    return quoted or list(filter(None, map(str.strip, cell[1:-1].split("," if "," in cell else None))))


def _are_lists(cells: Counter[str], split: Callable[[str], list[str]], separator: str) -> bool:
    """Tell "spot rust", which is two labels, from "golden retriever" and "tench, Tinca tinca", or raise."""
    lists = {cell: parts for cell in cells if len(parts := split(cell)) > 1}
    if not lists:
        return False
    # Most are made of labels that also stand alone, or there are more combinations than words.
    are_made_of_labels = 2 * sum(all(part in cells for part in parts) for parts in lists.values()) >= len(lists)
    words, lengths = {part for cell in cells for part in split(cell)}, {len(split(cell)) for cell in cells}
    are_combinations = len(cells) > len(words) and len(lengths) > 1
    has_two_orders = len(set(map(frozenset, lists.values()))) < len(lists)
    is_likely = are_made_of_labels or are_combinations
    if is_likely and (has_two_orders or separator != " "):
        return True
    if is_likely or separator in "|;" or has_two_orders:
        raise ValueError(
            f"Cannot tell whether {next(iter(lists))!r} is one class or a list of labels. Pass --data.task multiclass "
            "or --data.task multilabel."
        )
    return False


def _refuse_unique_labels(lists: list[list[str]], column: str) -> None:
    counts = Counter(label for each in lists for label in each)
    unique = [label for label, count in counts.items() if count == 1]
    if len(lists) >= _FEWEST_TO_JUDGE and 2 * len(unique) > counts.total():
        raise ValueError(
            f"Most images have a {column!r} that no other has, such as {examples(unique[:2])}. Captions and ids are "
            "not classes: name the labels with --data.label_column. For numbers to predict, pass --data.task "
            "regression; if they are classes, --data.task multiclass."
        )


def _problem(labels: list[str], is_multilabel: bool) -> str | None:
    if not is_multilabel:
        if len(labels) > 1:
            return f"it has the labels {examples(labels)}, but the task is multiclass"
        return None if labels else "the label is empty"
    if len(set(labels)) < len(labels):
        return f"a label repeats in {labels}. Give each label a column of 0 and 1, or list the labels' names"
    return next((f"the label {label!r} holds {JOINER!r}. Rename it" for label in labels if JOINER in label), None)
