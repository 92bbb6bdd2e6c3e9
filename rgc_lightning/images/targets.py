"""What each task makes of its samples' labels: class names, strata for the split, and targets."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor

from rgc_lightning.images.labels import parts_of
from rgc_lightning.images.listing import Task, examples


class Targets:
    """One class for each image."""

    def count(self, labels: Sequence[str]) -> Counter[str]:
        """Count the images of each class."""
        return Counter(labels)

    def strata(self, labels: Sequence[str]) -> list[str]:
        """Return one class for each image, by which the split is stratified and mirroring is judged."""
        return list(labels)

    def encode(self, labels: Sequence[str], names: list[str]) -> Tensor:
        """Return class indices [N]."""
        indices = {name: index for index, name in enumerate(names)}
        return torch.tensor([indices[label] for label in labels], dtype=torch.int64)

    def why_untrainable(self, labels: Sequence[str]) -> str | None:
        found = examples(set(labels)) or "none"
        return f"Training needs images of two classes or more, but has {found}" if len(set(labels)) < 2 else None


class LabelSets(Targets):
    """Any number of labels for each image."""

    @override
    def count(self, labels: Sequence[str]) -> Counter[str]:
        return Counter(name for label in labels for name in parts_of(label))

    @override
    def strata(self, labels: Sequence[str]) -> list[str]:
        counts = self.count(labels)
        return [min(parts_of(label), key=lambda name: (counts[name], name), default="") for label in labels]

    @override
    def encode(self, labels: Sequence[str], names: list[str]) -> Tensor:
        """Return float32 [N, K], which is 1 where an image has a label."""
        counts = torch.tensor([len(parts_of(label)) for label in labels], dtype=torch.int64)
        columns = super().encode([name for label in labels for name in parts_of(label)], names)
        targets = torch.zeros(len(labels), len(names), dtype=torch.float32)
        targets[torch.repeat_interleave(counts), columns] = 1
        return targets

    @override
    def why_untrainable(self, labels: Sequence[str]) -> str | None:
        return "Every training image has the same labels" if len(set(labels)) < 2 else None


class Numbers(Targets):
    """One number or several for each image."""

    _MOST_BINS, _FEWEST_EACH, _MOST_STRATIFIED = 5, 5, 3

    @override
    def count(self, labels: Sequence[str]) -> Counter[str]:
        return Counter()

    @override
    def strata(self, labels: Sequence[str]) -> list[str]:
        """Bin one number by its quantiles, and several by their medians."""
        columns = list(zip(*(map(float, parts_of(label)) for label in labels), strict=True))[: self._MOST_STRATIFIED]
        bins = min(self._MOST_BINS if len(columns) == 1 else 2, len(labels) // self._FEWEST_EACH)
        named = []
        for values in columns:
            ordered = sorted(values)
            tops = [ordered[len(ordered) * step // bins - 1] for step in range(1, bins)] + ordered[-1:]
            named.append([f"up to {tops[bisect_left(tops, value)]:g}" for value in values])
        return [", ".join(each) for each in zip(*named, strict=True)]

    @override
    def encode(self, labels: Sequence[str], names: list[str]) -> Tensor:
        """Return float32 [N, K], in the numbers' own unit."""
        values = [list(map(float, parts_of(label))) for label in labels]
        if values and len(values[0]) != len(names):
            raise ValueError(f"The model predicts {examples(names)}, but the data has {len(values[0])} numbers a row.")
        return torch.tensor(values, dtype=torch.float32).view(-1, len(names))

    @override
    def why_untrainable(self, labels: Sequence[str]) -> str | None:
        return "Every training image has the same value" if len(set(labels)) < 2 else None


TARGETS: dict[Task, Targets] = {"multiclass": Targets(), "multilabel": LabelSets(), "regression": Numbers()}
