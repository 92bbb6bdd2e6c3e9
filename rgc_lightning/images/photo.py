"""Read an image file as a viewer shows it: upright, in 8-bit RGB, with no transparency."""

import io
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from rgc_lightning.images.bands import (
    MAX_PIXELS,
    Bands,
    Range,
    check_size,
    full_range,
    read_bands,
    to_8_bits,
    value_range,
)
from rgc_lightning.images.decoding import Decoding

_MAX_BYTES = 2**31
_LIGHT = 204  # shapes that are lighter than this on average vanish on white
_FEWEST_LEVELS = 17  # what 12 bits keep if they are read as 16


class Photo(NamedTuple):
    image: Image.Image
    size: tuple[int, int]  # upright width and height, before any reduction
    orientation: int  # the EXIF orientation that has been undone
    levels: Range | None  # the range of its values, if it has more than 8 bits


class _RaisedLimit:
    """Pillow's global limit refuses the largest phone photos, so it is MAX_PIXELS while any thread reads one."""

    def __init__(self) -> None:
        self._lock, self._readers = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._own = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = self._own and max(self._own, MAX_PIXELS)
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                Image.MAX_IMAGE_PIXELS = self._own


_RAISED_LIMIT = _RaisedLimit()


def read_content(path: str | Path) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - making a Path costs as much as reading a small file
        if file.seek(0, io.SEEK_END) > _MAX_BYTES:
            raise ValueError("the file is past the limit of 2 GiB")
        file.seek(0)
        return file.read()


def read_photo(path: str | Path, at_least: int | None, decoding: Decoding, content: bytes | None = None) -> Photo:
    """Read `path`, or its `content` if that is at hand. A JPEG is reduced while its sides stay `at_least` long."""
    content = read_content(path) if content is None else content
    if not decoding.legacy and (bands := read_bands(content)):
        image, levels = _from_bands(bands, decoding.pixel_range)
        image.getexif()[ExifTags.Base.Orientation] = bands.orientation
        orientation = _turn_upright(image)
        return Photo(_opaque(image, decoding), image.size, orientation, levels)

    with _RAISED_LIMIT, _open(path, content, decoding) as image:
        width, height = image.size
        check_size(width, height)
        if at_least:
            image.draft(None, (at_least, at_least))
        stored, orientation = image.size, _turn_upright(image)
        size, levels = (width, height) if image.size == stored else (height, width), None
        if image.mode.startswith(("I", "F")):
            if decoding.legacy:
                return Photo(_over_full_range(image).convert("RGB"), size, orientation, None)
            image, levels = _from_bands(Bands(np.asarray(image)), decoding.pixel_range)
        return Photo(_opaque(image, decoding), size, orientation, levels)


def _open(path: str | Path, content: bytes, decoding: Decoding) -> Image.Image:
    if not content:
        raise ValueError("the file is empty")
    try:
        if content[4:8] == b"ftyp":
            _register_heif()
        # From a path Pillow maps the file into memory, which scrambles a rotated grey TIFF.
        return Image.open(path if decoding.legacy else io.BytesIO(content))
    except UnidentifiedImageError:
        if str(path).lower().endswith((".heic", ".heif")) and not find_spec("pillow_heif"):
            raise ValueError("HEIC needs an extra: pip install pillow-heif") from None
        raise ValueError("not an image, or damaged") from None


@cache
def _register_heif() -> None:
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()


def _turn_upright(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation not in range(2, 9):
        return 1
    ImageOps.exif_transpose(image, in_place=True)
    return orientation


def _from_bands(bands: Bands, pixel_range: Range | None) -> tuple[Image.Image, Range | None]:
    pixels, levels = bands.colours, None
    if pixels.dtype != np.uint8:
        levels = value_range(pixels, bands.nodata)
        pixels = to_8_bits(pixels, pixel_range or _default_range(pixels.dtype, *levels))
    image = Image.fromarray(255 - pixels if bands.is_inverted else pixels)
    if bands.alpha is not None:
        image.putalpha(Image.fromarray(to_8_bits(bands.alpha, full_range(bands.alpha.dtype))))
    return image, levels


def _default_range(dtype: np.dtype, low: float, high: float) -> Range:
    white = full_range(dtype)[1]
    is_suited = low >= 0 and high <= white and 255 * (high - low) / white >= _FEWEST_LEVELS
    return (0, white) if is_suited or low == high else (low, high)


def _over_full_range(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    is_widened = image.mode == "I" and image.format == "TIFF" and values.max() <= 255  # 8 bits stored in 32
    white = 1 if image.mode == "F" else 255 if is_widened else 65_535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values lie outside 0 to {white}, so their range is unknown; save it in 8 bits")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _opaque(image: Image.Image, decoding: Decoding) -> Image.Image:
    """Return RGB. Transparency becomes white, or black behind light shapes."""
    if not image.has_transparency_data:
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    grey, alpha = image.convert("L"), image.getchannel("A")
    counts = alpha.histogram()
    # A band that varies but is hardly ever clear or opaque is a measurement, unless it is all the picture there is.
    is_band = 20 * (counts[0] + counts[255]) < sum(counts) > max(counts) and len(set(grey.getextrema())) > 1
    if is_band and not decoding.legacy:
        return image.convert("RGB")
    shown = ImageStat.Stat(grey, alpha)
    is_light = not decoding.legacy and shown.count[0] and shown.mean[0] > _LIGHT
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image).convert("RGB")
