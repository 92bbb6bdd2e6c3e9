"""List `root/class/image`, or `root/split/class/image`."""

from pathlib import Path

from rgc_lightning.images.listing import (
    DETECTION_HINT,
    SPLIT_NAMES,
    Listing,
    Sample,
    examples,
    is_image,
    split_named_in,
    tidy,
    visible_entries,
    visible_files,
)


def list_folders(root: Path) -> Listing:
    files = list(visible_files(root))
    images = [path.split("/") for path in files if is_image(path)]
    splits = _split_folders(root, images)
    depth = 1 if splits else 0

    samples, passed_over = [], [path for path in files if not is_image(path)]
    for parts in images:
        if len(parts) >= depth + 2 and (not splits or parts[0] in splits):
            samples.append(Sample("/".join(parts), tidy(parts[depth]), splits.get(parts[0])))
        else:
            passed_over.append("/".join(parts))
    # Flat `train` and `test` folders, as on Kaggle, are no classes.
    if all(sample.label.lower() in SPLIT_NAMES for sample in samples):
        tables = [path for path in files if path.lower().endswith(".csv")]
        hint = f" If {tables[0]} holds the labels, give that file as the root." if tables else f" {DETECTION_HINT}"
        raise ValueError(f"Found no images in class folders under {root}. Expected {root}/<class>/<image>.{hint}")

    # An empty class keeps its place, so that no other class's index depends on it.
    parent = next((root / name for name, split in splits.items() if split == "train"), None) if splits else root
    folders = [entry for entry in visible_entries(parent) if entry.is_dir()] if parent else []
    empty = [tidy(entry.name) for entry in folders if not visible_entries(Path(entry.path))]
    notes = [f"Ignored, as not images in a class folder: {examples(passed_over)}."] if passed_over else []
    return Listing(root, samples, empty, notes)


def _split_folders(root: Path, images: list[list[str]]) -> dict[str, str]:
    """Return the split of each folder that is one. A `train` that holds the images itself is a class of vehicles."""
    nested = {parts[0] for parts in images if len(parts) > 2}
    splits = {name: split for name in sorted(nested) if (split := split_named_in(name))}
    if len(set(splits.values())) < len(splits):
        raise ValueError(f"Two of the folders {examples(splits)} under {root} name the same split. Merge or move one.")
    others = sorted({parts[0] for parts in images if len(parts) > 1 and not split_named_in(parts[0])})
    if len(splits) == 1 and others:
        raise ValueError(
            f"Cannot tell whether {examples(splits)} under {root} is a split or a class beside {examples(others)}. "
            "If it is a split, give it as the root; if it is a class, move its images out of their subfolders."
        )
    return splits
