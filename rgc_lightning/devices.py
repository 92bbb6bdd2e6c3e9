"""What a device can do. No other module asks which kind of device it has."""

import torch
from torch import Tensor


def is_host(device: torch.device) -> bool:
    """Return whether reading a value from `device` is free. On an accelerator it waits for all queued work."""
    return device.type == "cpu"


def float64_device(device: torch.device | str) -> torch.device:
    """Return `device`, or the CPU if it has no float64."""
    device = torch.device(device)
    return torch.device("cpu") if device.type == "mps" else device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, without waiting where that is safe.

    Only a copy from pinned memory keeps its source alive. On MPS a non-blocking copy of a temporary reads freed memory.
    """
    if device.type == "cuda" and is_host(tensor.device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
