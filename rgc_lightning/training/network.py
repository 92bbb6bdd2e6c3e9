"""What the built-in models need to know of a network."""

import difflib
from typing import Any

import timm
import torch
from torch import nn

from rgc_lightning import devices


def meta_model(backbone: str, arguments: dict[str, Any]) -> nn.Module:
    """Return the network without weights, to read its configuration and structure from."""
    if ":" not in backbone and not timm.is_model(backbone):
        close = difflib.get_close_matches(backbone, timm.list_models(), n=3)
        raise ValueError(
            f"timm has no backbone {backbone!r}." + (f" Close to it: {', '.join(close)}." if close else "")
        )
    try:
        with torch.device("meta"):
            return timm.create_model(backbone, **arguments)
    except NotImplementedError:  # a few constructors compute with their tensors
        return timm.create_model(backbone, **arguments)


def batch_norms(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if getattr(module, "running_mean", None) is not None]


def best_precision(network: nn.Module, device: torch.device) -> str:
    """Return the Trainer precision at which `network` runs fastest on `device`."""
    # A CPU spends a mobile network's time in depthwise convolutions and norms, where casts cost more than they save.
    depthwise = any(isinstance(part, nn.Conv2d) and part.groups == part.in_channels for part in network.modules())
    is_mobile = depthwise and batch_norms(network)
    return "32-true" if is_mobile and devices.is_host(device) else devices.best_precision(device)
