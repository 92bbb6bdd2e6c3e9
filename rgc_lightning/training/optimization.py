"""Learning rates, parameter groups and the schedule."""

import math
from typing import Any, Literal

import torch
from timm.optim import param_groups_layer_decay
from torch import nn

from rgc_lightning.training.network import head_parameters

OptimizerName = Literal["adamw", "sgd"]
TITLES = {"adamw": "AdamW", "sgd": "SGD"}
WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}
_STEP_SHARE = 0.012  # AdamW's peak rate over the typical weight
_CAUTION = 4.0  # how many times smaller that is without batch statistics


def default_learning_rate(network: nn.Module, optimizer: OptimizerName, batch_statistics: bool) -> float:
    """Return a rate in proportion to the pretrained weights, which differ tenfold in size between checkpoints.

    Adam moves every weight by about the rate, whatever its size. A network that trains with `batch_statistics` takes
    larger steps, because they undo the change of scale that a step causes.
    """
    if optimizer == "sgd":
        return 0.03 if batch_statistics else 0.001
    typical = torch.stack([each.detach().float().std() for each in network.parameters() if each.ndim > 1]).nanmedian()
    share = _STEP_SHARE if batch_statistics else _STEP_SHARE / _CAUTION
    return float(f"{float(typical) * share:.1g}")


def default_head_multiplier(optimizer: OptimizerName, batch_statistics: bool) -> float:
    """Return what spares the head the backbone's caution: at the backbone's rate it could not follow the features."""
    return _CAUTION if optimizer == "adamw" and not batch_statistics else 1.0


def parameter_groups(
    network: nn.Module, lr: float, weight_decay: float, layer_decay: float, head_lr_multiplier: float
) -> list[dict[str, Any]]:
    """Return timm's groups with their rates written in, because torch's schedulers ignore its `lr_scale`."""
    head = head_parameters(network)
    exempt: set[str] = getattr(network, "no_weight_decay", set)()
    merged: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for group in param_groups_layer_decay(network, weight_decay, exempt, layer_decay=layer_decay):
        for parameter in group["params"]:
            scale = head_lr_multiplier if parameter in head else group["lr_scale"]
            merged.setdefault((lr * scale, group["weight_decay"], parameter in head), []).append(parameter)
    return [{"params": members, "lr": rate, "weight_decay": decay} for (rate, decay, _), members in merged.items()]


def create_optimizer(
    name: OptimizerName, groups: list[dict[str, Any]], precision: str, gradient_clip: float | None
) -> torch.optim.Optimizer:
    # A fused optimiser unscales gradients itself, so under mixed precision Lightning refuses to clip them beforehand.
    fused = None if gradient_clip and precision.endswith("-mixed") else True
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, fused=fused)
    return torch.optim.AdamW(groups, fused=fused)


def warmup_cosine(optimizer: torch.optim.Optimizer, steps: float, warmup: float) -> torch.optim.lr_scheduler.LambdaLR:
    """Rise linearly for the share `warmup` of `steps`, then fall along a cosine. An endless run keeps its rate."""
    rising = math.ceil(warmup * steps) if 0 < steps < math.inf else 0

    def factor(step: int) -> float:
        if not 0 < steps < math.inf:
            return 1.0
        if step < rising:
            return (step + 1) / rising
        return 0.5 + 0.5 * math.cos(math.pi * min(1.0, (step + 1 - rising) / (steps + 1 - rising)))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
