"""What is printed about a split once it has been decoded."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rgc_lightning.images.dataset import DecodedSet
from rgc_lightning.images.listing import Sample, examples
from rgc_lightning.output.spreadsheet import write_csv

_MOST_LISTED = 20


def size_of(split: str, dataset: DecodedSet, counts: Counter[str], unit: str) -> str:
    """Describe a split that has `counts` of `unit`, such as "image", in each class."""
    line = f"{split}: {len(dataset):,} images"
    if counts:
        extremes = " to ".join(f"{count:,}" for count in sorted({min(counts.values()), max(counts.values())}))
        line += "" if unit == "image" else f" with {counts.total():,} {unit}es"
        line += f" in {len(counts):,} classes, {extremes} of each"
    if len(dataset) and not dataset.is_cached:
        line += "; too large for the cache, so read from the files in each epoch"
    return f"{line}."


def classes_of(names: list[str], counts: Counter[str], unit: str) -> Iterator[str]:
    yield f"  {'Classes' if counts else 'Targets'}: {examples(names)}."
    if counts and (empty := [name for name in names if name not in counts]):
        yield f"  Classes with no training {unit}: {examples(empty)}."


def choices_for(dataset: DecodedSet) -> Iterator[str]:
    """Say what was chosen to suit the training images in `dataset`."""
    if pixel_range := dataset.decoder.decoding.pixel_range:
        yield "  Pixel values from {:g} to {:g} are scaled to 0-255; --data.pixel_range sets others.".format(
            *pixel_range
        )
    if dataset.swapped:
        yield "  Images are not mirrored, since that would turn {!r} into {!r}.".format(*dataset.swapped)
    if grouped := int((dataset.groups.bincount()[dataset.groups] > 1).sum()):
        yield f"  {grouped:,} images are copies of others, or in a group with them."


def leaks_into(dataset: DecodedSet, samples: list[Sample]) -> Iterator[str]:
    """Say what a scored `dataset` shares with the training ones among `samples`."""
    if copies := dataset.copies:
        yield f"  The model is trained on {len(copies):,} of these files, or on copies, which flatters the score."
        lines = (f"{path} looks the same as {original or 'a training image'}" for path, original in copies.items())
        yield from listed(lines, "copies")
    trained = {sample.group for sample in samples if sample.split == "train"} - {None}
    if shared := sorted({str(sample.group) for sample in dataset.samples if sample.group in trained}):
        yield f"  Groups that are in train too, which flatters the score: {examples(shared)}."


def write_copies(folder: Path, copies: dict[str, str | None]) -> None:
    if copies:
        write_csv(folder / "copies.csv", ["path", "copy_of"], copies.items())


def left_out_of(dataset: DecodedSet) -> Iterator[str]:
    return listed((f"Left out {path}: {reason}" for path, reason in dataset.unreadable.items()), "unreadable files")


def listed(lines: Iterable[str], what: str) -> Iterator[str]:
    lines = list(lines)
    yield from (f"  {line}." for line in lines[:_MOST_LISTED])
    if rest := lines[_MOST_LISTED:]:
        yield f"  And {len(rest):,} more {what}."
