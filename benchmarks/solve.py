"""The feature pass, the solve and their memory, each beside its peer.

python -m benchmarks.solve --data DATA   # DATA holds flowers102/, cifar100/, grocery81/ and rsscn7/
"""

import argparse
import multiprocessing
from pathlib import Path

import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV
from torch import nn

from benchmarks.features import DEVICE, PAPER, accuracy_of, features_of, head_from
from benchmarks.measuring import now, peak_megabytes, quiet_trainer, race, record
from benchmarks.splits import images_of
from benchmarks.stock import StockClassifier, stock_loader
from rgc_lightning import RGCHeadInit, init_head
from rgc_lightning.finetune import ImageDataModule


def against_lda(data):
    """Features to head, statistics and tuning included, against scikit-learn's fastest shrinkage LDA."""
    for name, size in (("flowers102", 128), ("cifar100", 64)):
        images = ImageDataModule(data / name, size, augment=False)
        for backbone in ("resnet18", "resnet50"):
            (rows, labels), (unseen, truth) = (features_of(backbone, images.dataset(s)) for s in ("train", "val"))
            problem = list(zip(rows.split(64), labels.split(64), strict=True)), rows.shape[1], images.num_classes
            lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
            seconds, heads = race(
                repeats=2,
                default=lambda: head_from(*problem, {}),
                paper=lambda: head_from(*problem, PAPER),
                lda=lambda: lda.fit(rows.numpy(), labels.numpy()),
            )
            accuracies = {f"{arm}_accuracy": accuracy_of(heads[arm], unseen, truth) for arm in ("default", "paper")}
            record(
                "solve",
                f"{name}, {len(rows)} rows, width {rows.shape[1]}",
                **{f"{arm}_seconds": value for arm, value in seconds.items()},
                **accuracies,
                lda_accuracy=lda.score(unseen.numpy(), truth.numpy()),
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


def against_a_bare_loop(data):
    """The whole of `init_head` and of the callback, solve included, against a forward loop in the same mode."""
    for name, size, batch_size in (("flowers102", 224, 32), ("cifar100", 64, 64)):
        module = StockClassifier("resnet18", 102, size).to(DEVICE)
        loader = stock_loader(data / name / "train", module.model, size, batch_size, train=True, persistent=False)

        @torch.no_grad()
        def bare(module=module, loader=loader):
            for images, _ in loader:
                module.model(images.to(DEVICE))

        def callback(module=module, loader=loader):
            quiet_trainer(max_epochs=0, callbacks=[solver := RGCHeadInit(overwrite=True)]).fit(module, loader)
            module.to(DEVICE)
            return solver.report

        plain = lambda: init_head(module.model, loader, overwrite=True, verbose=False)  # noqa: E731
        seconds, _ = race(repeats=2, bare=bare, init_head=plain, callback=callback)
        record("solve", f"pass, {name}, resnet18, {size} px", **{f"{k}_seconds": v for k, v in seconds.items()})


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
    parts = {
        part.__name__: part
        for part in (memory, against_lda, against_logistic_regression, against_a_bare_loop, imagenet_size)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for part in options.only:
        parts[part](options.data)
