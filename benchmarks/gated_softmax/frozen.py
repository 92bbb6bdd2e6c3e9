"""A gated head beside a linear one on frozen resnet18 features."""

import argparse
import itertools
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.gated_softmax import baselines, results
from benchmarks.gated_softmax.gated import fit_gated, gated_error, tune_gated

CANDIDATES = [
    {"from_linear": from_linear, "lr": lr, "dropout": dropout}
    for (from_linear, lr), dropout in itertools.product([(True, 1e-4), (True, 1e-3), (False, 3e-3)], [0.2, 0.5])
]
SHARED = {"hidden": 16, "epochs": 20, "batch_size": 128, "weight_decay": 0.1, "precision": "bf16-mixed"}


@torch.no_grad()
def embed(folder, backbone, image_size, classes):
    """Return the features [N, D] of a folder of class folders, and labels [N] that index `classes`."""
    config = timm.data.resolve_model_data_config(backbone, {"input_size": (3, image_size, image_size)})
    images = ImageFolder(folder, timm.data.create_transform(**config), allow_empty=True)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        features = [backbone(batch.to(memory_format=torch.channels_last)) for batch, _ in DataLoader(images, 32)]
    return torch.cat(features).float(), torch.tensor([classes.index(images.classes[i]) for i in images.targets])


def load(root, backbone, image_size):
    """Embed the train, val and test folders. Each missing one is a seeded fifth of the training images."""
    train = root / "train" if (root / "train").is_dir() else root
    classes = ImageFolder(train).classes
    folders = {"train": train, "val": root / "val", "test": root / "test"}
    splits = {split: embed(path, backbone, image_size, classes) for split, path in folders.items() if path.is_dir()}
    features, labels = splits["train"]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for split in ("val", "test"):
        if split not in splits:
            held, order = order.tensor_split([len(labels) // 5])
            splits[split] = features[held], labels[held]
    return splits | {"train": (features[order], labels[order])}


def compare(name, splits, seeds):
    train, val, test = splits["train"], splits["val"], splits["test"]
    settings, tried = baselines.tune_logistic(train, val)
    linear = baselines.fit_logistic(train, **settings)
    linear_error = baselines.error(linear.predict(test[0].numpy()), test[1])
    results.save(name, "linear", [linear_error], settings=settings, tried=tried)
    head = torch.tensor(linear[-1].coef_), torch.tensor(linear[-1].intercept_)

    def fit(from_linear, **options):
        return fit_gated(train, start=head if from_linear else None, **SHARED, **options)

    settings, model, tried = tune_gated(fit, CANDIDATES, val)
    models = [model, *(fit(seed=seed, **settings) for seed in range(1, seeds))]
    results.save(name, "gated", [gated_error(model, test) for model in models], settings=settings, tried=tried)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+", type=Path, help="class folders, with or without train/val/test above them")
    parser.add_argument("--image-size", type=int, default=128)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    torch.set_flush_denormal(True)
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    for root in args.roots:
        compare(root.name, load(root, backbone, args.image_size), args.seeds)


if __name__ == "__main__":
    main()
