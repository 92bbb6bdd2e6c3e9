"""What a model with a target for each output, of several labels or of numbers, got right and wrong."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, override

import torch
from torch import Tensor

from rgc_lightning.finetune.evaluation import ImageEvaluation, OutputsOutcome
from rgc_lightning.images.listing import Sample
from rgc_lightning.output.spreadsheet import Cell, write_csv


class OutputsEvaluation(ImageEvaluation[OutputsOutcome]):
    class_columns: ClassVar[tuple[str, ...]]  # of per_class.csv

    def _predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    @abstractmethod
    def _text(self, predictions: Sequence[float]) -> str:
        """Return one image's `predictions` in the form of its label."""

    @abstractmethod
    def _errors(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return how wrong each image is [N], or zero if it is right."""

    @abstractmethod
    def _table(self) -> tuple[list[str], Iterator[Sequence[Cell]]]:
        """Return the columns and the rows of predictions.csv."""

    @abstractmethod
    def _class_rows(self, predictions: Tensor, targets: Tensor) -> Sequence[Sequence[Cell]]:
        """Return the rows of per_class.csv, worst first."""

    @override
    def _keep(self, outputs: Tensor, batch: Any) -> Tensor:
        return torch.stack([self._predictions(outputs), batch[1].view_as(outputs)], 1)

    @override
    def _outcome(self, sample: Sample, row: Any) -> OutputsOutcome:
        return OutputsOutcome(sample.path, sample.label, self._text(row[0]), *row)

    @override
    def _mistakes(self) -> list[OutputsOutcome]:
        errors, order = self._errors(*OutputsOutcome.stack(self.outcomes)).sort(descending=True)
        return [self.outcomes[index] for index in order[errors > 0].tolist()]

    @override
    def write_report(self, folder: Path) -> None:
        """Write predictions.csv, per_class.csv and mistakes.html."""
        self._write_images(folder, *self._table())
        write_csv(folder / "per_class.csv", self.class_columns, self._class_rows(*OutputsOutcome.stack(self.outcomes)))
