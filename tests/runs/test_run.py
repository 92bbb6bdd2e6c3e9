import io
import sys
from pathlib import Path

import pytest
import torch
import yaml

from rgc_lightning.cli import main
from rgc_lightning.console import say
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.runs.run import Run
from tests.photos import COLOURS, SMALL, error_of, fit, metrics, photos, rows, run
from tests.scenes import coco_folder


def test_a_run_built_from_a_config_equals_the_command():
    folder = fit(photos("data"))
    built = Run(yaml.safe_load((folder / "config.yaml").read_text()))
    assert built.execute()["final"]["val/loss"] == metrics(folder)["final"]["val/loss"]
    assert (built.folder / "config.yaml").read_text() == (folder / "config.yaml").read_text()
    scored = Run({"ckpt_path": str(folder / "last.ckpt"), "data.batch_size": 2}, "validate").execute()
    assert scored["val/loss"] == pytest.approx(metrics(folder)["final"]["val/loss"])


def test_a_preset_lies_under_the_other_settings():
    settings = Run({"preset": "paper", "data.root": photos("data", each=2), "rgc.ridge": 3.0}).settings
    assert (settings["rgc.priors"], settings["rgc.ridge"]) == ("uniform", 3)
    assert not Path("runs").exists()


@pytest.mark.parametrize("flags", [[], ["--model.ema", "0.9"]])
def test_a_random_head_has_the_scale_of_nn_linear(flags):
    def start(init):
        folder = fit(photos("data"), "--model.backbone", "test_efficientnet", "--init", init, *flags, epochs=0)
        return torch.load(folder / "last.ckpt", weights_only=True)["state_dict"]

    ours, timms, head = start("rand"), start("model"), "network.classifier.weight"
    bound = ours[head].shape[1] ** -0.5
    assert 0.9 * bound < ours[head].abs().max() <= bound < timms[head].abs().max() / 5
    assert all(torch.equal(ours[name], timms[name]) for name in ours if "classifier" not in name)


def test_predict_and_export_read_the_checkpoint_once(monkeypatch):
    folder, read, load = fit(photos("data"), epochs=0), [], torch.load
    monkeypatch.setattr(torch, "load", lambda path, **options: read.append(path) or load(path, **options))
    main(["predict", "--ckpt_path", "best", "--data.root", "data"])
    main(["export", "--ckpt_path", "best", "--output", "model"])
    assert read == [folder / "best.ckpt"] * 2


def test_predict_takes_the_trainers_names_for_devices(capsys):
    fit(photos("data"), epochs=0)
    predict = ["predict", "--ckpt_path", "best", "--data.root", "data", "--trainer.accelerator"]
    main([*predict, "cpu", "--trainer.devices", "1"])
    assert len(rows("predictions.csv")) == 30
    assert "runs on one device" in error_of(capsys, *predict, "cpu", "--trainer.devices", 2)
    assert "accelerator='abacus'" in error_of(capsys, *predict, "abacus")


@pytest.fixture
def two_gpus(monkeypatch):
    """Let Lightning count two GPUs. Nothing may touch them."""
    monkeypatch.setattr("lightning.pytorch.accelerators.cuda.num_cuda_devices", lambda: 2)
    monkeypatch.setattr("lightning.fabric.accelerators.cuda.num_cuda_devices", lambda: 2)


def test_predict_moves_the_model_to_the_gpu_that_is_named(two_gpus, monkeypatch):
    fit(photos("data"), epochs=0)
    asked = []
    monkeypatch.setattr(ImageClassifier, "to", lambda self, device: asked.append(device) or self)
    main(
        [
            "predict",
            "--ckpt_path",
            "best",
            "--data.root",
            "data",
            "--trainer.accelerator",
            "gpu",
            "--trainer.devices",
            "[1]",
        ]
    )
    assert asked == [torch.device("cuda", 1)]


def test_precision_is_chosen_for_the_gpu_that_the_trainer_will_use(two_gpus, monkeypatch):
    monkeypatch.setattr(ImageClassifier, "best_precision", lambda self, device: ["32-true", "64-true"][device.index])
    settings = {"data.root": photos("data", each=2), "trainer.accelerator": "gpu", "trainer.devices": [1]}
    trainer = Run(settings).trainer
    assert (trainer.strategy.root_device, trainer.precision) == (torch.device("cuda", 1), "64-true")
    assert not torch.cuda.is_initialized()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"trainer.benchmark": False}, False),
        ({"trainer.deterministic": True}, False),
        ({"model.class_path": "ObjectDetector", "data.root": "scenes"}, False),
    ],
)
def test_cudnn_searches_for_kernels_where_shapes_are_fixed_and_the_user_has_not_chosen(settings, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda mode: None)  # it would outlast the test
    coco_folder("scenes", count=2)
    assert Run({"data.root": photos("data", each=2)} | settings).trainer
    assert torch.backends.cudnn.benchmark is expected


def test_a_cp1252_console_ends_no_run(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    say("猫 é")  # as the callback does in a user's own script
    root = photos("写真", colours={"猫": COLOURS["red"], "犬": COLOURS["blue"]})
    folder = run("fit", "--data.root", root, *SMALL, "--trainer.max_epochs", 0)
    main(["export", "--ckpt_path", "best", "--output", "模型"])
    console.flush()
    assert console.buffer.getvalue().startswith(b"\\u732b \xe9")
    assert rb"local-dir:\u6a21\u578b" in console.buffer.getvalue()
    assert (folder / "config.yaml").read_bytes().isascii()  # it is read back in the system's encoding
    assert metrics(run("fit", "--config", folder / "config.yaml"))["final"]["val/acc"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's memory maps.")
def test_a_resume_replaces_no_file_that_is_still_mapped(monkeypatch):
    folder, replaced, replace = fit(photos("data")), [], Path.replace

    def replace_like_windows(source, target):
        assert str(Path(target).resolve()) not in Path("/proc/self/maps").read_text()
        replaced.append(target)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_like_windows)
    run("fit", "--ckpt_path", "last", "--trainer.max_epochs", 2)
    assert folder / "last.ckpt" in replaced
