"""The one decoder, for training, evaluation and prediction."""

import math
import os
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from timm.data import create_transform
from typing_extensions import override

from rgc_lightning.images.preprocessing import Preprocessing

MAX_PIXELS = 250_000_000  # the largest phone cameras give 200 million
MAX_ASPECT = 200  # a thinner strip would be blown up to gigabytes by resizing its short side
_CHUNK = 8

# Pillow's own limit refuses real photos. `read_photo` applies MAX_PIXELS before any pixel is decoded.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")  # damaged EXIF tags
if find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()


class Photo(NamedTuple):
    image: Image.Image
    size: tuple[int, int]  # upright width and height, before any reduction
    orientation: int  # the EXIF orientation that has been undone


def open_image(path: Path, at_least: int) -> Image.Image:
    return read_photo(path, at_least).image


def read_photo(path: Path, at_least: int) -> Photo:
    """Return the image as a viewer shows it: upright, 8-bit RGB, on white. A JPEG is decoded at a reduced size."""
    with Image.open(path) as file:
        width, height = file.size
        if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
            raise ValueError(f"{width} x {height} is past the limit of {MAX_PIXELS:,} pixels and {MAX_ASPECT}:1")
        file.draft(None, (at_least, at_least))
        stored, orientation = file.size, file.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(file, in_place=True)
        size = (width, height) if file.size == stored else (height, width)
        image: Image.Image = file
        if image.mode.startswith(("I", "F")):
            levels = np.asarray(image)
            is_widened = image.mode == "I" and file.format == "TIFF" and levels.max() <= 255  # 8 bits stored in 32
            white = 1 if image.mode == "F" else 255 if is_widened else 65_535
            if not (levels.min() >= 0 and levels.max() <= white):
                raise ValueError(f"its values lie outside 0 to {white}, so their range is unknown; save it in 8 bits")
            image = Image.fromarray(np.rint(levels * (255 / white)).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return Photo(image.convert("RGB"), size, orientation if orientation in range(1, 9) else 1)


class Decoded(NamedTuple):
    pixels: np.ndarray | None  # uint8 [side, side, 3]
    geometry: Any = None  # what the decoder records of the image's shape before resizing, as JSON can hold it
    error: str | None = None


class Decoder(ABC):
    """Takes image files to squares of one size. Its `repr` is part of the cache's key."""

    @property
    @abstractmethod
    def side(self) -> int: ...

    @abstractmethod
    def _square(self, path: Path) -> Decoded: ...

    def decode(self, path: Path) -> Decoded:
        try:
            return self._square(path)
        except Exception as error:  # Pillow's plugins raise many kinds on a damaged file
            return Decoded(None, error=_reason(path, error))

    def decode_all(self, paths: Sequence[Path]) -> Iterator[Decoded]:
        """Decode `paths` in order on all cores, a bounded way ahead of the reader. Pillow releases the GIL."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        size = max(1, min(_CHUNK, len(paths) // cores))
        ahead: deque[Future[list[Decoded]]] = deque()
        with ThreadPoolExecutor(cores) as pool:
            for start in range(0, len(paths), size):
                ahead.append(pool.submit(list, map(self.decode, paths[start : start + size])))
                if len(ahead) > 4 * cores:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()


@dataclass(frozen=True)
class View(Decoder):
    """The square that is kept of an image: timm's evaluation crop or, to take random crops from, the `whole` of it.

    The geometry is the image's width over its height.
    """

    preprocessing: Preprocessing
    whole: bool = False

    @property
    @override
    def side(self) -> int:
        return math.ceil(self.preprocessing.size / 0.875) if self.whole else self.preprocessing.size

    @cached_property
    def _evaluation_crop(self) -> Any:
        return create_transform(**self.preprocessing.for_timm(), normalize=False)  # stops at uint8 [3, H, W]

    @override
    def _square(self, path: Path) -> Decoded:
        # The margin keeps evaluation crops within a grey level or so of a full decode, which exported models get.
        image = open_image(path, self.side if self.whole else 2 * self.side)
        if self.whole:
            pixels = np.asarray(image.resize((self.side, self.side), Image.Resampling.LANCZOS))
        else:
            pixels = self._evaluation_crop(image).permute(1, 2, 0).numpy()
        return Decoded(pixels, image.width / image.height)


def _reason(path: Path, error: Exception) -> str:
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or str(error)
    if path.stat().st_size == 0:
        return "the file is empty"
    if path.suffix.lower() in (".heic", ".heif") and not find_spec("pillow_heif"):
        return "HEIC needs an extra: pip install pillow-heif"
    return "not an image, or damaged"
