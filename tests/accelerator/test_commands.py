import pytest
import torch

from rgc_lightning.finetune import ImageClassifier
from tests.photos import COLOURS, SMALL, fit, main, metrics, photos, rows, run


@pytest.fixture
def on_device(device):
    for library in ("jsonargparse", "matplotlib"):
        pytest.importorskip(library)
    return "--trainer.accelerator", device.type


@pytest.mark.parametrize("precision", ["null", "bf16-mixed", "16-mixed"])
def test_fit_test_and_predict(on_device, precision):
    flags = *on_device, "--trainer.precision", precision
    folder = fit(photos("data"), *flags, "--model.ema", 0.9)
    assert metrics(folder)["initial"]["val/acc"] == 1
    tested = metrics(run("test", "--ckpt_path", folder / "last.ckpt", *flags))
    assert tested["test/loss"] == pytest.approx(metrics(folder)["final"]["val/loss"], abs=0.02)
    main(["predict", "--ckpt_path", "best", "--data.root", "data", *(on_device if precision == "null" else flags)])
    assert [row["label"] for row in rows("predictions.csv")] == [name for name in sorted(COLOURS) for _ in range(10)]


def test_a_checkpoint_starts_as_the_cpus_and_opens_on_the_cpu(on_device):
    on_cpu, folder = fit(photos("data")), fit("data", *on_device)
    assert metrics(folder)["initial"]["val/loss"] == pytest.approx(metrics(on_cpu)["initial"]["val/loss"], abs=0.02)
    scored = metrics(run("validate", "--ckpt_path", folder / "last.ckpt", "--trainer.accelerator", "cpu"))
    assert scored["val/loss"] == pytest.approx(metrics(folder)["final"]["val/loss"], abs=0.01)


def test_a_resume_goes_on_with_the_devices_random_numbers(on_device, device, monkeypatch):
    drawn = []
    monkeypatch.setattr(ImageClassifier, "on_train_epoch_start", lambda _: drawn.append(torch.rand(1, device=device)))
    fit(photos("data"), *on_device, epochs=2)
    fit("data", *on_device, epochs=1)
    fit("data", *on_device, "--ckpt_path", "last", epochs=2)
    assert drawn[0] == drawn[2] != drawn[1] == drawn[3]
    run("fit", "--ckpt_path", "last", "--trainer.accelerator", "cpu", "--trainer.max_epochs", 3)


def test_predict_runs_on_the_device_that_is_named(on_device, device, monkeypatch):
    fit(photos("data"), epochs=0)
    used, forward = set(), ImageClassifier.forward
    monkeypatch.setattr(ImageClassifier, "forward", lambda self, x: used.add(x.device.type) or forward(self, x))
    main(["predict", "--ckpt_path", "best", "--data.root", "data", *on_device, "--trainer.devices", "1"])
    assert used == {device.type}


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_solve_ranks_backbones_and_finds_a_wrong_label(on_device, precision):
    (photos("data") / "red/red0.png").rename("data/blue/red0.png")
    flags = *SMALL, *on_device, "--trainer.precision", precision, "--backbones", "test_resnet", "test_convnext"
    folder = run("solve", "--data.root", "data", *flags)
    assert all(float(row["accuracy"]) > 0.8 for row in rows(folder / "ranking.csv"))
    assert rows(folder / "suspects.csv")[0]["path"] == "blue/red0.png"
