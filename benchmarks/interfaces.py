"""Every interface on a small input and on one ten times as large, beside its peer where it has one.

python -m benchmarks.interfaces --data DATA   # DATA holds bccd/

The images are BCCD's blood cells, cut out by their boxes. No classifier default was chosen on them.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

from benchmarks.clocks import timed
from benchmarks.measuring import data_folder, quiet_trainer, record
from benchmarks.stock import StockClassifier, stock_loader
from rgc_lightning import RGCHeadInit, init_head

BACKBONE, SIZE, SMALL, LARGE = "mobilenetv3_small_100", 64, 400, 4000
COMMAND = [sys.executable, "-m", "rgc_lightning"]


def cut_out_cells(bccd, root, count):
    crops = []
    for split in ("train", "val", "test"):
        coco = json.loads((bccd / f"{split}.json").read_text())
        files = {image["id"]: bccd / "images" / Path(image["file_name"]).name for image in coco["images"]}
        crops += [(files[box["image_id"]], box) for box in coco["annotations"] if min(box["bbox"][2:]) > 8]
    for number, (path, box) in enumerate(crops[:count]):
        left, top, width, height = box["bbox"]
        (folder := root / str(box["category_id"])).mkdir(parents=True, exist_ok=True)
        Image.open(path).crop((left, top, left + width, top + height)).save(folder / f"{number}.jpg")


def time_process(case, *args, folder=None, check=True):
    figures, _ = timed(lambda: subprocess.run([*map(str, args)], check=check, capture_output=True, cwd=folder))
    record("interfaces", case, **figures)


def start_up():
    time_process("import lightning, timm", sys.executable, "-c", "import lightning, timm")
    for line in ("--help", "solve --help", "fit --help", "predict --help", "compare --help", "dashboard --help"):
        time_process(line, *COMMAND, *line.split())
    time_process("a mistyped flag", *COMMAND, "fit", "--data.rot", "cells", check=False)


def commands(folder, count):
    data = ["--data.root", "cells", "--data.image_size", SIZE]
    one = [*data, "--model.backbone", BACKBONE]
    epoch = [*one, "--data.cache_dir", "fit-cache", "--trainer.max_epochs", 1]
    lines = {
        "solve": ["solve", *one, "--data.cache_dir", "solve-cache"],
        "solve again": ["solve", *one, "--data.cache_dir", "solve-cache"],
        "solve --backbones": ["solve", *data, "--data.cache_dir", "rank-cache", "--backbones", BACKBONE, "resnet18"],
        "fit": ["fit", *epoch],
        "validate": ["validate", "--ckpt_path", "best"],
        "test": ["test", "--ckpt_path", "best"],
        "predict": ["predict", "--ckpt_path", "best", "--data.root", "cells"],
        "export": ["export", "--ckpt_path", "best", "--output", "timm"],
        "export as ONNX": ["export", "--ckpt_path", "best", "--output", "onnx", "--format", "onnx"],
        "compare": ["compare", *epoch, "--seeds", 0, "--lrs", 0.001],
    }
    for name, args in lines.items():
        time_process(f"{name}, {count} images", *COMMAND, *args, folder=folder)


def in_process(root, count):
    module = StockClassifier(BACKBONE, 3, SIZE)
    loader = stock_loader(root, module.model, SIZE, 64, train=True, persistent=False)
    options = {"overwrite": True, "max_samples": None}
    jobs = {
        "bare": torch.no_grad(lambda: [module.model(images) for images, _ in loader]),
        "init_head": lambda: init_head(module.model, loader, verbose=False, **options),
        "callback": lambda: quiet_trainer(max_epochs=0, callbacks=[RGCHeadInit(**options)]).fit(module, loader),
    }
    module.model(next(iter(loader))[0])  # loads the kernels
    for name, job in jobs.items():
        record("interfaces", f"{name}, {count} images", **timed(job)[0])


def detector_commands(bccd, folder, count):
    """FCOS on a ResNet-18, on the first `count` of BCCD's training images."""
    coco = json.loads((bccd / "train.json").read_text())
    coco["images"] = coco["images"][:count]
    kept = {image["id"] for image in coco["images"]}
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] in kept]
    (folder / "scenes/images").mkdir(parents=True)
    (folder / "scenes/boxes.json").write_text(json.dumps(coco))
    for name in (Path(image["file_name"]).name for image in coco["images"]):
        (folder / "scenes/images" / name).symlink_to((bccd / "images" / name).absolute())
    fcos = ["--config", Path(__file__).parents[1].absolute() / "configs/fcos.yaml", "--model.backbone", "resnet18"]
    small = ["--model.fpn_channels", 64, "--data.image_size", 256, "--trainer.max_epochs", 1]
    lines = {
        "fit": [*fcos, *small, "--data.root", "scenes", "--data.cache_dir", "cache"],
        "test": ["--ckpt_path", "best"],
        "predict": ["--ckpt_path", "best", "--data.root", "scenes/images"],
    }
    for name, args in lines.items():
        time_process(f"detector {name}, {count} images", *COMMAND, name, *args, folder=folder)


if __name__ == "__main__":
    bccd = data_folder(__doc__) / "bccd"
    start_up()
    for count in (SMALL, LARGE):
        with tempfile.TemporaryDirectory() as scratch:
            cut_out_cells(bccd, Path(scratch, "cells"), count)
            commands(Path(scratch), count)
            in_process(Path(scratch, "cells"), count)
            detector_commands(bccd, Path(scratch), count // 20)
