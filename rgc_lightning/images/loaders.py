"""DataLoaders over a `DecodedSet`, which makes its own batches."""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, DistributedSampler

from rgc_lightning.images.dataset import DecodedSet


def training_loader(dataset: DecodedSet, batch_size: int, trainer: Trainer | None) -> DataLoader:
    # A short last batch makes a noisy step, and BatchNorm fails on a single row.
    whole, rest = divmod(math.ceil(len(dataset) / _ranks(trainer)[0]), batch_size)
    drop_last = whole > 0 and 0 < 2 * rest <= batch_size
    if trainer is None:
        return DataLoader(dataset, batch_size, shuffle=True, drop_last=drop_last, collate_fn=tuple)
    # On one device too: its order depends only on the seed and the epoch, so a resumed run sees the same batches.
    sampler: Any = DistributedSampler(dataset, *_ranks(trainer), seed=int(os.environ.get("PL_GLOBAL_SEED", 0)))
    return _loader(dataset, batch_size, sampler, drop_last)


def evaluation_loader(dataset: DecodedSet, batch_size: int, trainer: Trainer | None) -> DataLoader:
    return _loader(dataset, batch_size, EachRowOnce(dataset, *_ranks(trainer)), drop_last=False)


class EachRowOnce(DistributedSampler[int]):
    """Shares rows among ranks without the repeats that would shift a metric, unless a rank would get none."""

    def __iter__(self) -> Iterator[int]:
        return iter(self._share())

    def __len__(self) -> int:
        return len(self._share())

    def _share(self) -> range:
        return range(self.rank, len(self.dataset), self.num_replicas) or range(1)  # type: ignore[arg-type]


def _ranks(trainer: Trainer | None) -> tuple[int, int]:
    return (trainer.world_size, trainer.global_rank) if trainer else (1, 0)


def _loader(dataset: DecodedSet, batch_size: int, sampler: DistributedSampler[int], drop_last: bool) -> DataLoader:
    # With a generator of its own, starting a loader draws nothing from the stream that augmentation uses.
    settings: dict[str, Any] = {"collate_fn": tuple, "generator": torch.Generator()}
    return DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last, **settings)
