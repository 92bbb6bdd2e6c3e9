"""The archives hold runs and a study that release 0.1.0 wrote. Never write them again: add one for each new format.

In the second, `expected/` holds what that release gave when it tested, predicted with and resumed each run.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from rgc_lightning.cli import main
from rgc_lightning.gated_softmax.classifier import GatedSoftmaxClassifier
from tests.photos import SMALL, metrics, rows, run
from tests.textures import gratings


@pytest.fixture
def released():
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"))
    return next(Path("runs").iterdir())


def test_a_released_run_is_scored_exported_and_continued(released):
    before, moved = metrics(released), ["--ckpt_path", released / "last.ckpt", "--data.root", "photos"]
    assert metrics(run("validate", *moved))["val/loss"] == pytest.approx(before["final"]["val/loss"], rel=1e-4)
    main(["predict", *map(str, moved)])
    assert all(row["label"] in row["path"] for row in rows("predictions.csv"))
    main(["export", "--ckpt_path", "best", "--output", "model"])
    assert Path("model/model.safetensors").exists()
    assert run("fit", *moved, "--trainer.max_epochs", 3) == released
    earlier, later = (
        [(point["step"], point["val/loss"]) for point in each["curve"]] for each in (before, metrics(released))
    )
    assert (later[:2], later[-1][0]) == (earlier[:2], 3)


def test_a_released_study_is_reported_without_training_again(released):
    summary, study = rows("study/summary.csv"), Path("study")
    finished = [metrics(folder) for folder in sorted(study.glob("runs/*"))]
    settings = ["--config", "study/runs/rgc-seed0/config.yaml", "--data.root", "photos"]
    main(["compare", *settings, "--seeds", "0", "--output", "study"])
    assert rows("study/summary.csv") == summary
    assert [metrics(folder) for folder in sorted(study.glob("runs/*"))] == finished


def test_a_released_study_goes_on_with_its_own_arms(released):
    before = metrics(Path("study/runs/rand-seed0"))["curve"]
    shutil.rmtree("study/runs/rand-seed0")
    settings = ["--config", "study/runs/rgc-seed0/config.yaml", "--data.root", "photos", "--output", "study"]
    for _ in range(2):  # the first time rewrites study.json
        main(["compare", *settings])
        names = sorted(path.name for path in Path("study/runs").iterdir())
        assert names == [f"{arm}-seed{seed}" for arm in ("rand", "rgc") for seed in range(3)]
    again = metrics(Path("study/runs/rand-seed0"))["curve"]
    assert [point["val/loss"] for point in again] == pytest.approx([point["val/loss"] for point in before], abs=1e-4)
    assert yaml.safe_load(Path("study/runs/rand-seed2/config.yaml").read_text())["model"]["head_lr_multiplier"] == 10
    assert float(rows("study/verdict.csv")[0]["lead_high"]) > 0


def test_a_released_study_of_a_detector_goes_on_without_solving_its_boxes(capsys):
    shutil.unpack_archive(Path(__file__).with_name("format_1_detector_study.zip"))
    before = metrics(Path("study/runs/rgc-seed0"))["curve"]
    shutil.move("study/runs/rgc-seed0", "removed")
    main(["compare", "--config", "removed/config.yaml", "--data.root", "cells", "--seeds", "0", "--output", "study"])
    again = metrics(Path("study/runs/rgc-seed0"))["curve"]
    assert [point["val/map_50"] for point in again] == pytest.approx([each["val/map_50"] for each in before], abs=0.1)
    assert "cls_logits` for detection" in capsys.readouterr().out


def unpack(name):
    """Return the folder of a released run, and that of what it is expected to give."""
    shutil.unpack_archive(Path(__file__).with_name("format_1_detectors_and_gated.zip"))
    return next(Path(name).iterdir()), Path("expected", name)


def check_test_and_resume(folder, expected, data, tolerance):
    moved = ["--ckpt_path", folder / "last.ckpt", "--data.root", data]
    scores = json.loads((expected / "test.json").read_text())
    assert all(scores.values())
    assert metrics(run("test", *moved)) == pytest.approx(scores, abs=tolerance)
    main(["fit", *map(str, moved), "--trainer.max_epochs", "44"])
    before, after = (
        [{key: value for key, value in point.items() if key != "time/seconds"} for point in each["curve"]]
        for each in (json.loads((expected / "resumed.json").read_text()), metrics(folder))
    )
    assert after == [pytest.approx(point, abs=tolerance) for point in before]


def check_detections(folder, expected):
    options = ["--data.root", "scenes/images/1.png", "--threshold", "0", "--trainer.precision", "32-true"]
    main(["predict", "--ckpt_path", str(folder / "last.ckpt"), *options])
    for found, before in zip(rows("predictions.csv"), rows(expected), strict=True):
        assert found["label"] == before["label"]
        assert float(found["probability"]) == pytest.approx(float(before["probability"]), abs=1e-3)
        for corner in ("xmin", "ymin", "xmax", "ymax"):
            assert float(found[corner]) == pytest.approx(float(before[corner]), abs=0.3)


@pytest.mark.parametrize("name", ["fcos", "detr"])
def test_a_released_detector_predicts_tests_and_resumes_as_it_did(name):
    folder, expected = unpack(name)
    check_detections(folder, expected / "predictions.csv")
    check_test_and_resume(folder, expected, "scenes", tolerance=0.02)  # that release rounded mAP's thresholds
    check_detections(folder, expected / "resumed.csv")


def test_a_released_gated_softmax_predicts_tests_and_resumes_as_it_did():
    folder, expected = unpack("gated")
    model = GatedSoftmaxClassifier.load_from_checkpoint(folder / "last.ckpt", weights_only=True).eval()
    before = torch.tensor(json.loads((expected / "predictions.json").read_text()))
    torch.testing.assert_close(model.predict_step(torch.eye(16)[:4]), before)
    check_test_and_resume(folder, expected, "bars", tolerance=1e-3)


def test_no_image_of_a_released_run_is_validated_on_after_a_run_on_others(released):
    trained = {row["path"] for row in rows(released / "split.csv") if row["split"] == "train"}
    flags = *SMALL[-6:], "--trainer.max_steps", 1, "--model.weights"
    between = run("fit", "--data.root", gratings("other"), *flags, released / "last.ckpt")
    back = run("fit", "--data.root", "photos", "--data.split_seed", 7, *flags, between / "last.ckpt")
    validated = {row["path"] for row in rows(back / "split.csv") if row["split"] == "val"}
    assert validated
    assert validated.isdisjoint(trained)
