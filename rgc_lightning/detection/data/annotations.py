"""What annotation files say, in one form for every format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rgc_lightning.images.listing import Listing, tidy

Corners = tuple[float, float, float, float]  # left, top, right, bottom
Size = tuple[int, int]  # width, height


class Box(NamedTuple):
    label: str
    corners: Corners
    ignored: bool = False  # a crowd or a difficult object: not trained on, and neither a hit nor a miss


class Annotation(NamedTuple):
    """One image's boxes."""

    source: str  # the annotation file, relative to the data's root
    names: tuple[str, ...]  # that the image's file may go by, the likeliest first
    split: str | None
    size: Size | None  # of the image that the boxes were drawn on, if the file says
    boxes: list[Box]
    rejected: list[tuple[str, str, str]]  # the label, the text and the problem of each box that could not be read
    is_relative: bool = False  # corners are shares of the upright image's sides, not pixels

    def reject(self, label: str, written: str, error: Exception) -> None:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        self.rejected.append((label, written[:80], f"cannot be read ({reason}), so it is left out"))


@dataclass
class Annotations:
    """All that was read from a root, with `notes` on whatever was passed over."""

    images: list[Annotation] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)  # that are declared, with or without a box
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BoxListing(Listing):
    """A sample's label is the rarest class in its image, by which a validation split is stratified."""

    annotations: dict[str, Annotation] = field(default_factory=dict)  # by the sample's path


def class_name(value: Any) -> str:
    if not isinstance(value, str | int) or not (name := " ".join(tidy(str(value)).split())):
        raise ValueError("the class has no name")
    return name


def declared_size(width: Any, height: Any) -> Size | None:
    """Return the size, unless it is left out or written as zero, as some tools do."""
    size = round(float(width or 0)), round(float(height or 0))
    return size if min(size) > 0 else None


def enclosing(across: Sequence[float], down: Sequence[float]) -> Corners:
    """Return the upright box around some points."""
    if not all(map(math.isfinite, (*across, *down))):
        raise ValueError("a coordinate is not finite")
    return min(across), min(down), max(across), max(down)


def turned(corners: Corners, radians: float) -> Corners:
    """Return the upright box around `corners` once they are turned about their centre."""
    if not radians:
        return corners
    left, top, right, bottom = corners
    cosine, sine = abs(math.cos(radians)), abs(math.sin(radians))
    width, height = right - left, bottom - top
    wider, higher = (width * cosine + height * sine - width) / 2, (width * sine + height * cosine - height) / 2
    return left - wider, top - higher, right + wider, bottom + higher
