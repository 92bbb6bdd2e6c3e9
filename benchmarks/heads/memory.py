"""Peak memory of `init_head` against the number of pixels or tokens that it reads, each in a new process.

python -m benchmarks.heads.memory
"""

import multiprocessing

import torch
from torch import nn

from benchmarks.measuring import peak_megabytes, record
from rgc_lightning import init_head

WIDTH, CLASSES, BATCH_SIZE = 64, 11, 8
SHAPES = {"pixels": ((WIDTH, 48, 48), (48, 48)), "tokens": ((512, WIDTH), (512,))}


def peak_after(kind, samples):
    inputs, labels = torch.randn(BATCH_SIZE, *SHAPES[kind][0]), torch.randint(CLASSES, (BATCH_SIZE, *SHAPES[kind][1]))
    head = nn.Conv2d(WIDTH, CLASSES, 3, padding=1) if kind == "pixels" else nn.Linear(WIDTH, CLASSES)
    batches = ((inputs + torch.rand(()), labels.clone()) for _ in range(samples // BATCH_SIZE))
    init_head(head, batches, max_samples=None, verbose=False)
    return {kind: samples * labels[0].numel(), "peak_mb": peak_megabytes()}


if __name__ == "__main__":
    for kind in SHAPES:
        for samples in (400, 4000):
            with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
                record("heads_memory", f"{kind}, {samples} samples", **fresh_process.apply(peak_after, [kind, samples]))
