"""CamVid in memory: whole frames for segmentation, and tiles for multi-label classification and regression."""

from functools import cache

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.utils.data import TensorDataset
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import normalize

CLASSES, VOID = 11, 11
RUNS = 10  # of neighbouring frames, which are near-duplicates
LEAST_SHARE = 0.01  # of a tile, for a class to be one of its labels


@cache
def read(data, split):
    """Return the normalised frames [N, 3, 180, 240] and their masks, in the order in which they were filmed."""
    images, masks = (
        torch.stack([decode_image(path) for path in sorted((data / "camvid" / split / part).iterdir())])
        for part in ("images", "masks")
    )
    return normalize(images / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD), masks.long()


def frames(data, split, size=(96, 128)):
    images, masks = read(data, split)
    return TensorDataset(_resized(images, size), F.interpolate(masks.float(), size, mode="nearest-exact")[:, 0].long())


def tiles(data, split, multi_label, size=(64, 96)):
    """Return the quarters of each frame, with the classes that they show or with each class's share of the pixels."""
    images, masks = (
        each.unflatten(2, (2, -1)).unflatten(4, (2, -1)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        for each in read(data, split)
    )
    shares = torch.stack([(masks == label).float().mean((1, 2, 3)) for label in range(CLASSES)], 1)
    dataset = TensorDataset(_resized(images, size), (shares > LEAST_SHARE).float() if multi_label else shares)
    dataset.groups = torch.arange(len(images)) // 4 * RUNS // (len(images) // 4)
    return dataset


def _resized(images, size):
    return F.interpolate(images, size, mode="bilinear", antialias=True)
