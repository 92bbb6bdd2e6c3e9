"""Read Pascal VOC XML."""

import math
import re
from collections import Counter
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from rgc_lightning.detection.data.annotations import Annotation, Annotations, Box, class_name, declared_size, turned
from rgc_lightning.images.listing import examples, is_image, read_lines, tidy
from rgc_lightning.images.lookup import with_forward_slashes
from rgc_lightning.images.names import SPLIT_NAMES, split_of_folder

_LIST = re.compile(r"(?P<folder>.*/|)ImageSets/(Main/)?(?P<name>\w+)\.txt", re.IGNORECASE)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_Lists = dict[str, set[str]]  # the ids of each split


def read_voc(root: Path, files: list[str], legacy: bool) -> Annotations:
    """Read the VOC files among `files`. Their splits come from the lists in ImageSets, or else from their folders."""
    found: list[Annotation] = []
    broken = {}
    for path in (path for path in files if path.lower().endswith(".xml")):
        try:
            found += filter(None, [_read_file(root, path, legacy)])
        except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
            broken[path] = f"{root / path} is not a valid VOC annotation: {error}."
    if len(broken) > len(found) and any(b"<annotation" in (root / path).read_bytes() for path in broken):
        raise ValueError(next(iter(broken.values())))
    result = Annotations(notes=[f"VOC XML: {len(found):,} files."])
    if broken:
        result.notes.append(f"Ignored, as broken: {examples(broken)}. {next(iter(broken.values()))}")
    for folder, lists in sorted(_read_lists(root, files).items(), reverse=True):  # inner folders first
        _split_by_lists([each for each in found if each.source.startswith(folder)], lists, result)
        found = [each for each in found if not each.source.startswith(folder)]
    result.images += found
    return result


def _read_file(root: Path, source: str, legacy: bool) -> Annotation | None:
    document = ElementTree.parse(root / source).getroot()
    if document.tag != "annotation":
        return None
    size = declared_size(_text(document, "size/width"), _text(document, "size/height"))
    # The file's own name comes first: <filename> goes stale when files are renamed.
    stem, filename = PurePosixPath(source).stem, _text(document, "filename")
    names = stem + (PurePosixPath(filename).suffix if is_image(filename) else ""), stem, filename
    annotation = Annotation(source, tuple(filter(None, dict.fromkeys(names))), split_of_folder(source), size, [], [])
    for element in document.findall("object"):
        try:
            annotation.boxes.append(_box(element, legacy))
        except ValueError as error:
            written = ", ".join(_text(element, f"bndbox/{name}") for name in _CORNERS)
            annotation.reject(_text(element, "name"), f"({written})", error)
    return annotation


def _box(element: ElementTree.Element, legacy: bool) -> Box:
    if element.find("robndbox") is not None and element.find("bndbox") is None:  # roLabelImg's
        across, down, width, height, radians = _numbers(element, "robndbox", ("cx", "cy", "w", "h", "angle"))
        corners = across - width / 2, down - height / 2, across + width / 2, down + height / 2
    else:
        left, top, right, bottom = _numbers(element, "bndbox", _CORNERS)
        degrees = "" if legacy else _text(element, "attributes/attribute[name='rotation']/value")  # CVAT's
        corners, radians = (left, top, right, bottom), math.radians(float(degrees or 0))
    is_difficult = _text(element, "difficult").lower() in ("1", "true")
    return Box(class_name(_text(element, "name")), turned(corners, radians), is_difficult)


def _numbers(element: ElementTree.Element, parent: str, names: tuple[str, ...]) -> list[float]:
    if missing := [name for name in names if not _text(element, f"{parent}/{name}")]:
        raise ValueError(f"it has no <{missing[0]}> in its <{parent}>")
    return [float(_text(element, f"{parent}/{name}")) for name in names]


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _read_lists(root: Path, files: list[str]) -> dict[str, _Lists]:
    """Return the lists of each folder that has some, as VOC2007 and VOC2012 do side by side."""
    folders: dict[str, _Lists] = {}
    for match in filter(None, map(_LIST.fullmatch, files)):
        name = match["name"].lower()
        if split := "trainval" if name == "trainval" else SPLIT_NAMES.get(name):
            lines = read_lines(root / match[0])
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
