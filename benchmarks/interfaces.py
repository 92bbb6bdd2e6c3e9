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

from benchmarks.measuring import data_folder, now, quiet_trainer, race, record
from benchmarks.stock import StockClassifier, stock_loader
from rgc_lightning import RGCHeadInit, init_head

SIZE, SMALL, LARGE = 64, 400, 4000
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


def seconds_of(*args, folder=None):
    """Return the seconds of a whole process."""
    started = now()
    subprocess.run([*map(str, args)], check=True, capture_output=True, cwd=folder)
    return now() - started


def start_up():
    timed = "import time, lightning; started = time.perf_counter(); {}; print(time.perf_counter() - started)"
    for statement in ("import rgc_lightning", "from rgc_lightning import RGCHeadInit"):
        added = float(subprocess.check_output([sys.executable, "-c", timed.format(statement)]))
        record("interfaces", f"{statement}, after Lightning", seconds=added)
    record("interfaces", "import lightning, timm", seconds=seconds_of(sys.executable, "-c", "import lightning, timm"))
    for args in (["--help"], ["predict", "--help"], ["fit", "--help"]):
        record("interfaces", " ".join(args), seconds=seconds_of(*COMMAND, *args))


def commands(folder, count):
    data = ["--data.root", "cells", "--data.cache_dir", "cache", "--data.image_size", SIZE, "--trainer.max_epochs", 1]
    lines = {
        "fit": ["fit", *data],
        "validate": ["validate", "--ckpt_path", "best"],
        "test": ["test", "--ckpt_path", "best"],
        "predict": ["predict", "--ckpt_path", "best", "--data.root", "cells"],
        "export": ["export", "--ckpt_path", "best", "--output", "timm"],
        "export as ONNX": ["export", "--ckpt_path", "best", "--output", "onnx", "--format", "onnx"],
        "compare": ["compare", *data, "--seeds", 0],
    }
    for name, args in lines.items():
        record("interfaces", f"{name}, {count} images", seconds=seconds_of(*COMMAND, *args, folder=folder))


def in_process(root, count):
    module = StockClassifier("resnet18", 3, SIZE)
    loader = stock_loader(root, module.model, SIZE, 64, train=True, persistent=False)
    options = {"overwrite": True, "max_samples": None}
    seconds, _ = race(
        repeats=1,
        bare=torch.no_grad(lambda: [module.model(images) for images, _ in loader]),
        init_head=lambda: init_head(module.model, loader, verbose=False, **options),
        callback=lambda: quiet_trainer(max_epochs=0, callbacks=[RGCHeadInit(**options)]).fit(module, loader),
    )
    for name, value in seconds.items():
        record("interfaces", f"{name}, {count} images", seconds=value)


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
        seconds = seconds_of(*COMMAND, name, *args, folder=folder)
        record("interfaces", f"detector {name}, {count} images", seconds=seconds)


if __name__ == "__main__":
    bccd = data_folder(__doc__) / "bccd"
    start_up()
    for count in (SMALL, LARGE):
        with tempfile.TemporaryDirectory() as scratch:
            cut_out_cells(bccd, Path(scratch, "cells"), count)
            commands(Path(scratch), count)
            in_process(Path(scratch, "cells"), count)
            detector_commands(bccd, Path(scratch), count // 20)
