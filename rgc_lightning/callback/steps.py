"""Take a batch through a LightningModule the way that training will, but without training."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from rgc_lightning.callback.data import overrides
from rgc_lightning.heads import HeadInitError
from rgc_lightning.heads.init_head import forward_runner
from rgc_lightning.heads.loss import stop_at_backward
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.trace import Runner

_RANDOM_LAYER = re.compile("Drop|StochasticDepth")
_Step = Callable[[Any, int, Tensor], Tensor | None]


def runners_for(
    trainer: Trainer, module: LightningModule, options: Options, own_loader: bool, batch_hook: bool
) -> list[Runner]:
    """Return the ways to run `module`, best first.

    `own_loader` says that the batches are not training's, and `batch_hook` that `on_train_batch_start` writes to them.
    """

    def prepare(batch: Any) -> Any:
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        owner = datamodule if overrides(datamodule, "on_before_batch_transfer", "LightningDataModule") else module
        batch = owner.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        batch = trainer.strategy.batch_to_device(batch, module.device)
        if batch_hook:
            module.on_train_batch_start(batch, 0)
        return batch

    precision = trainer.precision_plugin.train_step_context
    if options.forward is not None:
        return [forward_runner(module, options, prepare, precision)]
    step = _training_step(trainer, module)
    runners = [Runner(prepare, step, "real"), Runner(prepare, _in_training_mode(step, module), "real")]
    if own_loader:
        note = "`training_step` fails on these batches after the head, so any mixing inside it went unseen."
        runners.append(Runner(prepare, step, "unusable", note))
    if own_loader and overrides(module, "forward"):
        note = "`training_step` does not accept these batches, so they went straight to `forward`."
        runners.append(forward_runner(module, options, prepare, precision, note))
    return runners


def _training_step(trainer: Trainer, module: LightningModule) -> _Step:
    parameters = inspect.signature(module.training_step).parameters
    if "dataloader_iter" in parameters:
        raise HeadInitError(
            "`training_step(dataloader_iter)` fetches its own batches. Pass forward=, a function from the module and a "
            "batch to logits."
        )
    takes_index = len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    loggers = [part for part in module.modules() if hasattr(part, "log_dict")]

    def step(batch: Any, position: int, labels: Tensor) -> Tensor | None:
        # The pass puts every module's attributes back, these among them.
        for part in loggers:
            vars(part).update(log=_discard, log_dict=_discard, manual_backward=stop_at_backward)
        with trainer.precision_plugin.train_step_context():
            output = module.training_step(batch, position) if takes_index else module.training_step(batch)
        return output.get("loss") if isinstance(output, Mapping) else output

    return step


def _in_training_mode(step: _Step, module: LightningModule) -> _Step:
    """Wrap `step` for a model whose outputs differ in training, such as one with auxiliary or distillation heads."""
    training = [
        part
        for part in module.modules()
        if part.training and not hasattr(part, "running_mean") and not _RANDOM_LAYER.search(type(part).__name__)
    ]

    def step_in_training_mode(*args: Any) -> Tensor | None:
        for part in training:
            part.training = True
        try:
            return step(*args)
        finally:
            for part in training:
                part.training = False

    return step_in_training_mode


def _discard(*args: Any, **kwargs: Any) -> None:
    """Stands in for `self.log`, which raises outside the training loop."""
