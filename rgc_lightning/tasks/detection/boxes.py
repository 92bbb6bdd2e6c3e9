"""A detector's untrained box layer: ridge regression on the predictions that are matched to an object."""

from collections.abc import Iterable
from dataclasses import replace
from typing import override

import torch
from torch import Tensor, nn

from rgc_lightning.capture.layers import Head, is_plain
from rgc_lightning.capture.positions import subsample
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import FeatureSummary, Rows
from rgc_lightning.tasks.detection.adapter import DetectorAdapter
from rgc_lightning.tasks.detection.classes import Predictions
from rgc_lightning.tasks.learned import departures_from_default
from rgc_lightning.tasks.regression import Regression
from rgc_lightning.tasks.task import Conditions, Options, RunLength, Solution, Wiring

_POSITIONS = 64  # of each image


def is_solvable(layer: nn.Module) -> bool:
    """Return whether `layer` is a plain one that still has its initial weights. Trained boxes suit any classes."""
    if not is_plain(layer) or layer.bias is None or getattr(layer, "groups", 1) != 1:
        return False
    weights = Head("", layer).read()
    # A lightly trained layer still has its initialiser's variance, but no longer a constant bias.
    return len(weights.bias.unique()) == 1 or not departures_from_default(weights).any()


class BoxRegression(Regression):
    """One regressor for each anchor. In a layer with a box for each class, all classes get the same one."""

    name = "box regression"
    missing_at_random = False  # the features decide which anchors match, and a rare anchor is best left near its mean

    def __init__(self, head: Head, options: Options, adapter: DetectorAdapter) -> None:
        # A ridge that the user gives is for the class layer, whose features are others.
        super().__init__(head, Wiring((head.name,)), replace(options, ridge="auto"))
        self._adapter, width = adapter, 4 * adapter.anchors
        if head.num_outputs % width:
            raise HeadInitError(
                f"The box layer `{head.name}` has {head.num_outputs} outputs, but anchors={adapter.anchors} needs a "
                f"multiple of {width}."
            )
        self.summaries = [FeatureSummary(head.num_features, width, self.most_held_out, head.device, real_targets=True)]

    @override
    def sample_limit(self, run: RunLength) -> int:
        return 0  # the class layer decides

    @override
    def add(self, response: Iterable[Predictions], weights: Tensor, groups: Tensor) -> None:  # type: ignore[override]
        anchors, background = self._adapter.anchors, self._adapter.background_class
        background = DetectorAdapter.BACKGROUND if background is None else background
        for (grid, labels, boxes), weight, image in zip(response, weights.tolist(), groups.tolist(), strict=True):
            if not (weight and len(labels)):
                continue
            assert boxes is not None
            is_object = ((labels >= 0) & (labels != background)).view(-1, anchors)
            kept, _ = subsample((~is_object.any(1)).long(), 1, _POSITIONS)
            known = is_object[kept].repeat_interleave(4, 1).float()
            targets = boxes.view(-1, 4 * anchors)[kept].float().where(known > 0, 0)
            self.counts["bad boxes"] += (~targets.isfinite()).any(1).sum()
            self.summaries[0].update(Rows(grid.features(kept), targets, known, torch.full_like(kept, image)))

    @override
    def solve(self, conditions: Conditions) -> Solution:
        if bad := self.counts["bad boxes"]:
            raise HeadInitError(f"The box targets of {bad} predictions are not finite. Check for empty boxes.")
        solution = super().solve(conditions)
        shared = torch.arange(len(solution.present), device="cpu").view(-1, 1, 4)
        outputs = shared.expand(-1, self.head.num_outputs // shared.numel(), -1).flatten()
        head, present, descent = solution.head.at(outputs), solution.present[outputs], solution.descent[outputs]
        return replace(solution, head=head, present=present, descent=descent)
