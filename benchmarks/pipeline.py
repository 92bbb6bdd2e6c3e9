"""The data pipeline against the stock script: speed, accuracy, and growth with the number of images.

python -m benchmarks.pipeline --data DATA   # DATA holds flowers102/
"""

import argparse
import multiprocessing
import statistics
import tempfile
from pathlib import Path

import lightning as L
import torch

from benchmarks.measuring import epoch_seconds, now, peak_megabytes, quiet_trainer, race, record
from benchmarks.stock import StockClassifier, stock_loader
from rgc_lightning.devices import default_device, is_host
from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.finetune.predict import predict
from rgc_lightning.training.inference import find_images

DEVICE = default_device()
CLASSES = 102


def throughput(options):
    train, size, batch = options.data / "flowers102/train", options.size, options.batch_size
    for backbone in options.backbones:
        ours = ImageClassifier(backbone, CLASSES, image_size=size)
        fastest, figures = ours.best_precision(DEVICE), {}
        with tempfile.TemporaryDirectory() as empty_cache:
            data = ImageDataModule(train, size, batch, val_fraction=0, cache_dir=empty_cache)
            seconds = {f"ours_{fastest}": epoch_seconds(ours, data, options.epochs, precision=fastest)}
        for precision in dict.fromkeys([fastest, "32-true"]):
            stock = StockClassifier(backbone, CLASSES, size)
            loader = stock_loader(train, stock.model, size, batch, train=True)
            seconds[f"stock_{precision}"] = epoch_seconds(stock, loader, options.epochs, precision=precision)
        for name, (first, later) in seconds.items():
            figures |= {f"{name}_first_epoch": len(loader.dataset) / first, name: len(loader.dataset) / later}
        record("pipeline", f"training images a second, {backbone}, {size} px, batch {batch}", **figures)


def prediction(options):
    folder, size = options.data / "flowers102/train", options.size
    paths = find_images([folder])
    for backbone in options.backbones:
        ours = ImageClassifier(backbone, CLASSES, image_size=size).to(DEVICE)
        stock = StockClassifier(backbone, CLASSES, size).model.eval().to(DEVICE)

        @torch.no_grad()
        def stock_loop(stock=stock):
            loader = stock_loader(folder, stock, size, 32, train=False, persistent=False)
            return [stock(images.to(DEVICE)).softmax(1).topk(3).indices.tolist() for images, _ in loader]

        seconds, _ = race(repeats=2, ours=lambda ours=ours: list(predict(ours, paths)), stock=stock_loop)
        speeds = {name: len(paths) / value for name, value in seconds.items()}
        record("pipeline", f"predicted images a second, {backbone}, {size} px", **speeds)


def accuracy(options, size=96, epochs=5):
    """One module, one random head and one schedule; only the data path differs."""
    root, scores = options.data / "flowers102", {"fast_path": [], "stock_transforms": []}
    for seed in range(3):
        for name, found in scores.items():
            L.seed_everything(seed, verbose=False)
            module = ImageClassifier("resnet18", CLASSES, image_size=size, head_lr_multiplier=10)
            precision = module.best_precision(DEVICE)
            trainer = quiet_trainer(max_epochs=epochs, precision=precision, check_val_every_n_epoch=epochs)
            data = ImageDataModule(root, size, 32)
            if name == "fast_path":
                trainer.fit(module, data)
            else:
                crops = {"scale": (data.min_crop_area, 1.0)}
                loaders = [
                    stock_loader(root / s, module.network, size, 32, s == "train", **crops) for s in ("train", "val")
                ]
                trainer.fit(module, *loaders)
            found.append(float(trainer.callback_metrics["val/acc"]))
    figures = {
        f"{name}_{f.__name__}": f(found) for name, found in scores.items() for f in (statistics.mean, statistics.stdev)
    }
    record("pipeline", f"val accuracy over 3 seeds, resnet18, {size} px, {epochs} epochs", **figures)


def decode_and_one_epoch(root, cache_gb):
    with tempfile.TemporaryDirectory() as cache:
        started = now()
        loader = ImageDataModule(root, 224, val_fraction=0, cache_dir=cache, cache_gb=cache_gb).train_dataloader()
        decoded = now()
        images = sum(len(labels) for _, labels in loader)
        return {
            "images": images,
            "decode_seconds": decoded - started,
            "epoch_seconds": now() - decoded,
            "cache_mb": sum(path.stat().st_size for path in Path(cache).iterdir()) / 1e6,
            "peak_mb": peak_megabytes(),
        }


def growth(options):
    """The data path alone, on the training folder linked once and ten times, and with a cache too small for that."""
    for copies, cache_gb in ((1, 8), (10, 8), (10, 1)):
        with tempfile.TemporaryDirectory() as root, multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            for folder in (options.data / "flowers102/train").iterdir():
                Path(root, folder.name).mkdir()
                for copy in range(copies):
                    Path(root, folder.name, str(copy)).symlink_to(folder.absolute())
            figures = fresh_process.apply(decode_and_one_epoch, [root, cache_gb])
        record("pipeline", f"growth, {copies} times the images, cache_gb {cache_gb}", **figures)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (growth, throughput, prediction, accuracy)}
    on_gpu = not is_host(DEVICE)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--backbones", nargs="+", default=["resnet18", *on_gpu * ["resnet50", "vit_small_patch16_224"]])
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch_size", type=int, default=64 if on_gpu else 32)
    parser.add_argument("--epochs", type=int, default=6 if on_gpu else 2)
    options = parser.parse_args()
    for part in options.only:
        parts[part](options)
