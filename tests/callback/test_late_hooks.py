"""A hook that runs after the solve may change the model. The first step still gets a head that fits it."""

import pickle

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rgc_lightning import RGCHeadInit
from tests.toys import EXACT, Stepping, Toy, accuracy, assert_exact_head, blobs, loader, snapshot, start, trainer

X, Y = blobs(400)
HOOKS = ["on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start"]
OWN_GENERATOR = torch.Generator().manual_seed(0)


def with_hook(hook, action, step, outputs=4):
    module = type("Module", (Stepping,), {hook: lambda self, *_: action(self)})(step, fc=nn.Linear(8, outputs))
    module.register_buffer("mean", torch.zeros(()))
    return module


def centred(module, inputs, labels):
    return F.cross_entropy(module.fc(inputs - module.mean), labels)


def set_mean(module):
    module.mean.fill_(3)


@pytest.mark.parametrize("hook", HOOKS)
def test_input_statistics_that_a_hook_sets(hook):
    start(module := with_hook(hook, set_mean, centred), X + 3, Y, **EXACT)
    assert_exact_head(nn.Identity(), module.fc, X, Y)


def test_input_statistics_that_a_hook_sets_in_a_run_of_no_steps():
    start(module := with_hook("on_fit_start", set_mean, centred), X + 3, Y, settings={"max_epochs": 0}, **EXACT)
    assert_exact_head(nn.Identity(), module.fc, X, Y)


def test_input_statistics_that_another_callback_sets():
    class Statistics(L.Callback):
        def on_train_start(self, trainer, pl_module):
            set_mean(pl_module)

    module = with_hook("unused", None, centred)
    trainer(RGCHeadInit(**EXACT), Statistics(), max_epochs=1).fit(module, loader(X + 3, Y))
    assert_exact_head(nn.Identity(), module.fc, X, Y)


def test_target_statistics_that_a_hook_sets():
    def step(module, inputs, targets):
        return F.mse_loss(module.fc(inputs)[:, 0], targets - module.mean)

    start(module := with_hook("on_train_start", set_mean, step, outputs=1), X, X[:, 0] + 3)
    assert F.mse_loss(module.fc(X)[:, 0], X[:, 0]) < 1e-3


def test_a_hook_that_switches_to_training_mode():
    module = with_hook("on_train_start", nn.Module.train, lambda m, x, y: centred(m, x - 3 * m.training, y))
    start(module.eval(), X + 3, Y, **EXACT)
    assert_exact_head(nn.Identity(), module.fc, X, Y)


def test_dropout_that_a_hook_switches_on_is_checked_against():
    module = with_hook("on_train_start", nn.Module.train, lambda m, x, y: centred(m, F.dropout(x, 0.5, m.training), y))
    start(module.eval(), X + 20, Y)
    assert module.step(module, X + 20, Y) < 1.5


def test_a_head_that_a_hook_freezes_is_kept():
    module = with_hook("on_fit_start", lambda module: module.fc.requires_grad_(False), centred)
    before = snapshot(module)[0]
    assert "frozen" in str(start(module, X, Y))
    assert snapshot(module)[0] == before


def test_a_harmless_hook_costs_no_second_pass_and_no_random_number_under_dropout_and_mixup(capsys):
    def step(module, inputs, labels):
        module.log("rows", len(labels))
        module.steps += 1
        share = float(torch.rand(()))
        return centred(module, F.dropout(share * inputs + (1 - share) * inputs.flip(0), 0.3), labels)

    draws = []
    for callbacks in ([], [RGCHeadInit()]):
        torch.manual_seed(0)
        module = with_hook("on_train_start", lambda module: setattr(module, "best", 0), step)
        module.steps = 0
        trainer(*callbacks, max_epochs=1).fit(module, loader(X, Y, batch_size=100))
        draws.append((module.steps, float(torch.rand(()))))
    assert draws[0] == draws[1]
    assert capsys.readouterr().out.count("RGC solved") == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: (m.mean == 0) * centred(m, x + m.mean, y),
        lambda m, x, y: x.square().mean() if m.mean else centred(m, x, y),
        lambda m, x, y: centred(m, x + m.mean, y) + (0.01 * m.fc(-x).square().mean() if m.mean else 0),
        lambda m, x, y: centred(m, x + m.mean + 0.3 * torch.randn(x.shape, generator=OWN_GENERATOR), y),
    ],
    ids=["a weight of zero", "a warm-up without the head", "a second forward pass", "a generator of its own"],
)
def test_a_hook_that_only_schedules_the_loss_leaves_the_head_solved(step, capsys):
    start(module := with_hook("on_train_epoch_start", set_mean, step), X, Y)
    assert accuracy(module.fc, X, Y) > 0.95
    assert capsys.readouterr().out.count("RGC solved") == 1


def test_a_hook_may_wrap_the_head():
    module = with_hook("on_fit_start", lambda module: setattr(module, "fc", nn.Sequential(module.fc)), centred)
    start(module, X, Y, **EXACT)
    assert_exact_head(nn.Identity(), module.fc[0], X, Y)


class Pickling(Toy):
    def on_train_start(self):
        self.sent = pickle.loads(pickle.dumps(self.trainer.callbacks[0]))


def test_the_callback_can_be_sent_to_a_spawned_loader_worker():
    trainer(callback := RGCHeadInit(), max_epochs=1).fit(module := Pickling(), loader())
    assert module.sent.report == callback.report
