"""Make `Trainer(accelerator="sim")` work as "cuda" and "mps" do, which Lightning knows by name."""

import torch
from lightning.fabric.utilities import apply_func
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from tests.accelerator.simulator.memory import DEVICE
from tests.accelerator.simulator.rules import rules


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def register():
    AcceleratorRegistry.register(DEVICE, _Accelerator)
    choose_strategy = _AcceleratorConnector._choose_strategy
    choose_precision = _AcceleratorConnector._check_and_init_precision

    def strategy(self):
        is_ours = self._accelerator_flag == DEVICE
        return SingleDeviceStrategy(torch.device(DEVICE, 0)) if is_ours else choose_strategy(self)

    def precision(self):
        is_ours = self._accelerator_flag == DEVICE and self._precision_flag.endswith("-mixed")
        return MixedPrecision(self._precision_flag, DEVICE) if is_ours else choose_precision(self)

    _AcceleratorConnector._choose_strategy, _AcceleratorConnector._check_and_init_precision = strategy, precision
    if rules.is_mps:
        apply_func._BLOCKING_DEVICE_TYPES += (DEVICE,)
