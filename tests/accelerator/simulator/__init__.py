"""An accelerator, "sim", that computes on the CPU but enforces CUDA's rules or MPS's.

It shows tensors on the wrong device, waits for the host, missing kernels and dtypes, autocast, loss scaling and running
out of memory. It cannot show races, faults inside kernels, TF32, speed, NCCL or `torch.compile`.

Import it before any backward pass, in a process of its own: torch can neither add a device later nor remove one.
"""

import torch

from tests.accelerator.simulator import backend, trainer
from tests.accelerator.simulator.memory import DEVICE, memory
from tests.accelerator.simulator.rules import recorded_waits, rules


def install(rules_of):
    """Register the device with the rules of "cuda" or "mps". `Trainer(accelerator="sim")` then uses it."""
    rules.is_mps = rules_of == "mps"
    backend.register()
    trainer.register()
    return torch.device(DEVICE, 0)


__all__ = ["install", "memory", "recorded_waits"]
