"""List `root/class/image`, or `root/split/class/image`."""

import posixpath
from collections import defaultdict
from pathlib import Path

from rgc_lightning.images.listing import Listing, Sample, common_start, examples, is_image, tidy, visible_entries
from rgc_lightning.images.masks import in_mask_folders, within_class
from rgc_lightning.images.names import SPLIT_NAMES, is_generic, split_named_in
from rgc_lightning.images.splits import with_splits_of_paths

_Parts = list[str]  # of a path


def list_folders(root: Path, files: list[str], legacy: bool) -> Listing:
    """List the class folders among `files`. With `legacy`, no folder is looked through and no mask is left out."""
    image_files = list(filter(is_image, files))
    masks = set() if legacy else in_mask_folders(root, image_files)
    images = [path.split("/") for path in image_files if path not in masks]
    top = [] if legacy else wrapper_of(images)
    splits = _split_folders(root.joinpath(*top), [parts[len(top) :] for parts in images], legacy)
    parents: dict[str | None, _Parts] = {split: [*top, name] for name, split in splits.items()} or {None: top}
    if splits and not legacy:
        parents = _looked_through(parents, images)

    classes: dict[tuple[str | None, str], list[str]] = defaultdict(list)  # the paths below each class folder
    for parts in images:
        split = splits.get(parts[len(top)])
        if split in parents and len(parts) >= (depth := len(parents[split])) + 2:
            classes[split, "/".join(parts[: depth + 1])].append("/".join(parts[depth + 1 :]))
    samples = []
    for (split, folder), paths in classes.items():
        label, found = tidy(posixpath.basename(folder)), set() if legacy else within_class(paths)
        samples += [Sample(f"{folder}/{path}", label, split) for path in paths if path not in found]
        masks.update(f"{folder}/{path}" for path in found)
    # Flat `train` and `test` folders, as on Kaggle, are no classes.
    labels = {sample.label for sample in samples}
    if all(label.lower() in SPLIT_NAMES or (is_generic(label) and not legacy) for label in labels):
        return Listing(root, [])
    if not legacy:
        _refuse_nested_classes(root, classes)
        samples = with_splits_of_paths(samples)

    taken = {*masks, *(sample.path for sample in samples)}
    passed_over = sorted((path for path in files if path not in taken), key=is_image)
    notes = [f"Ignored, as not images in a class folder: {examples(passed_over)}."] if passed_over else []
    notes += [f"Ignored, as masks: {examples(sorted(masks))}."] if masks else []
    return Listing(root, samples, _empty_classes(root, parents.get("train", parents.get(None))), notes)


def wrapper_of(images: list[_Parts]) -> _Parts:
    """Return the folders that all `images` lie in, as an unpacked archive leaves them, down to a class or a split."""
    depth = min(map(len, images), default=2) - 2
    shared = common_start(images)[: max(depth, 0)]
    below = {parts[len(shared)] for parts in images}
    is_doubled = len(below) > 1 or (below and split_named_in(*below))
    end = next((index for index, name in enumerate(shared) if split_named_in(name)), len(shared))
    # In `train_and_test/train`, only the second is a split.
    return shared if len({split_named_in(name) for name in below} - {None}) > 1 else shared[:end] if is_doubled else []


def _looked_through(parents: dict[str | None, _Parts], images: list[_Parts]) -> dict[str | None, _Parts]:
    """Go on from each split's folder through `train/train` and `train/images`, to the one that holds the classes."""
    found = {}
    for split, parent in parents.items():
        depth = len(parent)
        shared = common_start([parts[depth:-2] for parts in images if parts[:depth] == parent])
        found[split] = [*parent, *shared]
        # A small split may have a single class, with folders of its own.
        if split != "train" and len({parts[len(found[split])] for parts in images if parts[:depth] == parent}) < 2:
            found[split] = [*parent, *(name for name in shared[:1] if is_generic(name) or name == parent[-1])]
    return found


def _split_folders(root: Path, images: list[_Parts], legacy: bool) -> dict[str, str]:
    """Return the split of each folder that is one. A `train` that holds the images itself is a class of vehicles."""
    nested = {parts[0] for parts in images if len(parts) > 2}
    splits = {name: split for name in sorted(nested) if (split := split_named_in(name))}
    if len(set(splits.values())) < len(splits):
        raise ValueError(f"Two of the folders {examples(splits)} under {root} name the same split. Merge or move one.")
    for name in sorted(nested) if splits and not legacy else []:
        if name.lower() in ("eval", "evaluation") and (free := {"val", "test"} - {*splits.values()}):
            splits[name] = "val" if "val" in free else "test"
    others = sorted(name for name in {parts[0] for parts in images if len(parts) > 1} if not split_named_in(name))
    if len(splits) == 1 and others:
        raise ValueError(
            f"Cannot tell whether {examples(splits)} under {root} is a split or a class beside {examples(others)}. "
            "If it is a split, give it as the root; if it is a class, move its images out of their subfolders."
        )
    return splits


def _refuse_nested_classes(root: Path, classes: dict[tuple[str | None, str], list[str]]) -> None:
    names = {posixpath.basename(folder) for _, folder in classes}
    for (_, folder), paths in classes.items():
        inner = {posixpath.basename(posixpath.dirname(path)) for path in paths}
        if len(inner) > 1 and inner <= names - {posixpath.basename(folder)}:
            raise ValueError(
                f"{root / folder} is not a class: it holds the class folders {examples(sorted(inner))} again, so its "
                "images would have two labels. Move it away, or give it as the root."
            )


def _empty_classes(root: Path, parent: _Parts | None) -> list[str]:
    """An empty class keeps its place, so that no other class's index depends on it."""
    entries = [] if parent is None else visible_entries(root.joinpath(*parent))
    return [tidy(entry.name) for entry in entries if entry.is_dir() and not visible_entries(Path(entry.path))]
