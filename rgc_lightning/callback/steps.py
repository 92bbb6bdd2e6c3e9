"""Take a batch through a LightningModule the way that training will, but without training."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rgc_lightning.callback.data import overrides
from rgc_lightning.heads import HeadInitError
from rgc_lightning.heads.find import auxiliary_layers
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.plain import probe_step
from rgc_lightning.heads.trace import Runner


def runners_for(trainer: Trainer, module: LightningModule, options: Options, own_loader: bool) -> list[Runner]:
    """Return the ways to run `module`, best first. `own_loader` says that the batches are not training's."""

    def prepare(batch: Any) -> Any:
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        owner = datamodule if overrides(datamodule, "on_before_batch_transfer", "LightningDataModule") else module
        batch = owner.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        return trainer.strategy.batch_to_device(batch, module.device)

    def forward(batch: Any, labels: Tensor) -> Tensor:
        with trainer.precision_plugin.train_step_context():
            return probe_step(module, options)(batch, labels)

    if options.forward is not None:
        return [Runner(prepare, forward, "probe")]
    step = _training_step(trainer, module)
    runners = [Runner(prepare, step, "real")]
    if own_loader or auxiliary_layers(module):
        note = "`training_step` could not reach its loss in the pass, so the labels are the batch's own."
        runners.append(Runner(prepare, step, "unusable", note))
    if own_loader and overrides(module, "forward"):
        note = "`training_step` does not accept these batches, so they went straight to `forward`."
        runners.append(Runner(prepare, forward, "probe", note))
    return runners


class _Backward(BaseException):
    """Carries the loss out of a manually optimised step before any optimiser or scheduler moves."""


def _stop_at_backward(loss: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    raise _Backward(loss)


class _StopAtBackward(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_stop_at_backward if func is torch.Tensor.backward else func)(*args, **(kwargs or {}))


def _training_step(trainer: Trainer, module: LightningModule) -> Callable[[Any, Tensor], Tensor | None]:
    parameters = inspect.signature(module.training_step).parameters
    if "dataloader_iter" in parameters:
        raise HeadInitError(
            "`training_step(dataloader_iter)` fetches its own batches. Pass forward=, a function from the module and a "
            "batch to logits."
        )
    takes_index = len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    loggers = [part for part in module.modules() if hasattr(part, "log_dict")]
    calls = 0

    def step(batch: Any, labels: Tensor) -> Tensor | None:
        nonlocal calls
        # The pass puts every module's attributes back, these among them.
        for part in loggers:
            vars(part).update(log=_discard, log_dict=_discard, manual_backward=_stop_at_backward)
        # The first batch runs twice, to find the head and then to be read.
        index, calls = max(0, calls - 1), calls + 1
        guard = nullcontext() if module.automatic_optimization else _StopAtBackward()
        try:
            with trainer.precision_plugin.train_step_context(), guard:
                output = module.training_step(batch, index) if takes_index else module.training_step(batch)
        except _Backward as stop:
            output = stop.args[0]
        return output.get("loss") if isinstance(output, Mapping) else output

    return step


def _discard(*args: Any, **kwargs: Any) -> None:
    """Stands in for `self.log`, which raises outside the training loop."""
