"""Parameter groups, the optimiser and the learning-rate schedule."""

import math
from collections.abc import Container, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from rgc_lightning.devices import has_fused_optimizers

OptimizerName = Literal["adamw", "sgd"]
Groups = list[dict[str, Any]]

SHORT_RUN = 160  # a run of fewer steps lowers the learning rate, and ends by solving the head again

# In fp16, each overflow skips a step and halves the loss scale. A pretrained MobileNetV3 under a random head overflows
# at 512, so torch's start would cost it eight steps. The scale still doubles every 2,000 steps that do not overflow.
_TORCH_LOSS_SCALE, _LOSS_SCALE = 65536.0, 64.0


def parameter_groups(
    lrs: Mapping[Any, float], weight_decay: float, no_decay: Container[Tensor], apart: Container[Tensor]
) -> Groups:
    """Group the trainable parameters among `lrs` by learning rate and weight decay, and by whether they are `apart`.

    Checkpoints number the parameters in this order, so it must not change.
    """
    members: dict[tuple[float, float, bool], list[Tensor]] = {}
    for each, lr in lrs.items():
        if each.requires_grad:
            members.setdefault((lr, 0.0 if each in no_decay else weight_decay, each in apart), []).append(each)
    return [{"params": group, "lr": lr, "weight_decay": decay} for (lr, decay, _), group in members.items()]


def planned_steps(trainer: Trainer) -> float:
    return trainer.estimated_stepping_batches if trainer.max_epochs != 0 else 0


def scheduled_optimizer(
    trainer: Trainer, name: OptimizerName, groups: Groups, warmup: float, gradient_clip: float | None
) -> OptimizerLRScheduler:
    """Return AdamW or SGD with momentum on `warmup_cosine`, and start fp16's loss scale where it will not overflow."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler and scaler.get_scale() == _TORCH_LOSS_SCALE:
        scaler.load_state_dict(scaler.state_dict() | {"scale": _LOSS_SCALE})
    # A fused optimiser unscales gradients itself, so under mixed precision Lightning refuses to clip them beforehand.
    clips_mixed = gradient_clip and trainer.precision.endswith("-mixed")
    fused = True if has_fused_optimizers(trainer.strategy.root_device) and not clips_mixed else None
    optimizer = _sgd(groups, fused) if name == "sgd" else torch.optim.AdamW(groups, fused=fused)
    schedule = warmup_cosine(optimizer, planned_steps(trainer), warmup)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def _sgd(groups: Groups, fused: bool | None) -> torch.optim.SGD:
    optimizer = torch.optim.SGD(groups, momentum=0.9, fused=fused)
    # Fused SGD fills its momentum in the first step. If fp16 skips that step, it goes on with uninitialised memory.
    for parameter in (each for group in groups for each in group["params"]):
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def warmup_cosine(optimizer: torch.optim.Optimizer, steps: float, warmup: float) -> torch.optim.lr_scheduler.LambdaLR:
    """Rise linearly for the share `warmup` of `steps`, then fall along a cosine. An endless run keeps its rate."""

    def factor(step: int) -> float:
        if not 0 < steps < math.inf:
            return 1.0
        peak = max(0, math.ceil(warmup * steps) - 1)
        if step <= peak:
            return (step + 1) / (peak + 1)
        return 0.5 + 0.5 * math.cos(math.pi * min(1.0, (step - peak) / (steps - peak)))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
