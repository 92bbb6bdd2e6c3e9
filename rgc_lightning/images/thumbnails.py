"""Small pictures of image files, for people to look at."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.photo import read_photo

_SIDE, _LEAST_SIDE = 224, 160  # a JPEG decodes several times faster if it may come out a little smaller


def read_thumbnails(folder: Path, paths: Iterable[str], decoding: Decoding) -> list[Image.Image]:
    """Return each image as the model was given it, before any crop. One that is no longer readable is plain grey."""

    def read(path: str) -> Image.Image:
        try:
            image = read_photo(folder / path, _LEAST_SIDE, decoding).image
        except Exception:  # the image libraries raise many kinds, and a finished run must not fail for a picture
            return Image.new("RGB", (1, 1), "lightgrey")
        image.thumbnail((_SIDE, _SIDE), Image.Resampling.BILINEAR)
        return image

    with ThreadPoolExecutor(4) as pool:  # each may hold a whole photo
        return list(pool.map(read, paths))
