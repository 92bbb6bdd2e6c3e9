"""The classifier's default learning rates, and its layer-wise parameter groups."""

import torch
from timm.optim import param_groups_layer_decay
from torch import nn

from rgc_lightning.finetune.network import head_parameters
from rgc_lightning.training.optimization import SHORT_RUN, Groups, OptimizerName, parameter_groups

TITLES = {"adamw": "AdamW", "sgd": "SGD"}
WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}
_RELATIVE_LR = 0.012  # AdamW's peak learning rate over the typical weight
_SLOWDOWN = 4.0  # how many times smaller that is without BatchNorm, and in the shortest runs


def backbone_slowdown(optimizer: OptimizerName, batch_statistics: bool, steps: float) -> float:
    """Return by how much AdamW's default learning rate is lowered for the backbone. The head keeps the full one.

    A network whose BatchNorm uses `batch_statistics` can take larger steps, because the norm undoes the change of
    scale that a step causes. But it needs enough `steps` to recover from them.
    """
    if optimizer == "sgd":
        return 1.0
    return round(min(max(SHORT_RUN / steps, 1) ** 0.5, _SLOWDOWN), 1) if batch_statistics else _SLOWDOWN


def default_learning_rate(network: nn.Module, optimizer: OptimizerName, batch_statistics: bool, steps: float) -> float:
    """Return a learning rate in proportion to the pretrained weights, which differ tenfold between checkpoints.

    Adam moves every weight by about the learning rate, whatever its size.
    """
    if optimizer == "sgd":
        return 0.03 if batch_statistics else 0.001
    typical = torch.stack([each.detach().float().std() for each in network.parameters() if each.ndim > 1]).nanmedian()
    return float(f"{float(typical) * _RELATIVE_LR / backbone_slowdown(optimizer, batch_statistics, steps):.1g}")


def layerwise_groups(
    network: nn.Module, lr: float, weight_decay: float, layer_decay: float, head_lr_multiplier: float
) -> Groups:
    """Return timm's groups with their learning rates written in, because torch's schedulers ignore its `lr_scale`."""
    head = head_parameters(network)
    exempt: set[str] = getattr(network, "no_weight_decay", set)()
    layers = param_groups_layer_decay(network, weight_decay, exempt, layer_decay=layer_decay)
    group_of = {each: group for group in layers for each in group["params"]}
    lrs = {each: lr * (head_lr_multiplier if each in head else group["lr_scale"]) for each, group in group_of.items()}
    no_decay = {each for each, group in group_of.items() if not group["weight_decay"]}
    return parameter_groups(lrs, weight_decay, no_decay, apart=head)
