"""Train on grocery81, whose validation split lacks classes, and score the exports on the raw files with timm alone.

python -m benchmarks.exports --data DATA
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import onnxruntime
import timm
import torch
from PIL import Image

from benchmarks.measuring import record
from rgc_lightning.cli import main


def run(data, folder):
    runs = f"--trainer.default_root_dir={folder}"
    main(["fit", f"--data.root={data}", "--data.image_size=96", "--trainer.max_epochs=1", runs])
    (metrics,) = (json.loads(path.read_text()) for path in folder.glob("*/metrics.json"))
    main(["export", "--ckpt_path=last", runs, f"--output={folder}/model", "--format=both"])

    model = timm.create_model(f"local-dir:{folder}/model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    paths = sorted(data.glob("val/*/*"))
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    session = onnxruntime.InferenceSession(folder / "model/model.onnx")
    with torch.no_grad():
        exported = {"timm": model(images), "onnx": torch.tensor(session.run(None, {"images": images.numpy()})[0])}

    figures = {"reported_accuracy": metrics["final"]["val/acc"]}
    for precision in ("32-true", "bf16-mixed"):
        output = [f"--output={folder}/labels.csv", f"--trainer.precision={precision}"]
        main(["predict", "--ckpt_path=last", runs, *output, "--data.root", *map(str, paths)])
        rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
        for name, logits in exported.items():
            chances, classes = logits.softmax(1).max(1)
            labels = [model.pretrained_cfg["label_names"][index] for index in classes]
            figures[f"{name}_accuracy"] = share_equal(labels, [path.parent.name for path in paths])
            figures[f"{name}_agrees_with_{precision}"] = share_equal(labels, [row["label"] for row in rows])
            gaps = chances - torch.tensor([float(row["probability"]) for row in rows])
            figures[f"{name}_largest_gap_to_{precision}"] = float(gaps.abs().max())
    record("exports", f"grocery81 val, {len(paths)} images", **figures)


def share_equal(first, second):
    return sum(left == right for left, right in zip(first, second, strict=True)) / len(first)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    with tempfile.TemporaryDirectory() as folder:
        run(parser.parse_args().data / "grocery81", Path(folder))
