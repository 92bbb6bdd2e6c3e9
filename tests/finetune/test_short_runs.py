"""Rebased norms, the learning rate of a short run, and solving again after the last step."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier, ImageDataModule, solve_again
from tests.photos import picture
from tests.textures import gratings
from tests.toys import trainer


def start(*callbacks, steps=1, classes="abcd", model=None, mean=0.125, **settings):
    torch.manual_seed(0)
    if model is None:
        model = ImageClassifier("test_resnet", num_classes=4, pretrained=False, **settings)
        model.network.get_submodule("backbone.bn1" if model.hparams.multi_depth else "bn1").running_mean.fill_(mean)
    data = ImageDataModule(gratings(classes, classes, each=20), image_size=32, batch_size=64, augment=False)
    trainer(*callbacks, max_epochs=None, max_steps=steps).fit(model, datamodule=data)
    return model, data


class AtStart(Callback):
    def on_train_start(self, trainer, pl_module):
        self.network = copy.deepcopy(pl_module.network)


def test_rebasing_keeps_the_function_and_makes_batch_statistics_agree_with_it():
    def logits(rebase):
        _, data = start(seen := AtStart(), rebase_bn=rebase)
        images, _ = data.dataset("train").__getitems__(list(range(len(data.dataset("train")))))
        return seen.network.eval()(images), seen.network.train()(images)

    (pretrained, shifted), (evaluated, trained) = logits(False), logits(True)
    assert not torch.allclose(shifted, pretrained, atol=0.05)
    torch.testing.assert_close(evaluated, pretrained, atol=1e-4, rtol=0)
    torch.testing.assert_close(trained, pretrained, atol=1e-3, rtol=0)


@pytest.mark.parametrize("settings", [{"freeze_bn": True}, {"freeze_backbone": True}, {"mean": 0}])
def test_frozen_and_untrained_norms_are_not_rebased(settings):
    start(seen := AtStart(), **settings)
    assert (seen.network.bn1.running_var == 1).all()


def test_an_average_is_rebased_too():
    plain, averaged = (start(RGCHeadInit(), ema=ema)[0].trainer.callbacks for ema in (None, 0.9))
    losses = [next(c for c in each if hasattr(c, "points")).points[0]["val/loss"] for each in (plain, averaged)]
    assert losses[0] == pytest.approx(losses[1])


def test_a_short_run_lowers_the_backbones_learning_rate_but_not_the_heads():
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = True

    short, long, longer = (start(Stop(), steps=steps)[0].hparams for steps in (40, 160, 5000))
    assert (long.lr, long.head_lr_multiplier) == (longer.lr, 1)
    assert short.lr == pytest.approx(long.lr / 2, rel=0.35)
    assert short.head_lr_multiplier == 2


def is_closed_form(model, data):
    """Return whether the logits of `model` are a multiple of those that solving its head once more gives."""
    images, _ = data.dataset("val").__getitems__(list(range(8)))
    again = copy.deepcopy(model).eval()
    trainer(RGCHeadInit(overwrite=True)).fit(again, datamodule=data)
    logits = [each.eval()(images) for each in (model, again)]
    return bool(
        nn.functional.cosine_similarity(*((each - each.mean(1, True)).flatten() for each in logits), 0) > 0.9995
    )


@pytest.mark.parametrize("settings", [{}, {"multi_depth": True}, {"multi_depth": True, "ema": 0.9}])
def test_a_short_run_ends_with_the_closed_form_on_the_weights_that_are_kept(settings):
    assert is_closed_form(*start(RGCHeadInit(), steps=3, **settings))


def test_a_long_run_ends_with_the_mean_of_a_trained_and_a_solved_multi_depth_head(monkeypatch):
    def logits(short_run, **settings):
        monkeypatch.setattr(solve_again, "SHORT_RUN", short_run)
        model, data = start(RGCHeadInit(), steps=3, **settings)
        return model.eval()(data.dataset("val").__getitems__(list(range(8)))[0])

    trained, solved = (logits(1e9, multi_depth=True, solve_again=again) for again in (False, True))
    assert not torch.allclose(trained, solved, atol=0.1)
    torch.testing.assert_close(logits(3, multi_depth=True), (trained + solved) / 2, atol=1e-3, rtol=0)
    torch.testing.assert_close(logits(3), logits(3, solve_again=False))


def test_the_last_pass_sees_the_crops_that_solve_does():
    for index in range(8):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        picture(index, (96, 64) if index < 4 else (50, 80)).save(f"photos/{index % 2}/{index}.png")

    def last_batch(epochs):
        model, seen = ImageClassifier("test_resnet", num_classes=2, pretrained=False), []
        model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        trainer(RGCHeadInit(), max_epochs=epochs).fit(model, ImageDataModule("photos", 64, val_fraction=0))
        return seen[-1].flatten(1)

    assert torch.cdist(last_batch(1), last_batch(0), p=1).amin(1).max() < 0.05 * 3 * 64 * 64


def test_a_random_head_is_never_solved():
    assert not is_closed_form(*start(steps=3, multi_depth=True))


def test_a_learned_class_that_the_data_lacks_is_not_solved_away():
    model, _ = start(RGCHeadInit(), multi_depth=True)
    model = ImageClassifier.load(model.trainer.save_checkpoint("all.ckpt") or "all.ckpt").train()
    model.provenance, row = None, model.network.head.weight[3].clone()
    start(RGCHeadInit(), classes="abc", model=model)
    assert nn.functional.cosine_similarity(model.network.head.weight[3], row, 0) > 0.9


def test_a_run_that_diverged_still_ends(capsys):
    model, _ = start(RGCHeadInit(), steps=3, lr=1e30)
    assert model.trainer.global_step == 3
    assert "solving it again failed" in capsys.readouterr().out
