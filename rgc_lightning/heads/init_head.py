"""`init_head`, for any module and with no Trainer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rgc_lightning.arguments import taken_by
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.devices import send
from rgc_lightning.gaussian.discriminant import Priors
from rgc_lightning.heads.forward import Loss, forward_step
from rgc_lightning.heads.job import Job
from rgc_lightning.heads.solve import HeadReport, solve_heads
from rgc_lightning.tasks.task import Calibration, NormStats, OnUnsupported, Options, Solver


def init_head(
    model: nn.Module,
    dataloader: Iterable[Any],
    *,
    loss: Loss | None = None,
    head: str | Sequence[str] | None = None,
    ridge: float | Literal["auto"] = "auto",
    calibration: Calibration = "auto",
    reference: nn.Module | None = None,
    priors: Priors = "empirical",
    norm_stats: NormStats = "auto",
    solver: Solver = "gaussian",
    max_samples: int | Literal["auto"] | None = "auto",
    get_labels: Callable[[Any], Any] | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    ignore_index: int = -100,
    overwrite: bool = False,
    on_unsupported: OnUnsupported = "raise",
    distributed: bool = True,
    verbose: bool = True,
) -> HeadReport:
    """Solve the head of `model` from the batches of `dataloader`, in place.

    The model runs on the device it is on. Put it in the mode in which it will train: norm layers in training mode use
    batch statistics, and get new running statistics to match. The arguments not listed here are `RGCHeadInit`'s.

    Args:
        model: Any module whose output is, or starts with, its head's; or a detector, or a module that passes its
            arguments on to one.
        dataloader: A DataLoader, which is copied and left untouched, or any iterable of batches.
        loss: The training loss, as a function of the model's output and the batch's targets. By default it is
            cross-entropy for class indices and rows that sum to 1, binary cross-entropy for other rows of 0 and 1, and
            squared error for other numbers.
        distributed: If a process group exists, share the work; every rank must then make this call.
        verbose: Show a progress bar and print the report.

    Raises:
        HeadInitError: If the model or the data cannot be solved. The model is then as it was.
    """
    options = Options(**taken_by(Options, locals()))
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        model = model.module
    like = next(model.parameters(), torch.empty(0))

    def move(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():  # a vector is a target, which a model in half precision must not round
            tensor = tensor.to(like.dtype if tensor.ndim > 1 else torch.promote_types(like.dtype, torch.float32))
        return send(tensor, like.device)

    step = forward_step(model, options, lambda batch: apply_to_collection(batch, Tensor, move), loss=loss)
    trainable: set[Tensor] = {parameter for parameter in model.parameters() if parameter.requires_grad}
    ranks = Ranks(distributed, like.device)
    job = Job(model, options, ranks, dataloader, step, trainable, has_loss=False, progress=verbose)
    report, change, _ = solve_heads(model, options, lambda: job)
    if verbose and ranks.index == 0:
        print(report)
    change.apply()
    return report
