"""Take features as training will see them, and keep the running statistics that agree with those features."""

from typing import Any

import torch
from torch import Tensor, nn

from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.gaussian.statistics import float64_device
from rgc_lightning.heads.state import device_of


def training_norms(model: nn.Module) -> list[Any]:
    """Return the norm layers that hold running statistics but, in their present mode, use each batch's."""
    return [
        module
        for module in model.modules()
        if module.training and getattr(module, "running_mean", None) is not None and hasattr(module, "momentum")
    ]


def set_eval(model: nn.Module) -> None:
    # Not `model.eval()`: modules override `train` with side effects that restoring the flags would not undo.
    for module in model.modules():
        module.training = False


class RunningStatistics:
    """Switches `norms` to batch statistics, and averages those over the pass."""

    def __init__(self, model: nn.Module, norms: list[Any]) -> None:
        self.norms = norms
        self._buffers = [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]
        self._sizes = [len(buffer) for buffer in self._buffers]
        device = float64_device(device_of(model))
        self._total = torch.zeros(sum(self._sizes), dtype=torch.float64, device=device)
        self._rows = 0
        for norm in norms:
            norm.training = True
            norm.momentum = 1.0  # so that the buffers hold the last batch's statistics

    def add_last_batch(self, rows: int) -> None:
        if self._buffers:
            self._total.add_(torch.cat(self._buffers).to(self._total.device), alpha=rows)
        self._rows += rows

    def averages(self, ranks: Ranks) -> dict[Tensor, Tensor]:
        if not self._buffers:
            return {}
        average = ranks.sum(self._total) / sum(ranks.gather(self._rows))
        return {
            buffer: value.to(buffer.dtype)
            for buffer, value in zip(self._buffers, average.split(self._sizes), strict=True)
        }
