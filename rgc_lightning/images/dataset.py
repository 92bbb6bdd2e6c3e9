"""A data set that makes whole batches, ready on the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from rgc_lightning.devices import send
from rgc_lightning.images import mirror
from rgc_lightning.images.augment import apply_crops, central_crops, draw_crops
from rgc_lightning.images.cache import Pixels, Scan
from rgc_lightning.images.decode import Decoder, View
from rgc_lightning.images.decoding import are_strips
from rgc_lightning.images.listing import Sample
from rgc_lightning.images.targets import Targets

_HOST_BATCH = 64


class Source(NamedTuple):
    """One split's files, as they were decoded."""

    folder: Path
    samples: list[Sample]
    groups: list[int]
    decoder: Decoder
    scan: Scan
    device: torch.device


class DecodedSet(Dataset[Any], ABC):
    """The readable samples of a `Source`. A DataLoader over it comes from `loaders`.

    Pixels come from the device after `cache_on_device`, else from the memory map, else from the files.

    Attributes:
        groups: int64 [N]. Copies of a photo have the same id, and so have the rows of one stated group.
        digests: int64 [N], of each file's whole contents.
        unreadable: Why each path that is left out is.
        copies: For a scored split, the training image that each of some paths is a copy of.
        flip: Whether half of the images are mirrored.
        swapped: Two classes that mirroring would turn into each other, if `choose_flip` found any.
    """

    def __init__(self, source: Source) -> None:
        self.folder, self.decoder, self.device = source.folder, source.decoder, source.device
        self.samples, self.unreadable = source.samples, dict[str, str]()
        self.groups = torch.tensor(source.groups, dtype=torch.int64)
        self.digests = torch.from_numpy(source.scan.infos["digest"].copy())
        self.copies: dict[str, str | None] = {}
        self.flip = False
        self.swapped: tuple[str, str] | None = None
        self.is_cached = source.scan.pixels is not None
        self._rows = np.arange(len(self.samples))  # of each sample in the scan
        self._mapped = source.scan.pixels
        self._on_device: _DeviceCopy | None = None
        self._leave_out({self.samples[index].path: reason for index, reason in source.scan.errors.items()})

    @abstractmethod
    def __getitems__(self, indices: list[int]) -> tuple[Any, Any]: ...

    @abstractmethod
    def _mirror_sample(self) -> tuple[list[Tensor], list[str]]:
        """Return a few images or objects of each class, as `mirror.shrink` leaves them, with their classes."""

    def choose_flip(self) -> None:
        """Mirror the images, unless that turns one class into another."""
        images, labels = self._mirror_sample()
        self.swapped = mirror.swapped_classes(torch.stack(images), labels) if len(set(labels)) > 1 else None
        self.flip = self.swapped is None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return tuple(column[0] for column in self.__getitems__([index]))

    def cache_on_device(self, room: int) -> int:
        """Keep the pixels on the device from now on, if they fit in `room` bytes. Return the bytes taken."""
        if self._mapped is not None and self._mapped.nbytes <= room:
            with suppress(torch.OutOfMemoryError):  # another process may have been quicker
                self._on_device = _DeviceCopy(self._mapped, self.device)
                return self._mapped.nbytes
        return 0

    def free_device_cache(self) -> None:
        self._on_device = None

    def _leave_out(self, reasons: dict[str, str]) -> None:
        self.unreadable |= reasons
        is_kept = np.array([sample.path not in reasons for sample in self.samples], bool)
        self.samples, self._rows = list(compress(self.samples, is_kept)), self._rows[is_kept]
        kept = torch.from_numpy(is_kept)
        self.groups, self.digests = self.groups[kept].unique(return_inverse=True)[1], self.digests[kept]

    def pixels(self, indices: list[int]) -> Tensor:
        """Return uint8 [B, 3, side, side] on the device."""
        if self._on_device:
            return self._on_device.read(self._rows[indices]).permute(0, 3, 1, 2)
        return send(self._host_pixels(indices), self.device).permute(0, 3, 1, 2)

    def _host_pixels(self, indices: list[int]) -> Tensor:
        return torch.from_numpy(self._decode(indices) if self._mapped is None else self._mapped[self._rows[indices]])

    def _each_on_host(self, indices: list[int]) -> Iterator[Tensor]:
        """Yield uint8 [3, side, side] for each of `indices`."""
        for start in range(0, len(indices), _HOST_BATCH):
            yield from self._host_pixels(indices[start : start + _HOST_BATCH]).permute(0, 3, 1, 2)

    def _decode(self, indices: list[int]) -> np.ndarray:
        paths, images = [self.folder / self.samples[index].path for index in indices], []
        for path, decoded in zip(paths, self.decoder.decode_all(paths), strict=True):
            if decoded.pixels is None:
                raise ValueError(f"{path} was readable when the run began, but is not now: {decoded.error}.")
            images.append(decoded.pixels)
        return np.stack(images)


class ImageSet(DecodedSet):
    """Normalised images and their `targets`. A view of the whole image is cropped at random, to `min_area` or more."""

    crops_at_random = True  # if not, as evaluation crops, with no second decoding
    substitute: Callable[[list[int]], Tensor] | None = None  # gives a batch's features, to stand for its images

    def __init__(self, source: Source, view: View, task: Targets, names: list[str], min_area: float) -> None:
        super().__init__(source)
        self.view, self._task, self._min_area = view, task, min_area
        self.targets = task.encode([sample.label for sample in self.samples], names)
        aspects = torch.from_numpy(source.scan.infos["aspect"][self._rows])
        # Squashed images are cropped as the squares that evaluation shows, and strips are not cropped at all.
        self._aspects = torch.ones_like(aspects) if view.decoding.squash else aspects
        self._is_uncropped = are_strips(aspects) & view.decoding.squash
        self.cropped_strips = int((are_strips(aspects) & ~self._is_uncropped).sum())

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        targets = send(self.targets[indices], self.device)
        if self.substitute:
            return send(self.substitute(indices), self.device), targets
        images = self.pixels(indices)
        if self.view.kind == "whole":
            aspects = self._aspects[indices]
            if self.crops_at_random:
                crops = draw_crops(aspects, self._min_area, self.flip, self._is_uncropped[indices])
            else:
                crops = central_crops(aspects, self.view.preprocessing.crop_pct)
            images = apply_crops(images, crops, self.view.preprocessing.size)
        return self.view.preprocessing.normalise(images), targets

    @override
    def _mirror_sample(self) -> tuple[list[Tensor], list[str]]:
        # Only random crops are mirrored.
        strata = self._task.strata([sample.label for sample in self.samples]) if self.view.kind == "whole" else []
        chosen = mirror.choose_sample(strata)
        return list(map(mirror.shrink, self._each_on_host(chosen))), [strata[index] for index in chosen]


class _DeviceCopy:
    """A copy of a memory map on a device. Rows are copied when first read, so a short run uploads only what it uses."""

    def __init__(self, mapped: Pixels, device: torch.device) -> None:
        self._mapped, self._is_copied = mapped, np.zeros(len(mapped), bool)
        self._copy = torch.empty(mapped.shape, dtype=torch.uint8, device=device)

    def read(self, rows: np.ndarray) -> Tensor:
        if len(new := rows[~self._is_copied[rows]]):
            self._copy[self._send(new)] = self._send(self._mapped[new])
            self._is_copied[new] = True
        return self._copy[self._send(rows)]

    def _send(self, array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array), self._copy.device)
