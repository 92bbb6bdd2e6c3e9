"""All that is kept of a detector's rows. Rows of one image are alike, so they are held out together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgc_lightning.gaussian.sample import RowSample
from rgc_lightning.gaussian.scoring import Scoring
from rgc_lightning.gaussian.statistics import ClassStatistics

FOLDS = 3
_OBJECT_ROWS = 2048
_BACKGROUND_ROWS = 8192  # more, because its few hard rows carry most of its loss
_BLOCK_ROWS = 4096  # each offer copies the whole sample
_IMAGE_STRIDE = 1021  # a prime, between the stream positions of one image's first row and the next's


class WeightedRows(NamedTuple):
    features: Tensor  # [N, D]
    cells: Tensor  # [N]
    weights: Tensor  # [N]
    folds: Tensor  # [N]


class ImageFolds:
    """Weighted class statistics for each fold of the images, and samples of the object rows and the background rows.

    Rank `rank` of `world_size` is taken to see every `world_size`-th image.
    """

    def __init__(
        self,
        num_features: int,
        scoring: Scoring,
        device: torch.device | str = "cpu",
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.scoring = scoring
        self._size = num_features, scoring.anchors * scoring.cells
        self._folds = [ClassStatistics(*self._size).to(device) for _ in range(FOLDS)]
        self._device = self._folds[0].device
        self._next_image, self._stride = rank, world_size
        self._pending: list[tuple[Tensor, ...]] = []
        indices = torch.zeros(0, dtype=torch.int64, device=self._device)
        empty = WeightedRows(indices.float().view(0, num_features), indices, indices.double(), indices)
        self._objects, self._background = RowSample(_OBJECT_ROWS, *empty), RowSample(_BACKGROUND_ROWS, *empty)

    def update(self, features: Tensor, cells: Tensor, weights: Tensor) -> None:
        """Add one image's `features` [N, D], their `cells` [N], and their `weights` [N] in the loss."""
        features, cells, weights = (column.to(self._device) for column in (features, cells, weights))
        image, fold = self._next_image, self._next_image % FOLDS
        self._next_image += self._stride
        self._folds[fold].update(features, cells, weights > 0, weights)
        positions = image * _IMAGE_STRIDE + torch.arange(len(cells), device=self._device)
        self._pending.append((positions, features.float(), cells, weights.double(), torch.full_like(cells, fold)))
        if sum(len(positions) for positions, *_ in self._pending) >= _BLOCK_ROWS:
            self._flush()

    def finish(self) -> None:
        """Fold the waiting rows in, and raise if any row was bad. Call it after the last `update`."""
        self._flush()
        for fold in self._folds:
            fold.check()

    def all_reduce(self, total: Callable[[Tensor], Tensor], gather: Callable[[Any], list[Any]]) -> None:
        """Merge with other processes, given functions that sum a tensor and gather an object over all of them."""
        for fold in self._folds:
            fold.all_reduce(total)
        self._objects.all_reduce(gather)
        self._background.all_reduce(gather)

    def statistics(self, without: int | None = None) -> ClassStatistics:
        """Return the statistics of all images, or of those outside the fold `without`."""
        merged = ClassStatistics(*self._size)
        for index, fold in enumerate(self._folds):
            if index != without:
                merged.merge(fold)
        return merged

    @property
    def counts(self) -> Tensor:
        """Rows in each cell, [anchors, cells]."""
        return torch.stack([fold.counts for fold in self._folds]).sum(0).view(self.scoring.anchors, -1)

    @property
    def sample(self) -> WeightedRows:
        """The sampled rows, weighted so that objects and background each have their weight in the whole stream."""
        mass = torch.stack([fold.mass for fold in self._folds]).sum(0).view(self.scoring.anchors, -1)
        background_mass = mass[:, self.scoring.background].sum()
        parts = []
        for sample, total in ((self._objects, mass.sum() - background_mass), (self._background, background_mass)):
            rows = WeightedRows(*sample.columns)
            parts.append(rows._replace(weights=rows.weights * total / rows.weights.sum()))
        return WeightedRows(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _flush(self) -> None:
        if not self._pending:
            return
        positions, *columns = (torch.cat(column) for column in zip(*self._pending, strict=True))
        self._pending = []
        rows = WeightedRows(*columns)
        counted, is_background = rows.weights > 0, rows.cells % self.scoring.cells == self.scoring.background
        self._objects.offer(positions, counted & ~is_background, *rows)
        self._background.offer(positions, counted & is_background, *rows)
