"""Watch what a step does between the head and the loss."""

import inspect
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class Backward(BaseException):
    """Carries the loss out of a manually optimised step before its optimiser moves."""


def stop_at_backward(loss: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    raise Backward(loss)


class LossWatch(TorchFunctionMode):
    """Stops at `backward`, and makes the gradient of `cross_entropy` show each row's class and nothing else.

    Attributes:
        logits: What each `cross_entropy` was given.
        out_of_range: For each, how many of its labels are no class. They are masked, as on a GPU they would be fatal.
    """

    def __init__(self) -> None:
        super().__init__()
        self.logits: list[Tensor] = []
        self.out_of_range: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.backward:
            stop_at_backward(*args)
        if func is not F.cross_entropy:
            return func(*args, **(kwargs or {}))
        call = _CROSS_ENTROPY.bind(*args, **(kwargs or {}))
        call.apply_defaults()
        given = call.arguments
        # Under class weights, smoothing can pull a frequent class's rows towards a rare class more than their own.
        given["label_smoothing"] = 0.0
        logits, target = given["input"], given["target"]
        if logits.requires_grad and logits.ndim == 2:
            self.logits.append(logits)
            if not target.is_floating_point():
                outside = ((target < 0) | (target >= logits.shape[1])) & (target != given["ignore_index"])
                self.out_of_range.append(outside.sum())
                given["target"] = target.long().masked_fill(outside, given["ignore_index"])
        return func(**given)

    def gain(self, outputs: list[Tensor]) -> float:
        """Return by how much the heads' `outputs` are magnified on their way into a loss, as by a temperature."""
        gains = [1.0]
        for logits in self.logits:
            slopes = torch.autograd.grad(logits[:, -1].sum(), outputs, retain_graph=True, allow_unused=True)
            gains.append(sum(float(slope[:, -1].mean()) for slope in slopes if slope is not None))
        return max(gains)
