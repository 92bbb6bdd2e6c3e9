import gc

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.training.curve import ValidationCurve
from tests import toys
from tests.accelerator.steps import PRECISIONS, WaitsInSteps
from tests.photos import photos
from tests.tables import measured, tagged


def classifier(backbone="test_resnet", **options):
    torch.manual_seed(0)
    return ImageClassifier(backbone, pretrained=False, image_size=32, **options)


def data(each=10, batch_size=4):
    return ImageDataModule(photos("data", each), batch_size=batch_size)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "ema": 0.9, "class_weights": "balanced"},
        {"backbone": "test_vit", "mixup": 0.2, "cutmix": 1},
    ],
    ids=["resnet", "vit"],
)
def test_a_classifier_starts_solved_and_trains(trainer, precision, options):
    model, curve = classifier(**options), ValidationCurve()
    trainer(curve, RGCHeadInit(), precision=precision, max_epochs=1).fit(model, data(batch_size=12))
    first, last = (point["val/loss"] for point in curve.points)
    assert curve.points[0]["val/acc"] == 1
    assert first != last < 2


@pytest.mark.on("cuda", "sim-cuda")
@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("32-true", {}),
        ("bf16-mixed", {"ema": 0.9, "mixup": 0.2, "cutmix": 1.0}),
        ("16-mixed", {"ema": 0.9, "optimizer": "sgd"}),
        ("16-mixed", {"backbone": "test_vit", "gated_hidden": 4}),
    ],
)
def test_a_training_step_never_waits(trainer, recorded_waits, precision, options):
    watch = WaitsInSteps(recorded_waits)
    trainer(watch, precision=precision, max_epochs=1, limit_val_batches=0).fit(classifier(**options), data())
    assert watch.waits == []


def test_a_seed_gives_the_cpus_random_weights(trainer):
    trainer().fit(on_device := classifier(), data())
    toys.trainer().fit(on_cpu := classifier(), data())
    torch.testing.assert_close(on_device.state_dict(), on_cpu.state_dict(), rtol=0, atol=0)


def test_another_backbones_weights_are_refused(trainer):
    torch.save(classifier(num_classes=3).network.state_dict(), "resnet.pth")
    with pytest.raises(ValueError, match="does not hold test_vit's weights"):
        trainer().fit(classifier("test_vit", weights="resnet.pth"), data())


def test_a_rank_that_did_not_prepare_the_data_trains(trainer, monkeypatch):
    monkeypatch.setattr(ImageDataModule, "prepare_data", lambda _: None)
    (run := trainer(max_epochs=1, max_steps=1)).fit(classifier(class_weights="balanced"), data())
    assert run.callback_metrics["train/loss"].isfinite()


@pytest.mark.on("cuda", "sim-cuda")
@pytest.mark.parametrize("write", [tagged, measured])
def test_labels_and_numbers_start_solved_and_never_wait_in_a_step(trainer, recorded_waits, write):
    model, curve, watch = classifier(ema=0.9), ValidationCurve(), WaitsInSteps(recorded_waits)
    run = trainer(curve, RGCHeadInit(), watch, precision="16-mixed", max_epochs=1)
    run.fit(model, ImageDataModule(write(count=40), batch_size=4))
    assert curve.points[0][model.score] > {"val/map": 0.8, "val/r2": 0.2}[model.score]
    assert watch.waits == []


@pytest.mark.on("cuda", "sim-cuda")
def test_class_weights_cost_one_wait_a_step_inside_torchs_loss(trainer, recorded_waits):
    watch = WaitsInSteps(recorded_waits, first=1, last=2)
    trainer(watch, max_epochs=1, limit_val_batches=0).fit(classifier(class_weights="balanced"), data())
    assert len(watch.waits) <= 1


@pytest.mark.on("cuda", "sim-cuda")
def test_fp16_skips_none_of_the_first_steps(trainer):
    model = classifier("test_vit", num_classes=3)
    torch.nn.init.normal_(model.network.head.weight)  # as large as timm starts MobileNetV3's
    (run := trainer(precision="16-mixed", max_epochs=1, limit_val_batches=0)).fit(model, data())
    assert {int(state["step"]) for state in run.optimizers[0].state.values()} == {6}


@pytest.mark.on("cuda", "sim-cuda")
def test_images_reach_the_device_after_two_steps_and_leave_after_fit(trainer, device):
    def used():
        return torch.cuda.memory_allocated() if device.type == "cuda" else simulated_memory().used

    gc.collect()
    images, seen = data(each=100), []
    watch = LambdaCallback(**dict.fromkeys(("on_train_batch_start", "on_fit_end"), lambda *_: seen.append(used())))
    trainer(watch, max_epochs=1, max_steps=3, limit_val_batches=0).fit(classifier(), images)
    cached = sum(3 * len(each) * each.decoder.side**2 for each in map(images.dataset, ("train", "val")))
    assert seen[2] - seen[1] > 0.9 * cached
    assert seen[3] - used() > 0.9 * cached


def simulated_memory():
    from tests.accelerator.simulator import memory

    return memory


@pytest.mark.on("sim-cuda")
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward"])
def test_training_goes_on_from_the_memory_map_when_memory_runs_out(trainer, monkeypatch, capsys, hook):
    def fill_memory(run, *_):
        if run.global_step == 3 and memory.capacity == 2**40:
            monkeypatch.setattr(memory, "capacity", memory.used)

    memory, images, models = simulated_memory(), data(each=400), [classifier("test_vit", num_classes=3) for _ in "ab"]
    for model, callbacks in zip(models, ([], [LambdaCallback(**{hook: fill_memory})]), strict=True):
        torch.manual_seed(0)
        gc.collect()
        trainer(*callbacks, max_epochs=1, max_steps=5, limit_val_batches=0).fit(model, images)
    assert capsys.readouterr().out.count("now read from the disk cache") == 1
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.on("sim-cuda")
def test_running_out_of_memory_with_nothing_to_free_is_raised(trainer, monkeypatch):
    memory = simulated_memory()
    fill = LambdaCallback(on_before_backward=lambda *_: monkeypatch.setattr(memory, "capacity", 0))
    with pytest.raises(torch.OutOfMemoryError):
        trainer(fill, max_epochs=1).fit(classifier(), data())
