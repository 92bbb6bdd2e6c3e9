"""`predict` and `export` agree, and lose nothing when they fail."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

from rgc_lightning.cli import main
from tests.photos import error_of, fit, photos, picture, rows, run

DOCS = Path(__file__).parents[2] / "docs/data.md"
KINDS = {
    "photo.jpg": lambda seed: picture(seed, (400, 300)).effect_spread(20),  # large enough to be decoded reduced
    "strip.png": lambda seed: picture(seed, (160, 40)),
    "thermal.png": lambda seed: Image.fromarray(np.asarray(picture(seed).convert("L")).astype(np.uint16) * 3 + 7000),
}


def documented_loader():
    """Return the docs' `load`, which takes a path to the exported model's input."""
    (block,) = (each for each in re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL) if "def load(" in each)
    exec(block, names := {"timm": timm})
    return names["load"], names["model"]


@pytest.mark.parametrize("name", KINDS)
def test_an_export_with_its_documented_preprocessing_gives_predicts_probabilities(name):
    for number in range(12):
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        KINDS[name](number).save(f"data/{'ab'[number % 2]}/{number}{name}")
    fit("data")
    main(["predict", "--ckpt_path", "best", "--data.root", "data", "--trainer.precision", "32-true"])
    main(["export", "--ckpt_path", "best", "--output", "model", "--format", "both" if "thermal" in name else "timm"])
    predicted, (load, model) = rows("predictions.csv"), documented_loader()
    images = torch.stack([load(row["path"]) for row in predicted])
    chances, classes = model(images).softmax(1).max(1)
    assert [model.pretrained_cfg["label_names"][index] for index in classes] == [row["label"] for row in predicted]
    assert chances.tolist() == pytest.approx([float(row["probability"]) for row in predicted], abs=2e-6)

    by_path = {row["path"]: float(row["probability"]) for row in predicted}
    for row in rows(run("test", "--ckpt_path", "best") / "predictions.csv"):
        assert float(row["probability"]) == pytest.approx(by_path[f"data/{row['path']}"], abs=2e-6)
    assert (model.pretrained_cfg["crop_mode"] == "squash") == (name == "strip.png")
    if "thermal" in name:
        metadata = onnxruntime.InferenceSession("model/model.onnx").get_modelmeta().custom_metadata_map
        low, high = json.loads(metadata["pixel_range"])
        assert 7000 <= low < high <= 7765


def test_a_failed_prediction_or_export_leaves_the_earlier_one_whole(capsys, monkeypatch):
    fit(photos("data", each=3), epochs=0)
    main(["predict", "--ckpt_path", "best", "--data.root", "data"])
    main(["export", "--ckpt_path", "best", "--output", "model"])
    Path("model/config.json").write_text("earlier")
    before = {path: path.read_bytes() for path in [Path("predictions.csv"), *Path("model").iterdir()]}

    Path("broken.jpg").write_text("<html>")
    assert "No image could be read" in error_of(capsys, "predict", "--ckpt_path", "best", "--data.root", "broken.jpg")
    monkeypatch.setattr(torch.onnx, "export", lambda *args, **options: 1 / 0)
    error_of(capsys, "export", "--ckpt_path", "best", "--output", "model", "--format", "both", "--overwrite")
    assert {path: path.read_bytes() for path in [Path("predictions.csv"), *Path("model").iterdir()]} == before
