"""Layers that run on many positions of a sample: pick some positions, and take their features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgc_lightning.gaussian.summary import places_in_class


class Grid(NamedTuple):
    """One sample under a layer, over all of the layer's calls. A convolution's patches are only cut out on demand."""

    inputs: Tensor  # [C, S], each place that the layer reads
    patches: Tensor  # [P, T], the T places that each position reads

    def features(self, positions: Tensor) -> Tensor:
        """Return the features [N, C * T] at `positions` [N], in the order of the layer's flattened weight."""
        return self.inputs[:, self.patches[positions]].transpose(0, 1).flatten(1)


def grid_of(layer: nn.Module, calls: list[Tensor]) -> Grid:
    """Return the grid for one sample's input in each of `layer`'s `calls`."""
    if not isinstance(layer, nn.Conv2d):
        inputs = torch.cat([each.reshape(-1, each.shape[-1]) for each in calls]).T
        return Grid(inputs, torch.arange(inputs.shape[1], device=inputs.device)[:, None])

    # Unfolding the places' numbers finds each patch, with zero for the padding, which place zero holds.
    places, patches = [calls[0].new_zeros(layer.in_channels, 1)], []
    for level in calls:
        first = sum(part.shape[1] for part in places)
        numbers = torch.arange(first, first + level[0].numel(), device=level.device).float().view(1, *level.shape[1:])
        patches.append(F.unfold(numbers, layer.kernel_size, layer.dilation, _padding(layer), layer.stride).T.long())
        places.append(level.flatten(1))
    return Grid(torch.cat(places, 1), torch.cat(patches))


def _padding(layer: nn.Conv2d) -> tuple[int, ...]:
    if not isinstance(layer.padding, str):
        return layer.padding
    reaches = (step * (size - 1) // 2 for step, size in zip(layer.dilation, layer.kernel_size, strict=True))
    return tuple(reaches) if layer.padding == "same" else (0, 0)


def subsample(classes: Tensor, ignored: int, limit: int) -> tuple[Tensor, Tensor]:
    """Return the indices of at most `limit` of `classes` [N], and how many positions of its class each stands for.

    Half of the limit is shared equally among the classes, which keeps the rare ones, and the rest is drawn from all
    that is left. `ignored`, the highest class, only fills up, and stands for none. The shapes do not depend on the
    classes, so nothing waits for the device.
    """
    if len(classes) <= limit:
        return torch.arange(len(classes), device=classes.device), (classes != ignored).float()
    order = torch.randperm(len(classes), device=classes.device)
    last = len(classes) * (classes[order] == ignored)
    turns = torch.arange(len(classes), device=classes.device)
    turns.index_fill_(0, (places_in_class(classes[order]) + last).topk(limit // 2, largest=False).indices, -1)
    kept = order[(turns + 2 * last).topk(limit, largest=False).indices]

    def count(some: Tensor) -> Tensor:
        return some.new_zeros(ignored + 1).index_add_(0, some, torch.ones_like(some))[classes[kept]].float()

    return kept, count(classes) / count(classes[kept]) * (classes[kept] != ignored)
