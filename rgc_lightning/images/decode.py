"""The one decoder, for training, evaluation and prediction. One read of a file gives its pixels and all else."""

import hashlib
import math
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, override

import numpy as np
from PIL import Image
from timm.data import create_transform

from rgc_lightning.images import format_1
from rgc_lightning.images.copies import THUMBNAIL, thumbnail
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.photo import Photo, read_content, read_photo
from rgc_lightning.images.preprocessing import Preprocessing

# What is known of a file once it has been decoded.
INFO = np.dtype(
    [
        ("digest", "i8"),
        ("legacy_digest", "i8"),  # by which format 1 knows it; only with `Decoding.legacy`
        ("geometry", "i4", 3),  # the upright width and height, and the EXIF orientation
        ("aspect", "f4"),  # width over height, as decoded
        ("levels", "f8", 2),  # the range of its values, or NaN if it has 8 bits
        ("thumbnail", f"V{THUMBNAIL**2}"),
    ]
)
_CHUNK = 8
_MANY, _QUICK, _PATIENCE = 1000, 6e-4, 16  # files; seconds for one; slow files after which the threads take over
_NO_LEVELS = (math.nan, math.nan)


class Decoded(NamedTuple):
    pixels: np.ndarray | None  # uint8 [side, side, 3]
    info: tuple[Any, ...] = ()  # the fields of INFO
    error: str | None = None

    @property
    def geometry(self) -> tuple[int, int, int]:
        return self.info[2]


def digest(content: bytes) -> int:
    """Return 63 bits of the SHA-256 of a file's whole `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def digest_of_file(path: Path, legacy: bool) -> int:
    """Return the digest of a file without decoding it, or -1 if it cannot be read."""
    try:
        return (format_1.digest if legacy else digest)(read_content(path))
    except (OSError, ValueError):
        return -1


class Decoder(ABC):
    """Takes image files to squares of one size."""

    decoding: Decoding

    @property
    @abstractmethod
    def side(self) -> int: ...

    @property
    def key(self) -> tuple[Any, ...]:
        """Beside `decoding`, all that the squares depend on."""
        return type(self).__name__, self.side, self._least_side

    @property
    def _least_side(self) -> int | None:
        """How far a JPEG may be reduced while it is decoded, which is several times faster."""
        return self.side

    @abstractmethod
    def _square(self, photo: Photo) -> Image.Image: ...

    def decode(self, path: str | Path) -> Decoded:
        try:
            content = read_content(path)
            photo = read_photo(path, self._least_side, self.decoding, content)
            pixels = np.asarray(self._square(photo))
        except Exception as error:  # the image libraries raise many kinds on a damaged file
            return Decoded(None, error=getattr(error, "strerror", None) or str(error) or "not an image, or damaged")
        image, geometry = photo.image, (*photo.size, photo.orientation)
        aspect, levels = image.width / image.height, photo.levels or _NO_LEVELS
        digests = digest(content), format_1.digest(content) if self.decoding.legacy else -1
        return Decoded(pixels, (*digests, geometry, aspect, levels, thumbnail(image)))

    def decode_all(self, paths: Sequence[str | Path]) -> Iterator[Decoded]:
        """Decode `paths` in order. Small images are mostly Python's work, at which threads only wait for each other."""
        done, patience = 0, _PATIENCE if len(paths) > _MANY else 0
        while patience and done < len(paths):
            started = time.perf_counter()
            decoded = self.decode(paths[done])
            patience = min(patience + 1, _PATIENCE) if time.perf_counter() - started < _QUICK else patience - 1
            done += 1
            yield decoded
        yield from self._decode_in_threads(paths[done:])

    def _decode_in_threads(self, paths: Sequence[str | Path]) -> Iterator[Decoded]:
        """Decode on all cores, a bounded way ahead of the reader. Pillow releases the GIL."""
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
    """The square that a classifier keeps of an image.

    Attributes:
        kind: "whole" squashes all of the image, to take random crops from. "exact" is timm's evaluation crop, pixel
            for pixel as an exported model gets it. "crop" is that crop within a grey level or so, but from a JPEG
            that is decoded at a reduced size.
    """

    preprocessing: Preprocessing
    kind: Literal["whole", "crop", "exact"] = "crop"
    decoding: Decoding = Decoding()  # noqa: RUF009 - it is frozen

    @property
    @override
    def side(self) -> int:
        return math.ceil(self.preprocessing.size / 0.875) if self.kind == "whole" else self.preprocessing.size

    @property
    @override
    def key(self) -> tuple[Any, ...]:
        crop = self.preprocessing
        if crop.crop_mode != "border":  # which is filled with the mean; the others come before the normalisation
            crop = replace(crop, mean=(), std=())
        return *super().key, None if self.kind == "whole" else crop

    @property
    @override
    def _least_side(self) -> int | None:
        if self.kind == "exact" and not self.decoding.legacy:
            return None
        return self.side if self.kind == "whole" else 2 * self.side

    @cached_property
    def _evaluation_steps(self) -> list[Any]:
        return create_transform(**self.preprocessing.for_timm(), normalize=False).transforms[:-1]  # the last: to tensor

    @override
    def _square(self, photo: Photo) -> Image.Image:
        image = photo.image
        if self.kind == "whole":
            # Lanczos keeps more detail in reducing. Small images are enlarged as evaluation does, which is faster too.
            is_small = max(image.size) < self.side and not self.decoding.legacy
            return image.resize((self.side,) * 2, Image.Resampling.BICUBIC if is_small else Image.Resampling.LANCZOS)
        for step in self._evaluation_steps:
            image = step(image)
        return image


@dataclass(frozen=True)
class Glance(Decoder):
    """Keeps no pixels, for files of which only the digest and the thumbnail are needed."""

    decoding: Decoding

    @property
    @override
    def side(self) -> int:
        return 0

    @property
    @override
    def _least_side(self) -> int:
        return 8 * THUMBNAIL

    @override
    def _square(self, photo: Photo) -> Image.Image:
        return Image.new("RGB", (0, 0))
