"""What a data set consists of, before any image is opened."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rgc_lightning.console import progress
from rgc_lightning.output.generated import is_generated

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
)
_SYSTEM_NAMES = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})
_WHOLE = 2**40  # whole numbers, because rounded shares could add up to more than all

Task = Literal["multiclass", "multilabel", "regression"]


class Sample(NamedTuple):
    path: str  # relative to the listing's folder, with forward slashes
    label: str  # several labels or numbers are joined by "|"
    split: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class Listing:
    """Labelled files under `folder`, with `notes` on whatever was passed over.

    `declared` names classes that count even with no training image or, for regression, the numbers to predict.
    """

    folder: Path
    samples: list[Sample]
    declared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    task: Task = "multiclass"


def common_start(paths: list[list[str]]) -> list[str]:
    """Return the parts that all `paths` start with."""
    first, last = min(paths, default=[]), max(paths, default=[])  # the others sort between them
    return first[: next((index for index, part in enumerate(first) if part != last[index]), None)]


def tidy(name: str) -> str:
    """Return one spelling for names that only differ in padding or in how accents are encoded, as on macOS."""
    return unicodedata.normalize("NFC", name).strip()


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort `names` so that "2" comes before "10"."""

    def key(name: str) -> tuple[list[str | int], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name

    return sorted(names, key=key)


def examples(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most:,} more" if names[most:] else "")


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def read_lines(path: Path) -> list[str]:
    """Return the lines of a text file, each with its newline."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.readlines()
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as UTF-8, which Excel calls "CSV UTF-8".') from None


def visible_files(folder: Path) -> Iterator[str]:
    """Yield the relative paths of all files under `folder` in order, following links and skipping system litter."""
    with progress(None, "Listing files", _WHOLE) as bar:
        yield from _walk(folder, "", frozenset(), bar, _WHOLE)


def _walk(folder: Path, prefix: str, above: frozenset[Path], bar: Any, share: int) -> Iterator[str]:
    """The number of files is not known yet, so each folder divides its `share` of the `bar` among its subfolders."""
    real, entries = folder.resolve(), visible_entries(folder)
    if real in above or (above and is_generated([entry.name for entry in entries])):
        entries = []
    subfolders = sum(entry.is_dir() for entry in entries)
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", above | {real}, bar, share // subfolders)
        else:
            yield prefix + entry.name
    bar.update(0 if subfolders else share)


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [each for each in entries if not each.name.startswith(".") and each.name.lower() not in _SYSTEM_NAMES]
    return sorted(visible, key=lambda entry: tidy(entry.name))
