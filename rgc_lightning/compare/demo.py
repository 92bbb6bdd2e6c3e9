"""`demo`: a study on the bundled sample."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rgc_lightning.compare.study import compare
from rgc_lightning.runs.folder import new_folder
from rgc_lightning.runs.settings import DEFAULT_ROOT, Settings

_SETTINGS = {
    "model.backbone": "mobilenetv3_small_100",
    "data.image_size": 64,
    "data.batch_size": 50,
    "data.min_crop_area": 0.8,
    "trainer.max_epochs": 1,
    "trainer.val_check_interval": 0.5,
    "trainer.enable_progress_bar": False,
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


def demo(settings: Settings, output: Path | None = None, **study: Any) -> Path:
    """Run `compare` on 1,000 training and 1,000 validation images of Fashion-MNIST."""
    output = output or new_folder(Path(DEFAULT_ROOT), "demo")
    unpack_sample(output / "fashion-mnist")
    return compare(_SETTINGS | settings | {"data.root": output / "fashion-mnist"}, output, **study)
