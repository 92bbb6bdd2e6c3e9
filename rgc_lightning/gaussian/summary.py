"""All that is kept of a stream of feature rows, in memory that does not grow with it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgc_lightning.devices import send
from rgc_lightning.gaussian.statistics import ClassStatistics

_BLOCK_ROWS = 2048  # the Gram product runs several times faster on blocks of this size than on a loader's batches
_KEY_RANGE = 2**32
_GOLDEN_STEP = 2_654_435_761  # its multiples spread evenly over the key range, so small keys spread over the stream


class Rows(NamedTuple):
    """Feature vectors, and what a loss asks of each."""

    features: Tensor  # [N, D]
    targets: Tensor  # class indices [N], or numbers [N, K]
    weights: Tensor  # each target's weight in the loss, shaped like `targets`; zero leaves it out
    groups: Tensor  # [N]; rows with one number are sampled, and held out, together

    @staticmethod
    def cat(parts: Sequence["Rows"]) -> "Rows":
        return Rows(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def at(self, index: Tensor | slice) -> "Rows":
        return Rows(*(column[index] for column in self))

    def to(self, device: torch.device) -> "Rows":
        return Rows(*(send(column, device) for column in self))


def places_in_class(labels: Tensor) -> Tensor:
    """Return for each of `labels` [N] how many rows of its class come before it."""
    ordered, order = labels.sort(stable=True)
    places = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter_(0, order, places)


def group_blocks(groups: Tensor) -> list[Tensor]:
    """Return the indices of `groups` [N] as one tensor [G, M] for each size M, with a group in each line."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = numbers.argsort(stable=True)
    return [order[sizes[numbers[order]] == size].view(-1, size) for size in sizes.unique().tolist()]


def in_blocks(values: Tensor, blocks: list[Tensor]) -> list[Tensor]:
    """Cut `values` [N, ...], whose rows are in the order of `blocks`, into a view [G, M, ...] for each."""
    parts = values.split([block.numel() for block in blocks])
    return [part.unflatten(0, block.shape) for part, block in zip(parts, blocks, strict=True)]


class FeatureSummary:
    """The first and second moments of all rows, and an even sample of whole groups.

    The sample depends on the group numbers alone, and so not on how many processes shared the stream. An update never
    waits for the device.

    Args:
        num_features: D.
        num_outputs: K, the number of classes or of real targets.
        capacity: The most rows in the sample.
        device: Where the rows are.
        real_targets: Whether targets are numbers [N, K] rather than class indices.
        weighted: Whether `statistics` honours the weights. If not, each row with a weight counts once.
        strata: A number for each class [K]. The sample is shared equally among the numbers.

    Attributes:
        statistics: Of the features: by class, or as one class for real targets.
        totals: For classes, the summed weights [K]. For real targets y with a mask m of the known ones, the sums
            [D + 1, 2K] of the products of (x, 1) with (m y, m).
        sample: After `finish`, in an order in which any prefix is an even sample too.
    """

    def __init__(
        self,
        num_features: int,
        num_outputs: int,
        capacity: int,
        device: torch.device | str = "cpu",
        *,
        real_targets: bool = False,
        weighted: bool = False,
        strata: Tensor | None = None,
    ) -> None:
        self.statistics = ClassStatistics(num_features, 1 if real_targets else num_outputs, device)
        self.device = self.statistics.device
        shape = (num_features + 1, 2 * num_outputs) if real_targets else (num_outputs,)
        self.totals = torch.zeros(shape, dtype=torch.float64, device=self.device)
        none = torch.zeros(0, dtype=torch.int64, device=self.device)
        targets = none.float().view(0, num_outputs) if real_targets else none
        self.sample = Rows(none.float().view(0, num_features), targets, targets.float(), none)
        self._capacity, self._weighted = capacity, weighted
        self._strata = None if strata is None else send(strata, self.device)
        self._pending: list[Rows] = []
        self._pending_rows = 0

    def update(self, rows: Rows) -> None:
        """Add `rows`, which the caller must not write to afterwards."""
        self._pending.append(rows)
        self._pending_rows += len(rows.features)
        if self._pending_rows >= _BLOCK_ROWS:
            self._flush()

    def finish(self) -> None:
        """Add the waiting rows, and raise if any row was bad. Call it after the last `update`."""
        self._flush()
        self.statistics.check()
        self.sample = self.sample.at(slice(int(_is_counted(self.sample).sum())))

    def all_reduce(self, total: Callable[[Tensor], Tensor], gather: Callable[[Any], list[Any]], rank: int) -> None:
        """Merge with other processes, given functions that sum a tensor and gather an object over all of them."""
        self.statistics.all_reduce(total)
        self.totals = total(self.totals)
        # The features stay behind at first, so that only those of the rows that make the cut are sent.
        own = self.sample.to(torch.device("cpu"))
        offers = gather(own._replace(features=own.features[:, :0].clone()))
        winners = self._choose(Rows.cat(offers).to(self.device)).cpu() - sum(len(o.groups) for o in offers[:rank])
        merged = Rows.cat(gather(own.at(winners[(winners >= 0) & (winners < len(own.groups))]))).to(self.device)
        self.sample = merged.at(self._choose(merged))

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = Rows.cat(self._pending).to(self.device)
        self._pending, self._pending_rows = [], 0
        counted = _is_counted(rows)
        if rows.targets.ndim == 1:
            self.statistics.update(rows.features, rows.targets, counted, rows.weights if self._weighted else None)
            self.totals.index_add_(0, rows.targets.clamp(0, len(self.totals) - 1), rows.weights.double())
        else:
            self.statistics.update(rows.features, torch.zeros_like(rows.groups), counted)
            known = rows.weights > 0
            moments = torch.cat([rows.targets.where(known, 0), known], 1).double()
            self.totals[:-1].addmm_(rows.features.where(counted[:, None], 0).double().T, moments)
            self.totals[-1] += moments.sum(0)
        candidates = Rows.cat([self.sample, rows])
        self.sample = candidates.at(self._choose(candidates))

    def _choose(self, rows: Rows) -> Tensor:
        """Return the indices of the rows to keep, by a hash of their groups, with the uncounted ones last."""
        counted = _is_counted(rows)
        order = (rows.groups * _GOLDEN_STEP % _KEY_RANGE).where(counted, _KEY_RANGE).argsort(stable=True)
        if self._strata is not None:
            turns = places_in_class(self._strata[rows.targets[order]])
            order = order[turns.where(counted[order], _KEY_RANGE).argsort(stable=True)]
        return order[: self._capacity]


def _is_counted(rows: Rows) -> Tensor:
    return rows.weights > 0 if rows.weights.ndim == 1 else (rows.weights > 0).any(1)
