"""Find the segmentation masks that lie among a classifier's photos."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.names import IMAGE_WORDS, MASK_WORDS
from rgc_lightning.images.photo import read_photo

_MASK_FOLDER = re.compile(rf"(?<![a-z])(?<!no.)(?<!with.)(?<!without.)({MASK_WORDS}|labels|annotations)$")
_MASK_WORD, _IMAGE_WORD = (re.compile(rf"[\W_]?(?<![a-z])({words})(?![a-z])") for words in (MASK_WORDS, IMAGE_WORDS))
_MOST_LEVELS, _FLAT_SHARE = 16, 0.97  # a mask has nearly all of its pixels at a few grey levels


def in_mask_folders(root: Path, paths: Sequence[str]) -> set[str]:
    """Return the images in folders such as `masks` or `cat_mask`, at any depth.

    The name may as well be that of a class, so a few of the files are opened to see that they are unlike the photos.
    """
    named: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        named[_mask_folder(path.rpartition("/")[0])].append(path)
    photos = named.pop("", [])
    if not named or not photos or _are_flat(root, photos):
        return set()
    return {path for members in named.values() if _are_flat(root, members) for path in members}


def within_class(paths: Sequence[str]) -> set[str]:
    """Return the masks among the images of one class, whose `paths` start below its folder.

    They lie in a folder such as `masks` beside other images, or are named as `1_mask.png` is beside `1.png`.
    """
    folders = {path.rpartition("/")[0] for path in paths}
    of_masks = {folder for folder in folders if _mask_folder(folder)}
    masks = {path for path in paths if path.rpartition("/")[0] in of_masks} if of_masks != folders else set()
    if not _MASK_WORD.search("/".join(paths).lower()):
        return masks
    stems = {path: path.rpartition("/")[2].rpartition(".")[0].lower() for path in paths}
    photos = {_IMAGE_WORD.sub("", stem).strip("_- ") for stem in stems.values() if not _MASK_WORD.search(stem)}
    for path, stem in stems.items():
        if match := _MASK_WORD.search(stem):
            rest = stem[: match.start()] or stem[match.end() :]  # "1_mask_2" is another mask of "1"
            if _IMAGE_WORD.sub("", rest).strip("_- ") in photos:
                masks.add(path)
    return masks


@lru_cache(maxsize=256)
def _mask_folder(folder: str) -> str:
    """Return `folder` up to the first of its parts that is named as masks are, or else an empty string."""
    parts = folder.split("/")
    return next(("/".join(parts[: end + 1]) for end, name in enumerate(parts) if _MASK_FOLDER.search(name.lower())), "")


def _are_flat(root: Path, paths: list[str]) -> bool:
    for path in paths[:: len(paths) // 3 + 1]:
        with suppress(Exception):  # the scan reports a damaged file
            counts = sorted(read_photo(root / path, 64, Decoding()).image.convert("L").histogram())
            if sum(counts[-_MOST_LEVELS:]) >= _FLAT_SHARE * sum(counts):
                continue
        return False
    return True
