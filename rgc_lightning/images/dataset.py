"""A data set that makes whole batches, ready on the device."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from rgc_lightning.devices import send
from rgc_lightning.images.augment import apply_crops, draw_crops
from rgc_lightning.images.cache import Scan
from rgc_lightning.images.decode import Decoder, View
from rgc_lightning.images.listing import Sample

_Item = TypeVar("_Item")


class DecodedSet(Dataset[_Item]):
    """The readable ones of `samples`. A DataLoader over it needs `collate_fn=already_batched`.

    Pixels come from the device after `cache_on_device`, else from the memory map, else from the files.
    """

    def __init__(self, folder: Path, samples: list[Sample], decoder: Decoder, scan: Scan, device: torch.device) -> None:
        self.folder, self.decoder, self.device = folder, decoder, device
        self.samples = [sample for index, sample in enumerate(samples) if index not in scan.errors]
        self.unreadable = {samples[index].path: reason for index, reason in scan.errors.items()}
        self.is_cached, self.cache_file = scan.pixels is not None, scan.file
        self._rows = list(range(len(self.samples)))  # of each sample in the scan
        self._mapped = scan.pixels
        self._on_device: _DeviceCopy | None = None

    def __len__(self) -> int:
        return len(self.samples)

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
        self._rows = [row for row, sample in zip(self._rows, self.samples, strict=True) if sample.path not in reasons]
        self.samples = [sample for sample in self.samples if sample.path not in reasons]

    def _pixels(self, indices: list[int]) -> Tensor:
        """Return uint8 [B, 3, side, side] on the device."""
        rows = [self._rows[index] for index in indices]
        if self._on_device:
            pixels = self._on_device.read(np.array(rows))
        else:
            on_host = self._decode(indices) if self._mapped is None else self._mapped[rows]
            pixels = send(torch.from_numpy(on_host), self.device)
        return pixels.permute(0, 3, 1, 2)

    def _decode(self, indices: list[int]) -> np.ndarray:
        paths, images = [self.folder / self.samples[index].path for index in indices], []
        for path, decoded in zip(paths, self.decoder.decode_all(paths), strict=True):
            if decoded.pixels is None:
                raise ValueError(f"{path} was readable when the run began, but is not now: {decoded.error}.")
            images.append(decoded.pixels)
        return np.stack(images)


class ImageSet(DecodedSet[tuple[Tensor, Tensor]]):
    """Normalised images and class indices. A view of the whole image is cropped at random, to `min_area` or more."""

    def __init__(
        self,
        folder: Path,
        samples: list[Sample],
        class_names: list[str],
        view: View,
        scan: Scan,
        device: torch.device,
        min_area: float,
        flip: bool,
    ) -> None:
        super().__init__(folder, samples, view, scan, device)
        self.view = view
        indices = {name: index for index, name in enumerate(class_names)}
        self.targets = torch.tensor([indices[sample.label] for sample in self.samples], dtype=torch.int64)
        self._aspects = torch.tensor(scan.geometries, dtype=torch.float32)
        self._min_area, self._flip = min_area, flip

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images, labels = self.__getitems__([index])
        return images[0], labels[0]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        images = self._pixels(indices)
        if self.view.whole:
            crops = draw_crops(self._aspects[indices], self._min_area, self._flip)
            images = apply_crops(images, crops, self.view.preprocessing.size)
        return self.view.preprocessing.normalise(images), send(self.targets[indices], self.device)


def already_batched(batch: Any) -> Any:
    """The collate function for a `DecodedSet`."""
    return batch


class EachRowOnce(DistributedSampler[int]):
    """Shares rows among ranks without the repeats that would shift a metric, unless a rank would get none."""

    def __iter__(self) -> Iterator[int]:
        return iter(self._share())

    def __len__(self) -> int:
        return len(self._share())

    def _share(self) -> range:
        return range(self.rank, len(self.dataset), self.num_replicas) or range(1)  # type: ignore[arg-type]


class _DeviceCopy:
    """A copy of a memory map on a device. Rows are copied when first read, so a short run uploads only what it uses."""

    def __init__(self, mapped: np.ndarray, device: torch.device) -> None:
        self._mapped, self._is_copied = mapped, np.zeros(len(mapped), bool)
        self._copy = torch.empty(mapped.shape, dtype=torch.uint8, device=device)

    def read(self, rows: np.ndarray) -> Tensor:
        if len(new := rows[~self._is_copied[rows]]):
            self._copy[self._send(new)] = self._send(self._mapped[new])
            self._is_copied[new] = True
        return self._copy[self._send(rows)]

    def _send(self, array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array), self._copy.device)
