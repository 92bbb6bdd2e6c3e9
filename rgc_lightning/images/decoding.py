"""How images are read, as far as that follows from the training images."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rgc_lightning.images.bands import Range

STRIP = 2  # sides beyond this ratio lose most of the picture to a square crop
_STRIP_SHARE = 0.02
_RANGE_TOLERANCE = 0.1  # of its span; a range that is this near is kept, which saves decoding everything again


@dataclass(frozen=True)
class Decoding:
    """A checkpoint records this, so that later images are read as the training images were.

    Attributes:
        pixel_range: The values of 16-bit and floating-point images that become 0 and 255. If None, the range of the
            image's type, or the image's own where that would clip it or leave it almost black.
        squash: A classifier sees images whole, resized to its square.
        legacy: Decode as checkpoint format 1 did: with Pillow alone, over the type's range, and always on white.
    """

    pixel_range: Range | None = None
    squash: bool = False
    legacy: bool = False

    def with_range_of(self, infos: np.ndarray) -> Self:
        """Take the pixel range from the decoded files' `infos`, if most of them have more than 8 bits."""
        levels = infos["levels"][infos["digest"] >= 0]
        deep = levels[np.isfinite(levels[:, 0])]
        if 2 * len(deep) <= len(levels):
            return self
        # One saturated frame must not leave all the others a few grey levels.
        low, high = np.quantile(deep[:, 0], 0.1, method="higher"), np.quantile(deep[:, 1], 0.9, method="lower")
        usual = deep[(deep >= 3 * low - 2 * high) & (deep <= 3 * high - 2 * low)] if high > low else deep
        low, high = float(usual.min()), float(usual.max())
        gap = np.abs(np.subtract(self.pixel_range, (low, high))).max() if self.pixel_range else np.inf
        return replace(self, pixel_range=(low, high)) if high > low and gap > _RANGE_TOLERANCE * (high - low) else self

    def with_shape_of(self, infos: np.ndarray) -> Self:
        """Squash the images if more than a stray few of the decoded files' `infos` are of strips."""
        aspects = infos["aspect"][infos["digest"] >= 0]
        return replace(self, squash=True) if are_strips(aspects).sum() > _STRIP_SHARE * len(aspects) else self


def are_strips(aspects: Any) -> Any:
    return (aspects > STRIP) | (aspects < 1 / STRIP)
