"""Move BatchNorm's running statistics to new data, without changing what the network computes.

In training, BatchNorm normalises by the statistics of each batch. Those of a new data set are not the ones that the
network was pretrained with, so the first step already sees other, and worse, features than evaluation does. Folding the
difference into each layer's weight and bias makes the two modes agree.
"""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from rgc_lightning.capture.layers import change_with_copies
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import isolated_randomness, pass_modes, preserved, training_norms
from rgc_lightning.finetune.datamodule import ImageDataModule

_IMAGES = 128


def has_statistics(network: nn.Module) -> bool:
    """Return whether any of `network`'s norm layers in training mode has ever seen data."""
    return any(norm.running_mean.any() for norm in training_norms(network))


def rebase_norms(trainer: Trainer, network: nn.Module) -> None:
    """Rebase the norm layers of `network` that are in training mode, on some images of an `ImageDataModule`."""
    data, module = trainer.datamodule, trainer.lightning_module  # type: ignore[attr-defined]
    if not training_norms(network) or not isinstance(data, ImageDataModule):
        return
    dataset, ranks = data.dataset("train"), Ranks(trainer.world_size > 1, module.device)
    rows = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0), device="cpu")[:_IMAGES]
    with isolated_randomness(module.device), preserved(network):
        batches = [dataset.__getitems__(each.tolist())[0] for each in rows.split(data.batch_size)]
        with trainer.precision_plugin.train_step_context():
            values = _rebased(network, trainer.precision_plugin.convert_input(batches))
    # Each rank has drawn crops of its own, and DDP shares the parameters only once.
    values = {tensor: ranks.sum(value * (ranks.index == 0)) for tensor, value in values.items()}
    change_with_copies(module, trainer.callbacks, values).apply()  # type: ignore[attr-defined]


@torch.no_grad()
def _rebased(network: nn.Module, batches: list[Tensor]) -> dict[Tensor, Tensor]:
    """Return new values for the norm layers' tensors, at which their running statistics are those of `batches`."""
    moments: dict[Any, list[Tensor]] = {}

    def measure(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].float()
        axes = [0, *range(2, values.ndim)]
        mean = values.mean(axes, keepdim=True)
        # Not `var_mean`, which on a CPU takes longer than the convolution before it.
        moments.setdefault(norm, []).append(torch.stack([mean.flatten(), (values - mean).square_().mean(axes)]))

    with ExitStack() as stack:
        for norm in training_norms(network):
            if norm.affine and isinstance(norm, nn.modules.batchnorm._BatchNorm):
                stack.enter_context(norm.register_forward_pre_hook(measure))
        stack.enter_context(pass_modes(network, batch_statistics=False, dropout=False))
        for images in batches:
            network(images)

    values: dict[Tensor, Tensor] = {}
    for norm, measured in moments.items():
        means, variances = torch.stack(measured, 1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        values |= {
            norm.weight: gain * (variance + norm.eps).sqrt(),
            norm.bias: norm.bias + gain * (mean - norm.running_mean),
            norm.running_mean: mean,
            norm.running_var: variance,
        }
    return values
