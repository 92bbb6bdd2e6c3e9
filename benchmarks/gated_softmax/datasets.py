"""The eight sets of the slides, each as train, val and test rows."""

import torch

from benchmarks.gated_softmax import lookalikes
from rgc_lightning.gated_softmax.data import PixelDataModule

NAMES = (
    "mnist",
    "rectangles",
    "rectangles-images",
    "convex",
    "rotated",
    "background-random",
    "background-image",
    "rotated-background",
)


def load(name, mnist, rectangles, photos):
    """Return {split: (pixels [N, 784], labels [N])}, given the three data folders."""
    if name in ("mnist", "rectangles"):
        return original(name, mnist if name == "mnist" else rectangles)
    torch.manual_seed(NAMES.index(name))
    sizes = [6000 if name == "convex" else 10_000, 2000, 50_000]
    if name == "convex":
        images, labels = lookalikes.convex_shapes(sum(sizes))
    elif name == "rectangles-images":
        images, labels = lookalikes.photo_rectangles(sum(sizes), photos)
    else:
        images, labels = _digits(sum(sizes), mnist)
        if name.startswith("rotated"):
            images = lookalikes.rotate(images)
        if name == "background-random":
            images = lookalikes.on_noise(images)
        elif "background" in name:
            images = lookalikes.on_photos(images, photos)
    rows = zip(images.flatten(1).clamp(0, 1).split(sizes), labels.split(sizes), strict=True)
    return dict(zip(("train", "val", "test"), rows, strict=True))


def original(name, root):
    """Read MNIST or rectangles, with the last sixth of the training rows held out."""
    data = PixelDataModule(root, name)
    data.setup("fit")
    data.setup("test")
    return data.splits


def join(*splits):
    """Concatenate (inputs, labels) pairs."""
    return tuple(torch.cat(tensors) for tensors in zip(*splits, strict=True))


def _digits(count, root):
    pixels, labels = join(*original("mnist", root).values())
    chosen = torch.randperm(len(labels))[:count]
    return pixels[chosen].view(-1, lookalikes.SIDE, lookalikes.SIDE), labels[chosen]
