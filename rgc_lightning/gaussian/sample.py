"""A bounded, even sample of a stream of rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_KEY_RANGE = 2**32
_GOLDEN_STEP = 2_654_435_761  # its multiples spread evenly over the key range, so small keys spread over the stream


class RowSample:
    """Keeps `capacity` rows, chosen by their positions alone. The `empty` columns give shapes, types and the device."""

    def __init__(self, capacity: int, *empty: Tensor) -> None:
        self._capacity = capacity
        self._keys = empty[0].new_zeros(0, dtype=torch.int64)
        self._columns = empty

    def offer(self, positions: Tensor, eligible: Tensor, *columns: Tensor) -> None:
        """Consider the `eligible` [N] rows of `columns`, which have these distinct `positions` [N] in the stream."""
        keys = (positions * _GOLDEN_STEP % _KEY_RANGE).where(eligible, _KEY_RANGE)
        self._keep_smallest([(self._keys, *self._columns), (keys, *columns)])

    def all_reduce(self, gather: Callable[[Any], list[Any]]) -> None:
        """Merge with other processes, given a function that gathers an object from all of them."""
        # Keys travel first, so that only the rows that make the cut are sent.
        keys = self._keys.cpu()
        winners = torch.isin(keys, torch.cat(gather(keys)).sort().values[: self._capacity])
        parts = gather([column.cpu()[winners] for column in (keys, *self._columns)])
        self._keep_smallest([tuple(column.to(self._keys.device) for column in part) for part in parts])

    @property
    def columns(self) -> tuple[Tensor, ...]:
        """The sampled rows, in an order in which any prefix is an even sample too."""
        eligible = self._keys < _KEY_RANGE
        return tuple(column[eligible] for column in self._columns)

    def _keep_smallest(self, parts: list[tuple[Tensor, ...]]) -> None:
        keys, *columns = (torch.cat(column) for column in zip(*parts, strict=True))
        kept = keys.argsort(stable=True)[: self._capacity]
        self._keys, self._columns = keys[kept], tuple(column[kept] for column in columns)
