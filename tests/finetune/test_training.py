"""The effect of each of the classifier's training options."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.testing import assert_close

from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from tests.photos import COLOURS, photos
from tests.toys import loader, trainer

LABELS = torch.tensor([0, 1, 2, 0])
FLAT = LABELS.float().view(4, 1, 1, 1).expand(4, 3, 16, 16)  # every pixel holds its image's label
NOISE = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def classifier(backbone="test_vit", **options):
    return ImageClassifier(backbone, 3, image_size=16, pretrained=False, **{"label_smoothing": 0, **options})


def first_step(model, *data):
    """Return the images that the network saw in one step, its logits, and the logged loss."""
    seen = []
    model.network.register_forward_hook(lambda _, inputs, logits: seen.append((inputs[0], logits.detach())))
    (run := trainer(max_epochs=1, max_steps=1, limit_val_batches=0)).fit(model, *data)
    return *seen[0], run.callback_metrics["train/loss"]


@pytest.mark.parametrize("method", ["mixup", "cutmix"])
def test_mixing_blends_the_images_and_their_labels_in_the_same_proportion(method):
    images, logits, loss = first_step(classifier(**{method: 20}), loader(FLAT, LABELS))
    share = images[1].mean()  # of image 1, which is mixed with image 0
    assert 0.1 < share < 0.9
    assert images[1].unique().tolist() == ([0, 1] if method == "cutmix" else [pytest.approx(share)])
    targets = share * F.one_hot(LABELS) + (1 - share) * F.one_hot(LABELS.roll(1))
    assert_close(loss, F.cross_entropy(logits, targets))


def test_mixing_follows_its_own_mode_and_has_no_state():
    model = classifier(mixup=20.0, cutmix=20.0)
    model.mixing.eval()
    assert torch.equal(first_step(model, loader(FLAT, LABELS))[0], FLAT)
    assert model.state_dict().keys() == classifier().state_dict().keys()


def test_class_weights_weigh_the_loss():
    _, logits, loss = first_step(classifier(class_weights=[1, 0, 0]), loader(NOISE, LABELS))
    assert_close(loss, F.cross_entropy(logits[LABELS == 0], LABELS[LABELS == 0]))


def test_balanced_class_weights_give_each_class_an_equal_share_of_the_loss():
    for count, (name, colour) in zip((1, 2, 9), COLOURS.items(), strict=True):
        photos("data", count, {name: colour})
    model, batches = classifier(class_weights="balanced"), []
    model.on_train_batch_start = lambda batch, _: batches.append(batch)
    _, logits, loss = first_step(model, ImageDataModule("data", val_fraction=0))
    labels = batches[0][1]
    losses = F.cross_entropy(logits, labels, reduction="none")
    assert_close(loss, sum(losses[labels == label].mean() for label in range(3)) / 3)


def test_the_ema_is_validated_and_kept():
    model, steps = classifier("test_resnet", ema=0.25, lr=0.01, class_weights=[1, 2, 3]), []
    record = LambdaCallback(on_train_batch_end=lambda *_: steps.append(copy.deepcopy(model.state_dict())))
    run = trainer(record, max_epochs=1)
    run.fit(model, loader(NOISE.repeat(4, 1, 1, 1), LABELS.repeat(4), batch_size=4), loader(NOISE, LABELS))
    average = steps[0]
    for decay, step in zip((2 / 11, 3 / 12, 0.25), steps[1:], strict=True):
        average = {
            name: decay * average[name] + (1 - decay) * value if value.is_floating_point() else value
            for name, value in step.items()
        }
    assert_close(dict(model.state_dict()), average)
    assert_close(run.callback_metrics["val/loss"], F.cross_entropy(model.eval()(NOISE), LABELS))


def test_sgd_takes_torchs_steps_with_momentum():
    model = classifier(optimizer="sgd", lr=0.1, weight_decay=0, warmup=1.0)
    expected = copy.deepcopy(model.network)
    trainer(max_epochs=2).fit(model, loader(NOISE, LABELS))
    optimizer = torch.optim.SGD(expected.parameters(), momentum=0.9)
    for optimizer.param_groups[0]["lr"] in (0.05, 0.1):
        optimizer.zero_grad()
        F.cross_entropy(expected(NOISE), LABELS).backward()
        optimizer.step()
    assert_close(model.network.state_dict(), expected.state_dict())


def fp16(**scaler):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **scaler))


def test_sgd_survives_a_first_step_that_fp16_skips(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    model = classifier(optimizer="sgd", lr=0.1)
    before, plugin = model.network.head.weight.clone(), fp16(init_scale=2.0**40, backoff_factor=2.0**-36)
    trainer(max_epochs=3, plugins=plugin).fit(model, loader(NOISE, LABELS))
    assert plugin.scaler.get_scale() == 16
    assert all(each.isfinite().all() for each in model.parameters())
    assert not torch.equal(model.network.head.weight, before)


def test_fp16_skips_none_of_the_first_steps():
    model = classifier()
    nn.init.normal_(model.network.head.weight)  # as large as timm starts MobileNetV3's
    (run := trainer(max_epochs=4, plugins=fp16())).fit(model, loader(NOISE, LABELS))
    assert {int(state["step"]) for state in run.optimizers[0].state.values()} == {4}


class Alone(DDPStrategy):
    """DDP's set-up and teardown without a process group, in which SyncBatchNorm would refuse a CPU."""

    def setup_distributed(self):
        pass

    def configure_ddp(self):
        pass


def test_sync_batchnorm_keeps_timms_activations_during_and_after_fit():
    models, during = [], []
    for sync in (False, True):
        torch.manual_seed(0)
        models.append(model := classifier("test_efficientnet", ema=0.5))
        watch = LambdaCallback(on_train_start=lambda _, model: during.append(type(model.network.bn1).__name__))
        run = trainer(RGCHeadInit(), watch, max_epochs=2, strategy=Alone(), devices=1, sync_batchnorm=sync)
        run.fit(model, loader(NOISE, LABELS))
    assert during == ["BatchNormAct2d", "SyncBatchNormAct"]
    assert repr(models[0]) == repr(models[1])
    assert_close(*(model.eval()(NOISE) for model in models))
