"""Images with more than 8 bits or more than three bands, which Pillow truncates or misreads."""

import io
import struct
from typing import NamedTuple

import numpy as np
from PIL import ExifTags

Range = tuple[float, float]

MAX_PIXELS = 250_000_000  # the largest phone cameras give 200 million
MAX_ASPECT = 200  # a thinner strip would be blown up to gigabytes by resizing its short side
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_HEADER = struct.Struct(">8s8xIIBB")  # signature, width, height, bits, colour type
_MOST_BANDS = 16  # of an array that was saved as a page for each row


class Bands(NamedTuple):
    colours: np.ndarray  # [H, W] or [H, W, 3], of any type
    alpha: np.ndarray | None = None  # [H, W]
    orientation: int = 1
    is_inverted: bool = False  # zero is white, as in some X-rays
    nodata: float | None = None  # GDAL's value for pixels that were not measured


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
        raise ValueError(f"{width} x {height} is past the limit of {MAX_PIXELS:,} pixels and {MAX_ASPECT}:1")


def read_bands(content: bytes) -> Bands | None:
    """Decode a deep or multi-band TIFF, or a 16-bit PNG with several bands. Return None for what Pillow reads well."""
    if content.startswith(_TIFF_STARTS):
        return _read_tiff(content)
    if content.startswith(b"\x89PNG") and len(content) >= _PNG_HEADER.size:
        _, width, height, bits, colour_type = _PNG_HEADER.unpack_from(content)
        if bits == 16 and colour_type:
            import imagecodecs

            check_size(width, height)
            array = imagecodecs.png_decode(content)
            return Bands(_colours(array), _alpha(array))
    return None


def value_range(values: np.ndarray, nodata: float | None) -> Range:
    """Return the lowest and the highest of `values` [H, W, ...], apart from dead or hot pixels far from the rest."""
    if not (is_known := np.isfinite(values) & (nodata is None or values != nodata)).all():
        if not is_known.any():
            raise ValueError("none of its pixels has a value")
        values = np.where(is_known, values, np.median(values[is_known]))
    if min(values.shape[:2]) > 1:
        # A faulty pixel, row or column does not reach its diagonal neighbour.
        first, second = values[:-1, :-1], values[1:, 1:]
        low, high = sorted([float(np.maximum(first, second).min()), float(np.minimum(first, second).max())])
        if high > low:
            values = values[(values >= 2 * low - high) & (values <= 2 * high - low)]
    return float(values.min()), float(values.max())


def full_range(dtype: np.dtype) -> Range:
    return (0, 1) if dtype.kind in "fb" else (0, 255) if dtype.itemsize == 1 else (0, 65_535)


def to_8_bits(values: np.ndarray, pixel_range: Range) -> np.ndarray:
    """Map `pixel_range` to 0-255. docs/data.md gives users of an export this same arithmetic."""
    low, high = pixel_range
    scaled = (values.astype(np.float32) - low) * (255 / (high - low))
    return np.rint(np.nan_to_num(scaled, copy=False).clip(0, 255)).astype(np.uint8)


def _read_tiff(content: bytes) -> Bands | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not file.pages:
            raise ValueError("not an image, or damaged")
        page, kinds = file.pages.first, tifffile.PHOTOMETRIC
        if page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB):
            return None  # a palette, CMYK or YCbCr
        # tifffile and scikit-image save an array [H, W, 5] as H pages of 5 columns.
        shape = file.series[0].shape if file.is_shaped and page.ndim == 2 else ()
        if len(shape) == 3 and shape[2] <= _MOST_BANDS < min(shape[:2]):
            check_size(*shape[1::-1])
            return Bands(_colours(file.asarray()))
        if page.bitspersample <= 8 and page.samplesperpixel == 1 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
            return None
        check_size(page.imagewidth, page.imagelength)
        # `shaped` is [separate bands, depth, height, width, interleaved bands].
        array = np.moveaxis(page.asarray(maxworkers=1).reshape(page.shaped)[:, 0], 0, -1)
        array = array.reshape(*array.shape[:2], -1)
        nodata = page.nodata if "GDAL_NODATA" in page.tags else None
        orientation = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
        return Bands(_colours(array), _alpha(array), orientation, page.photometric == kinds.MINISWHITE, nodata)


def _colours(array: np.ndarray) -> np.ndarray:
    return array[..., :3] if array.shape[2] >= 3 else array[..., 0]


def _alpha(array: np.ndarray) -> np.ndarray | None:
    """Writers tag any fourth band as alpha, near-infrared too. In real alpha, most of what shows is fully opaque."""
    if array.shape[2] not in (2, 4):
        return None
    band = array[..., -1]
    is_alpha = 2 * np.count_nonzero(band == full_range(band.dtype)[1]) > np.count_nonzero(band)
    is_only_picture = array[..., 0].min() == array[..., 0].max()  # as with thin strokes of one colour
    return band if is_alpha or is_only_picture else None
