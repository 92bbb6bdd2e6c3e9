"""The commands' progress bar."""

from typing import Any, override

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from rgc_lightning.console import progress, say


class RunProgressBar(ProgressBar):
    """Shows the time left in the whole run, where Lightning's bars show that of an epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bars: dict[str, Any] = {}

    @override
    def disable(self) -> None:
        self._is_enabled = False

    @override
    def enable(self) -> None:
        self._is_enabled = True

    @override
    def print(self, *args: Any, sep: str = " ", **_: Any) -> None:
        say(sep.join(map(str, args)))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches  # -1 or infinite if no end is set
        self._open("train", "Training", steps if steps >= 0 else None, "steps", initial=trainer.global_step)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        bar = self._bars["train"]
        bar.set_postfix({"epoch": trainer.current_epoch + 1, **trainer.progress_bar_metrics}, refresh=False)
        bar.update(trainer.global_step - bar.n)

    @override
    def on_train_end(self, *_: Any) -> None:
        self._bars.pop("train").close()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._open("score", "Validating", sum(batches) if isinstance(batches, list) else batches, "batches")

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("score", "Testing", sum(trainer.num_test_batches), "batches")

    @override
    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._bars["score"].update()

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bars.pop("score").close()

    on_test_batch_end, on_test_end = on_validation_batch_end, on_validation_end

    @override
    def on_exception(self, *_: Any) -> None:
        while self._bars:
            self._bars.popitem()[1].close()

    def _open(self, name: str, label: str, total: float | None, unit: str, **options: Any) -> None:
        self._bars[name] = progress(None, label, total, unit, disable=not self._is_enabled, **options)
