"""Leave a model as it was, and change it all at once."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers"}
# A plain tensor attribute above this size is data rather than a counter or a metric's state.
_LARGEST_COPIED_ATTRIBUTE = 2**24


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


@contextmanager
def isolated_randomness(device: torch.device) -> Iterator[None]:
    """Put Python's, NumPy's and torch's global generators back on exit, after an exception too."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly with its parameters frozen, then undo what running it did.

    Restored are the random streams and, on every module, the attributes (modes and metric states among them), the
    contents of list, dict and set attributes, and the buffers.
    """
    containers: list[tuple[Any, Any]] = []
    tensors = list(model.buffers())
    for module in model.modules():
        containers.append((vars(module), dict(vars(module))))
        for name, value in vars(module).items():
            if isinstance(value, list | deque | set | dict) and name not in _MODULE_INTERNALS:
                containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            elif isinstance(value, Tensor) and value.numel() <= _LARGEST_COPIED_ATTRIBUTE:
                tensors.append(value)
    values = [(tensor, tensor.detach().clone()) for tensor in tensors]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Compiled graphs ignore hooks added later. Asking for the stance would import the compiler, which takes seconds.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    try:
        with eager, isolated_randomness(device_of(model)):
            model.requires_grad_(False)
            yield
    finally:
        for container, contents in containers:
            _refill(container, contents)
        for tensor, value in values:
            # Expanded and inference tensors refuse writes, and so cannot have changed.
            if not tensor.is_inference() and tensor.layout == torch.strided and 0 not in tensor.stride():
                tensor.data = tensor.data.copy_(value) if tensor.shape == value.shape else value
        for parameter in trainable:
            parameter.requires_grad_(True)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            if container.get(key, container) is not value:
                container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


class Change:
    """New values for some of a model's tensors. They are copied in, so optimisers keep their parameters."""

    def __init__(self, values: dict[Tensor, Tensor]) -> None:
        self.values = values
        self._previous = {tensor: tensor.detach().clone() for tensor in values}

    def apply(self) -> None:
        """Write every value, or none."""
        try:
            self._write(self.values)
        except BaseException:
            self.revert()
            raise

    def revert(self) -> None:
        self._write(self._previous)

    @staticmethod
    @torch.no_grad()
    def _write(values: dict[Tensor, Tensor]) -> None:
        for tensor, value in values.items():
            tensor.copy_(value)
