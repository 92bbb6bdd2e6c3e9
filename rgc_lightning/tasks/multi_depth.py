"""The head of a `MultiDepthClassifier`, for any task that gives each sample one row."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, override

import torch
from torch import Tensor, nn

from rgc_lightning.capture.layers import Head
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.devices import float64_device, is_host, send
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import LinearHead, Rows
from rgc_lightning.gaussian.depths import RowSpan, choose_scales
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.tasks.task import Conditions, Options, RunLength, Solution, StepTask, Task, Wiring

_WIDEST = 2048  # the most features that a task is solved on; with no more rows than this, the result is exact
_MOST_VALUES = 2**29  # of the kept rows: 2 GiB
_TOTAL_VARIANCE = 256.0  # of the head's input: like that of a last layer, so that the usual learning rates suit


def most_rows(width: int) -> int:
    """Return how many rows of `width` features are read at most, unless the user asks for more."""
    return max(_WIDEST, _MOST_VALUES // width)


class _KeptRows(list[Rows]):
    """Stands in for a task's summary. The depths have to be chosen before any moments can be taken."""

    update = list.append


class MultiDepth(Task):
    """Keeps the rows, chooses the depths' scales, and has `task` solve the head on at most `_WIDEST` coordinates.

    Solutions are for the head's input as it was in the pass. `values` moves them to the new centres and scales.
    """

    def __init__(
        self, task: type[StepTask], model: MultiDepthClassifier, head: Head, wiring: Wiring, options: Options
    ) -> None:
        super().__init__(head, wiring, options)
        if options.calibration == "pretrained":
            raise HeadInitError('calibration="pretrained" has no counterpart to a multi-depth head. Leave it out.')
        self._model, self._old_center, self._old_scale = model, model.center.clone(), model.scale.clone()
        self._task, self._rows = self._narrow(task, 1), _KeptRows()
        self._task.summaries, self.counts = [self._rows], self._task.counts  # type: ignore[list-item]
        self.name, self.score_name, self.by_class = task.name, task.score_name, task.by_class  # type: ignore[misc]
        self.is_softmax = self._task.is_softmax
        self._device = float64_device(head.device)
        # Where float32 products may run in TF32 or bfloat16, their rounding would outweigh the ridge.
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        is_exact = is_host(self._device) and precision in ("none", "ieee")
        self._dtype = torch.float32 if is_exact else torch.float64

    @override
    def sample_limit(self, run: RunLength) -> int:
        most = most_rows(self.head.num_features)
        return most if run == RunLength() else min(super().sample_limit(run), most)

    @override
    def add(self, response: Any, weights: Tensor, groups: Tensor) -> None:
        self._task.add(response, weights, groups)

    @override
    def targets(self, response: Any) -> Tensor:
        return self._task.targets(response)

    @override
    def merge(self, ranks: Ranks) -> None:
        own, rest = ranks.own(lambda: self._take_sample(math.ceil(_WIDEST / ranks.size)))
        shares = [own] if ranks.size == 1 else ranks.gather(own and own.to(torch.device("cpu")))
        if not any(shares):
            raise HeadInitError("No row is left to solve the head from: the loss ignores every target.")
        sample = Rows.cat([share for share in shares if share]).to(self._device)
        sample = sample._replace(features=sample.features.to(self._dtype).nan_to_num())
        widths = list(self._model.depths.values())
        self._scale = ranks.first(lambda: choose_scales(sample, widths).cpu()) * _TOTAL_VARIANCE**0.5
        self._scale = self._scale if self._scale.any() else torch.ones_like(self._scale)  # all rows are the same
        self._center, self._columns = sample.features.mean(0), send(self._scale.nonzero()[:, 0], self._device)
        self._factors = send(self._scale[self._scale > 0], self._device)
        self._span = RowSpan(self._scaled(sample.features))

        self._task = self._narrow(type(self._task), self._span.width)
        self._task.counts, (summary,) = self.counts, self._task.summaries
        if own:
            start = sum(len(share.groups) for share in shares[: ranks.index] if share)
            coordinates = self._span.basis_coordinates[start : start + len(own.groups)]
            # The summary is the one to refuse features that are not finite.
            summary.update(own._replace(features=coordinates + 0 * own.features.sum(1, keepdim=True)))
        for rows in rest:
            summary.update(rows._replace(features=self._span.coordinates(self._scaled(rows.features))))
        self._task.merge(ranks)

    @override
    def solve(self, conditions: Conditions) -> Solution:
        solution = self._narrow_solution = self._task.solve(conditions)
        head, descent = self._widened(solution.head), self._widened(solution.head._replace(weight=solution.descent))
        notes = self._describe(), *solution.notes
        return replace(solution, head=head, descent=descent.weight, centre=None, notes=notes)

    @override
    def extend(self, solution: Solution, old: LinearHead, learned: Tensor) -> LinearHead | None:
        weight = send(old.weight, self._device).to(self._dtype)[:, self._columns] / self._factors
        narrow = LinearHead(self._span.coordinates(weight).cpu().double(), old.logits(self._center.cpu().double()))
        extended = self._task.extend(self._narrow_solution, narrow, learned)
        return extended and old.where(learned, self._widened(extended))

    @override
    def values(self, solution: Solution) -> dict[Tensor, Tensor]:
        (weight, _), model = solution.head, self._model
        center, old_center, old_scale = (
            torch.stack([each.to(self._center) for each in (self._center, self._old_center, self._old_scale)])
            .cpu()
            .double()
        )
        # An output that keeps what it has learned may read a depth that was not chosen this time.
        scale = self._scale.double().where(self._scale > 0, weight.any(0).double())
        # The buffers may be in half precision, so the head is made to fit them as they will be stored.
        new_center, new_scale = (
            each.to(model.scale.dtype) for each in (old_center + center / old_scale, old_scale * scale)
        )
        bias = solution.head.logits((new_center - old_center) * old_scale)
        head = LinearHead(weight * (old_scale / new_scale).where(new_scale != 0, 0), bias)
        return self.head.values(head) | {model.center: new_center, model.scale: new_scale}

    def _narrow(self, task: type[StepTask], width: int) -> StepTask:
        layer = nn.Linear(width, self.head.num_outputs, device=self.head.device)
        return task(Head(self.head.name, layer), self.wiring, self.options)

    def _take_sample(self, size: int) -> tuple[Rows | None, Iterable[Rows]]:
        """Return at most `size` random rows that the loss counts, and the other rows in blocks."""
        if not self._rows:
            return None, []
        rows = Rows.cat(self._rows).to(self._device)
        self._rows.clear()
        counted = (rows.weights > 0).view(len(rows.groups), -1).any(1).cpu().nonzero()[:, 0]
        if not len(counted):
            return None, []
        order = counted[torch.randperm(len(counted), generator=torch.Generator().manual_seed(0), device="cpu")]
        sample, *rest = send(order, self._device).split(size)
        return rows.at(sample), (rows.at(block) for block in rest)

    def _scaled(self, features: Tensor) -> Tensor:
        return (features.to(self._dtype) - self._center)[:, self._columns].mul_(self._factors)

    def _widened(self, head: LinearHead) -> LinearHead:
        """Return the head on the pass's features that gives the outputs of `head` on their coordinates."""
        chosen = self._span.vectors(send(head.weight, self._device).to(self._dtype)) * self._factors
        weight = chosen.new_zeros(len(chosen), len(self._center)).index_copy_(1, self._columns, chosen).double()
        both = torch.cat([weight, weight @ self._center.double()[:, None]], 1).cpu()
        return LinearHead(both[:, :-1], head.bias - both[:, -1])

    def _describe(self) -> str:
        depths = self._model.depths
        chosen = [name for name, part in zip(depths, self._scale.split(list(depths.values())), strict=True) if part[0]]
        span = chosen[0] if len(chosen) == 1 else f"{chosen[0]} to {chosen[-1]}"
        return f"It reads {len(chosen)} of {len(depths)} depths: {span}."
