"""Read a user's training data without touching the loader that training will use.

Iterating that loader would advance its generator, and with persistent workers would eat into the first epoch.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.heads.sampling import Selection, known_labels, select
from rgc_lightning.heads.state import parts_of_data

# Their own `__iter__` adds nothing to the batches: it keeps workers alive, or records the position.
_PLAIN_SUBCLASSES = ("MultiEpochsDataLoader", "StatefulDataLoader")
_COPIED_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


@dataclass(frozen=True)
class Batches:
    """The batches of a feature pass.

    Attributes:
        loader: Yields them.
        weights: For each batch, how many training rows each of its rows stands for; zero for padding. None if the rows
            were not chosen here, in which case they may come in any order.
        limit: The most rows to read over all ranks.
        sharded: Whether this rank's share has been taken already, `limit` included.
    """

    loader: Iterable[Any]
    weights: list[Tensor] | None
    limit: int | None
    sharded: bool = False

    def __iter__(self) -> Iterator[tuple[Any, Tensor | None]]:
        weights = itertools.repeat(None) if self.weights is None else self.weights
        return (pair for pair in zip(self.loader, weights, strict=False) if pair[0] is not None)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a stream, or a DataLoader over one
        return None


def plain_loader(loader: Any) -> DataLoader | None:
    """Return the DataLoader that `loader` is, or prefetches from, if a copy of it gives the same batches."""
    if type(loader).__name__ == "PrefetchLoader":
        return plain_loader(loader.loader)
    if not isinstance(loader, DataLoader):
        return None
    if type(loader).__iter__ is not DataLoader.__iter__ and type(loader).__name__ not in _PLAIN_SUBCLASSES:
        return None
    if isinstance(loader.dataset, IterableDataset):
        return None if any(isinstance(part, Iterator) for part in parts_of_data(loader.dataset)) else loader
    return loader


def private_batches(
    loader: Iterable[Any], limit: int | None, ranks: Ranks, same_on_all_ranks: bool, by_class: bool = True
) -> Batches:
    """Return batches like `loader`'s, from a private copy if it is a plain loader and from itself if not.

    `by_class` says that a sample has one class, so that a `limit` can spare the rare ones.
    """
    plain = plain_loader(loader)
    if plain is None:
        return Batches(loader, None, limit)
    settings = {name: getattr(plain, name) for name in _COPIED_SETTINGS}
    settings["generator"] = torch.Generator().manual_seed(0)

    weights, sharded = None, False
    if isinstance(plain.dataset, IterableDataset):
        settings |= {"batch_size": plain.batch_size, "drop_last": plain.drop_last}
    elif (found := _population(plain)) is not None:
        population, batching = found
        sharded = same_on_all_ranks or hasattr(batching.sampler, "num_replicas")
        needs_labels = by_class and limit is not None and limit < len(population.indices)
        selection = select(population, known_labels(plain.dataset) if needs_labels else None, limit)
        if sharded:
            # Equal shares, because a step that gathers from all ranks needs their batches to be of one size.
            selection = Selection(*(column[ranks.index :: ranks.size] for column in _padded(selection, ranks.size)))
        settings["batch_sampler"], weights = _into_batches(selection, batching.batch_size, batching.drop_last)
    elif plain.batch_sampler is None:
        settings |= {"batch_size": None, "sampler": _copy_of(plain.sampler, plain)}
    else:
        # A custom batch sampler may group rows for a reason, such as equal image sizes, so its batches stay whole.
        settings["batch_sampler"] = _copy_of(plain.batch_sampler, plain)

    private: Any = DataLoader(plain.dataset, **settings)
    if plain is not loader:
        private, inner = copy.copy(loader), private
        private.loader = inner
    return Batches(private, weights, limit, sharded)


def _copy_of(sampler: Any, loader: DataLoader) -> Any:
    """Copy `sampler` with its generator and position, but not the data."""
    return copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})


def _population(loader: DataLoader) -> tuple[Selection, BatchSampler] | None:
    """Return the rows that `loader` draws from over all ranks, and its batching, unless it has its own way to batch."""
    batching: Any = loader.batch_sampler
    if type(loader).__name__ == "MultiEpochsDataLoader":
        batching = batching.sampler
    if type(batching).__name__ != "BatchSampler":
        return None
    sampler = batching.sampler
    if type(sampler) is WeightedRandomSampler:
        drawn = sampler.weights.nonzero().flatten()
        return Selection(drawn, (sampler.weights[drawn] / sampler.weights.max()).float()), batching
    if type(sampler) in (RandomSampler, SequentialSampler):
        draws: Any = range(len(sampler.data_source))
    elif type(sampler).__name__ == "DistributedSamplerWrapper":
        draws = _draw(_copy_of(sampler.dataset, loader), len(sampler.dataset))
    elif type(sampler).__name__ in ("DistributedSampler", "OrderedDistributedSampler", "RepeatAugSampler"):
        draws = range(len(sampler.dataset))
    elif hasattr(sampler, "num_replicas"):
        return None  # only its maker knows which rows the other ranks get
    else:
        draws = _draw(_copy_of(sampler, loader), len(sampler if isinstance(sampler, Sized) else loader.dataset))  # type: ignore[arg-type]
    if isinstance(draws, range):
        return Selection(torch.arange(len(draws)), torch.ones(len(draws), dtype=torch.float32)), batching
    if not all(hasattr(index, "__index__") for index in draws):
        return None
    indices, repeats = torch.tensor([int(index) for index in draws], dtype=torch.int64).unique(return_counts=True)
    return Selection(indices, repeats.float()), batching


def _draw(sampler: Iterable[Any], count: int) -> list[Any]:
    # One seed for all ranks, which have to agree on the rows before they share them out.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return list(itertools.islice(sampler, count))


def _padded(selection: Selection, multiple: int) -> Selection:
    """Repeat rows, with a weight of zero, up to a `multiple`."""
    indices, weights = selection
    padding = torch.arange(-len(indices) % multiple) % max(1, len(indices))
    return Selection(torch.cat([indices, indices[padding]]), torch.cat([weights, 0 * weights[padding]]))


def _into_batches(selection: Selection, batch_size: int, full_only: bool) -> tuple[list[list[int]], list[Tensor]]:
    """Cut `selection` into batches that the user's code is used to, and that batch statistics can be taken from."""
    indices, weights = selection
    if len(indices) == 0:
        return [], []
    whole, rest = divmod(len(indices), batch_size)
    sizes = [batch_size] * whole
    if rest and full_only:
        indices, weights = _padded(selection, batch_size)
        sizes.append(batch_size)
    elif whole and 2 * rest <= batch_size:
        sizes[-1] += rest
    else:
        sizes.append(rest)
    return [batch.tolist() for batch in indices.split(sizes)], list(weights.split(sizes))
