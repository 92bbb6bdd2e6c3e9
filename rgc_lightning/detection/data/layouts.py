"""List a folder of COCO, VOC or YOLO annotations, or one COCO file or data.yaml, with the images and their splits."""

from collections import Counter
from pathlib import Path
from typing import Literal

from rgc_lightning.detection.data.annotations import Annotation, Annotations, BoxListing
from rgc_lightning.detection.data.coco import read_coco, read_coco_file
from rgc_lightning.detection.data.voc import read_voc
from rgc_lightning.detection.data.yolo import read_yolo
from rgc_lightning.images.listing import Sample, examples, in_natural_order, is_image, tidy, visible_files
from rgc_lightning.images.lookup import match_images
from rgc_lightning.images.names import PRECEDENCE, is_generic, split_named_in, split_of_folder, words_of
from rgc_lightning.images.splits import roboflow_source

Format = Literal["auto", "coco", "voc", "yolo"]
_TITLES = {"coco": "COCO JSON", "voc": "VOC XML", "yolo": "YOLO text"}


def list_boxes(root: Path, images: Path | None, format: Format, legacy: bool) -> BoxListing:
    """List `root`. The image files are under `images`, or by default under the root or around its file."""
    folder = images or _default_folder(root)
    if not folder.is_dir():
        raise FileNotFoundError(f"The image folder {folder} does not exist.")
    files = list(visible_files(folder))
    if root.is_dir():
        found = _read_folder(root, files if folder == root else list(visible_files(root)), files, format, legacy)
    else:
        found = _read_file(root, files, legacy)

    paths = match_images(found.images, files)
    if set(paths).isdisjoint(files):
        raise ValueError(
            f"None of the images that {root} names, such as {found.images[0].names[0]!r}, is under {folder}. Name "
            "their folder with --data.images."
        )
    annotations = _with_folders_splits(_each_image_once(paths, found))
    if root.is_dir() and (bare := [path for path in files if is_image(path) and path not in annotations]):
        found.notes.append(f"Ignored, as images with no annotation: {examples(bare)}.")

    counts = Counter(box.label for annotation in annotations.values() for box in annotation.boxes)
    samples = []
    for path in sorted(annotations, key=tidy):
        rarest = min((box.label for box in annotations[path].boxes), key=lambda name: (counts[name], name), default="")
        samples.append(Sample(path, rarest, annotations[path].split, roboflow_source(path)))
    trained = {box.label for each in annotations.values() if each.split in (None, "train") for box in each.boxes}
    declared = in_natural_order({*found.classes, *counts} - trained)
    return BoxListing(folder, samples, declared, found.notes, annotations=annotations)


def _default_folder(root: Path) -> Path:
    if root.is_dir():
        return root
    return root.parent.parent if root.parent.name.lower() == "annotations" else root.parent


def _read_file(path: Path, image_files: list[str], legacy: bool) -> Annotations:
    found: Annotations | None = None
    if path.suffix.lower() == ".json":
        found = read_coco_file(path.parent, path.name, None, legacy)
    elif path.suffix.lower() in (".yaml", ".yml"):
        found = read_yolo(path.parent, list(visible_files(path.parent)), image_files, path.name)
    if not found or not found.images:
        raise ValueError(
            f"{path} is neither COCO JSON with `images`, `annotations` and `categories` nor a data.yaml with YOLO "
            "labels around it, or lists no image. For VOC XML, give the folder as the root."
        )
    return found


def _read_folder(root: Path, files: list[str], image_files: list[str], format: Format, legacy: bool) -> Annotations:
    if format in ("auto", "coco") and (found := read_coco(root, files, legacy)).images:
        if format == "auto" and any(path.lower().endswith(".xml") for path in files):
            found.notes.append("There are XML files too; --data.format voc reads those instead.")
        return found
    if format in ("auto", "voc") and (found := read_voc(root, files, legacy)).images:
        return found
    if format in ("auto", "yolo") and (found := read_yolo(root, files, image_files)).images:
        return found
    raise ValueError(f"Found no {_TITLES.get(format) or ' or '.join(_TITLES.values())} annotations under {root}.")


def _with_folders_splits(annotations: dict[str, Annotation]) -> dict[str, Annotation]:
    """Give annotations of no split that of their image's folder, if the images lie in several splits' folders."""
    of_folders = {path: split_of_folder(path) for path in annotations}
    if len(set(of_folders.values()) - {None}) > 1:
        return {path: each._replace(split=each.split or of_folders[path]) for path, each in annotations.items()}
    splits = {each.split for each in annotations.values()}
    folders = {name for each in annotations.values() for name in each.source.split("/")[:-1]}
    # `Validation_Annotations` is a split, and so is `cars_test` beside `cars`, but `test_tube` may be a class.
    plain = [words_of(name) for name in folders]
    doubtful = sorted(
        name
        for name in folders
        if split_named_in(name)
        and not is_generic(name)
        and [word for word in words_of(name) if not split_named_in(word)] not in plain
    )
    if doubtful and None in splits and len(splits) == 2:
        raise ValueError(
            f"Cannot tell whether the folder {examples(doubtful)} is a split, since the folders beside it name none. "
            "Rename it: to train, val or test if it is one, and else to a name without such a word."
        )
    return annotations


def _each_image_once(paths: list[str], found: Annotations) -> dict[str, Annotation]:
    kept: dict[str, Annotation] = {}
    shared = []
    for path, each in sorted(zip(paths, found.images, strict=True), key=lambda pair: PRECEDENCE.index(pair[1].split)):
        if (earlier := kept.get(path)) and earlier.split != each.split:
            shared.append(path)
        elif earlier and earlier.boxes != each.boxes:
            raise ValueError(f"{path!r} is annotated twice, with other boxes: in {earlier.source} and {each.source}.")
        kept[path] = each
    if shared:
        found.notes.append(f"In several splits, so kept only in test, or else in val: {examples(shared)}.")
    return kept
