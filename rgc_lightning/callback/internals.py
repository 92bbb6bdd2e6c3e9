"""The private names of Lightning's and torch's that the callback needs. Each has a test that fails if it goes."""

from typing import Any

from lightning.pytorch import Trainer

SCHEDULER_LAST_RATES = "_last_lr"  # the list behind `get_last_lr`, which timm's schedulers lack


def unopened_training_loader(trainer: Trainer) -> Any:
    """Return the training loader before the Trainer has set it up.

    Nothing public reaches `fit(model, loader)`, and `fit_loop.setup_data()` would start the real workers and draw their
    seed before the user's own `on_fit_start` has run.
    """
    return trainer.fit_loop._data_source.dataloader()


def uses_distributed_sampler(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Return the parts of a SequentialLR or ChainedScheduler; none for any other."""
    return list(getattr(scheduler, "_schedulers", []))
