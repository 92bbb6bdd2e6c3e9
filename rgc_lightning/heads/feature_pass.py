"""Stream batches through a model into one summary for each head, in step with the other ranks."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from tqdm.auto import tqdm

from rgc_lightning.capture.errors import HeadInitError, SkippedBatch
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.gaussian import FeatureSummary, LinearHead, Solution
from rgc_lightning.gaussian.folds import ImageFolds
from rgc_lightning.heads.layers import Layer, named_modules
from rgc_lightning.heads.loaders import Batches, length_of
from rgc_lightning.heads.norms import RunningStatistics
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.report import HeadReport
from rgc_lightning.heads.trace import Runner, Trace

Summary = TypeVar("Summary", FeatureSummary, ImageFolds)
_PROBED_BATCHES = 8


class FeaturePass(ABC, Generic[Summary]):
    """Finds the heads on the first batch, with the first of `runners` that works, and then reads all batches.

    A subclass says how its kind of model turns a batch into rows, and those into a head.
    """

    summaries: dict[str, Summary]

    def __init__(
        self, model: nn.Module, batches: Batches, runners: Sequence[Runner], options: Options, ranks: Ranks
    ) -> None:
        self._model, self._options, self._ranks = model, options, ranks
        self._open(batches)
        found = [each for each in ranks.each(lambda: self._probe(runners)) if each is not None]
        if not found:
            raise HeadInitError("The training loader is empty: it gave no batch to solve the head from.")
        self.runner = runners[found[0][0]]
        modules: dict[str, Any] = named_modules(model)
        self.heads: dict[str, Layer] = {name: modules[name] for name in found[0][1]}
        self._samples_read = 0
        self._fetched: tuple[Any, Tensor | None] | None = None

    def run(self, running: RunningStatistics, progress: bool) -> None:
        """Read this rank's batches, in step with the other ranks."""
        self._running: RunningStatistics = running
        positions = itertools.count()
        with tqdm(desc="RGC features", total=self._length, disable=not progress, leave=False, unit="batch") as bar:
            while any(self._ranks.each(self._fetch)):
                self._ranks.each(lambda: self._step(next(positions)))
                bar.update()
        for summary in self.summaries.values():
            self._ranks.each(summary.finish)
            if self._ranks.size > 1:
                summary.all_reduce(self._ranks.sum, self._ranks.gather)

    @abstractmethod
    def describe(self, uses_batch_statistics: bool) -> HeadReport:
        """Return what is known before the solve, or raise if the rows cannot give a right head. All ranks call it."""

    @abstractmethod
    def is_trained(self, name: str) -> bool:
        """Return whether the head `name` fits its rows too well to be a fresh one."""

    @abstractmethod
    def solve(self, name: str, options: Options, reference: LinearHead | None) -> Solution:
        """Return the new head for the layer `name`."""

    @abstractmethod
    def trace_first_batch(self) -> Trace | None:
        """Return rows of the first batch with the heads' present outputs for them; None on a rank with no batch."""

    @abstractmethod
    def _find_heads(self, runner: Runner, batch: Any, position: int) -> list[str]:
        """Return the names of the heads, or raise `SkippedBatch`."""

    @abstractmethod
    def _read(self, batch: Any, position: int, weights: Tensor | None) -> None:
        """Add a batch's rows to the summaries, under the weights that `_admit` gives its samples."""

    @abstractmethod
    def _idle(self, batch: Any, position: int) -> None:
        """Run a batch as `_read` does, and keep nothing."""

    def _open(self, batches: Batches) -> None:
        ranks = self._ranks
        if ranks.size > 1 and not batches.sharded:
            # So that ranks with the same data also augment it alike, and can be seen to.
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(0)
        stream = ranks.own(lambda: iter(batches))
        opening = ranks.own(lambda: list(itertools.islice(stream, 1)))
        self._first = opening[0][0] if opening else None
        self._first_position = 0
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

    def _probe(self, runners: Sequence[Runner]) -> tuple[int, list[str]] | None:
        if self._first is None:
            return None
        tried: list[tuple[Any, Tensor | None]] = []
        while True:
            try:
                found = self._choose_runner(runners)
            except SkippedBatch:
                self._first_position += 1
                tried += itertools.islice(self._stream, self._first_position + 1 - len(tried))
                if not self._first_position < len(tried) <= _PROBED_BATCHES:
                    raise
                self._first = tried[-1][0]
            else:
                self._stream = itertools.chain(tried, self._stream)
                return found

    def _choose_runner(self, runners: Sequence[Runner]) -> tuple[int, list[str]]:
        def attempt(runner: Runner) -> list[str] | Exception:
            try:
                return self._find_heads(runner, self._first, self._first_position)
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

    def _prepared(self, runner: Runner, batch: Any) -> Any:
        if batch is self._first:  # it is used again, and a step may write to its batch
            batch = apply_to_collection(batch, Tensor, Tensor.clone, allow_frozen=True)
        return runner.prepare(batch)

    def _fetch(self) -> bool:
        self._fetched = next(self._stream, None) if self._samples_read < self._limit else None
        return self._fetched is not None

    def _step(self, position: int) -> None:
        if self._fetched is not None:
            self._read(self._fetched[0], position, self._fetched[1])
        elif self._first is not None:
            # Steps may hold collectives, such as SyncBatchNorm's, in which the busy ranks would wait for this one.
            self._idle(self._first, position)

    def _admit(self, weights: Tensor | None, size: int) -> Tensor:
        """Count the batch of `size` samples that has just run, and return their weights: zero past the limit."""
        if weights is None or len(weights) != size:  # a collate function may drop or multiply samples
            weights = torch.ones(size, dtype=torch.float32)
        weights = weights * (self._samples_read + (weights > 0).cumsum(0) <= self._limit)
        admitted = int(weights.count_nonzero())
        self._samples_read += admitted
        self._running.add_last_batch(admitted)
        return weights


def fingerprint(batch: Any) -> str:
    sums: list[float] = []
    apply_to_collection(
        batch, Tensor, lambda tensor: sums.append(float(tensor.cpu().double().sum())), allow_frozen=True
    )
    return repr(sums)
