"""`demo`: a study on the bundled sample."""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rgc_lightning.compare.study import compare
from rgc_lightning.runs.folder import DEFAULT_ROOT, new_folder

_SETTINGS = {
    "data": {"image_size": 64, "batch_size": 32, "min_crop_area": 0.8},
    "trainer": {"max_epochs": 2, "val_check_interval": 0.25, "enable_progress_bar": False},
}


def unpack_sample(folder: Path) -> None:
    """Write the sample as `folder`/split/class/number.png, leaving files that are there as they are."""
    with (files("rgc_lightning.compare") / "sample" / "fashion_mnist.npz").open("rb") as file:
        sample = dict(np.load(file))
    for split in ("train", "val"):
        for name, images in zip(sample["classes"], sample[split], strict=True):
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for number, image in enumerate(images):
                if not (path := folder / split / name / f"{number:03}.png").exists():
                    Image.fromarray(image).save(path)


def demo(fit_args: Sequence[str], output: Path | None = None, seeds: Sequence[int] | None = None, **study: Any) -> Path:
    """Run `compare` on 1,000 training and 1,000 validation images of Fashion-MNIST."""
    if any(arg.startswith("--data.root") for arg in fit_args):
        raise ValueError("The demo runs on its own sample. For your data, use `rgc-lightning compare`.")
    output = output or new_folder(DEFAULT_ROOT, "demo")
    unpack_sample(output / "fashion-mnist")
    args = ["--config", json.dumps(_SETTINGS), "--data.root", str(output / "fashion-mnist"), *fit_args]
    return compare(args, output, seeds or (0, 1), **study)
