"""What the names of folders and files say: a split, or only that they hold files."""

import re
from functools import lru_cache

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
PRECEDENCE = (None, "train", "val", "test")  # an image that is in several splits stays in the last
IMAGE_WORDS = "images?|imgs?|photos?|pictures?|jpe?gs?|jpegimages|pngs?"
MASK_WORDS = "masks?|seg|segmentations?|gt|truth|groundtruth"
_FILLER = f"{IMAGE_WORDS}|annotations?|labels?|xmls?|data|dataset|set|files"
_SPLIT = re.compile(f"({'|'.join(SPLIT_NAMES)})(?:{_FILLER})?")
_GENERIC = re.compile(f"{_FILLER}|{MASK_WORDS}|{_SPLIT.pattern}")
_PART = re.compile(rf"(?<![a-z])({IMAGE_WORDS}|part|batch|fold|shard)[\W_]*\d+$")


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
