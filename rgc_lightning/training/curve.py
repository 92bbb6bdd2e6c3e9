"""The validation curve of a run, from before its first step."""

import math
import time
from typing import Any, override

from lightning.pytorch import Callback, LightningModule, Trainer

from rgc_lightning.devices import synchronize

SECONDS = "time/seconds"


def is_last_step(trainer: Trainer) -> bool:
    """Return whether the batch that has just been trained on ends the planned run."""
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return ends_last_epoch or trainer.global_step == trainer.max_steps


class ValidationCurve(Callback):
    """Validates in full before the first step and after the last, and logs each validation against seconds too.

    The seconds run from fit start and leave validation out, so they hold the feature pass and the training steps.

    Attributes:
        points: For each validation, "step", "time/seconds" and the "val/" metrics.
    """

    def __init__(self) -> None:
        self.points: list[dict[str, float]] = []
        self._seconds = 0.0
        self._since = 0.0
        self._cadence: int | None = None

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"points": self.points}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.points = state_dict["points"]

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning's sanity check runs before the first step. Over all batches, it is a full validation.
        if stage == "fit" and trainer.num_sanity_val_steps:
            trainer.num_sanity_val_steps = math.inf

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Count the seconds of an `RGCHeadInit` that ran before this hook. One that runs after it is timed here.
        reports = [getattr(callback, "report", None) for callback in trainer.callbacks]  # type: ignore[attr-defined]
        self._seconds = sum(getattr(report, "seconds", 0.0) for report in reports)
        self._seconds += self.points[-1][SECONDS] if self.points else 0.0
        self._since = time.perf_counter()
        self._cadence = trainer.check_val_every_n_epoch

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if is_last_step(trainer):
            # Lightning validates before it stops on request, but not when a limit falls between two checks.
            trainer.should_stop, trainer.check_val_every_n_epoch = True, self._cadence and 1

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.check_val_every_n_epoch = self._cadence

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        synchronize(pl_module.device)
        self._seconds += time.perf_counter() - self._since

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
        point = {**metrics, SECONDS: self._seconds}
        self.points = [each for each in self.points if each["step"] < trainer.global_step]
        self.points.append({"step": trainer.global_step, **point})
        # Lightning logs nothing from the sanity check, and later validations at the step before.
        for logger in trainer.loggers:
            logger.log_metrics(point, step=trainer.global_step)
        self._since = time.perf_counter()
