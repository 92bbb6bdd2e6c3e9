"""If one of these fails, Lightning or torch has changed a private name that callback/internals.py relies on."""

import lightning as L
import pytest
import torch
from torch.optim import lr_scheduler

from rgc_lightning.callback import internals
from tests.toys import Toy, loader, trainer


def test_the_training_loader_is_reachable_before_the_trainer_opens_it():
    batches, seen = loader(), []

    def look(run, module):
        seen.extend([run.train_dataloader, internals.unopened_training_loader(run)])

    trainer(L.pytorch.callbacks.LambdaCallback(on_fit_start=look)).fit(Toy(), batches)
    assert seen == [None, batches]


@pytest.mark.parametrize("setting", [True, False])
def test_use_distributed_sampler_can_be_read_back(setting):
    assert internals.uses_distributed_sampler(trainer(use_distributed_sampler=setting)) is setting


@pytest.mark.parametrize(
    "combine", [lr_scheduler.ChainedScheduler, lambda parts: lr_scheduler.SequentialLR(parts[0].optimizer, parts, [1])]
)
def test_a_combined_scheduler_shows_its_parts_and_its_last_rates(combine):
    optimizer = torch.optim.SGD(Toy().parameters(), lr=0.1)
    parts = [lr_scheduler.StepLR(optimizer, 2), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    combined = combine(parts)
    assert internals.inner_schedulers(combined) == parts
    assert internals.inner_schedulers(parts[0]) == []
    getattr(combined, internals.SCHEDULER_LAST_RATES)[0] = 7.0
    assert combined.get_last_lr() == [7.0]
