"""Whole images at their own shape, stored in the squares that the cache holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from PIL import Image
from torch import Tensor

from rgc_lightning.images.decode import Decoder
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.photo import Photo


@dataclass(frozen=True)
class Letterbox(Decoder):
    """An image with its longer side at `size`, in the top left corner of a square."""

    size: int
    decoding: Decoding

    @property
    @override
    def side(self) -> int:
        return self.size

    def unpack(self, square: Tensor, geometry: Sequence[int]) -> tuple[Tensor, tuple[float, ...]]:
        """Return the image in uint8 `square` [3, side, side], from 0 to 1, and the factors to the file's pixels.

        `geometry` starts with the upright file's width and height. Each of a box's four coordinates has a factor.
        """
        width, height = self._fitted(*geometry[:2])
        return square[:, :height, :width].float() / 255, (geometry[0] / width, geometry[1] / height) * 2

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        scale = self.size / max(width, height)
        return max(1, round(width * scale)), max(1, round(height * scale))

    @override
    def _square(self, photo: Photo) -> Image.Image:
        square = Image.new("RGB", (self.size, self.size))
        square.paste(photo.image.resize(self._fitted(*photo.size), Image.Resampling.BILINEAR))
        return square
