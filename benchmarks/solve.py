"""The solve and its memory, beside scikit-learn. OMP_NUM_THREADS sets the threads of both.

python -m benchmarks.solve --data DATA   # DATA holds flowers102/, cifar100/, grocery81/ and rsscn7/
"""

import argparse
import multiprocessing
from pathlib import Path

import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV
from torch import nn

from benchmarks.clocks import timed
from benchmarks.features import PAPER, accuracy_of, features_of, head_from
from benchmarks.measuring import now, peak_megabytes, race, record
from benchmarks.splits import images_of
from rgc_lightning import init_head
from rgc_lightning.finetune import ImageDataModule

# The data set, the image size, the backbone and the number of rows.
LDA_CASES = (
    ("flowers102", 128, "resnet18", 1020),
    ("cifar100", 64, "efficientnet_b0", 6000),
    ("cifar100", 64, "resnet50", 8000),
)


def against_lda(data):
    """Features to head, statistics and tuning included, against scikit-learn's fastest shrinkage LDA."""
    for name, size, backbone, count in LDA_CASES:
        images = ImageDataModule(data / name, size, augment=False)
        (rows, labels), (unseen, truth) = (features_of(backbone, images.dataset(s)) for s in ("train", "val"))
        chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]
        rows, labels = rows[chosen], labels[chosen]
        problem = list(zip(rows.split(64), labels.split(64), strict=True)), rows.shape[1], images.num_classes
        lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
        jobs = {
            "default": lambda: head_from(*problem, {}),
            "paper": lambda: head_from(*problem, PAPER),
            "lda": lambda: lda.fit(rows.numpy(), labels.numpy()),
        }
        figures = {}
        for arm, job in jobs.items():
            times, heads = zip(*(timed(job) for _ in range(2)), strict=True)
            figures |= {f"{arm}_{clock}": min(each[clock] for each in times) for clock in times[0]}
            accuracy = (
                lda.score(unseen.numpy(), truth.numpy()) if arm == "lda" else accuracy_of(heads[0], unseen, truth)
            )
            figures[f"{arm}_accuracy"] = accuracy
        record(
            "solve", f"{name}, {len(rows)} rows, width {rows.shape[1]}, {torch.get_num_threads()} threads", **figures
        )


def against_logistic_regression(data):
    """`solver="logistic"` against LogisticRegressionCV on its defaults, on the features of resnet18."""
    for name, size in (("flowers102", 128), ("grocery81", 128), ("rsscn7", 128), ("cifar100", 64)):
        images = images_of(data, name, size, augment=False)
        (rows, labels), (unseen, truth) = (features_of("resnet18", images.dataset(s)) for s in ("train", "test"))
        peer, options = LogisticRegressionCV(), {"solver": "logistic"}
        seconds, heads = race(
            repeats=1,
            logistic=lambda: head_from([(rows, labels)], 512, images.num_classes, options),
            peer=lambda: peer.fit(rows.numpy(), labels.numpy()),
        )
        record(
            "solve",
            f"logistic, {name}, {len(rows)} rows",
            **{f"{arm}_seconds": value for arm, value in seconds.items()},
            logistic_accuracy=accuracy_of(heads["logistic"], unseen, truth),
            peer_accuracy=float((peer.predict(unseen.numpy()) == truth.numpy()).mean()),
        )


def peak_after(rows):
    batches = ((torch.randn(1000, 512), torch.randint(100, (1000,))) for _ in range(rows // 1000))
    init_head(nn.Linear(512, 100), batches, max_samples=None, verbose=False)
    return peak_megabytes()


def memory(_):
    for rows in (100_000, 1_000_000):
        with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            record("solve", f"memory, {rows} rows, width 512", peak_mb=fresh_process.apply(peak_after, [rows]))


def imagenet_size(_):
    if not torch.cuda.is_available():
        print("ImageNet size: skipped, as there is no GPU")
        return
    labels = torch.randint(1000, (1_280_000,), device="cuda")
    rows = torch.randn(len(labels), 2048, device="cuda").add_(0.05 * torch.randn(1000, 2048, device="cuda")[labels])
    batches = list(zip(rows.split(256), labels.split(256), strict=True))
    head_from(batches[:20], 2048, 1000, {}, "cuda")  # loads the kernels
    started = now()
    head_from(batches, 2048, 1000, {}, "cuda")
    record("solve", "1.28 M rows, width 2048, 1000 classes", seconds=now() - started)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, against_lda, against_logistic_regression, imagenet_size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for part in options.only:
        parts[part](options.data)
