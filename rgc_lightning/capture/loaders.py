"""Choose the samples of the feature pass, and read them without touching the loader that training will use.

Iterating that loader would advance its generator, and with persistent workers would eat into the first epoch.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import parts_of_data
from rgc_lightning.gaussian.summary import places_in_class

# Their own `__iter__` adds nothing to the batches: it keeps workers alive, or records the position.
_PLAIN_SUBCLASSES = ("MultiEpochsDataLoader", "StatefulDataLoader")
_LABEL_ATTRIBUTES = ("targets", "labels", "_labels", "y")
_COPIED_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


class Selection(NamedTuple):
    indices: Tensor  # [N], distinct but for padding
    weights: Tensor  # [N], how many training samples each stands for; zero for padding


class Samples(NamedTuple):
    """What is known of a batch's samples beside the batch itself. Both are [B], on the CPU."""

    weights: Tensor
    groups: Tensor | None = None  # equal for samples that are near-duplicates


@dataclass(frozen=True)
class Batches:
    """The batches of a feature pass.

    Attributes:
        loader: Yields them.
        samples: For each batch. None if the samples were not chosen here, in which case they may come in any order.
        population: How many samples they were chosen from.
        sharded: Whether this rank's share has been taken already.
    """

    loader: Iterable[Any]
    samples: list[Samples] | None = None
    population: int = 0
    sharded: bool = False

    def __iter__(self) -> Iterator[tuple[Any, Samples | None]]:
        samples = itertools.repeat(None) if self.samples is None else self.samples
        return (pair for pair in zip(self.loader, samples, strict=False) if pair[0] is not None)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a stream, or a DataLoader over one
        return None


def plain_loader(loader: Any) -> data.DataLoader | None:
    """Return the DataLoader that `loader` is, or prefetches from, if a copy of it gives the same batches."""
    if type(loader).__name__ == "PrefetchLoader":
        return plain_loader(loader.loader)
    if not isinstance(loader, data.DataLoader):
        return None
    if type(loader).__iter__ is not data.DataLoader.__iter__ and type(loader).__name__ not in _PLAIN_SUBCLASSES:
        return None
    if isinstance(loader.dataset, data.IterableDataset):
        return None if any(isinstance(part, Iterator) for part in parts_of_data(loader.dataset)) else loader
    return loader


def private_batches(loader: Any, limit: int | None, by_class: bool, ranks: Ranks, same_on_all_ranks: bool) -> Batches:
    """Return batches like `loader`'s, from a private copy if it is a plain loader and from itself if not.

    `limit` bounds the samples over all ranks, and `by_class` says that each has one class, so that
    rare classes can be spared.
    """
    plain = plain_loader(loader)
    if plain is None:
        return Batches(loader)
    settings = {name: getattr(plain, name) for name in _COPIED_SETTINGS}
    settings["generator"] = torch.Generator(torch.get_default_device()).manual_seed(0)

    samples, size, sharded = None, 0, False
    with torch.device("cpu"):
        if isinstance(plain.dataset, data.IterableDataset):
            settings |= {"batch_size": plain.batch_size, "drop_last": plain.drop_last}
        elif (found := _population(plain)) is not None:
            population, batching = found
            size, sharded = len(population.indices), same_on_all_ranks or hasattr(batching.sampler, "num_replicas")
            needs_labels = by_class and limit is not None and limit < size
            selection = _select(population, known_labels(plain.dataset) if needs_labels else None, limit)
            if sharded:
                # Equal shares, because a step that gathers from all ranks needs their batches to be of one size.
                selection = Selection(*(column[ranks.index :: ranks.size] for column in _padded(selection, ranks.size)))
            parts = _into_batches(selection, batching.batch_size, batching.drop_last)
            groups = known_labels(plain.dataset, ("groups",))
            samples = [Samples(part.weights, None if groups is None else groups[part.indices]) for part in parts]
            settings["batch_sampler"] = [part.indices.tolist() for part in parts]
        elif plain.batch_sampler is None:
            settings |= {"batch_size": None, "sampler": _copy_of(plain.sampler, plain)}
        else:
            # A custom batch sampler may group samples for a reason, such as equal sizes, so its batches stay whole.
            settings["batch_sampler"] = _copy_of(plain.batch_sampler, plain)

    private: Any = data.DataLoader(plain.dataset, **settings)
    if plain is not loader:
        private, inner = copy.copy(loader), private
        private.loader = inner
    return Batches(private, samples, size, sharded)


def known_labels(dataset: Any, names: tuple[str, ...] = _LABEL_ATTRIBUTES) -> Tensor | None:
    """Return the whole number [len(dataset)] that a data set holds for each sample under one of `names`."""
    if isinstance(dataset, data.Subset):
        labels = known_labels(dataset.dataset, names)
        return None if labels is None else labels[torch.as_tensor(dataset.indices)]
    if isinstance(dataset, data.ConcatDataset):
        parts = [labels for part in dataset.datasets if (labels := known_labels(part, names)) is not None]
        return torch.cat(parts) if len(parts) == len(dataset.datasets) else None

    places: list[Any] = [getattr(dataset, name, None) for name in names]
    if names is _LABEL_ATTRIBUTES:
        places += dataset.tensors[1:2] if isinstance(dataset, data.TensorDataset) else []
        pairs = getattr(getattr(dataset, "reader", dataset), "samples", None)  # timm keeps them in its reader
        if isinstance(pairs, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            places.append([label for _, label in pairs])
    for place in places:
        if hasattr(place, "__len__") and len(place) == len(dataset) and math.prod(getattr(place, "shape", ())[1:]) == 1:
            values = np.asarray(place.cpu().double() if isinstance(place, Tensor) else place, dtype=object)
            if values.size == len(dataset) and all(isinstance(value, int | float | np.number) for value in values.flat):
                return torch.from_numpy(values.astype(np.int64).reshape(-1))
            if names is not _LABEL_ATTRIBUTES and all(isinstance(value, str) for value in values.flat):
                return torch.from_numpy(np.unique(values, return_inverse=True)[1].reshape(-1))
    return None


def _select(population: Selection, labels: Tensor | None, limit: int | None) -> Selection:
    """Return at most `limit` samples in a seeded random order.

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


def _copy_of(sampler: Any, loader: data.DataLoader) -> Any:
    """Copy `sampler` with its generator and position, but not the data."""
    return copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})


def _population(loader: data.DataLoader) -> tuple[Selection, data.BatchSampler] | None:
    """Return the samples that `loader` draws from over all ranks, and its batching, unless that is custom."""
    batching: Any = loader.batch_sampler
    if type(loader).__name__ == "MultiEpochsDataLoader":
        batching = batching.sampler
    if type(batching).__name__ != "BatchSampler":
        return None
    sampler = batching.sampler
    if type(sampler) is data.WeightedRandomSampler:
        drawn = sampler.weights.nonzero().flatten()
        return Selection(drawn, (sampler.weights[drawn] / sampler.weights.max()).float()), batching
    if type(sampler) in (data.RandomSampler, data.SequentialSampler):
        draws: Any = range(len(sampler.data_source))
    elif type(sampler).__name__ == "DistributedSamplerWrapper":
        draws = _draw(_copy_of(sampler.dataset, loader), len(sampler.dataset))
    elif type(sampler).__name__ in ("DistributedSampler", "OrderedDistributedSampler", "RepeatAugSampler"):
        draws = range(len(sampler.dataset))
    elif hasattr(sampler, "num_replicas"):
        return None  # only its maker knows which samples the other ranks get
    else:
        draws = _draw(_copy_of(sampler, loader), len(sampler if isinstance(sampler, Sized) else loader.dataset))  # type: ignore[arg-type]
    if isinstance(draws, range):
        return Selection(torch.arange(len(draws)), torch.ones(len(draws), dtype=torch.float32)), batching
    if not all(hasattr(index, "__index__") for index in draws):
        return None
    indices, repeats = torch.tensor([int(index) for index in draws], dtype=torch.int64).unique(return_counts=True)
    return Selection(indices, repeats.float()), batching


def _draw(sampler: Iterable[Any], count: int) -> list[Any]:
    # One seed for all ranks, which have to agree on the samples before they share them out.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return list(itertools.islice(sampler, count))


def _padded(selection: Selection, multiple: int) -> Selection:
    """Repeat samples, with a weight of zero, up to a `multiple`."""
    indices, weights = selection
    padding = torch.arange(-len(indices) % multiple) % max(1, len(indices))
    return Selection(torch.cat([indices, indices[padding]]), torch.cat([weights, 0 * weights[padding]]))


def _into_batches(selection: Selection, batch_size: int, full_only: bool) -> list[Selection]:
    """Cut `selection` into batches that the user's code is used to, and that batch statistics can be taken from."""
    indices, weights = selection
    if len(indices) == 0:
        return []
    whole, rest = divmod(len(indices), batch_size)
    sizes = [batch_size] * whole
    if rest and full_only:
        indices, weights = _padded(selection, batch_size)
        sizes.append(batch_size)
    elif whole and 2 * rest <= batch_size:
        sizes[-1] += rest
    else:
        sizes.append(rest)
    return list(map(Selection, indices.split(sizes), weights.split(sizes)))
