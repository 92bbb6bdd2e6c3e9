"""The feature pass: find the heads on the first batch, and stream all batches into their tasks."""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgc_lightning.capture.layers import is_within, layers_of
from rgc_lightning.capture.loaders import Samples, length_of, private_batches
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import fingerprint, pass_modes
from rgc_lightning.capture.trace import REUSED_BATCHES, Counts, cloned
from rgc_lightning.console import progress
from rgc_lightning.errors import HeadInitError
from rgc_lightning.heads.detectors import DetectorReader, find_detector
from rgc_lightning.heads.find import StepReader, adapter_types, raise_faults
from rgc_lightning.heads.job import Job
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.tasks.task import Reading, Task

_ROUND = 16  # batches between two meetings of the ranks, on a stream of unknown length


class FeaturePass(NamedTuple):
    tasks: dict[str, Task]
    first: list[tuple[Any, int, Reading]]  # the first batches, to verify on
    images: int | None  # for a detector
    in_loss: set[Tensor]  # the parameters that the loss trains
    statistics: dict[Tensor, Tensor]  # the norm layers' new running statistics
    notes: tuple[str, ...]


class Stream:
    """This rank's share of at most `limit` samples of `loader`, with rare classes spared if they are `by_class`."""

    def __init__(self, job: Job, loader: Any, limit: int | None, by_class: bool) -> None:
        self._job, self._loader, self._ranks = job, loader, job.ranks
        self.samples_read = self._rows_seen = self._batches_seen = 0
        self._is_side_by_side: bool | None = None
        self._open(limit, by_class)

    def _open(self, limit: int | None, by_class: bool) -> None:
        ranks, self._limit, self._by_class = self._ranks, limit, by_class
        is_same = self._job.same_on_all_ranks
        self._batches = ranks.own(partial(private_batches, self._loader, limit, by_class, ranks, is_same))
        may_be_same = ranks.size > 1 and not self._batches.sharded
        if may_be_same:  # so that ranks with the same data also augment it alike, and can be seen to
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(0)
        self._rest = ranks.own(lambda: iter(self._batches))
        self._peeked = ranks.own(lambda: list(itertools.islice(self._rest, 1)))
        self._takes_turns = may_be_same and len(set(ranks.gather(fingerprint(self._peeked)))) == 1

    def peek(self) -> Iterator[tuple[Any, int]]:
        """Yield the first batches with their indices, and leave them in the stream."""
        for index in range(REUSED_BATCHES):
            self._peeked += itertools.islice(self._rest, max(0, index + 1 - len(self._peeked)))
            if index < len(self._peeked):
                yield self._peeked[index][0], index

    def choose(self, limit: int | None, by_class: bool) -> None:
        """Choose the samples again if, now that the heads are known, that gives other ones."""
        is_cut = self._batches.population > min(limit or math.inf, self._limit or math.inf)
        if any(self._ranks.gather(is_cut and (limit, by_class) != (self._limit, self._by_class))):
            self._open(limit, by_class)
        self._limit = limit

    def run(self, read: Callable[[Any, int], Reading | None], add: Callable[[Reading, Samples], None]) -> None:
        """Call `add` with what `read` makes of each batch and its index, and with the batch's samples."""
        ranks, batches = self._ranks, self._batches
        turns = ranks.size if self._takes_turns else 1
        stream = itertools.islice(itertools.chain(self._peeked, self._rest), ranks.index % turns, None, turns)
        length = length_of(batches.loader)
        self._length = math.inf if length is None else len(range(ranks.index % turns, length, turns))
        is_whole = self._limit is None or batches.sharded
        self._share = math.inf if is_whole else len(range(ranks.index, self._limit or 0, ranks.size))
        self._is_over = False
        bar = progress(None, "RGC features", self._length, "batches", disable=ranks.index or not self._job.progress)

        def advance() -> bool:
            batch, samples = next(stream, (None, None)) if self.samples_read < self._share else (None, None)
            self._is_over = batch is None
            if not self._is_over:
                if (reading := read(batch, self._batches_seen)) is not None:
                    add(reading, self._admit(samples, reading))
                self._batches_seen += 1
                bar.update()
            return not self._is_over

        def run_round(steps: int) -> int:
            done = 0
            try:
                while done < steps and advance():
                    done += 1
            finally:
                # Steps may hold collectives, such as SyncBatchNorm's, in which the busy ranks would wait for this one.
                for _ in range(steps - done if ranks.size > 1 and self._peeked else 0):
                    with suppress(Exception):  # a failure that matters is already on its way
                        read(cloned(self._peeked[0][0]), self._batches_seen)
            return self._steps_left()

        with bar:
            steps = max(ranks.gather(self._steps_left()))
            while steps:
                steps = max(ranks.each(partial(run_round, steps)))

    def _steps_left(self) -> int:
        if self._is_over or self.samples_read >= self._share:
            return 0
        if self._batches.samples is None:
            return int(min(_ROUND, max(1, (self._length or math.inf) - self._batches_seen)))
        to_limit = (self._share - self.samples_read) / len(self._batches.samples[0].weights) if self._length else 0
        return math.ceil(min(self._length - self._batches_seen, to_limit))

    def _admit(self, samples: Samples | None, reading: Reading) -> Samples:
        """Count the rows of a batch, and return their groups, and their weights: zero past the limit."""
        size = reading.size
        with torch.device("cpu"):
            places = self._ranks.index + self._ranks.size * (self._rows_seen + torch.arange(size))
            if samples is None or size % len(samples.weights):  # a collate function may drop samples
                samples = Samples(torch.ones(size, dtype=torch.float32))
            elif size > len(samples.weights):
                owners = self._owners(reading, len(samples.weights))
                groups = places if samples.groups is None else samples.groups
                samples = Samples(samples.weights[owners], groups[owners])
        weights = samples.weights * (self.samples_read + (samples.weights > 0).cumsum(0) <= self._share)
        self.samples_read += int(weights.count_nonzero())
        self._rows_seen += size
        return Samples(weights, places if samples.groups is None else samples.groups)

    def _owners(self, reading: Reading, count: int) -> Tensor:
        """Return which of `count` samples each row comes from, where a step has made several frames or crops of each.

        They are either side by side or a batch apart. The first batch shows in which order the rows are more alike.
        """
        if self._is_side_by_side is None:
            rows = next((each.inputs for each in reading.calls.values() if len(each.inputs) == reading.size), None)
            rows = torch.zeros(reading.size, 1) if rows is None else rows.float()
            spreads = rows.unflatten(0, (count, -1)).var(1).mean(), rows.unflatten(0, (-1, count)).var(0).mean()
            self._is_side_by_side = bool(spreads[0] <= spreads[1])
        owners, copies = torch.arange(count), reading.size // count
        return owners.repeat_interleave(copies) if self._is_side_by_side else owners.repeat(copies)


def run_pass(job: Job) -> FeaturePass:
    model, options, ranks = job.model, job.options, job.ranks
    for part in model.modules():
        if isinstance(part, MultiDepthClassifier):
            part.read_all_depths()  # until `preserved` ends
    with pass_modes(model, options.norm_stats == "auto", job.dropout) as running:
        limit = job.run.sample_limit(2) if options.max_samples == "auto" else options.max_samples
        stream = Stream(job, job.loader, limit, by_class=True)
        reader = _find(job, stream, running.norms)
        tasks, first = reader.tasks, list[tuple[Any, int, Reading]]()
        if options.max_samples == "auto":
            limit = max(task.sample_limit(job.run) for task in tasks.values())
        stream.choose(limit, all(task.by_class for task in tasks.values()))
        if isinstance(reader, DetectorReader) or not reader.reads_gradients:
            model.requires_grad_(False)

        def read(batch: Any, index: int) -> Reading | None:
            reading = reader.read(batch, index)
            if reading is not None and len(first) < _batches_to_verify(reading) and index < REUSED_BATCHES:
                first.append((batch, index, reading))
            return reading

        def add(reading: Reading, samples: Samples) -> None:
            assert samples.groups is not None
            running.add_last_batch(int(samples.weights.count_nonzero()))
            for name, response in reading.responses.items():
                tasks[name].add(response, samples.weights, samples.groups)

        stream.run(read, add)

    raise_faults(_totals(job.step.faults, ranks))
    for task in tasks.values():
        task.counts = _totals(task.counts, ranks)
        task.merge(ranks)
    samples = sum(ranks.gather(stream.samples_read))
    statistics = running.averages(samples, ranks)
    if isinstance(reader, DetectorReader):
        return FeaturePass(tasks, first, samples, set(), statistics, ())
    return FeaturePass(tasks, first, None, reader.in_loss, statistics, reader.notes)


def _find(job: Job, stream: Stream, norms: list[Any]) -> StepReader | DetectorReader:
    """Return the reader for the model's detector if the step calls one, or else for the heads before its loss."""

    def on_first_batch[T](question: Callable[[Any, int], T | None]) -> T:
        def first_answer() -> T | None:
            try:
                return next((each for each in itertools.starmap(question, stream.peek()) if each is not None), None)
            except HeadInitError:
                raise
            except Exception as error:
                error.add_note("This happened while RGC ran one batch to find the head. forward= chooses what it runs.")
                raise

        if answers := [each for each in job.ranks.each(first_answer) if each is not None]:
            return answers[0]
        if not any(job.ranks.gather(any(stream.peek()))):
            raise HeadInitError("The training loader is empty: it gave no batch to solve the head from.")
        raise HeadInitError(
            "The step gave no loss, or no gradient, on its first batches, so the head cannot be found. Pass forward=."
        )

    adapters = adapter_types(job.model)
    if detector := find_detector(job, adapters) if adapters else None:
        if on_first_batch(detector.is_called):
            detector.start(norms)
            return detector
        if all(is_within(name, detector.name) for name in job.options.head_names or layers_of(job.model)):
            raise HeadInitError(
                f"The step never calls the detector `{detector.name}`. Pass forward=, a function of the model and a "
                "batch that calls it with images and targets, or name another head with head=."
            )
    reader = StepReader(job, outside=[detector.name] if detector else [])
    reader.follow(on_first_batch(reader.find))
    return reader


def _totals(counts: Counts, ranks: Ranks) -> Counts:
    """Sum `counts` over all ranks, with one wait for those that are on the device."""
    tensors: dict[str, Any] = {name: count for name, count in counts.items() if isinstance(count, Tensor)}
    own = {**counts, **dict(zip(tensors, torch.stack([*tensors.values()]).tolist() if tensors else [], strict=True))}
    return defaultdict(int, sum(map(Counter, ranks.gather(own)), Counter()))


def _batches_to_verify(reading: Reading) -> int:
    """Return how many batches like this one give 32 rows, but from two to four; one will do if it has 64."""
    is_pooled = all(call.is_pooled for call in reading.calls.values())
    return min(4, max(1 + (reading.size < 64), math.ceil(32 / reading.size))) if is_pooled else 2
