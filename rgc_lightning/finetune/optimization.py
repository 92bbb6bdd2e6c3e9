"""The classifier's default learning rates, and its layer-wise parameter groups."""

import torch
from timm.optim import param_groups_layer_decay
from torch import nn

from rgc_lightning.finetune.network import head_parameters
from rgc_lightning.training.optimization import Groups, OptimizerName, parameter_groups

TITLES = {"adamw": "AdamW", "sgd": "SGD"}
WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}
_RELATIVE_LR = 0.012  # AdamW's peak learning rate over the typical weight
_SLOWDOWN = 4.0  # how many times smaller that is without BatchNorm


def default_learning_rate(network: nn.Module, optimizer: OptimizerName, batch_statistics: bool) -> float:
    """Return a learning rate in proportion to the pretrained weights, which differ tenfold between checkpoints.

    Adam moves every weight by about the learning rate, whatever its size. A network whose BatchNorm uses
    `batch_statistics` can take larger steps, because the norm undoes the change of scale that a step causes.
    """
    if optimizer == "sgd":
        return 0.03 if batch_statistics else 0.001
    typical = torch.stack([each.detach().float().std() for each in network.parameters() if each.ndim > 1]).nanmedian()
    share = _RELATIVE_LR if batch_statistics else _RELATIVE_LR / _SLOWDOWN
    return float(f"{float(typical) * share:.1g}")


def default_head_multiplier(optimizer: OptimizerName, batch_statistics: bool) -> float:
    """Return the head's default learning-rate multiplier. Only the backbone needs to slow down without BatchNorm."""
    return _SLOWDOWN if optimizer == "adamw" and not batch_statistics else 1.0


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
