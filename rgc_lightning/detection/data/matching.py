"""Find the image file of each annotation."""

import posixpath
from collections.abc import Iterator

from rgc_lightning.detection.data.annotations import Annotation, split_of_folder
from rgc_lightning.images.listing import examples, is_image, tidy
from rgc_lightning.images.lookup import images_by_ending, with_forward_slashes

_Fit = tuple[int, ...]


def match_images(annotations: list[Annotation], files: list[str]) -> list[str]:
    """Return the path of each annotation's image among `files` or, for a missing one, where it was expected.

    Names repeat between folders, as in train/1.jpg and val/1.jpg. A file goes to the annotation that fits it best, so
    a missing image is never replaced by its namesake.
    """
    index = images_by_ending(files)
    image_folders = {name for path in files if is_image(path) for name in tidy(path).split("/")[-2:-1]}
    candidates = [dict(_candidates(annotation, index, image_folders)) for annotation in annotations]
    best: dict[str, _Fit] = {}
    for fits in candidates:
        for path in _closest(fits):
            best[path] = max(fits[path], best.get(path, fits[path]))

    paths = []
    for annotation, fits in zip(annotations, candidates, strict=True):
        found = [path for path in _closest(fits) if fits[path] == best[path]]
        name = with_forward_slashes(annotation.names[0])
        if len(found) > 1:
            raise ValueError(
                f"{name!r} of {annotation.source} could be any of {examples(found)}. Name the images' folder with "
                "--data.images."
            )
        paths.append(found[0] if found else posixpath.join(posixpath.dirname(annotation.source), name.lstrip("/")))
    return paths


def _candidates(
    annotation: Annotation, index: dict[str, list[str]], image_folders: set[str]
) -> Iterator[tuple[str, _Fit]]:
    """Yield the files that share the longest ending with the likeliest name. Its start may be another computer's."""
    folders = annotation.source.split("/")[:-1]
    for rank, name in enumerate(annotation.names):
        parts = tidy(with_forward_slashes(name)).split("/")
        # If the folder that the name gives is here, a file that it lacks is missing, not elsewhere.
        shortest = 2 if image_folders.intersection(parts[-2:-1]) else 1
        for length in range(len(parts), shortest - 1, -1):
            if paths := index.get("/".join(parts[-length:])):
                for path in paths:
                    around, split = path.split("/")[:-1], split_of_folder(path)
                    agreement = 0 if None in (split, annotation.split) else 1 if split == annotation.split else -1
                    shared = (len(posixpath.commonprefix([folders[::step], around[::step]])) for step in (1, -1))
                    yield path, (-rank, length, agreement, *shared)
                return


def _closest(fits: dict[str, _Fit]) -> list[str]:
    closest = max(fits.values(), default=None)
    return [path for path, fit in fits.items() if fit == closest]
