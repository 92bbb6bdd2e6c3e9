"""List the images that a CSV names."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rgc_lightning.images.listing import SPLIT_NAMES, Listing, Sample, examples, tidy, visible_files
from rgc_lightning.images.lookup import images_by_ending, with_forward_slashes
from rgc_lightning.output.spreadsheet import unguarded

# For each column, the headers that it goes by, most telling first.
_HEADERS = {
    "path": (
        "path",
        "filepath",
        "filepaths",
        "imagepath",
        "file",
        "filename",
        "imagename",
        "image",
        "img",
        "imageid",
        "id",
    ),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set", "isvalid"),
    "group": ("group", "groupid"),
}
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}
_DELIMITERS = ",;\t|"


def list_table(table: Path, folder: Path) -> Listing:
    """List the rows of `table`, whose paths are relative to `folder`. Every cell is read as text."""
    try:
        lines = table.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError as error:
        raise ValueError(f'{table} is not UTF-8 text (byte {error.start}). Save it as "CSV UTF-8".') from error
    start, delimiter, header, columns = _find_header(table, lines)
    locate = _Locator(folder)
    samples: dict[str, Sample] = {}
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    unlabelled = 0
    for row in _rows(reader, table, start):
        cells = [unguarded(tidy(cell)) for cell in row]
        if not any(cells) or cells == header:
            continue
        try:
            if any(cells[len(header) :]):
                raise ValueError(f"it has more cells than the header. Quote any text that holds {delimiter!r}")
            named = {name: cells[index] for name, index in columns.items() if index < len(cells)}
            if "valid" in header[columns.get("split", columns["path"])].lower():  # fastai's is_valid
                named["split"] = _IS_VALID.get(named.get("split", "").lower(), named.get("split", ""))
            if not named.get("label") and SPLIT_NAMES.get(named.get("split", "").lower()) == "test":
                unlabelled += 1
                continue
            sample = _sample(named, locate)
            if samples.setdefault(sample.path, sample) != sample:
                raise ValueError(f"{sample.path!r} is listed before, with another label, split or group")
        except ValueError as error:
            raise ValueError(f"{table}, line {start + reader.line_num}: {error}.") from None
    if not any((folder / path).is_file() for path in samples):
        found = f"None of the files in {table}, such as {examples(samples, 1)}, is under {folder}"
        raise ValueError(f"{found}. Name their folder with --data.images." if samples else f"{table} has no rows.")
    if "split" not in columns and len(locate.splits_found - {None}) > 1:
        raise ValueError(f"The ids in {table} match files of different splits. Name one folder with --data.images.")

    notes = ["Columns: " + ", ".join(f"{column} is {header[index]!r}" for column, index in columns.items()) + "."]
    if ignored := [name for index, name in enumerate(header) if name and index not in columns.values()]:
        notes.append(f"Ignored columns: {examples(ignored)}.")
    if unlabelled:
        notes.append(f"Ignored {unlabelled:,} test rows with no label.")
    return Listing(folder, sorted(samples.values(), key=lambda sample: tidy(sample.path)), notes=notes)


def _rows(reader: Any, table: Path, start: int) -> Iterator[list[str]]:
    line = start
    try:
        for row in reader:
            line = start + reader.line_num
            yield row
    except csv.Error as error:
        raise ValueError(f"{table}, line {line + 1}: a quotation mark is out of place ({error}).") from None


def _find_header(table: Path, lines: list[str]) -> tuple[int, str, list[str], dict[str, int]]:
    """Return the header's line number, the delimiter, its cells and each column's index. A title may stand above it."""
    for number, line in enumerate(lines[:20], start=1):
        for delimiter in _DELIMITERS:
            header = [tidy(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
            columns = {
                column: keys.index(found[0])
                for column, names in _HEADERS.items()
                if (found := [name for name in names if name in keys])
            }
            others = [index for index, key in enumerate(keys) if key and index not in columns.values()]
            if "path" in columns and len(others) == 1:
                columns.setdefault("label", others[0])  # as in Kaggle's "id,breed"
            if {"path", "label"} <= columns.keys():
                if any(keys.count(keys[index]) > 1 for index in columns.values()):
                    raise ValueError(f"{table}, line {number}: a column name stands twice in {header}.")
                return number, delimiter, header, columns
    raise ValueError(
        f"{table} has no header with the columns `path` and `label`. It begins {''.join(lines[:1]).strip()[:80]!r}."
    )


def _sample(cells: dict[str, str], locate: "_Locator") -> Sample:
    for column in ("path", "label"):
        if not cells.get(column):
            raise ValueError(f"the {column} is empty")
    split = cells.get("split", "")
    if split and split.lower() not in SPLIT_NAMES:
        raise ValueError(f"the split {split!r} is none of train, val and test")
    return Sample(
        locate(cells["path"]),
        " ".join(cells["label"].split()),
        SPLIT_NAMES.get(split.lower()),
        cells.get("group") or None,
    )


class _Locator:
    """Finds the file for a path, a bare file name, or an id with no extension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.splits_found: set[str | None] = set()  # that the folders of the looked-up files are named after
        self._paths: dict[str, list[str]] | None = None

    def __call__(self, name: str) -> str:
        name = with_forward_slashes(name)
        if (self._folder / name).is_file():
            return name
        if self._paths is None:
            self._paths = images_by_ending(visible_files(self._folder))
        matches = self._paths.get(name, [name])  # a missing file is listed later, among the unreadable ones
        if len(matches) > 1:
            raise ValueError(f"{name!r} could be any of {examples(matches)}. Name the folder with --data.images")
        self.splits_found.add(SPLIT_NAMES.get(matches[0].partition("/")[0].lower()))
        return matches[0]
