"""What a device can do. No other module asks which kind of device it has."""

import subprocess
from contextlib import suppress

import torch
from torch import Tensor

# Apple's GPUs: no float64, no pinned copies, and no memory apart from the host's.
_METAL = {"mps"}
_FIRST_WITH_BF16 = 8  # CUDA's major compute capability


def default_device() -> torch.device:
    """Return the machine's accelerator, or else the CPU, without starting CUDA."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator if accelerator and torch.accelerator.device_count() else torch.device("cpu")


def is_host(device: torch.device) -> bool:
    """Return whether reading a value from `device` is free. On an accelerator it waits for all queued work."""
    return device.type == "cpu"


def float64_device(device: torch.device | str) -> torch.device:
    """Return `device`, or the CPU if it has no float64."""
    device = torch.device(device)
    with suppress(TypeError):  # torch keeps no list of a backend's dtypes, so a plug-in backend has to be tried
        if device.type not in _METAL:
            torch.empty(0, dtype=torch.float64, device=device)
            return device
    return torch.device("cpu")


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, without waiting where that is safe.

    Only a copy from pinned memory keeps its source alive. On MPS a non-blocking copy of a temporary reads freed memory.
    """
    if is_host(tensor.device) and _has_own_memory(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    """Wait for the work that is queued on `device`."""
    torch.zeros((), device=device).item()  # `torch.accelerator.synchronize` is missing from some backends


def free_memory(device: torch.device) -> int:
    """Return the bytes of `device` that no process has reserved, or 0 if it only has the host's memory."""
    ask = getattr(torch.get_device_module(device), "mem_get_info", None) if _has_own_memory(device) else None
    return ask(device)[0] if ask else 0


def has_fused_optimizers(device: torch.device) -> bool:
    return is_host(device) or _is_accelerator(device)


def best_precision(device: torch.device) -> str:
    """Return the Trainer precision at which `device` runs matrix products fastest.

    CUDA is not started, because the process could then no longer fork, as `ddp_notebook` does. The exception is a
    machine with GPUs of several generations.
    """
    if device.type == "cuda":
        return "bf16-mixed" if torch.version.hip or _cuda_has_bf16(device) else "16-mixed"
    return "bf16-mixed" if is_host(device) and torch.cpu.get_capabilities().get("avx512_bf16") else "32-true"


def _cuda_has_bf16(device: torch.device) -> bool:
    if not torch.cuda.is_initialized():
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
            listed = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout.split()
            # nvidia-smi numbers the GPUs in another order than CUDA, so it only settles the matter if they all agree.
            if len(answers := {float(each) >= _FIRST_WITH_BF16 for each in listed}) == 1:
                return answers.pop()
    return torch.cuda.get_device_capability(device)[0] >= _FIRST_WITH_BF16


def _is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def _has_own_memory(device: torch.device) -> bool:
    return _is_accelerator(device) and device.type not in _METAL
