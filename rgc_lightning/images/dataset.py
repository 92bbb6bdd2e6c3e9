"""A data set that makes whole batches, ready on the device."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from rgc_lightning.images.augment import apply_crops, draw_crops
from rgc_lightning.images.cache import Scan
from rgc_lightning.images.decode import Decoder, View
from rgc_lightning.images.listing import Sample

_GPU_SHARE = 0.25  # of the free memory; the rest is for the model's activations
_UPLOAD_ROWS = 1024

_Item = TypeVar("_Item")


class DecodedSet(Dataset[_Item]):
    """The readable ones of `samples`. A DataLoader over it needs `collate_fn=already_batched`.

    Pixels come from the GPU if they fit there, else from the memory map, else from the files.
    """

    def __init__(self, folder: Path, samples: list[Sample], decoder: Decoder, scan: Scan, device: torch.device) -> None:
        self.folder, self.decoder, self.device = folder, decoder, device
        self.samples = [sample for index, sample in enumerate(samples) if index not in scan.errors]
        self.unreadable = {samples[index].path: reason for index, reason in scan.errors.items()}
        self.is_cached, self.cache_file = scan.pixels is not None, scan.file
        self._rows = list(range(len(self.samples)))  # of each sample in the scan
        self._mapped = scan.pixels
        self._uploaded = _upload(scan.pixels, device) if scan.pixels is not None and device.type == "cuda" else None

    def __len__(self) -> int:
        return len(self.samples)

    def _leave_out(self, reasons: dict[str, str]) -> None:
        self.unreadable |= reasons
        self._rows = [row for row, sample in zip(self._rows, self.samples, strict=True) if sample.path not in reasons]
        self.samples = [sample for sample in self.samples if sample.path not in reasons]

    def _pixels(self, indices: list[int]) -> Tensor:
        """Return uint8 [B, 3, side, side] on the device."""
        rows = [self._rows[index] for index in indices]
        if self._uploaded is not None:
            pixels = self._uploaded[self._send(torch.tensor(rows))]
        else:
            pixels = self._send(torch.from_numpy(self._decode(indices) if self._mapped is None else self._mapped[rows]))
        return pixels.permute(0, 3, 1, 2)

    def _decode(self, indices: list[int]) -> np.ndarray:
        paths, images = [self.folder / self.samples[index].path for index in indices], []
        for path, decoded in zip(paths, self.decoder.decode_all(paths), strict=True):
            if decoded.pixels is None:
                raise ValueError(f"{path} was readable when the run began, but is not now: {decoded.error}.")
            images.append(decoded.pixels)
        return np.stack(images)

    def _send(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)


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
        return self.view.preprocessing.normalise(images), self._send(self.targets[indices])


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


def _upload(pixels: np.ndarray, device: torch.device) -> Tensor | None:
    if pixels.nbytes > _GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
        return None
    uploaded = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
    for start in range(0, len(pixels), _UPLOAD_ROWS):
        uploaded[start : start + _UPLOAD_ROWS] = torch.tensor(pixels[start : start + _UPLOAD_ROWS])
    return uploaded
