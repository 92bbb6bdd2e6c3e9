"""What is printed about a split once it has been decoded."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rgc_lightning.images.dataset import DecodedSet
from rgc_lightning.images.listing import Sample, examples

_MOST_LISTED = 20


def size_of(split: str, dataset: DecodedSet, counts: Counter[str], unit: str) -> str:
    """Describe a split that has `counts` of `unit`, such as "image", in each class."""
    line = f"{split}: {len(dataset):,} images"
    if counts:
        extremes = " to ".join(f"{count:,}" for count in sorted({min(counts.values()), max(counts.values())}))
        line += "" if unit == "image" else f" with {counts.total():,} {unit}es"
        line += f" in {len(counts):,} classes, {extremes} of each"
        line += "" if dataset.is_cached else "; too large for the cache, so read from the files in each epoch"
    return f"{line}."


def classes_of(names: list[str], counts: Counter[str], unit: str) -> Iterator[str]:
    yield f"  Classes: {examples(names)}."
    if empty := [name for name in names if name not in counts]:
        yield f"  Classes with no training {unit}: {examples(empty)}."


def leaks_into(dataset: DecodedSet, samples: list[Sample], trained_files: int) -> Iterator[str]:
    """Say what a scored `dataset` shares with the training ones among `samples`."""
    if trained_files:
        yield f"  The model is trained on {trained_files:,} of these files, which flatters the score."
    trained = {sample.group for sample in samples if sample.split == "train"} - {None}
    if shared := sorted({str(sample.group) for sample in dataset.samples if sample.group in trained}):
        yield f"  Groups that are in train too, which flatters the score: {examples(shared)}."


def left_out_of(dataset: DecodedSet) -> Iterator[str]:
    return listed((f"Left out {path}: {reason}" for path, reason in dataset.unreadable.items()), "unreadable files")


def listed(lines: Iterable[str], what: str) -> Iterator[str]:
    lines = list(lines)
    yield from (f"  {line}." for line in lines[:_MOST_LISTED])
    if rest := lines[_MOST_LISTED:]:
        yield f"  And {len(rest):,} more {what}."
