"""Weight averages that were copied from the model before its head was solved."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from rgc_lightning.heads.layers import is_weight_average


def values_for_averages(
    trainer: Trainer, module: LightningModule, values: dict[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """Return `values` for the same tensors in each EMA or SWA copy, which would otherwise keep the random head."""
    copied: dict[Tensor, Tensor] = {}
    averages = list(_averages(trainer, module))
    for average in averages:
        twins = _tensors(average)
        for original in (part for part in module.modules() if part not in averages):
            if type(original) is type(average) and (tensors := _tensors(original)).keys() >= twins.keys():
                copied |= {twin: values[tensors[name]] for name, twin in twins.items() if tensors[name] in values}
    return copied


def _averages(trainer: Trainer, module: LightningModule) -> Iterator[nn.Module]:
    holders: list[Any] = [*module.modules()]
    holders += [value for owner in (module, *trainer.callbacks) for value in vars(owner).values()]  # type: ignore[attr-defined]
    for holder in holders:
        if is_weight_average(holder):
            yield holder.module if hasattr(holder, "module") else holder.ema


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
