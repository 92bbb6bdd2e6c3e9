"""A backbone's features on disk, by the contents of each image file. They share the image cache's folder and limit."""

import os
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rgc_lightning.images import cache
from rgc_lightning.output.atomic import replacing

_VERSION = 1  # part of every key: raise it when the same weights would give other features


class FeatureCache:
    """The features of the files with `digests`, as far as `folder` has them or they are added.

    Args:
        folder: The cache.
        key: All that the features depend on, beside the file.
        digests: Of the files that will be asked for.
    """

    def __init__(self, folder: Path, key: Any, digests: np.ndarray) -> None:
        self._folder, self._prefix = folder, f"features-{cache.key_of(_VERSION, key):016x}"
        self._stored: dict[int, np.ndarray] = {}
        self._files: set[Path] = set()
        self.added: dict[int, np.ndarray] = {}
        for file in sorted(folder.glob(f"{self._prefix}-*.features")):
            with suppress(OSError, ValueError, EOFError):  # another process is removing it, or it is damaged
                self._open(file, digests)

    def __contains__(self, digest: int) -> bool:
        return digest in self._stored or digest in self.added

    def read(self, digests: Sequence[int]) -> np.ndarray:
        """Return float32 [N, D]."""
        return np.stack([self._stored[each] if each in self._stored else self.added[each] for each in digests])

    def save(self, limit: int, in_use: Collection[Path]) -> bool:
        """Store the added features, and drop older ones. Return False if they and the files `in_use` pass `limit`."""
        added, self.added = self.added, {}
        self._stored |= added
        needed, in_use = sum(row.nbytes + 8 for row in added.values()) + 256, {*in_use, *self._files}
        if not added or needed > cache.room_beside(self._folder, limit, in_use):
            return not added
        cache.make_room(self._folder, limit - needed, in_use)
        file = self._folder / f"{self._prefix}-{uuid.uuid4().hex[:8]}.features"
        with replacing(file) as partial, partial.open("wb") as output, replacing(file.with_suffix(".info")) as info:
            np.save(output, np.stack(list(added.values())))
            np.array(list(added), np.int64).tofile(info)
        self._files.add(file)
        return True

    def _open(self, file: Path, wanted: np.ndarray) -> None:
        digests = np.fromfile(file.with_suffix(".info"), np.int64)
        if len(found := np.flatnonzero(np.isin(digests, wanted))):
            rows = np.asarray(np.load(file, mmap_mode="r"))
            if len(rows) == len(digests):
                self._stored |= {int(digests[row]): rows[row] for row in found}
                self._files.add(file)
                os.utime(file)
