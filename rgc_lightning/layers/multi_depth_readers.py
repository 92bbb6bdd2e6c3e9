"""Two ways to pool a timm backbone's activations at several depths: hooks on its blocks, or its stages' outputs."""

import threading
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rgc_lightning.layers.multi_depth_blocks import find_blocks

_SKIPPED_SHARE = 4  # the first quarter of the blocks adds nothing to the accuracy, and has the largest maps
_MOST_BLOCKS = 9
_VARIANCE_FLOOR = 1e-8  # the square root has no gradient at 0

# Hooks hand their results over through this, so that the modules hold no state and threads can share a model.
_thread = threading.local()


class _ReadEnough(Exception):
    """Ends the backbone's forward pass."""


def pool(activations: Tensor) -> Tensor:
    """Return each channel's mean, then its standard deviation, as [B, 2C], of `activations` [B, positions, C]."""
    # Some tokens of a ViT are so large that their square overflows float16.
    activations = activations.to(torch.promote_types(activations.dtype, torch.float32))
    mean = activations.mean(1, keepdim=True)
    deviations = activations - mean
    return torch.cat([mean[:, 0], ((deviations * deviations).mean(1) + _VARIANCE_FLOOR).sqrt()], 1)


def create_reader(backbone: Any, images: Tensor) -> "BlockReader | StageReader":
    """Return a reader of the blocks if they make up the backbone, else of its stages."""
    blocks = find_blocks(backbone, images)
    covered = {parameter for name in blocks for parameter in backbone.get_submodule(name).parameters()}
    share = sum(map(torch.numel, covered)) / sum(map(torch.numel, backbone.parameters()))
    if len(blocks) >= len(backbone.feature_info) and share > 1 / 4:
        return BlockReader(backbone, blocks)
    return StageReader(backbone, images)


def _spread(count: int) -> list[int]:
    """Return the indices to read among `count` blocks: evenly spaced, and ending with the last."""
    first = count // _SKIPPED_SHARE
    chosen = min(count - first, _MOST_BLOCKS)
    return [count - 1 - step * (count - 1 - first) // max(chosen - 1, 1) for step in reversed(range(chosen))]


class BlockReader:
    """Reads blocks through forward hooks, which stay on the backbone."""

    def __init__(self, backbone: nn.Module, blocks: dict[str, torch.Size]) -> None:
        self._blocks = list(blocks)
        self.names = [self._blocks[index] for index in _spread(len(blocks))]
        prefix = getattr(backbone, "num_prefix_tokens", 0)
        for name in self.names:
            shape = blocks[name]
            channels_first = _has_channels_first(shape, getattr(backbone, "output_fmt", "NCHW"))
            skipped = prefix if len(shape) == 3 and shape[1] > prefix else 0
            backbone.get_submodule(name).register_forward_hook(partial(_read_block, name, channels_first, skipped))

    def __call__(self, backbone: nn.Module, images: Tensor, count: int) -> list[Tensor]:
        """Return the first `count` readings. The one after those that `names` lists is the backbone's output."""
        pooled: dict[str, Tensor] = {}
        _thread.pooled, _thread.final = pooled, self.names[count - 1] if count <= len(self.names) else None
        try:
            with suppress(_ReadEnough):
                output = backbone(images)
        finally:
            _thread.pooled = _thread.final = None
        return [pooled[name] for name in self.names[:count]] + ([output] if count > len(self.names) else [])

    def blocks_run(self, count: int) -> list[str]:
        """Name modules that are sure to run for `count` readings."""
        return self._blocks[: self._blocks.index(self.names[:count][-1]) + 1]


def _has_channels_first(shape: torch.Size, stated_format: str) -> bool:
    """Tell the layout from the shape. The format that a backbone states need not be that of its blocks."""
    if len(shape) == 3:
        return False
    _, first, middle, final = shape
    if first == middle == final:
        return stated_format == "NCHW"
    return middle == final or (first != middle and first > final)


def _read_block(name: str, channels_first: bool, skipped: int, block: nn.Module, inputs: Any, output: Tensor) -> None:
    # Pooled even when nobody reads it: gradient checkpointing runs the block again, and expects the same operations.
    pooled = pool((output.movedim(1, -1) if channels_first else output).flatten(1, -2)[:, skipped:])
    if getattr(_thread, "pooled", None) is not None:
        _thread.pooled[name] = pooled
        if name == _thread.final:
            raise _ReadEnough


class StageReader:
    """Reads what timm's `forward_intermediates` offers, for networks with parallel branches or no lists of blocks."""

    def __init__(self, backbone: Any, images: Tensor) -> None:
        with torch.no_grad():
            self._indices = _spread(len(backbone.forward_intermediates(images, intermediates_only=True)))
        self.names = [f"stage{index}" for index in self._indices]

    def __call__(self, backbone: Any, images: Tensor, count: int) -> list[Tensor]:
        """Return the first `count` readings. The one after those that `names` lists is the backbone's output."""
        indices, output = self._indices[:count], []
        if count <= len(self.names):
            maps = backbone.forward_intermediates(images, indices=indices, stop_early=True, intermediates_only=True)
        else:
            final, maps = backbone.forward_intermediates(images, indices=indices)
            output = [backbone.forward_head(final, pre_logits=True)]
        return [pool(each.flatten(2).mT) for each in maps] + output

    def blocks_run(self, count: int) -> list[str]:
        """Name modules that are sure to run for `count` readings."""
        return []
