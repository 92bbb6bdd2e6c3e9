"""All that is kept of a stream of feature rows, in memory that does not grow with it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgc_lightning.gaussian.sample import RowSample
from rgc_lightning.gaussian.statistics import ClassStatistics

# The Gram product runs several times faster on blocks of this size than on a loader's batches.
_BLOCK_ROWS = 2048


class Rows(NamedTuple):
    features: Tensor  # [N, D]
    labels: Tensor  # [N]


def places_in_class(labels: Tensor) -> Tensor:
    """Return for each of `labels` [N] how many rows of its class come before it."""
    ordered, order = labels.sort(stable=True)
    places = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter_(0, order, places)


class FeatureSummary:
    """Class statistics of every row, the classes' shares of the training stream, and an even sample of the rows.

    Rank `rank` of `world_size` is taken to see every `world_size`-th row, so the sample does not depend on how many
    processes shared the stream.
    """

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        capacity: int,
        device: torch.device | str = "cpu",
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.statistics = ClassStatistics(num_features, num_classes).to(device)
        device = self.statistics.device
        self.class_mass = torch.zeros(num_classes, dtype=torch.float64, device=device)
        self._next_position, self._stride = rank, world_size
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []
        self._pending_rows = 0
        no_labels = torch.zeros(0, dtype=torch.int64, device=device)
        self._sample = RowSample(capacity, no_labels.float().view(0, num_features), no_labels)

    def update(self, features: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """Add `features` [N, D] and `labels` [N], which the caller must not write to afterwards.

        `weights` [N] say how many training rows each row stands for. They set the class priors; in the statistics a
        row counts once, or not at all if its weight is zero.
        """
        weights = torch.ones_like(labels, dtype=torch.float32) if weights is None else weights
        self._pending.append((features, labels, weights))
        self._pending_rows += len(features)
        if self._pending_rows >= _BLOCK_ROWS:
            self._flush()

    def finish(self) -> None:
        """Fold the waiting rows in, and raise if any row was bad. Call it after the last `update`."""
        self._flush()
        self.statistics.check()

    def _flush(self) -> None:
        if not self._pending:
            return
        device = self.statistics.device
        features, labels, weights = (torch.cat(parts).to(device) for parts in zip(*self._pending, strict=True))
        self._pending, self._pending_rows = [], 0
        counted = weights > 0
        self.statistics.update(features, labels, counted)
        self.class_mass.index_add_(0, labels.clamp(0, len(self.class_mass) - 1), weights.double())

        positions = self._next_position + self._stride * torch.arange(len(labels), device=device)
        self._next_position += self._stride * len(labels)
        self._sample.offer(positions, counted, features, labels)

    def all_reduce(self, total: Callable[[Tensor], Tensor], gather: Callable[[Any], list[Any]]) -> None:
        """Merge with other processes, given functions that sum a tensor and gather an object over all of them."""
        self.statistics.all_reduce(total)
        self.class_mass = total(self.class_mass)
        self._sample.all_reduce(gather)

    @property
    def sample(self) -> Rows:
        """The sampled rows in float64, in an order in which any prefix is an even sample too."""
        features, labels = self._sample.columns
        return Rows(features.double(), labels)
