"""Read COCO JSON."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from rgc_lightning.detection.data.annotations import Annotation, Annotations, Box, class_name, declared_size, turned
from rgc_lightning.images.listing import examples
from rgc_lightning.images.names import split_of_file

_SECTIONS = ("images", "annotations", "categories")
_SECTION_START = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_MISTAKES = (KeyError, ValueError, TypeError, AttributeError, OverflowError)


def read_coco(root: Path, files: list[str], legacy: bool) -> Annotations:
    """Read the COCO files among `files`. Each is of the split that its name, or else its folder's, mentions."""
    candidates = [path for path in files if path.lower().endswith(".json")]
    # COCO itself keeps captions and keypoints beside its instances.
    for chosen in ([path for path in candidates if PurePosixPath(path).name.startswith("instances")], candidates):
        if found := {
            path: each for path in chosen if (each := read_coco_file(root, path, split_of_file(path), legacy))
        }:
            break
    if "train" in map(split_of_file, found):  # then a file of no split is the whole that the splits were cut from
        found = {path: annotations for path, annotations in found.items() if split_of_file(path)}
    merged = Annotations(notes=[f"COCO JSON: {examples(found)}."])
    for annotations in found.values():
        merged.images += annotations.images
        merged.classes |= annotations.classes
        merged.notes += annotations.notes
    if ignored := [path for path in candidates if path not in found]:
        merged.notes.append(f"Ignored, as not the boxes of a split: {examples(ignored)}.")
    return merged


def read_coco_file(root: Path, source: str, split: str | None, legacy: bool) -> Annotations | None:
    """Read `root`/`source`, or return None if it is JSON of another kind. With `legacy`, no box is rotated."""
    path = root / source
    text = path.read_bytes()
    try:
        content = json.loads(text)
    except ValueError as error:
        # A training log is no concern of ours, but a broken val.json must not vanish from the splits.
        if _SECTION_START.search(text):
            raise ValueError(f"{path} is not valid JSON in UTF-8: {error}.") from None
        return None
    if not isinstance(content, dict) or not all(isinstance(content.get(name), list) for name in _SECTIONS):
        return None

    # Ids are compared as text, because converters write 7 in one section and "7" in another.
    names: dict[str, str] = {}
    images: dict[str, Annotation] = {}
    orphans = []
    for number, category in enumerate(content["categories"], start=1):
        with _naming(path, "category", number):
            names[_new_id(category, names)] = class_name(category["name"])
    for number, image in enumerate(content["images"], start=1):
        with _naming(path, "image", number):
            size = declared_size(image.get("width"), image.get("height"))
            images[_new_id(image, images)] = Annotation(source, (_file_name(image),), split, size, [], [])
    for entry in content["annotations"]:
        image_id = str(entry.get("image_id") if isinstance(entry, dict) else None)
        if image_id not in images:
            orphans.append(image_id)
            continue
        try:
            images[image_id].boxes.append(_box(entry, names, legacy))
        except _MISTAKES as error:
            category = str(entry.get("category_id"))
            images[image_id].reject(names.get(category, category), json.dumps(entry.get("bbox")), error)

    # Roboflow lists the parent of all classes as one more class.
    parents = {each.get("supercategory") for each in content["categories"] if each.get("supercategory") != each["name"]}
    notes = [f"Ignored boxes of image ids that {source} does not list: {examples(dict.fromkeys(orphans))}."]
    return Annotations(list(images.values()), set(names.values()) - parents, notes if orphans else [])


def _new_id(entry: dict[str, Any], taken: dict[str, Any]) -> str:
    if (key := str(entry["id"])) in taken:
        raise ValueError(f"the id {key} is taken by an earlier one")
    return key


def _file_name(image: dict[str, Any]) -> str:
    if not isinstance(name := image["file_name"], str) or not name.strip() or "\0" in name:
        raise ValueError(f"{name!r} is no file name")
    return name


def _box(entry: dict[str, Any], names: dict[str, str], legacy: bool) -> Box:
    if (category := str(entry["category_id"])) not in names:
        raise ValueError(f"no category has the id {category}")
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError("expected a bbox of [x, y, width, height]")
    left, top, width, height = map(float, entry["bbox"])
    attributes = entry.get("attributes")  # where CVAT keeps the angle, beside the box as it was before turning
    degrees = attributes.get("rotation") if isinstance(attributes, dict) and not legacy else 0
    corners = turned((left, top, left + width, top + height), math.radians(float(degrees or 0)))
    return Box(names[category], corners, bool(int(entry.get("iscrowd") or 0)))


@contextmanager
def _naming(path: Path, kind: str, number: int) -> Iterator[None]:
    try:
        yield
    except _MISTAKES as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}, {kind} number {number}: {reason}.") from None
