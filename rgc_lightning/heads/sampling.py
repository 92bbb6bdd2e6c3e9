"""Which rows of a map-style data set the feature pass reads."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from rgc_lightning.gaussian.summary import places_in_class


class Selection(NamedTuple):
    indices: Tensor  # [N], distinct
    weights: Tensor  # [N], how many training rows each stands for


class RunLength(NamedTuple):
    """In samples; infinite if unknown."""

    training: float  # what the run will train on, repeats included
    epoch_limit: float  # what an epoch is cut down to, as by `limit_train_batches`


UNKNOWN_RUN = RunLength(math.inf, math.inf)
MaxSamples = int | Literal["auto"] | None


def row_limit(max_samples: MaxSamples, num_classes: int, training: float, epoch_limit: float = math.inf) -> int | None:
    """Return the most samples that a classifier's pass reads before a run of this `RunLength`."""
    return _auto_limit(2048, 20_000, num_classes, training, epoch_limit) if max_samples == "auto" else max_samples


def image_limit(max_samples: MaxSamples, num_classes: int, training: float, epoch_limit: float) -> int | None:
    """Return the same for a detector, whose images each cost more and give many rows."""
    return _auto_limit(256, 2000, num_classes, training, epoch_limit) if max_samples == "auto" else max_samples


def _auto_limit(fewest: int, most: int, num_classes: int, training: float, epoch_limit: float) -> int:
    """A forward pass costs a third of a training step, so half the training samples add a sixth to the run at most."""

    def limit(classes: int) -> int:
        return int(min(max(most, 20 * classes), max(fewest, 10 * classes, training / 2)))

    return int(epoch_limit) if epoch_limit < limit(0) else limit(num_classes)


def select(population: Selection, labels: Tensor | None, limit: int | None) -> Selection:
    """Return at most `limit` rows in a seeded random order.

    If the data set's `labels` are known, half of the limit is shared equally among the classes, so that rare ones
    survive, and the weights undo that in the priors.
    """
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(population.indices), generator=generator)
    indices, weights = population.indices[order], population.weights[order]
    if limit is None or len(indices) <= limit or labels is None:
        return Selection(indices[:limit], weights[:limit])

    _, classes, counts = labels[indices].unique(return_inverse=True, return_counts=True)
    quota = max(1, limit // (2 * len(counts)))
    kept = places_in_class(classes).clamp(max=quota).argsort(stable=True)[:limit]
    kept = kept[torch.randperm(len(kept), generator=generator)]
    kept_classes = classes[kept]
    coverage = kept_classes.bincount(weights[kept], len(counts)) / classes.bincount(weights)
    return Selection(indices[kept], (weights[kept] / coverage[kept_classes]).float())


def known_labels(dataset: Any) -> Tensor | None:
    """Return a data set's labels as class numbers [len(dataset)] if it holds them somewhere usual, reading no row."""
    if isinstance(dataset, Subset):
        labels = known_labels(dataset.dataset)
        return None if labels is None else labels[torch.as_tensor(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [labels for part in dataset.datasets if (labels := known_labels(part)) is not None]
        return torch.cat(parts) if len(parts) == len(dataset.datasets) else None

    places: list[Any] = [getattr(dataset, name, None) for name in ("targets", "labels", "_labels", "y")]
    if isinstance(dataset, TensorDataset):
        places += dataset.tensors[1:2]
    pairs = getattr(getattr(dataset, "reader", dataset), "samples", None)  # timm keeps them in its reader
    if isinstance(pairs, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        places.append([label for _, label in pairs])
    for place in places:
        if hasattr(place, "__len__") and len(place) == len(dataset):
            values = np.asarray(place.cpu().double() if isinstance(place, Tensor) else place, dtype=object)
            if values.size == len(dataset) and all(isinstance(value, int | float | np.number) for value in values.flat):
                return torch.from_numpy(values.astype(np.int64).reshape(-1))
    return None
