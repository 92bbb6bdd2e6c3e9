"""The processes that share a feature pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rgc_lightning.errors import HeadInitError


class Ranks:
    """Collectives over the default process group, which are trivial unless `distributed` and a group exists.

    NCCL moves everything through a GPU: the model's `device` if that is one, and else the current one.
    """

    def __init__(self, distributed: bool, device: torch.device | None = None) -> None:
        self._device_index = None if device is None else device.index
        joined = distributed and dist.is_available() and dist.is_initialized()
        self.size = dist.get_world_size() if joined else 1
        self.index = dist.get_rank() if joined else 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
        with torch.accelerator.device_index(self._device_index):
            total = tensor.to(tensor.device if tensor.device.type in kinds else kinds[0], copy=True)
            dist.all_reduce(total)
        return total.to(tensor.device)

    def gather[T](self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with torch.accelerator.device_index(self._device_index):
            dist.all_gather_object(values, value)
        return values

    def each[T](self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and return all results. If it fails on one rank it fails on all, so none hangs."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self.gather((None, (isinstance(error, HeadInitError), f"{type(error).__name__}: {error}")))
            raise
        outcomes: list[Any] = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                is_refusal, message = failure
                raise (HeadInitError if is_refusal else RuntimeError)(f"On rank {rank}, {message}")
        return [result for result, _ in outcomes]

    def own[T](self, work: Callable[[], T]) -> T:
        """Like `each`, for a result that stays on its rank."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def first[T](self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone and return its result on every rank."""
        results: list[Any] = self.each(lambda: work() if self.index == 0 else None)
        return results[0]
