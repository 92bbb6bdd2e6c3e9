"""format_1.zip holds a run and a study that release 0.1.0 wrote. Never write it again: add one for each new format."""

import shutil
from pathlib import Path

import pytest

from rgc_lightning.cli import main
from tests.photos import metrics, rows, run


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
