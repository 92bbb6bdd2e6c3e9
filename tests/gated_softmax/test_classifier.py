from unittest import mock

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close

from rgc_lightning import RGCHeadInit
from rgc_lightning.gated_softmax import classifier
from rgc_lightning.gated_softmax.classifier import GatedSoftmaxClassifier
from rgc_lightning.gated_softmax.data import PixelDataModule, row_loader
from tests.toys import blobs


def make_trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(accelerator="cpu", **quiet | {"max_epochs": 1} | options)


def make_model(**options):
    return GatedSoftmaxClassifier(**{"in_features": 36, "num_classes": 2, "hidden": 12} | options)


@pytest.mark.parametrize(
    ("options", "batch_size", "trainer_options"),
    [
        ({"lr": 0.2, "dropout": 0.1}, 8, {}),
        ({"lr": 0.1, "factors": 24}, 8, {"precision": "bf16-mixed", "gradient_clip_val": 1.0}),
        ({"optimizer": "sgd", "pretrain_steps": 200, "pretrain_lr": 0.05, "pretrain_weight_decay": 0.1}, 40, {}),
        ({"optimizer": "lbfgs", "weight_decay": 1e-4, "center": False}, None, {}),
    ],
)
def test_fit_separates_the_bars(bars, bars_root, options, batch_size, trainer_options):
    model, data = make_model(**options), PixelDataModule(bars_root, "bars", batch_size=batch_size)
    trainer = make_trainer(max_epochs=6, **trainer_options)
    [initial] = trainer.validate(model, data, verbose=False)
    trainer.fit(model, data)
    assert trainer.callback_metrics["val/loss"] < initial["val/loss"] / 2
    assert trainer.callback_metrics["val/acc"] == 1
    assert trainer.test(model, data, verbose=False)[0]["test/acc"] == 1
    probabilities = torch.cat(trainer.predict(model, data.test_dataloader()))
    assert torch.equal(probabilities.argmax(dim=1), bars[1][96:])


def test_lbfgs_reaches_the_minimum_of_the_penalised_loss(bars):
    model = make_model(optimizer="lbfgs", weight_decay=0.01)
    make_trainer(max_epochs=3).fit(model, row_loader(bars, None))
    [gradient] = torch.autograd.grad(torch.nn.functional.cross_entropy(model(bars[0]), bars[1]), model.layer.weight)
    assert_close(gradient, -0.01 * model.layer.weight, atol=2e-4, rtol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "lbfgs"])
def test_checkpoints_load_safely_and_are_not_pretrained_again(bars, bars_root, optimizer):
    options, path = {"pretrain_steps": 2, "optimizer": optimizer}, bars_root / "last.ckpt"
    model, data, trainer = make_model(**options), PixelDataModule(bars_root, "bars", batch_size=None), make_trainer()
    with mock.patch.object(classifier, "pretrain_rbms", wraps=classifier.pretrain_rbms) as pretrain:
        trainer.fit(model, data)
        trainer.save_checkpoint(path)
        loaded = GatedSoftmaxClassifier.load_from_checkpoint(path, weights_only=True)
        assert_close(loaded(bars[0].view(-1, 1, 6, 6)), model(bars[0]))

        make_trainer().fit(loaded, data)
        resumed = make_trainer(max_epochs=2)
        resumed.fit(make_model(**options), data, ckpt_path=path, weights_only=True)
    assert resumed.global_step == 2
    assert pretrain.call_count == 1


class RanksAgree(Callback):
    def on_train_end(self, trainer, model):
        for tensor in (model.mean, *model.parameters()):
            assert_close(*model.all_gather(tensor))


def test_ranks_share_the_mean_and_the_pretrained_weights(bars):
    model = make_model(pretrain_steps=5)
    make_trainer(strategy="ddp_fork", devices=2, callbacks=RanksAgree()).fit(model, row_loader(bars, 30))
    assert_close(model.mean, bars[0].mean(dim=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, "`optimizer` to be one of"),
        ({"dropout": 1.0}, "`dropout` to be"),
        ({"optimizer": "lbfgs", "dropout": 0.1}, "without noise"),
        ({"optimizer": "lbfgs"}, "one batch"),
        ({"in_features": 784}, "36 features, but `in_features` is 784"),
        ({"center": False}, "label 2, but `num_classes` is 2"),
    ],
)
def test_mistakes_are_named(bars, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer().fit(make_model(**options), row_loader((bars[0], 2 * bars[1]), 30))


def test_centring_keeps_a_solved_head_and_the_hidden_bias():
    inputs, labels = blobs(features=36, classes=2)
    model = make_model(lr=0.0, hidden_bias=-3)
    make_trainer(callbacks=[RGCHeadInit()]).fit(model, row_loader((inputs + 20, labels), 40))
    assert model.mean.min() > 10
    assert (model(inputs + 20).argmax(1) == labels).all()
    assert (model.layer.hidden_bias == -3).all()


def test_the_learning_rate_falls_from_its_peak_along_a_cosine_and_biases_do_not_decay(bars):
    model, seen = make_model(lr=0.1, weight_decay=0.2), []
    watch = LambdaCallback(on_before_optimizer_step=lambda *args: seen.append(args[2].param_groups[0]["lr"]))
    (trainer := make_trainer(callbacks=watch)).fit(model, row_loader(bars, 30))
    assert seen == pytest.approx([0.1, 0.085355, 0.05, 0.014645], abs=1e-6)
    decays = {each: group["weight_decay"] for group in trainer.optimizers[0].param_groups for each in group["params"]}
    assert [name for name, each in model.layer.named_parameters() if decays[each]] == ["weight", "filters"]
