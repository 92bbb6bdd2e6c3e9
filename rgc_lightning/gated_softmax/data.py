"""Small grey images as flat rows in memory: MNIST, and the .amat files of Larochelle et al. (2007)."""

from pathlib import Path
from typing import override

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

Rows = tuple[Tensor, Tensor]  # inputs [N, D] and labels [N]


class PixelDataModule(LightningDataModule):
    """Serves `(pixels [N, D], labels [N])` batches.

    Args:
        root: The folder that holds the data. MNIST is downloaded into it when missing.
        dataset: "mnist", or the start of two file names: "rectangles" reads `rectangles_train.amat` and
            `rectangles_test.amat`.
        val_fraction: The share of the training rows, taken from their end, that is held out. The default gives the
            usual splits of MNIST (10,000 rows) and rectangles (200).
        batch_size: Rows in a batch. None makes each split one batch, as L-BFGS needs.
    """

    def __init__(
        self, root: str = "data", dataset: str = "mnist", val_fraction: float = 1 / 6, batch_size: int | None = 128
    ) -> None:
        super().__init__()
        root = str(root)  # a checkpoint that holds a Path cannot be loaded with weights_only=True
        self.save_hyperparameters()
        self.root = Path(root).expanduser()
        self.dataset = dataset
        self.val_fraction = val_fraction
        self.batch_size = batch_size
        self.splits: dict[str, Rows] = {}

    @override
    def prepare_data(self) -> None:
        if self.dataset == "mnist":
            MNIST(self.root, download=True)

    @override
    def setup(self, stage: str) -> None:
        if stage == "test" and "test" not in self.splits:
            self.splits["test"] = self._read("test")
        elif stage != "test" and "train" not in self.splits:
            pixels, labels = self._read("train")
            kept = round(len(labels) * (1 - self.val_fraction))
            if not 0 < kept < len(labels):
                raise ValueError(
                    f"Expected `val_fraction` to leave some of the {len(labels)} rows for both training and "
                    f"validation, but got {self.val_fraction}."
                )
            self.splits.update(train=(pixels[:kept], labels[:kept]), val=(pixels[kept:], labels[kept:]))

    @override
    def train_dataloader(self) -> DataLoader:
        return row_loader(self.splits["train"], self.batch_size, shuffle=True)

    @override
    def val_dataloader(self) -> DataLoader:
        return row_loader(self.splits["val"], self.batch_size)

    @override
    def test_dataloader(self) -> DataLoader:
        return row_loader(self.splits["test"], self.batch_size)

    def _read(self, split: str) -> Rows:
        if self.dataset != "mnist":
            return read_amat(self.root / f"{self.dataset}_{split}.amat")
        mnist = MNIST(self.root, train=split == "train")
        return mnist.data.flatten(1) / 255, mnist.targets


def read_amat(path: Path) -> Rows:
    """Read a text file with one sample a line: its pixels, then its label."""
    table = torch.from_numpy(np.loadtxt(path, dtype=np.float32, ndmin=2))
    labels = table[:, -1].long()
    if not (table.isfinite().all() and (labels == table[:, -1]).all() and (labels >= 0).all()):
        raise ValueError(f"Expected each line of {path} to hold finite pixels and end with a label 0, 1, 2, ...")
    return table[:, :-1].contiguous(), labels


def row_loader(rows: Rows, batch_size: int | None, shuffle: bool = False) -> DataLoader:
    """Batch tensors that are in memory. A `batch_size` of None gives all rows at once."""
    size = len(rows[1]) if batch_size is None else batch_size
    return DataLoader(_BatchedDataset(*rows), batch_size=size, shuffle=shuffle, collate_fn=tuple)


class _BatchedDataset(TensorDataset):
    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        # One gather for the batch: fetching and stacking single rows would take about as long as the training step.
        return self[torch.tensor(indices)]
