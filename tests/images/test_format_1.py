"""Release 0.1.0 wrote the archive, on data that format 2 lists, decodes and splits otherwise. Never write it again.

`predicted.csv` and `resumed.json` are what that release gave for the run.
"""

import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from rgc_lightning.cli import main
from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.training.checkpoints import read_checkpoint
from tests.photos import metrics, rows, run
from tests.toys import trainer


@pytest.fixture
def released(monkeypatch):
    # Given a path, as by format 1, Pillow 12 scrambles a rotated TIFF. The archive is from a Pillow that does not.
    open_image = Image.open

    def from_memory(file):
        return open_image(io.BytesIO(Path(file).read_bytes()) if isinstance(file, str | Path) else file)

    monkeypatch.setattr(Image, "open", from_memory)
    shutil.unpack_archive(Path(__file__).with_name("format_1_data.zip"))
    return next(Path("runs").iterdir())


def chances(path):
    return {row["path"]: (row["label"], pytest.approx(float(row["probability"]), abs=1e-5)) for row in rows(path)}


def test_a_checkpoint_predicts_from_the_same_pixels(released):
    main(["predict", "--ckpt_path", "last", "--data.root", "photos", "--trainer.precision", "32-true"])
    assert chances("predictions.csv") == chances("predicted.csv")


def test_a_run_resumes_on_the_same_split_with_the_same_mirroring_and_stays_so(released, capsys):
    split, moved = rows(released / "split.csv"), ["--ckpt_path", released / "last.ckpt", "--data.root", "photos"]
    before = read_checkpoint(released / "last.ckpt")["ImageDataModule"]["trained"].tolist()
    run("fit", *moved, "--trainer.max_epochs", 2)
    loss = json.loads(Path("resumed.json").read_text())["final"]["val/loss"]
    assert metrics(released)["final"]["val/loss"] == pytest.approx(loss, rel=1e-4)
    assert rows(released / "split.csv") == split

    upgraded = read_checkpoint(released / "last.ckpt")
    assert (upgraded["rgc_lightning"]["format_version"], upgraded["ImageDataModule"]["trained"].tolist()) == (2, before)
    assert metrics(run("validate", *moved))["val/loss"] == pytest.approx(loss, rel=1e-4)


def test_a_loaded_model_gets_its_split_and_pixels_from_a_plain_data_module(released):
    (scores,) = trainer().validate(
        ImageClassifier.load(released / "last.ckpt"), ImageDataModule("photos"), verbose=False
    )
    assert scores["val/loss"] == pytest.approx(metrics(released)["final"]["val/loss"], rel=1e-4)


def test_a_study_is_completed_on_the_same_split(released):
    split = rows("study/runs/rgc-seed0/split.csv")
    shutil.rmtree("study/runs/rand-seed0")
    settings = ["--config", "study/runs/rgc-seed0/config.yaml", "--data.root", "labels.csv"]
    main(["compare", *settings, "--seeds", "0", "--output", "study"])
    assert rows("study/runs/rand-seed0/split.csv") == split
    assert [each.split for each in ImageDataModule("labels.csv", 32).samples] != [row["split"] for row in split]
