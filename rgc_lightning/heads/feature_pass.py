"""Stream batches through a model into one feature summary for each head."""

import itertools
import math
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from tqdm.auto import tqdm

from rgc_lightning.gaussian import FeatureSummary
from rgc_lightning.heads.errors import HeadInitError
from rgc_lightning.heads.find import find_heads
from rgc_lightning.heads.labels import class_indices, find_labels, pulled_classes
from rgc_lightning.heads.layers import Layer, classes_of, named_modules, outputs_of
from rgc_lightning.heads.loaders import Batches
from rgc_lightning.heads.norms import RunningStatistics
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.ranks import Ranks
from rgc_lightning.heads.state import device_of
from rgc_lightning.heads.trace import Runner, Trace, trace_to_layers, trace_to_loss


class FeaturePass:
    """Finds the heads on the first batch, with the first of `runners` that works, and then reads all batches."""

    def __init__(
        self, model: nn.Module, batches: Batches, runners: Sequence[Runner], options: Options, ranks: Ranks
    ) -> None:
        self._options, self._ranks = options, ranks
        self._open(batches)
        found = [each for each in ranks.each(lambda: self._probe(model, runners)) if each is not None]
        if not found:
            raise HeadInitError("The training loader is empty: it gave no batch to solve the head from.")
        self.runner = runners[found[0][0]]
        modules: dict[str, Any] = named_modules(model)
        self.heads: dict[str, Layer] = {name: modules[name] for name in found[0][1]}
        self.summaries = {name: self._new_summary(layer) for name, layer in self.heads.items()}
        self._rows_read = 0
        self._fetched: tuple[Any, Tensor | None] | None = None
        # Rows that the loss gave another label than the batch did; pairs of rows in a batch; those of one class.
        self._tally = torch.zeros(3, dtype=torch.int64, device=device_of(model))

    def run(self, running: RunningStatistics, progress: bool) -> None:
        """Read this rank's batches, in step with the other ranks."""
        with tqdm(desc="RGC features", total=self._length, disable=not progress, leave=False, unit="batch") as bar:
            while any(self._ranks.each(self._fetch)):
                self._ranks.each(lambda: self._step(running))
                bar.update()
        for summary in self.summaries.values():
            self._ranks.each(summary.finish)
            if self._ranks.size > 1:
                summary.all_reduce(self._ranks.sum, self._ranks.gather)
        self.relabelled_rows, self._pairs, self._same_class_pairs = self._ranks.sum(self._tally).tolist()

    def came_sorted_by_class(self) -> bool:
        """Return whether the rows of a batch share a class far more often than shuffling would make them."""
        counts = next(iter(self.summaries.values())).statistics.counts.double()
        by_chance = float((counts / counts.sum()).square().sum())
        return self._same_class_pairs > self._pairs * (1 + by_chance) / 2

    def trace_first_batch(self) -> Trace | None:
        if self._first is None:
            return None
        return trace_to_layers(self.runner, *self._prepared(self.runner, self._first), self.heads, Trace())

    def _open(self, batches: Batches) -> None:
        ranks, stream = self._ranks, iter(batches)
        opening = ranks.own(lambda: list(itertools.islice(stream, 1)))
        self._first = opening[0][0] if opening else None
        self._stream: Iterator[tuple[Any, Tensor | None]] = itertools.chain(opening, stream)
        self._shuffled = batches.weights is not None
        self._limit = math.inf
        self._length = _length_of(batches.loader)
        if batches.limit is not None and not batches.sharded:
            self._limit = len(range(ranks.index, batches.limit, ranks.size))
        if ranks.size > 1 and not batches.sharded and len(set(ranks.gather(_fingerprint(self._first)))) == 1:
            # Every rank has the same stream, so they take turns.
            self._stream = itertools.islice(self._stream, ranks.index, None, ranks.size)
            self._length = None

    def _probe(self, model: nn.Module, runners: Sequence[Runner]) -> tuple[int, list[str]] | None:
        if self._first is None:
            return None
        failures = []
        for index, runner in enumerate(runners):
            try:
                return index, find_heads(model, runner, *self._prepared(runner, self._first), self._options)
            except HeadInitError:
                raise
            except Exception as error:
                failures.append(error)
        raise failures[0]

    def _new_summary(self, layer: Layer) -> FeatureSummary:
        size = layer.weight.shape[1], classes_of(layer)
        capacity = self._options.sample_rows(*size)
        return FeatureSummary(*size, capacity, layer.weight.device, self._ranks.index, self._ranks.size)

    def _prepared(self, runner: Runner, batch: Any) -> tuple[Any, Tensor]:
        if batch is self._first:  # it is used again, and a step may write to its batch
            batch = apply_to_collection(batch, Tensor, Tensor.clone)
        batch = runner.prepare(batch)
        return batch, class_indices((self._options.get_labels or find_labels)(batch))

    def _fetch(self) -> bool:
        self._fetched = next(self._stream, None) if self._rows_read < self._limit else None
        return self._fetched is not None

    def _trace(self, batch: Any) -> tuple[Trace, Tensor]:
        batch, labels = self._prepared(self.runner, batch)
        if self.runner.loss == "real":
            return trace_to_loss(self.runner, batch, labels, self.heads, self._options.ignore_index), labels
        return trace_to_layers(self.runner, batch, labels, self.heads, Trace()), labels

    def _step(self, running: RunningStatistics) -> None:
        if self._fetched is not None:
            self._read(*self._fetched, running)
        elif self._first is not None:
            # Steps may hold collectives, such as SyncBatchNorm's, in which the busy ranks would wait for this one.
            self._trace(self._first)

    def _read(self, batch: Any, weights: Tensor | None, running: RunningStatistics) -> None:
        trace, given = self._trace(batch)
        if self.runner.loss == "real" and not trace.gradients:
            return  # the step skipped this batch
        if weights is None or len(weights) != len(given):  # a collate function may drop or multiply rows
            weights = torch.ones(len(given), dtype=torch.float32)
        weights = weights * (self._rows_read + (weights > 0).cumsum(0) <= self._limit)
        rows = int(weights.count_nonzero())
        self._rows_read += rows
        running.add_last_batch(rows)

        for position, name in enumerate(self.heads):
            features = trace.features.get(name)
            if features is None or len(features) != len(given) or trace.calls[name] > 1:
                raise HeadInitError(f"`{name}` did not see one row for each of a batch's {len(given)} labels.")
            labels, counted, relabelled = self._labels_for(name, trace, given.to(features.device, non_blocking=True))
            self.summaries[name].update(features, labels, weights.to(features.device, non_blocking=True) * counted)
            if position == 0:
                self._tally[0] += relabelled.sum().to(self._tally.device)
                if not self._shuffled:
                    some = labels[:256, None]
                    self._tally[1] += len(some) * (len(some) - 1)
                    self._tally[2] += ((some == some.T).sum() - len(some)).to(self._tally.device)

    def _labels_for(self, name: str, trace: Trace, given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows' labels, which rows count, and which of them the loss mixed or renumbered."""
        counted = given != self._options.ignore_index
        if name not in trace.gradients:
            return given, counted, torch.zeros_like(counted)
        labels, pulls = pulled_classes(trace.gradients[name])
        counted &= pulls > 0
        if outputs_of(self.heads[name]) == 1 and (given.abs() * counted).max() > 1:
            raise HeadInitError(f"`{name}` has one output, but its labels go past 1: regression has no class means.")
        return labels, counted, counted & ((labels != given) | (pulls > 1))


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # a DataLoader over a stream of unknown length
        return None


def _fingerprint(batch: Any) -> str:
    sums: list[float] = []
    apply_to_collection(batch, Tensor, lambda tensor: sums.append(float(tensor.cpu().double().sum())))
    return repr(sums)
