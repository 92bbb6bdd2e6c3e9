"""Solve a LightningModule's head from what its Trainer knows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from rgc_lightning.callback.averages import values_for_averages
from rgc_lightning.callback.data import lightning_shards, run_length, training_loader, will_train
from rgc_lightning.callback.steps import runners_for
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.heads import HeadReport
from rgc_lightning.heads.core import solve_heads
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.state import Change, isolated_randomness, restoring


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(distributed=trainer.world_size > 1)


def solve_in_trainer(
    trainer: Trainer, module: LightningModule, options: Options, dataloader: Iterable[Any] | None, batch_hook: bool
) -> tuple[HeadReport, Change]:
    """Return the report and the change, not yet applied, for `module` and the averages of its weights."""
    ranks, own_loader = ranks_of(trainer), dataloader is not None
    # A manually optimised step may move its schedulers before it reaches the loss.
    schedules = [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
    schedules += [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    with isolated_randomness(module.device), restoring(schedules):
        loader: Any = dataloader if own_loader else ranks.own(lambda: training_loader(trainer))
        if options.calibration == "auto" and not will_train(trainer):
            options = replace(options, calibration="predictive")
        report, change = solve_heads(
            module,
            loader,
            runners_for(trainer, module, options, own_loader, batch_hook),
            options,
            ranks,
            run=run_length(trainer, loader),
            same_on_all_ranks=lightning_shards(trainer) and not own_loader,
            progress=trainer.progress_bar_callback is not None,
        )
    return report, Change(change.values | values_for_averages(trainer, module, change.values))
