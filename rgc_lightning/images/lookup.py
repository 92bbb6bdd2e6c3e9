"""Find the image files that a table or an annotation names."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from rgc_lightning.images.listing import common_start, examples, is_image, tidy
from rgc_lightning.images.names import split_of_folder

_Fit = tuple[int, ...]


class Reference(Protocol):
    @property
    def source(self) -> str:
        """The file that names the image, relative to the data's root."""

    @property
    def names(self) -> tuple[str, ...]:
        """The paths, names or ids that the image may go by, the likeliest first."""

    @property
    def split(self) -> str | None: ...


def with_forward_slashes(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def match_images(references: Sequence[Reference], files: list[str]) -> list[str]:
    """Return the path of each reference's image among `files` or, for a missing one, where it was expected.

    Names repeat between folders, as in train/1.jpg and val/1.jpg. A file goes to the reference that fits it best, so
    a missing image is never replaced by its namesake.
    """
    index = _by_ending(files)
    image_folders = {name for path in files if is_image(path) for name in tidy(path).split("/")[-2:-1]}
    candidates = [dict(_candidates(reference, index, image_folders)) for reference in references]
    best: dict[str, _Fit] = {}
    for fits in candidates:
        for path in _closest(fits):
            best[path] = max(fits[path], best.get(path, fits[path]))

    paths = []
    for reference, fits in zip(references, candidates, strict=True):
        found = [path for path in _closest(fits) if fits[path] == best[path]]
        name = with_forward_slashes(reference.names[0])
        if len(found) > 1:
            raise ValueError(
                f"{name!r} of {reference.source} could be any of {examples(found)}. Name the images' folder with "
                "--data.images."
            )
        paths.append(found[0] if found else posixpath.join(posixpath.dirname(reference.source), name.lstrip("/")))
    return paths


def _by_ending(paths: Iterable[str]) -> dict[str, list[str]]:
    """Return the images among `paths` under each of their endings, with and without the extension."""
    found = defaultdict(list)
    for path in filter(is_image, paths):
        parts = tidy(path).split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            found[ending].append(path)
            found[ending.rpartition(".")[0]].append(path)
    return found


def _candidates(
    reference: Reference, index: dict[str, list[str]], image_folders: set[str]
) -> Iterator[tuple[str, _Fit]]:
    """Yield the files that share the longest ending with the likeliest name. Its start may be another computer's."""
    folders = reference.source.split("/")[:-1]
    for rank, name in enumerate(reference.names):
        parts = tidy(with_forward_slashes(name)).split("/")
        # If the folder that the name gives is here, a file that it lacks is missing, not elsewhere.
        shortest = 2 if image_folders.intersection(parts[-2:-1]) else 1
        for length in range(len(parts), shortest - 1, -1):
            if paths := index.get("/".join(parts[-length:])):
                for path in paths:
                    around, split = path.split("/")[:-1], split_of_folder(path)
                    agreement = 0 if None in (split, reference.split) else 1 if split == reference.split else -1
                    shared = (len(common_start([folders[::step], around[::step]])) for step in (1, -1))
                    yield path, (-rank, length, agreement, *shared)
                return


def _closest(fits: dict[str, _Fit]) -> list[str]:
    closest = max(fits.values(), default=None)
    return [path for path, fit in fits.items() if fit == closest]
