"""Read Pascal VOC XML."""

import re
from collections import Counter
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from rgc_lightning.detection.data.annotations import (
    Annotation,
    Annotations,
    Box,
    class_name,
    declared_size,
    split_of_folder,
)
from rgc_lightning.images.listing import SPLIT_NAMES, examples, is_image, tidy
from rgc_lightning.images.lookup import with_forward_slashes

_LIST = re.compile(r"(?P<folder>.*/|)ImageSets/(Main/)?(?P<name>\w+)\.txt", re.IGNORECASE)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_Lists = dict[str, set[str]]  # the ids of each split


def read_voc(root: Path, files: list[str]) -> Annotations:
    """Read the VOC files among `files`. Their splits come from the lists in ImageSets, or else from their folders."""
    found = [each for path in files if path.lower().endswith(".xml") and (each := _read_file(root, path))]
    result = Annotations(notes=[f"VOC XML: {len(found):,} files."])
    for folder, lists in sorted(_read_lists(root, files).items(), reverse=True):  # inner folders first
        _split_by_lists([each for each in found if each.source.startswith(folder)], lists, result)
        found = [each for each in found if not each.source.startswith(folder)]
    result.images += found
    return result


def _read_file(root: Path, source: str) -> Annotation | None:
    try:
        document = ElementTree.parse(root / source).getroot()
        if document.tag != "annotation":
            return None
        size = declared_size(_text(document, "size/width"), _text(document, "size/height"))
        boxes = [_box(element) for element in document.findall("object")]
    except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
        raise ValueError(f"{root / source} is not a valid VOC annotation: {error}.") from None
    # The file's own name comes first: <filename> goes stale when files are renamed.
    stem, filename = PurePosixPath(source).stem, _text(document, "filename")
    names = stem + (PurePosixPath(filename).suffix if is_image(filename) else ""), stem, filename
    return Annotation(source, tuple(filter(None, dict.fromkeys(names))), split_of_folder(source), size, boxes)


def _box(element: ElementTree.Element) -> Box:
    label = class_name(_text(element, "name"))
    if missing := [name for name in _CORNERS if not _text(element, f"bndbox/{name}")]:
        raise ValueError(f"a {label!r} has no <{missing[0]}> in its <bndbox>")
    left, top, right, bottom = (float(_text(element, f"bndbox/{name}")) for name in _CORNERS)
    return Box(label, (left, top, right, bottom), _text(element, "difficult").lower() in ("1", "true"))


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _read_lists(root: Path, files: list[str]) -> dict[str, _Lists]:
    """Return the lists of each folder that has some, as VOC2007 and VOC2012 do side by side."""
    folders: dict[str, _Lists] = {}
    for match in filter(None, map(_LIST.fullmatch, files)):
        name = match["name"].lower()
        if split := "trainval" if name == "trainval" else SPLIT_NAMES.get(name):
            try:
                lines = (root / match[0]).read_text(encoding="utf-8-sig").splitlines()
            except UnicodeDecodeError:
                raise ValueError(f"{root / match[0]} is not UTF-8 text.") from None
            folders.setdefault(match["folder"], {})[split] = {_id_in(line) for line in lines if line.strip()}
    for lists in folders.values():
        if both := lists.pop("trainval", None):
            lists.setdefault("train", both - lists.get("val", set()))
            lists.setdefault("val", both - lists["train"])
    return folders


def _id_in(line: str) -> str:
    path = PurePosixPath(with_forward_slashes(tidy(line)))
    return str(path.with_suffix("") if is_image(path.name) or path.suffix.lower() == ".xml" else path)


def _split_by_lists(annotations: list[Annotation], lists: _Lists, result: Annotations) -> None:
    # An id is a file's name. Where names repeat between folders, as CVAT exports them, its folder counts too.
    stems = Counter(tidy(PurePosixPath(each.source).stem) for each in annotations)

    def shortened(path: str) -> str:
        parts = path.split("/")
        return "/".join(parts[-2 if stems[parts[-1]] > 1 else -1 :])

    lists = {split: set(map(shortened, members)) for split, members in lists.items()}
    ids, unlisted = [shortened(_id_in(each.source)) for each in annotations], []
    for annotation, name in zip(annotations, ids, strict=True):
        splits: list[str | None] = [split for split, members in lists.items() if name in members]
        if not splits and "train" in lists:
            unlisted.append(annotation.source)
        else:
            result.images += [annotation._replace(split=split) for split in splits or [None]]
    if unlisted:
        result.notes.append(f"Ignored, as in no list of ImageSets: {examples(unlisted)}.")
    if absent := sorted(set().union(*lists.values()) - set(ids)):
        result.notes.append(f"Listed in ImageSets, but with no XML file: {examples(absent)}.")
