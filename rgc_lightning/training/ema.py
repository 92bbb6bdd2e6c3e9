"""An exponential moving average of the weights that suits short runs."""

from typing import override

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


class RampedAverage(WeightAveraging):
    """An EMA whose decay rises to `decay`, so that a short run's average is not mostly its initial weights."""

    def __init__(self, decay: float) -> None:
        super().__init__()
        self._decay = decay

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            pl_module.configure_model()
            self._average_model = _RampedModel(pl_module, trainer.strategy.root_device, self._decay)

    def copy_to(self, pl_module: LightningModule) -> None:
        """Give `pl_module` the average, as the end of training does."""
        assert self._average_model is not None
        pl_module.load_state_dict(self._average_model.module.state_dict())


class _RampedModel(AveragedModel):
    """torch's update waits for the device to read its counter, and corrupts integer buffers by averaging them."""

    def __init__(self, model: nn.Module, device: torch.device, decay: float) -> None:
        super().__init__(model, device, use_buffers=True)
        self.n_averaged, self._decay = self.n_averaged.cpu(), decay

    @override
    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        updates = int(self.n_averaged)
        averages, currents = [], []
        tensors = ([*each.parameters(), *each.buffers()] for each in (self.module, model))
        for average, current in zip(*tensors, strict=True):
            if updates and average.is_floating_point():
                averages.append(average)
                currents.append(current.to(average))
            else:
                average.copy_(current)
        if averages:
            get_ema_multi_avg_fn(min(self._decay, (1 + updates) / (10 + updates)))(averages, currents, updates)
        self.n_averaged += 1
