"""Give the head the backbone's learning rate.

Values are copied, never divided: during a warm-up the current rates do not show the multiplier, and schedulers keep
several fields that it may or may not have gone into.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from rgc_lightning.capture.layers import named_modules
from rgc_lightning.heads import HeadInitError

_HEAD_NAME = re.compile("head|classifier|^fc$")
_GROUP_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "lr_scale")
_SCHEDULER_LISTS = ("base_lrs", "max_lrs", "min_lrs", "lr_lambdas", "base_values", "warmup_steps", "_last_lr")


GroupPair = tuple[dict[str, Any], dict[str, Any]]  # a group of the head's, and the backbone's that it follows


def disable_multiplier(trainer: Trainer, module: nn.Module, heads: list[str]) -> list[GroupPair]:
    """Give the layers named `heads` the backbone's rate in every optimiser and scheduler. Repeating it is harmless."""
    modules = named_modules(module)
    head = {parameter for name in heads for parameter in modules[name].parameters()}
    block = {parameter for name in heads for parameter in _head_block(modules, name).parameters()}
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [pair for each in trainer.optimizers for pair in _match_backbone_rate(each, schedulers, head, block)]


def warn_if_apart(pairs: list[GroupPair]) -> None:
    if any(not math.isclose(head["lr"], backbone["lr"]) for head, backbone in pairs):
        rank_zero_warn(
            "The head's learning rate differs from the backbone's again. Something that `configure_optimizers` does "
            "not return sets it, so disable_head_lr_multiplier cannot reach it."
        )


def _match_backbone_rate(
    optimizer: Optimizer, schedulers: Iterable[Any], head: set[nn.Parameter], block: set[nn.Parameter]
) -> list[GroupPair]:
    """Copy the backbone group's rates to the head's groups, and return each such group paired with the backbone's.

    A head group holds some of `head` and nothing from outside `block`, the module that the head ends.
    """
    groups = optimizer.param_groups
    members = [set(group["params"]) for group in groups]
    targets = [index for index, held in enumerate(members) if held & head and held <= block]
    sources = [index for index, held in enumerate(members) if held - block]
    if not targets or not sources:
        if len({float(group["lr"]) for group in groups}) > 1 and any(held & head for held in members):
            rank_zero_warn(
                "The head shares its parameter group with other layers, so its learning rate stays as it is."
            )
        return []
    rates = {tuple(float(groups[index].get(key, 0)) for key in _GROUP_KEYS) for index in sources}
    if len(rates) > 1:
        raise HeadInitError(
            "disable_head_lr_multiplier=True, but the backbone has several learning rates, so there is no one rate to "
            "give the head. Leave the option out, and set the head's rate in `configure_optimizers`."
        )
    source = sources[0]
    for target in targets:
        for key in _GROUP_KEYS:
            if key in groups[source]:
                groups[target][key] = _fresh(groups[source][key])
            else:
                groups[target].pop(key, None)
    pending = list(schedulers)
    while pending:
        scheduler = pending.pop()
        pending += getattr(scheduler, "_schedulers", [])  # of a SequentialLR or a ChainedScheduler
        if getattr(scheduler, "optimizer", None) is optimizer:
            for values in (getattr(scheduler, name, None) for name in _SCHEDULER_LISTS):
                if isinstance(values, list) and len(values) == len(groups):
                    for target in targets:
                        values[target] = _fresh(values[source])
    return [(groups[target], groups[source]) for target in targets]


def _fresh(value: Any) -> Any:
    # Schedulers write tensor rates in place.
    return value.clone() if isinstance(value, Tensor) else value


def _head_block(modules: dict[str, nn.Module], name: str) -> nn.Module:
    """Return the outermost module around the layer `name` that is named like a head, and is not the whole network."""
    parts, everything = name.split("."), len(list(modules[""].parameters()))
    around = [modules[".".join(parts[: depth + 1])] for depth, part in enumerate(parts) if _HEAD_NAME.search(part)]
    return next((block for block in around if len(list(block.parameters())) < everything), modules[name])
