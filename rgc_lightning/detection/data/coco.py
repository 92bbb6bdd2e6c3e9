"""Read COCO JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from rgc_lightning.detection.data.annotations import (
    Annotation,
    Annotations,
    Box,
    class_name,
    declared_size,
    split_of_folder,
)
from rgc_lightning.images.listing import examples, split_named_in

_SECTIONS = ("images", "annotations", "categories")


def read_coco(root: Path, files: list[str]) -> Annotations:
    """Read the COCO files among `files`. Each is of the split that its name, or else its folder's, mentions."""
    candidates = [path for path in files if path.lower().endswith(".json")]
    # COCO itself keeps captions and keypoints beside its instances.
    chosen = [path for path in candidates if PurePosixPath(path).name.startswith("instances")] or candidates
    found = {path: annotations for path in chosen if (annotations := read_coco_file(root, path, _split_of(path)))}
    if "train" in map(_split_of, found):  # then a file of no split is the whole that the splits were cut from
        found = {path: annotations for path, annotations in found.items() if _split_of(path)}
    merged = Annotations(notes=[f"COCO JSON: {examples(found)}."])
    for annotations in found.values():
        merged.images += annotations.images
        merged.classes |= annotations.classes
        merged.notes += annotations.notes
    if ignored := [path for path in candidates if path not in found]:
        merged.notes.append(f"Ignored, as not the boxes of a split: {examples(ignored)}.")
    return merged


def read_coco_file(root: Path, source: str, split: str | None) -> Annotations | None:
    """Read `root`/`source`, or return None if it is JSON of another kind."""
    path = root / source
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON in UTF-8: {error}.") from None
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
            images[_new_id(image, images)] = Annotation(source, (_file_name(image),), split, size, [])
    for number, entry in enumerate(content["annotations"], start=1):
        with _naming(path, "annotation", number):
            if (image_id := str(entry["image_id"])) in images:
                images[image_id].boxes.append(_box(entry, names))
            else:
                orphans.append(image_id)

    # Roboflow lists the parent of all classes as one more class.
    parents = {each.get("supercategory") for each in content["categories"] if each.get("supercategory") != each["name"]}
    notes = [f"Ignored boxes of image ids that {source} does not list: {examples(dict.fromkeys(orphans))}."]
    return Annotations(list(images.values()), set(names.values()) - parents, notes if orphans else [])


def _split_of(path: str) -> str | None:
    return split_named_in(PurePosixPath(path).stem) or split_of_folder(path)


def _new_id(entry: dict[str, Any], taken: dict[str, Any]) -> str:
    if (key := str(entry["id"])) in taken:
        raise ValueError(f"the id {key} is taken by an earlier one")
    return key


def _file_name(image: dict[str, Any]) -> str:
    if not isinstance(name := image["file_name"], str) or not name.strip() or "\0" in name:
        raise ValueError(f"{name!r} is no file name")
    return name


def _box(entry: dict[str, Any], names: dict[str, str]) -> Box:
    if (category := str(entry["category_id"])) not in names:
        raise ValueError(f"no category has the id {category}")
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError(f"expected a bbox of [x, y, width, height], got {entry['bbox']!r}")
    left, top, width, height = map(float, entry["bbox"])
    return Box(names[category], (left, top, left + width, top + height), bool(int(entry.get("iscrowd") or 0)))


@contextmanager
def _naming(path: Path, kind: str, number: int) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}, {kind} number {number}: {reason}.") from None
