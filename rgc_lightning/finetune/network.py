"""Build a timm network, and look at its parts."""

import difflib
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from rgc_lightning.gated_softmax.layer import GatedSoftmax


def outline(backbone: str, arguments: dict[str, Any]) -> nn.Module:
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


def create_network(backbone: str, pretrained: bool, weights: str | None, arguments: dict[str, Any]) -> nn.Module:
    if weights is None:
        network = timm.create_model(backbone, pretrained=pretrained, **arguments)
    elif Path(weights).is_file():
        source = {"file": str(weights), "custom_load": Path(weights).suffix == ".npz"}
        network = timm.create_model(backbone, pretrained=True, pretrained_cfg_overlay=source, **arguments)
    else:
        raise FileNotFoundError(f"The weights file {weights} does not exist.")
    return network.to(memory_format=torch.channels_last)


def head_names(network: Any) -> list[str]:
    names = network.pretrained_cfg["classifier"]
    return [names] if isinstance(names, str) else list(names)


def head_parameters(network: nn.Module) -> set[nn.Parameter]:
    return {parameter for name in head_names(network) for parameter in network.get_submodule(name).parameters()}


def install_gated_head(network: nn.Module, hidden: int, factors: int | None) -> None:
    for name in head_names(network):
        linear = network.get_submodule(name)
        if not isinstance(linear, nn.Linear):
            raise ValueError(f"A gated head replaces a Linear one, but `{name}` is a {type(linear).__name__}.")
        network.set_submodule(name, GatedSoftmax(linear.in_features, linear.out_features, hidden, factors))


def batch_norms(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if getattr(module, "running_mean", None) is not None]


def best_precision(network: nn.Module, device_type: str) -> str:
    """Return the Trainer precision at which `network` runs fastest."""
    if device_type == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    if device_type != "cpu" or not torch.cpu._is_avx512_bf16_supported():
        return "32-true"
    # Mobile networks spend their time in depthwise convolutions and norms, where the casts cost more than they save.
    depthwise = any(isinstance(part, nn.Conv2d) and part.groups == part.in_channels for part in network.modules())
    return "32-true" if depthwise and batch_norms(network) else "bf16-mixed"


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
