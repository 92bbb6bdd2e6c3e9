"""CSV files in which users' text stays text."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from rgc_lightning.output.atomic import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Cell = str | float | None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(map(_guarded, row) for row in rows)


def unguarded(cell: str) -> str:
    """Undo `write_csv`'s apostrophe."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def _guarded(cell: Cell) -> Cell:
    if isinstance(cell, float):
        return round(cell, 8)
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
