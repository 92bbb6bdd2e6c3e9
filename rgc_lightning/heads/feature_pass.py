"""Stream batches through a model into one feature summary for each head."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from tqdm.auto import tqdm

from rgc_lightning.gaussian import FeatureSummary
from rgc_lightning.heads.audit import LabelAudit
from rgc_lightning.heads.errors import HeadInitError
from rgc_lightning.heads.find import find_heads
from rgc_lightning.heads.labels import class_indices, find_labels, is_one_against_rest, read_pull
from rgc_lightning.heads.layers import Layer, classes_of, named_modules
from rgc_lightning.heads.loaders import Batches, length_of
from rgc_lightning.heads.norms import RunningStatistics
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.ranks import Ranks
from rgc_lightning.heads.trace import Batch, Runner, Trace, trace_to_layers, trace_to_loss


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
        self._batches_read = 0
        self.audit = LabelAudit(*next(iter(self.heads.items())))
        self.gain, self.one_against_rest = 1.0, False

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
        self.audit.all_reduce(self._ranks)

    def trace_first_batch(self) -> Trace | None:
        if self._first is None:
            return None
        return trace_to_layers(self.runner, self._prepared(self.runner, self._first, 0), self.heads, Trace())

    def _open(self, batches: Batches) -> None:
        ranks = self._ranks
        if ranks.size > 1 and not batches.sharded:
            # So that ranks with the same data also augment it alike, and can be seen to.
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(0)
        stream = ranks.own(lambda: iter(batches))
        opening = ranks.own(lambda: list(itertools.islice(stream, 1)))
        self._first = opening[0][0] if opening else None
        self._stream: Iterator[tuple[Any, Tensor | None]] = itertools.chain(opening, stream)
        self._shuffled = batches.weights is not None
        self._limit = math.inf
        self._length = length_of(batches.loader)
        if batches.limit is not None and not batches.sharded:
            self._limit = len(range(ranks.index, batches.limit, ranks.size))
        if ranks.size > 1 and not batches.sharded and len(set(ranks.gather(fingerprint(self._first)))) == 1:
            # Every rank has the same stream, so they take turns.
            self._stream = itertools.islice(self._stream, ranks.index, None, ranks.size)
            self._length = None

    def _probe(self, model: nn.Module, runners: Sequence[Runner]) -> tuple[int, list[str]] | None:
        if self._first is None:
            return None

        def attempt(runner: Runner) -> list[str] | Exception:
            try:
                return find_heads(model, runner, self._prepared(runner, self._first, 0), self._options)
            except HeadInitError:
                raise
            except Exception as error:
                return error

        outcome = attempt(runners[0])
        if not isinstance(outcome, Exception):
            return 0, outcome
        # A failure that passes by itself, such as a lack of memory, is no reason to settle for a lesser runner.
        if len(runners) > 1 and isinstance(attempt(runners[0]), Exception):
            for index, runner in enumerate(runners[1:], start=1):
                if not isinstance(heads := attempt(runner), Exception):
                    return index, heads
        outcome.add_note("This happened while RGC ran one batch to find the head. forward= chooses what it runs.")
        raise outcome

    def _new_summary(self, layer: Layer) -> FeatureSummary:
        size = layer.weight.shape[1], classes_of(layer)
        capacity = self._options.sample_rows(*size)
        return FeatureSummary(*size, capacity, layer.weight.device, self._ranks.index, self._ranks.size)

    def _prepared(self, runner: Runner, batch: Any, position: int) -> Batch:
        if batch is self._first:  # it is used again, and a step may write to its batch
            batch = apply_to_collection(batch, Tensor, Tensor.clone)
        batch = runner.prepare(batch)
        return Batch(batch, position, class_indices((self._options.get_labels or find_labels)(batch)))

    def _fetch(self) -> bool:
        self._fetched = next(self._stream, None) if self._rows_read < self._limit else None
        return self._fetched is not None

    def _trace(self, raw: Any) -> tuple[Trace, Tensor]:
        batch, is_first = self._prepared(self.runner, raw, self._batches_read), self._batches_read == 0
        self._batches_read += 1
        if self.runner.loss != "real" and not (is_first and self.runner.loss == "probe"):
            return trace_to_layers(self.runner, batch, self.heads, Trace()), batch.labels
        trace = trace_to_loss(self.runner, batch, self.heads, self._options.ignore_index, gain=is_first)
        if is_first:
            self.gain, self.one_against_rest = trace.gain, any(map(is_one_against_rest, trace.gradients.values()))
        if self.runner.loss == "probe":
            trace.gradients.clear()
        return trace, batch.labels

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

        for name, summary in self.summaries.items():
            features = trace.features.get(name)
            if features is None or len(features) != len(given) or trace.calls[name] > 1:
                raise HeadInitError(f"`{name}` did not see one row for each of a batch's {len(given)} labels.")
            given, weights = (column.to(features.device, non_blocking=True) for column in (given, weights))
            labels, counted = given, weights * (given != self._options.ignore_index)
            is_main = name == next(iter(self.heads))
            if name in trace.gradients:
                pull = read_pull(trace.gradients[name])
                labels, counted = pull.classes, counted * pull.strength / pull.strength.mean().clamp(min=1e-30)
                if is_main:
                    self.audit.compare(given, pull, counted > 0, trace.out_of_range)
            if is_main and not self._shuffled:
                self.audit.note_order(labels)
            summary.update(features, labels, counted)


def fingerprint(batch: Any) -> str:
    sums: list[float] = []
    apply_to_collection(batch, Tensor, lambda tensor: sums.append(float(tensor.cpu().double().sum())))
    return repr(sums)
