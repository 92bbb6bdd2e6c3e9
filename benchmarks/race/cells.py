"""The race's cells, and the split of each data set."""

import csv
import hashlib
from collections import Counter
from dataclasses import dataclass

import torch

ON_GPU = torch.cuda.is_available()
BATCH_SIZE = 64
MIN_CROP_AREA = 0.35
SEEDS = (0, 1, 2) if ON_GPU else (0,)
BACKBONES = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "ViT-Tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "MobileNetV3": "mobilenetv3_small_100.lamb_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ConvNeXt-Tiny": "convnext_tiny.in12k_ft_in1k",
    "DINOv2 ViT-S": "vit_small_patch14_dinov2.lvd142m",
}
# Training and validation images. A set that has its own validation and test splits keeps them.
SIZES = {"flowers102": (1020, None), "grocery81": (1024, None), "rsscn7": (896, 196), "cartoon7": (1024, 400)}


@dataclass(frozen=True)
class Cell:
    dataset: str
    network: str
    size: int = 224 if ON_GPU else 128
    held_out: bool = False  # played no part in choosing our defaults

    @property
    def backbone(self):
        return BACKBONES[self.network]

    def __str__(self):
        return f"{self.dataset}, {self.network}, {self.size} px"


CELLS = [
    Cell("flowers102", "ResNet-18"),
    Cell("flowers102", "ViT-Tiny"),
    Cell("grocery81", "ViT-Tiny"),
    Cell("grocery81", "MobileNetV3"),
    Cell("rsscn7", "ResNet-18"),
    Cell("rsscn7", "MobileNetV3"),
    *(Cell("cartoon7", network, held_out=True) for network in ("ResNet-18", "ViT-Tiny", "MobileNetV3")),
    Cell("flowers102", "MobileNetV3", 224, held_out=True),
    *(Cell(dataset, "ResNet-50", held_out=True) for dataset in SIZES if ON_GPU),
]


def shuffled(folder):
    """Return the images in `folder`'s class folders in a fixed random order, every prefix of which is stratified."""
    paths = sorted(
        folder.glob("*/*"), key=lambda path: hashlib.sha256(f"{path.parent.name}/{path.name}".encode()).digest()
    )
    totals, seen, position = Counter(path.parent for path in paths), Counter(), {}
    for path in paths:
        position[path] = (seen[path.parent] + 0.5) / totals[path.parent]
        seen[path.parent] += 1
    return sorted(paths, key=position.get)


def splits_of(data, dataset):
    """Return the image files of "train", "val" and "test". An image's class is the name of its folder."""
    root, (train, val) = data.absolute() / dataset, SIZES[dataset]
    if val is None:
        return {
            split: shuffled(root / split)[: train if split == "train" else None] for split in ("train", "val", "test")
        }
    paths = shuffled(root)
    return {"train": paths[:train], "val": paths[train : train + val], "test": paths[train + val :]}


def write_table(splits, path):
    """Write `splits` as a CSV for `--data.root`."""
    with path.open("w", newline="") as file:
        rows = [(image, image.parent.name, split) for split, images in splits.items() for image in images]
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return path
