"""Whole images at their own shape, stored in the squares that the cache holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from typing_extensions import override

from rgc_lightning.images.decode import Decoded, Decoder, read_photo


@dataclass(frozen=True)
class Letterbox(Decoder):
    """An image with its longer side at `size`, in the top left corner of a square.

    The geometry is the upright width and height, and the EXIF orientation.
    """

    size: int

    @property
    @override
    def side(self) -> int:
        return self.size

    def unpack(self, square: Tensor, geometry: Sequence[int]) -> tuple[Tensor, tuple[float, ...]]:
        """Return the image in uint8 `square` [3, side, side], from 0 to 1, and the factors to the file's pixels.

        There is a factor for each of a box's four coordinates.
        """
        width, height = self._fitted(*geometry[:2])
        return square[:, :height, :width].float() / 255, (geometry[0] / width, geometry[1] / height) * 2

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        scale = self.size / max(width, height)
        return max(1, round(width * scale)), max(1, round(height * scale))

    @override
    def _square(self, path: Path) -> Decoded:
        photo = read_photo(path, self.size)
        square = Image.new("RGB", (self.size, self.size))
        square.paste(photo.image.resize(self._fitted(*photo.size), Image.Resampling.BILINEAR))
        return Decoded(np.asarray(square), [*photo.size, photo.orientation])
