"""Solve the head once more after the last step."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, Trainer
from typing_extensions import override

from rgc_lightning.callback import RGCHeadInit
from rgc_lightning.callback.training import solve_in_trainer
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.output.console import say
from rgc_lightning.tasks.multi_depth import most_rows
from rgc_lightning.tasks.task import RunLength
from rgc_lightning.training.curve import is_last_step
from rgc_lightning.training.ema import RampedAverage
from rgc_lightning.training.optimization import SHORT_RUN, planned_steps


class SolveAgain(Callback):
    """Ends a run that `RGCHeadInit` began with the closed form on the trained features, before the last validation.

    In a short run a trained head lags behind the features that move under it. A multi-depth head, with its many
    inputs, does so in any run.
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
        if options.max_samples == "auto":  # as many as a solve with no training reads, however short the run was
            is_multi_depth = isinstance(network := pl_module.network, MultiDepthClassifier)
            limit = most_rows(len(network.scale)) if is_multi_depth else RunLength().sample_limit(pl_module.num_classes)
            options = replace(options, max_samples=limit)
        pl_module.eval()
        try:
            report, change = solve_in_trainer(trainer, pl_module, options, first.dataloader, batch_hooks=False)
        except Exception as error:  # the training must not be lost to it
            say(f"The head stays as it was trained, because solving it again failed: {error}")
            return
        finally:
            pl_module.train()
        # A head that came trained may know classes that this data lacks.
        never_seen = first.report.absent_classes if first.report else ()
        if set(report.absent_classes) <= set(never_seen):
            change.apply()
            # The backbone has been trained on these rows, so holding them out of the head alone proves nothing.
            say(f"RGC {report.status} the head again after training: {report.rows:,} rows, {report.seconds:.1f} s.")


def _is_wanted(trainer: Trainer, module: Any) -> bool:
    settings = module.hparams
    if settings["solve_again"] is not None:
        return settings["solve_again"]
    limit = trainer.limit_train_batches  # which `overfit_batches` and `fast_dev_run` set too
    if isinstance(limit, int) or limit < 1 or settings["gated_hidden"] or settings["freeze_backbone"]:
        return False
    return settings["multi_depth"] or planned_steps(trainer) < SHORT_RUN
