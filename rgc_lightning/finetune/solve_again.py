"""Solve the head once more after the last step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, override

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from rgc_lightning.callback import RGCHeadInit
from rgc_lightning.callback.training import solve_in_trainer
from rgc_lightning.capture.layers import change_with_copies
from rgc_lightning.console import say
from rgc_lightning.finetune.network import head_parameters
from rgc_lightning.images.dataset import ImageSet
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.tasks.multi_depth import most_rows
from rgc_lightning.tasks.task import RunLength
from rgc_lightning.training.curve import is_last_step
from rgc_lightning.training.ema import RampedAverage
from rgc_lightning.training.optimization import SHORT_RUN, planned_steps


class SolveAgain(Callback):
    """Ends a run that `RGCHeadInit` began with the closed form on the trained features, before the last validation.

    In a short run a trained head lags behind the features that move under it, and the closed form replaces it. By
    `SHORT_RUN` steps the two are about as good, and their average is better than either.
    """

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        if not is_last_step(trainer):
            return
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        first = next((each for each in callbacks if isinstance(each, RGCHeadInit)), None)
        if first is None or not _is_wanted(trainer, pl_module):
            return
        for average in (each for each in callbacks if isinstance(each, RampedAverage)):
            average.copy_to(pl_module)  # those are the weights that are validated and kept
        options = replace(first.options, overwrite=True, calibration="predictive", reference=None)
        network = pl_module.network
        if options.max_samples == "auto":  # as many as a solve with no training reads, however short the run was
            is_multi_depth = isinstance(network, MultiDepthClassifier)
            limit = most_rows(len(network.scale)) if is_multi_depth else RunLength().sample_limit(pl_module.num_classes)
            options = replace(options, max_samples=limit)
        try:
            with _as_in_evaluation(trainer, pl_module):
                report, change, _ = solve_in_trainer(trainer, options, first.dataloader)
        except Exception as error:  # the training must not be lost to it
            say(f"The head stays as it was trained, because solving it again failed: {error}")
            return
        # A head that came trained may know classes that this data lacks.
        never_seen = first.report.absent_classes if first.report else ()
        if report.status != "solved" or not set(report.absent_classes) <= set(never_seen):
            return
        share = min(trainer.global_step / SHORT_RUN, 1) / 2
        values = _blend(network, change.values, share, 1 - share)
        change_with_copies(pl_module, callbacks, values).apply()
        say(f"RGC solved the head again after training: {report.rows:,} rows, {report.seconds:.1f} s.")


@contextmanager
def _as_in_evaluation(trainer: Trainer, module: nn.Module) -> Iterator[None]:
    """Give the training images the crop and the norms that `solve` would, which a run of no length then equals."""
    dataset: Any = getattr(trainer.train_dataloader, "dataset", None)
    with ExitStack() as stack:
        stack.callback(module.train)
        module.eval()
        if isinstance(dataset, ImageSet):
            stack.callback(setattr, dataset, "crops_at_random", True)
            dataset.crops_at_random = False
        yield


@torch.no_grad()
def _blend(
    network: nn.Module, solved: dict[Tensor, Tensor], trained_share: float, solved_share: float
) -> dict[Tensor, Tensor]:
    """Return the values at which `network`'s logits are these shares of its present ones and of the `solved` ones."""
    trained: dict[Tensor, Tensor] = {each: each for each in head_parameters(network) if each in solved}
    values = {}
    if isinstance(network, MultiDepthClassifier) and network.scale in solved:
        center, scale = (solved[each].to(each) for each in (network.center, network.scale))
        scale = scale.where(scale != 0, network.scale)
        weight, bias = network.head.weight, network.head.bias
        trained[weight] = weight * (network.scale / scale).where(scale != 0, 0)
        trained[bias] = network.forward_head(center[None])[0]
        values = {network.center: center, network.scale: scale}
    return values | {each: trained_share * old + solved_share * solved[each].to(each) for each, old in trained.items()}


def _is_wanted(trainer: Trainer, module: Any) -> bool:
    settings = module.hparams
    if settings["gated_hidden"]:  # the closed form would wipe out its gates
        return False
    if settings["solve_again"] is not None:
        return settings["solve_again"]
    limit = trainer.limit_train_batches  # which `overfit_batches` and `fast_dev_run` set too
    if isinstance(limit, int) or limit < 1 or settings["freeze_backbone"]:
        return False
    return settings["multi_depth"] or planned_steps(trainer) < SHORT_RUN
