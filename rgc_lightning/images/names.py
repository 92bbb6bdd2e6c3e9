"""What the names of folders and files say: a split, a mask, or only that they hold files."""

import re
from collections.abc import Sequence
from functools import lru_cache

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
PRECEDENCE = (None, "train", "val", "test")  # an image that is in several splits stays in the last
_IMAGE = "images?|imgs?|photos?|pictures?|jpe?gs?|jpegimages|pngs?"
_MASK = "masks?|seg|segmentations?|gt|truth|groundtruth"
_FILLER = f"{_IMAGE}|annotations?|labels?|xmls?|data|dataset|set|files"
_SPLIT = re.compile(f"({'|'.join(SPLIT_NAMES)})(?:{_FILLER})?")
_GENERIC = re.compile(f"{_FILLER}|{_MASK}|{_SPLIT.pattern}")
_PART = re.compile(rf"(?<![a-z])({_IMAGE}|part|batch|fold|shard)[\W_]*\d+$")
_MASK_FOLDER = re.compile(rf"(?<![a-z])(?<!no.)(?<!with.)(?<!without.)({_MASK}|labels|annotations)$")
_MASK_WORD, _IMAGE_WORD = (re.compile(rf"[\W_]?(?<![a-z])({words})(?![a-z])") for words in (_MASK, _IMAGE))


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


@lru_cache(maxsize=4096)
def split_named_in(name: str) -> str | None:
    """Return the split that a name mentions, as `Train`, `seg_test`, `val2017` and `testset` do."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_NAMES[match[1]] for match in map(_SPLIT.fullmatch, words) if match), None)


def split_of_folder(path: str) -> str | None:
    """Return the split that the innermost of the folders around a file is named after."""
    return next(filter(None, map(split_named_in, reversed(path.split("/")[:-1]))), None)


def split_of_file(path: str) -> str | None:
    """Return the split that a table or an annotation file is named after, or else its folder."""
    return split_named_in(path.rpartition("/")[2]) or split_of_folder(path)


def is_generic(folder: str) -> bool:
    """Return whether a name such as `images` or `Validation_Annotations` cannot be a class's."""
    words = words_of(folder)
    return bool(words) and all(map(_GENERIC.fullmatch, words))


def is_part(folder: str) -> bool:
    """Return whether a name such as `images_002` or `imgs_part_1` may be that of a slice of the images."""
    return bool(_PART.search(folder.lower()))


def find_masks(paths: Sequence[str]) -> set[str]:
    """Return the segmentation masks among the images of one class, whose `paths` start below its folder.

    They lie in a folder such as `masks` beside other images, or are named as `1_mask.png` is beside `1.png`.
    """
    folders = {path.rpartition("/")[0] for path in paths}
    of_masks = {folder for folder in folders if any(map(_MASK_FOLDER.search, folder.lower().split("/")))}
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
