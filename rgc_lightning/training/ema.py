"""An average of the weights that suits short runs."""

import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from typing_extensions import override


class RampedAverage(WeightAveraging):
    """An exponential moving average whose decay rises to `decay`, so that a short run's is not mostly its start."""

    def __init__(self, decay: float, device: torch.device) -> None:
        super().__init__(device, multi_avg_fn=_RampedUpdate(decay))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*overrides the configure_model")  # it warns about sharding
            super().setup(trainer, pl_module, stage)


class _RampedUpdate:
    def __init__(self, decay: float) -> None:
        self._decay = decay

    def __call__(self, averages: list[Tensor], currents: list[Tensor], updates: Tensor) -> None:
        decay = min(self._decay, (1 + int(updates)) / (10 + int(updates)))
        get_ema_multi_avg_fn(decay)(averages, currents, updates)
