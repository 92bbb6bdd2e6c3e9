"""The training data of a Trainer that has not started yet."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning_utilities.core.overrides import is_overridden

from rgc_lightning.callback.internals import unopened_training_loader, uses_distributed_sampler
from rgc_lightning.heads import HeadInitError
from rgc_lightning.heads.loaders import length_of, plain_loader
from rgc_lightning.heads.sampling import UNKNOWN_RUN, RunLength


def training_loader(trainer: Trainer) -> Any:
    """Return the training loader, or raise if it cannot be read without disturbing training."""
    loader = trainer.train_dataloader
    if loader is None:
        loader = unopened_training_loader(trainer)
    if plain_loader(loader) is not None:
        return loader
    several = isinstance(loader, list | tuple | dict) or type(loader).__name__ == "CombinedLoader"
    problem = "is made of several loaders or batches" if several else "may be readable only once, or has its own state"
    raise HeadInitError(
        f"The training data ({type(loader).__name__}) {problem}, so RGCHeadInit cannot read it without disturbing "
        "training. Pass dataloader=, a separate loader over the labelled training rows."
    )


def run_length(trainer: Trainer, loader: Any) -> RunLength:
    """Return about how many rows the run will train on, and how many an epoch is limited to."""
    plain = plain_loader(loader)
    batch_size = None if plain is None else plain.batch_size or getattr(plain.batch_sampler, "batch_size", None)
    if plain is None or not batch_size or not will_train(trainer):
        return UNKNOWN_RUN
    step_rows = batch_size * trainer.world_size
    batch_rows = step_rows if hasattr(plain.sampler, "num_replicas") else batch_size
    epoch_rows = (length_of(plain) or math.inf) * batch_rows

    limit = trainer.limit_train_batches
    limited_rows = limit * step_rows if isinstance(limit, int) else max(step_rows, limit * epoch_rows)
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
    rows = min((epochs or 0) * min(epoch_rows, limited_rows), steps * trainer.accumulate_grad_batches * step_rows)
    return RunLength(rows, limited_rows if limited_rows < epoch_rows else math.inf)


def will_train(trainer: Trainer) -> bool:
    return 0 not in (trainer.max_epochs, trainer.max_steps, trainer.limit_train_batches)


def lightning_shards(trainer: Trainer) -> bool:
    """Return whether Lightning takes the loader to be the same on every rank, and gives each a share of it."""
    return trainer.world_size > 1 and uses_distributed_sampler(trainer)


def overrides(instance: Any, hook: str, base: str = LightningModule.__name__) -> bool:
    """Return whether `instance` overrides `hook`, under `lightning.pytorch` or `pytorch_lightning`."""
    parent = next((cls for cls in type(instance).__mro__ if cls.__name__ == base), None)
    return parent is not None and is_overridden(hook, instance, parent)
