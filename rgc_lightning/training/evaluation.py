"""A model's result on each image of a validation or a test."""

from abc import ABC, abstractmethod
from itertools import chain
from pathlib import Path
from typing import Any, override

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.images.dataset import DecodedSet
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.listing import Sample
from rgc_lightning.training.intervals import Interval


class Evaluation[Outcome](Callback, ABC):
    """Keeps the outcome for each image of the latest validation or test, from all ranks, and reports on them."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self.unreadable: dict[str, str] = {}
        self.class_names: list[str] = []
        self.folder, self.decoding = Path(), Decoding()
        self.copies: dict[str, str | None] = {}
        self.groups: list[int] = []  # of each outcome
        self.split: str | None = None
        self._kept: list[Any] = []

    @abstractmethod
    def _keep(self, outputs: Any, batch: Any) -> Tensor | list[Any]:
        """Return what is needed of a step's outputs, with a row for each image."""

    @abstractmethod
    def _outcome(self, sample: Sample, row: Any) -> Outcome: ...

    @abstractmethod
    def write_report(self, folder: Path) -> None: ...

    @abstractmethod
    def media(self) -> dict[str, Any]:
        """Return charts and images for W&B."""

    def figures(self) -> dict[str, float]:
        """Return metrics beyond those that the model logs."""
        return {}

    def interval(self) -> Interval | None:
        """Return the 95% interval of the model's score."""
        return None

    def page_values(self, pictures: int) -> dict[str, Any]:
        """Return the template of this task's "sections" of report.html, and the values that it reads."""
        return {}

    @override
    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self._kept.append(self._keep(outputs, batch))

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        loader: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        dataset: DecodedSet = loader.dataset
        kept = torch.cat(self._kept).tolist() if isinstance(self._kept[0], Tensor) else chain(*self._kept)
        rows, self._kept = dict(zip(loader.sampler, kept, strict=False)), []
        for share in Ranks(trainer.world_size > 1).gather(rows):
            rows = rows | share
        self.folder, self.unreadable, self.class_names = dataset.folder, dataset.unreadable, pl_module.class_names
        self.decoding, self.copies = dataset.decoder.decoding, dataset.copies
        self.groups, self.split = dataset.groups[sorted(rows)].tolist(), dataset.samples[0].split
        self.outcomes = [self._outcome(dataset.samples[index], rows[index]) for index in sorted(rows)]

    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_epoch_end = on_validation_epoch_end
