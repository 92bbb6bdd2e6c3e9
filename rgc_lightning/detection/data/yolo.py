"""Read YOLO text: a line for each box in a file for each image, with the classes and the splits in data.yaml."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rgc_lightning.detection.data.annotations import Annotation, Annotations, Box, class_name, enclosing
from rgc_lightning.images.listing import examples, is_image, read_lines, tidy
from rgc_lightning.images.lookup import match_images, with_forward_slashes
from rgc_lightning.images.names import SPLIT_NAMES, split_of_folder

_NAMES_FILE = re.compile(r"(^|/)(classes\.txt|[^/]*\.names|_darknet\.labels)$", re.IGNORECASE)
_CONFIG_KEY = re.compile(rb"\b(names|nc)\W*:")
_LABELS_FOLDER = re.compile(r"^(.*/|)labels/", re.IGNORECASE)  # the innermost


def read_yolo(root: Path, files: list[str], image_files: list[str], config_file: str | None = None) -> Annotations:
    """Read the label files among `files`, for `image_files`. An image that has none is background."""
    config_file, config = _read_config(root, [config_file] if config_file else files)
    names = _class_names(root, files, config)
    images = list(filter(is_image, image_files))
    stems = {_stem(path) for path in images}
    texts = [path for path in files if path.lower().endswith(".txt") and not _NAMES_FILE.search(path)]
    labelled = [
        _read_labels(root, path, names, "kpt_shape" in config)
        for path in texts
        if _stem(path) in stems or (_LABELS_FOLDER.match(path) and _stem(path).lower() not in SPLIT_NAMES)
    ]
    if not any(each.boxes for each in labelled):
        return Annotations()

    found = dict(zip(match_images(labelled, images), labelled, strict=True))
    stated = dict(_stated_splits(root, config_file, config, texts, images))
    folders = set(map(posixpath.dirname, found))
    for path in images:
        if path not in found and (posixpath.dirname(path) in folders or path in stated):
            found[path] = Annotation(path, (), None, None, [], [], is_relative=True)
    result = Annotations(classes=set(names.values()), notes=[f"YOLO text: {len(labelled):,} files."])
    if not names:
        result.notes.append("No data.yaml or classes.txt names the classes, so they go by their numbers.")
    unlisted = []
    for path, each in found.items():
        split = stated.get(path) or split_of_folder(path) or each.split
        if split is None and "train" in stated.values():
            unlisted.append(path)
        else:
            result.images.append(each._replace(names=(path,), split=split))
    if unlisted:
        result.notes.append(f"Ignored, as in none of the splits: {examples(unlisted)}.")
    return result


def _stem(path: str) -> str:
    return tidy(posixpath.splitext(posixpath.basename(path))[0])


def _read_config(root: Path, files: list[str]) -> tuple[str, dict[str, Any]]:
    """Return the path and the content of the YAML file that names the classes, or two empty values."""
    found = {}
    for path in (path for path in files if path.lower().endswith((".yaml", ".yml"))):
        if _CONFIG_KEY.search((root / path).read_bytes()):
            try:
                # Every value stays text, so that classes such as `no` and `007` keep their names.
                content = yaml.load("".join(read_lines(root / path)), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise ValueError(f"{root / path} is not valid YAML: {error}.") from None
            if isinstance(content, dict) and (
                isinstance(content.get("names"), list | dict) or {"nc", "train"} <= {*content}
            ):
                found[path] = content
    if len(found) > 1:
        raise ValueError(f"Any of {examples(found)} under {root} could name the classes. Give one as the root.")
    return next(iter(found.items()), ("", {}))


def _class_names(root: Path, files: list[str], config: dict[str, Any]) -> dict[str, str]:
    """Return the name of each class number. With no file to name them, there are none."""
    names = config.get("names")
    if not isinstance(names, list | dict):
        lists = {"".join(read_lines(root / path)).strip(): path for path in files if _NAMES_FILE.search(path)}
        if len(lists) > 1:
            raise ValueError(f"{examples(lists.values())} under {root} list different classes. Add a data.yaml.")
        names = list(filter(tidy, next(iter(lists), "").split("\n")))
    return {
        str(key): class_name(name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))
    }


def _read_labels(root: Path, source: str, names: dict[str, str], has_keypoints: bool) -> Annotation:
    beside_labels = _LABELS_FOLDER.sub(r"\1images/", posixpath.splitext(source)[0])
    annotation = Annotation(source, (beside_labels, _stem(source)), split_of_folder(source), None, [], [], True)
    for line in (root / source).read_text(encoding="utf-8-sig", errors="replace").splitlines():
        if words := line.split():
            try:
                annotation.boxes.append(_box(words[:5] if has_keypoints else words, names))
            except (ValueError, OverflowError) as error:
                annotation.reject(names.get(words[0], words[0]), line.strip(), error)
    return annotation


def _box(words: list[str], names: dict[str, str]) -> Box:
    index, *numbers = map(float, words)
    if index != int(index) or index < 0 or (names and str(int(index)) not in names):
        raise ValueError(f"no class has the number {words[0]}")
    label = names.get(str(int(index)), str(int(index)))
    if len(numbers) in (4, 5):  # the fifth is a confidence
        across, down, width, height = numbers[:4]
        return Box(label, (across - width / 2, down - height / 2, across + width / 2, down + height / 2))
    if len(numbers) < 6 or len(numbers) % 2:
        raise ValueError("expected a class with a centre, a width and a height, or with a polygon's corners")
    return Box(label, enclosing(numbers[::2], numbers[1::2]))


def _stated_splits(
    root: Path, config_file: str, config: dict[str, Any], texts: list[str], images: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield images with their splits, from the config's folders and lists, or from lists such as val.txt."""
    entries = config or {_stem(path): path for path in texts}
    members: dict[str, set[str]] = {"train": set(), "val": set(), "test": set()}
    folders = {path.rsplit("/", depth)[0] for path in images for depth in range(1, path.count("/") + 1)}
    for key, value in entries.items():
        for entry in (value if isinstance(value, list) else [value]) if key.lower() in SPLIT_NAMES else []:
            place = _resolved(str(entry), posixpath.dirname(config_file), {*folders, *texts})
            split = SPLIT_NAMES[key.lower()]
            if place in folders:
                members[split].update(path for path in images if path.startswith(f"{place}/"))
            elif place:
                lines = filter(None, map(tidy, read_lines(root / place)))
                listed = [Annotation(place, (line,), split, None, [], []) for line in lines]
                members[split].update(match_images(listed, images))
    # Ultralytics insists on a validation split, so sets that have none name the training images again.
    seen = []
    for split, paths in members.items():
        if paths not in seen:
            seen.append(paths)
            yield from ((path, split) for path in paths)


def _resolved(entry: str, base: str, places: set[str]) -> str | None:
    """Return the one of `places` that `entry` means. Its start may be another computer's, or Roboflow's `..`."""
    parts = [part for part in with_forward_slashes(tidy(entry)).split("/") if part not in ("", ".", "..")]
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    nearby = (place for ending in endings for place in (posixpath.join(base, ending), ending) if place in places)
    deeper = [place for place in places if endings and place.endswith(f"/{endings[0]}")]
    return next(nearby, deeper[0] if len(deeper) == 1 else None)
