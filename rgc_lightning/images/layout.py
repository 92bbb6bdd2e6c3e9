"""Find how a data root labels its images: by class folders, by a table, or by a table for each split."""

import posixpath
import re
from dataclasses import replace
from pathlib import Path

from rgc_lightning.images.columns import LabelOptions, find_path_column
from rgc_lightning.images.folders import list_folders, wrapper_of
from rgc_lightning.images.labels import Cells, read_labels
from rgc_lightning.images.listing import Listing, examples, is_image, visible_files
from rgc_lightning.images.names import PRECEDENCE, is_generic, is_part, split_named_in, split_of_file
from rgc_lightning.images.rows import list_rows
from rgc_lightning.images.table import TABLE_SUFFIXES, Table, read_table

_METADATA = ("metadata.csv", "metadata.jsonl")  # Hugging Face's names
_NOT_LABELS = re.compile("submission|prediction", re.IGNORECASE)
_BOXES = {
    ".json": re.compile(rb'"bbox"\s*:'),
    ".xml": re.compile(rb"<(ro)?bndbox>"),
    ".txt": re.compile(rb"^\W*\d+ +[01]?\.\d\S*( +[01.]\S*){3}", re.MULTILINE),
}
_MOST_SNIFFED = 20  # files of each kind


class BoxesFoundError(ValueError):
    """The images are annotated with boxes, and not labelled as a whole."""


def list_labelled(root: Path, images: Path | None, options: LabelOptions) -> Listing:
    """List `root`, a folder or a table. A table's images are under `images`, or by default around it."""
    if not root.is_dir():
        if is_image(root.name) or root.suffix.lower() in (".json", ".yaml", ".xls", ".xlsx", ".parquet", ".zip"):
            if _holds_boxes(root) or (root.suffix == ".yaml" and b"names:" in root.read_bytes()):
                raise BoxesFoundError(f"{root} annotates images with boxes.")
            raise ValueError(f"The data root {root} is not a table. Give a folder, a CSV or a JSON Lines file.")
        listing = list_rows([(read_table(root, options.count_known), None)], images or root.parent, options)
        beside = [
            path.name for path in sorted(root.parent.glob(f"*{root.suffix}")) if split_named_in(path.name) == "val"
        ]
        if beside and split_named_in(root.name) == "train":
            listing.notes.append(f"To validate on {beside[0]}, give the folder {root.parent} as the root.")
        return listing

    files = list(visible_files(root))
    if not options.legacy and (tables := _label_tables(root, files, options)):
        listing = list_rows(tables, images or root, options)
        names = [table.path.relative_to(root).as_posix() for table, _ in tables]
        return replace(listing, notes=[f"Labels: {examples(names)}.", *listing.notes])
    if options.task == "auto" and (boxes := _box_file(root, files)):
        raise BoxesFoundError(f"The images under {root} are annotated with boxes, as in {boxes}.")
    listing = list_folders(root, files, options.legacy)
    if not listing.samples:
        raise ValueError(f"Found no class folders under {root}, and no table of labels. Expected <class>/<image>.")
    if options.task == "regression":
        cells = [Cells(str(root / sample.path), {"value": sample.label}) for sample in listing.samples]
        _, texts, declared = read_labels(cells, options.task)
        samples = [sample._replace(label=text) for sample, text in zip(listing.samples, texts, strict=True)]
        listing = replace(listing, samples=samples, declared=declared)
    return listing if options.task == "auto" else replace(listing, task=options.task)


def _label_tables(root: Path, files: list[str], options: LabelOptions) -> list[tuple[Table, str | None]]:
    """Return the tables that label the images, each with its split, or none if the folders do."""
    paths = [path for path in files if path.lower().endswith(TABLE_SUFFIXES) and not _NOT_LABELS.search(path)]
    has_classes = paths and not options.label_columns and _has_class_folders(files)
    if has_classes:
        paths = [path for path in paths if posixpath.basename(path).lower() in _METADATA]
    if "train" in map(split_of_file, paths):  # then a table of no split is the whole that the splits were cut from
        paths = [path for path in paths if split_of_file(path)]
    tables = {path: read_table(root / path, options.count_known) for path in paths}
    if has_classes:
        tables = {path: table for path, table in tables.items() if options.count_known(table.header) == 2}
    elif len(tables) > 1:
        # A table that is named after a split is never passed over in silence: `list_rows` says what it lacks.
        unasked = replace(options, path_column=None)
        tables = {
            path: table
            for path, table in tables.items()
            if split_of_file(path) or options.count_known(table.header) or find_path_column(table, unasked) is not None
        }
    for split in PRECEDENCE:
        rivals = [path for path in tables if split_of_file(path) == split]
        if len(set(map(posixpath.basename, rivals))) > 1:
            raise ValueError(f"Any of {examples(rivals)} under {root} could hold the labels. Give one as the root.")
    return sorted(((each, split_of_file(path)) for path, each in tables.items()), key=lambda t: PRECEDENCE.index(t[1]))


def _has_class_folders(files: list[str]) -> bool:
    images = [path.split("/") for path in files if is_image(path)]
    depth = len(wrapper_of(images))
    names = {name for parts in images for name in parts[depth:-1]}
    return sum(not (is_generic(name) or is_part(name) or split_named_in(name)) for name in names) > 1


def _box_file(root: Path, files: list[str]) -> str | None:
    """Return a file that shows `root` to be a detection set. Class folders may also have boxes of their own class."""
    image_count = sum(map(is_image, files))
    for suffix in _BOXES:
        paths = [path for path in files if path.lower().endswith(suffix)]
        if suffix != ".json" and 0 < 4 * len(paths) < image_count and _has_class_folders(files):
            continue  # a few stray files
        for path in paths[:: len(paths) // _MOST_SNIFFED + 1]:
            folder = posixpath.basename(posixpath.dirname(path))
            if _holds_boxes(root / path) and (not folder or f"<name>{folder}<".encode() not in _start(root / path)):
                return path
    return None


def _holds_boxes(path: Path) -> bool:
    if (pattern := _BOXES.get(path.suffix.lower())) is None:
        return False
    content = path.read_bytes()
    return bool(pattern.search(content)) and (path.suffix.lower() != ".json" or b'"categories"' in content)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2**16)
