"""What a Trainer that has not started yet is going to do: its data, its step and the length of its run."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from lightning_utilities.core.overrides import is_overridden
from torch import Tensor

from rgc_lightning.capture.loaders import length_of, plain_loader, private_batches
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import isolated_randomness, patched_method, restoring
from rgc_lightning.capture.trace import Step, takes_two_arguments
from rgc_lightning.errors import HeadInitError, StopStep
from rgc_lightning.heads.find import find_labels
from rgc_lightning.heads.forward import forward_step
from rgc_lightning.heads.job import Job
from rgc_lightning.heads.solve import Outcome, solve_heads
from rgc_lightning.tasks.task import Options, RunLength

_LATE_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start")


def solve_in_trainer(
    trainer: Trainer, options: Options, dataloader: Any, batch_hooks: bool = False, may_change: bool = False
) -> Outcome:
    """Solve the heads of the Trainer's module, for it and for the averages of its weights.

    `batch_hooks` says that some `on_train_batch_start` writes to the batch. `may_change` asks for `has_changed`.
    """
    module, hooks = trainer.lightning_module, _users_callbacks(trainer) if batch_hooks else []

    def prepare(batch: Any) -> Any:
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        owner = datamodule if overrides(datamodule, "on_before_batch_transfer", "LightningDataModule") else module
        batch = owner.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        batch = trainer.strategy.batch_to_device(batch, module.device)
        for callback in hooks:
            callback.on_train_batch_start(trainer, module, batch, 0)
        if batch_hooks:
            module.on_train_batch_start(batch, 0)
        return batch

    def describe() -> Job:
        return replace(_describe(trainer, options, ranks, dataloader, prepare), may_change=may_change)

    ranks = Ranks(trainer.world_size > 1, module.device)
    with _outside_the_loop(trainer, hooks):
        report, change, has_changed = solve_heads(module, options, lambda: ranks.own(describe))
    return Outcome(report, change, has_changed and _outside_the_loop(trainer, hooks)(has_changed))


def has_late_hooks(trainer: Trainer) -> bool:
    """Return whether any of the user's code runs between the solve and the first step."""
    owners: list[Any] = [(each, "Callback") for each in _users_callbacks(trainer)]
    owners.append((trainer.lightning_module, "LightningModule"))
    return any(overrides(owner, hook, base) for owner, base in owners for hook in _LATE_HOOKS)


def _users_callbacks(trainer: Trainer) -> list[Callback]:
    libraries = ("lightning.", "pytorch_lightning.", "rgc_lightning.")
    return [each for each in trainer.callbacks if not type(each).__module__.startswith(libraries)]  # type: ignore[attr-defined]


@contextmanager
def _outside_the_loop(trainer: Trainer, hooks: list[Callback]) -> Iterator[None]:
    """Let a step run with no logging and no backward pass, and then restore the callbacks `hooks`."""
    # A manually optimised step may move its schedulers before it reaches the loss.
    state = [vars(each) for each in (*hooks, *(config.scheduler for config in trainer.lr_scheduler_configs))]
    state += [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    with restoring(state), ExitStack() as patches:
        for part in trainer.lightning_module.modules():
            for name in ("log", "log_dict", "manual_backward") if hasattr(part, "log_dict") else ():
                patches.enter_context(patched_method(part, name, _stop if name == "manual_backward" else _discard))
        yield


def overrides(instance: Any, hook: str, base: str = LightningModule.__name__) -> bool:
    """Return whether `instance` overrides `hook`, under `lightning.pytorch` or `pytorch_lightning`."""
    parent = next((cls for cls in type(instance).__mro__ if cls.__name__ == base), None)
    return parent is not None and is_overridden(hook, instance, parent)


def _describe(trainer: Trainer, options: Options, ranks: Ranks, given: Any, prepare: Callable[[Any], Any]) -> Job:
    module, own = trainer.lightning_module, trainer.train_dataloader
    if own is None:
        # Nothing public reaches the loader of `fit(model, loader)`, and `fit_loop.setup_data()` would start the real
        # workers and draw their seed before the user's own `on_fit_start` has run.
        own = trainer.fit_loop._data_source.dataloader()
    loader = own if given is None else given
    if given is None and plain_loader(own) is None:
        problem = "may be readable only once, or has its own state"
        if isinstance(own, list | tuple | dict) or hasattr(own, "flattened"):
            problem = "is made of several loaders or batches"
        raise HeadInitError(
            f"The training data ({type(own).__name__}) {problem}, so RGCHeadInit cannot read it without disturbing "
            "training. Pass dataloader=, a separate loader over the labelled training samples."
        )
    fetches_batches = "dataloader_iter" in inspect.signature(module.training_step).parameters
    if fetches_batches and options.forward is None:
        raise HeadInitError(
            "`training_step(dataloader_iter)` fetches its own batches. Pass forward=, a function from the module and a "
            "batch to logits."
        )
    takes_index = takes_two_arguments(module.training_step)

    def run(batch: Any, index: int) -> Any:
        with trainer.precision_plugin.train_step_context():
            output = module.training_step(batch, index) if takes_index else module.training_step(batch)
        return output.get("loss") if isinstance(output, Mapping) else output

    step, notes, goes_forward = Step(prepare, run), [], options.forward is not None
    is_checkable = (given is not None or goes_forward) and plain_loader(own) is not None and not fetches_batches
    if given is not None and not goes_forward:
        theirs, ours = _first_batch(own), _first_batch(given)
        if theirs is not None and ours is not None and _form(theirs) != _form(ours):
            if _form(_with_soft_labels(ours, theirs)) == _form(theirs):
                step = Step(lambda batch: prepare(_with_soft_labels(batch, theirs)), run)
            elif goes_forward := overrides(module, "forward"):
                notes.append("These batches have another form than training's, so they went straight to `forward`.")
    if goes_forward:
        step = forward_step(module, options, prepare, trainer.precision_plugin.train_step_context)

    optimised = {part for each in trainer.optimizers for group in each.param_groups for part in group["params"]}
    will_train = 0 not in (trainer.max_epochs, trainer.max_steps, trainer.limit_train_batches)
    is_sharded = trainer.world_size > 1 and trainer._accelerator_connector.use_distributed_sampler
    return Job(
        module,
        options,
        ranks,
        loader,
        step,
        trainable={each for each in module.parameters() if each.requires_grad and (each in optimised or not optimised)},
        run=_run_length(trainer, loader) if will_train else RunLength(),
        will_train=will_train,
        same_on_all_ranks=is_sharded and given is None,
        own=(own, Step(prepare, run)) if is_checkable else None,
        holders=trainer.callbacks,  # type: ignore[attr-defined]
        has_loss=not goes_forward,
        progress=trainer.progress_bar_callback is not None,
        notes=tuple(notes),
    )


def _run_length(trainer: Trainer, loader: Any) -> RunLength:
    plain = plain_loader(loader)
    batch_size = None if plain is None else plain.batch_size or getattr(plain.batch_sampler, "batch_size", None)
    if plain is None or not batch_size:
        return RunLength()
    in_step = batch_size * trainer.world_size
    in_epoch = (length_of(plain) or math.inf) * (in_step if hasattr(plain.sampler, "num_replicas") else batch_size)

    limit = trainer.limit_train_batches
    limited = limit * in_step if isinstance(limit, int) else max(in_step, limit * in_epoch)
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
    samples = min((epochs or 0) * min(in_epoch, limited), steps * trainer.accumulate_grad_batches * in_step)
    return RunLength(samples, limited if limited < in_epoch else math.inf)


def _first_batch(loader: Any) -> Any:
    """Return the first batch of a plain loader, of several, or of a list; None if reading could disturb it."""
    loader = getattr(loader, "iterables", loader)  # of a CombinedLoader
    parts = list(loader.values()) if isinstance(loader, dict) else loader if isinstance(loader, list | tuple) else []
    if parts and all(map(plain_loader, parts)):
        batches = list(map(_first_batch, parts))
        return dict(zip(loader, batches, strict=True)) if isinstance(loader, dict) else batches
    if plain_loader(loader) is None:
        return next(iter(parts), None)
    with isolated_randomness(torch.device("cpu"), loader):
        return next(iter(private_batches(loader, None, False, Ranks(False), False)), (None,))[0]


def _form(batch: Any) -> Any:
    """Return how a batch is nested, with the number of axes in place of each tensor."""
    if isinstance(batch, Mapping):
        return {key: _form(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple) and len(batch) and isinstance(batch[0], Tensor | list | tuple):
        forms = list(map(_form, batch))
        return 3 if forms[0] == forms[-1] == 3 else forms  # a detector's list of images may have any length
    return getattr(batch, "ndim", None)


def _with_soft_labels(batch: Any, like: Any) -> Any:
    """Give `batch` one-hot labels if it has class indices where the batch `like` has mixup's soft ones."""
    labels, soft = find_labels(batch), find_labels(like)
    if not (isinstance(labels, Tensor) and isinstance(soft, Tensor) and (labels.ndim, soft.ndim) == (1, 2)):
        return batch
    return apply_to_collection(
        batch, Tensor, lambda each: F.one_hot(each.long(), soft.shape[1]).to(soft) if each is labels else each
    )


def _stop(loss: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    """Stands in for `manual_backward`, and carries the loss out before an optimiser moves."""
    raise StopStep(loss)


def _discard(*args: Any, **kwargs: Any) -> None:
    """Stands in for `self.log`, which raises outside the training loop."""
