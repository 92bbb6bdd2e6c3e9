"""Put annotated boxes onto the image as it was decoded, and find those that do not fit it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rgc_lightning.detection.data.annotations import Annotation, Box, Corners, Size

_SLACK = 1.0  # pixels by which a box may overhang unremarked, since VOC counts them from 1
_ASPECT_TOLERANCE = 0.02
# What undoes each EXIF orientation: whether x and y are mirrored, which from 5 on follows a transposition.
_MIRRORED = {2: (True, False), 3: (True, True), 4: (False, True)}
_MIRRORED |= {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
_TRANSPOSING = (5, 6, 7, 8)


class Fault(NamedTuple):
    path: str
    label: str
    box: str  # as the annotation has it
    problem: str


def is_on_stored_pixels(annotation: Annotation, size: Size, orientation: int) -> bool | None:
    """Return whether the boxes were drawn with EXIF's `orientation` ignored, or None if the shapes cannot tell."""
    if orientation not in _MIRRORED or annotation.is_relative:
        return False
    if orientation not in _TRANSPOSING or not annotation.size or _same_shape(size, size[::-1]):
        return None
    return not _same_shape(annotation.size, size)


def place_boxes(
    path: str, annotation: Annotation, size: Size, orientation: int, is_stored: bool
) -> tuple[list[Box], list[Fault]]:
    """Return the usable boxes in the pixels of the upright image, whose size is `size`, and what is wrong with any.

    Raises:
        ValueError: If the annotation is of an image with another shape.
    """
    expected = (size[1], size[0]) if is_stored and orientation in _TRANSPOSING else size
    frame = annotation.size or expected
    if not _same_shape(frame, expected):
        raise ValueError(f"it is {size[0]} x {size[1]}, but was annotated as {frame[0]} x {frame[1]}")

    boxes, faults = [], [Fault(path, *each) for each in annotation.rejected]
    for box in annotation.boxes:
        if annotation.is_relative:
            left, top, right, bottom = box.corners
            box = box._replace(corners=(left * size[0], top * size[1], right * size[0], bottom * size[1]))
        corners, problem = _clipped(box.corners, frame)
        if problem:
            written = "({:g}, {:g}) to ({:g}, {:g})".format(*box.corners)
            faults.append(Fault(path, box.label, written, problem))
        if corners:
            shares = [value / frame[axis % 2] for axis, value in enumerate(corners)]
            left, top, right, bottom = _turned_upright(shares, orientation) if is_stored else shares
            boxes.append(box._replace(corners=(left * size[0], top * size[1], right * size[0], bottom * size[1])))
    return boxes, faults


def _same_shape(first: Size, second: Size) -> bool:
    return math.isclose(first[0] / first[1], second[0] / second[1], rel_tol=_ASPECT_TOLERANCE)


def _clipped(corners: Corners, frame: Size) -> tuple[Corners | None, str | None]:
    if not all(map(math.isfinite, corners)):
        return None, "is not finite, so it is left out"
    if corners[2] <= corners[0] or corners[3] <= corners[1]:
        return None, "is empty, so it is left out"
    left, top, right, bottom = inside = [min(max(value, 0), frame[axis % 2]) for axis, value in enumerate(corners)]
    if right <= left or bottom <= top:
        return None, "lies outside the image, so it is left out"
    if min(right - left, bottom - top) < 1:
        return None, "is under a pixel across, so it is left out"
    overhangs = any(abs(new - old) > _SLACK for new, old in zip(inside, corners, strict=True))
    return (left, top, right, bottom), "reaches outside the image, so it is clipped" if overhangs else None


def _turned_upright(shares: Sequence[float], orientation: int) -> Corners:
    left, top, right, bottom = shares
    if orientation in _TRANSPOSING:
        left, top, right, bottom = top, left, bottom, right
    across, down = _MIRRORED[orientation]
    left, right = (1 - right, 1 - left) if across else (left, right)
    top, bottom = (1 - bottom, 1 - top) if down else (top, bottom)
    return left, top, right, bottom
