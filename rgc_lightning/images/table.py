"""Read CSV and JSON Lines into cells of text."""

import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rgc_lightning.images.listing import read_lines, tidy
from rgc_lightning.output.spreadsheet import unguarded

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


class Table(NamedTuple):
    path: Path
    header: list[str]
    rows: dict[int, list[str]]  # by line number, each as long as the header
    delimiter: str | None

    def column(self, index: int) -> Iterator[str]:
        return (row[index] for row in self.rows.values())


def read_table(path: Path, count_known: Callable[[list[str]], int]) -> Table:
    """Read `path`. Titles may stand above a CSV's header, which is the line in which `count_known` finds most."""
    lines = read_lines(path)
    if path.suffix.lower() == ".jsonl":
        return _from_json_lines(path, lines)
    candidates = [
        (number, delimiter, _cells(next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])))
        for number, line in enumerate(lines[:_MOST_TITLE_LINES], start=1)
        for delimiter in _DELIMITERS
    ]
    if not candidates:
        raise ValueError(f"{path} is empty.")
    start, delimiter, header = max(candidates, key=lambda each: (count_known(each[2]), sum(map(bool, each[2]))))

    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, start
    try:
        for cells in map(_cells, reader):
            line = start + reader.line_num
            if any(cells[len(header) :]):
                raise ValueError(
                    f"{path}, line {line}: it has more cells than the header. Quote any text that holds {delimiter!r}."
                )
            if any(cells) and cells != header:
                rows[line] = (cells + [""] * len(header))[: len(header)]
    except csv.Error as error:
        raise ValueError(f"{path}, line {line + 1}: a quotation mark is out of place ({error}).") from None
    return Table(path, header, rows, delimiter)


def _cells(row: list[str]) -> list[str]:
    return [unguarded(tidy(cell)) for cell in row]


def _from_json_lines(path: Path, lines: list[str]) -> Table:
    records = {}
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                records[number] = {tidy(key): _as_text(value) for key, value in json.loads(line).items()}
            except (ValueError, AttributeError):
                raise ValueError(f"{path}, line {number}: expected one JSON object, got {line[:80]!r}.") from None
    header = list({key: None for record in records.values() for key in record})
    return Table(path, header, {line: [each.get(key, "") for key in header] for line, each in records.items()}, None)


def _as_text(value: Any) -> str:
    return tidy(value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False))
