"""A data set that makes whole batches, ready on the device."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from rgc_lightning.finetune.data.augment import apply_crops, draw_crops
from rgc_lightning.finetune.data.cache import Scan
from rgc_lightning.finetune.data.decode import View
from rgc_lightning.finetune.data.listing import Sample

_GPU_SHARE = 0.25  # of the free memory; the rest is for the model's activations
_UPLOAD_ROWS = 1024


class ImageSet(Dataset[tuple[Tensor, Tensor]]):
    """The readable ones of `samples`, as normalised images and class indices.

    Pixels come from the GPU if they fit there, else from the memory map, else from the files. A view of the whole
    image is cropped at random, to `min_area` or more. A DataLoader over it needs `collate_fn=already_batched`.
    """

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
        self.folder, self.view, self.device = folder, view, device
        self.samples = [sample for index, sample in enumerate(samples) if index not in scan.errors]
        self.unreadable = {samples[index].path: reason for index, reason in scan.errors.items()}
        indices = {name: index for index, name in enumerate(class_names)}
        self.targets = torch.tensor([indices[sample.label] for sample in self.samples], dtype=torch.int64)
        self._aspects = torch.tensor(scan.aspects, dtype=torch.float32)
        self._min_area, self._flip = min_area, flip
        self._mapped, self.cache_file = scan.pixels, scan.file
        self._uploaded = _upload(scan.pixels, device) if scan.pixels is not None and device.type == "cuda" else None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images, labels = self.__getitems__([index])
        return images[0], labels[0]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        images = self._pixels(indices).permute(0, 3, 1, 2)
        if self.view.whole:
            crops = draw_crops(self._aspects[indices], self._min_area, self._flip)
            images = apply_crops(images, crops, self.view.preprocessing.size)
        return self.view.preprocessing.normalise(images), self._send(self.targets[indices])

    def _pixels(self, indices: list[int]) -> Tensor:
        if self._uploaded is not None:
            return self._uploaded[self._send(torch.tensor(indices))]
        if self._mapped is not None:
            return self._send(torch.from_numpy(self._mapped[indices]))
        paths, images = [self.folder / self.samples[index].path for index in indices], []
        for path, decoded in zip(paths, self.view.decode_all(paths), strict=True):
            if decoded.pixels is None:
                raise ValueError(f"{path} was readable when the run began, but is not now: {decoded.error}.")
            images.append(decoded.pixels)
        return self._send(torch.from_numpy(np.stack(images)))

    def _send(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)


def already_batched(batch: Any) -> Any:
    """The collate function for an `ImageSet`."""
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
