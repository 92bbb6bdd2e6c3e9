"""COCO's mean average precision."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from torchmetrics.detection import MeanAveragePrecision

from rgc_lightning.detection.data.dataset import Boxes

_MOST_DETECTIONS = 100  # in an image, as COCO counts them
# COCO's own. torchmetrics rounds them to float32, and a recall of exactly 3/5 then misses its threshold of 0.6.
_THRESHOLDS: dict[str, Any] = {
    "iou_thresholds": np.linspace(0.5, 0.95, 10).tolist(),
    "rec_thresholds": np.linspace(0, 1, 101).tolist(),
}


class Result(NamedTuple):
    """An image's detections and its true boxes, in the same pixels."""

    found: Boxes
    truth: Boxes

    @classmethod
    def of(cls, found: Boxes, truth: Boxes) -> Self:
        """Keep on the CPU what the score needs of them. `found` has the most confident first."""
        counted = {name: value[:_MOST_DETECTIONS].cpu() for name, value in found.items()}
        return cls(counted, {name: value.cpu() for name, value in truth.items()})


def mean_average_precision(results: Sequence[Result]) -> dict[str, float]:
    """Return "map_50" and "map", over the classes that have a true box. Both are 0 if none has."""
    summary = _summarise(results)
    return {name: max(0.0, float(summary[name])) for name in ("map_50", "map")}


def average_precisions(results: Sequence[Result]) -> dict[int, tuple[float, float]]:
    """Return the average precision at an IoU of 0.5, and from 0.5 to 0.95, of each class that has a true box."""
    summary = _summarise(results, extended_summary=True)
    precision = summary["precision"][..., 0, -1]  # [IoU, recall, class], for boxes of all sizes and the most detections
    return {
        label: (float(curves[0].mean()), float(curves.mean()))
        for label, curves in zip(summary["classes"].view(-1).tolist(), precision.unbind(2), strict=True)
        if curves.min() >= 0
    }


def _summarise(results: Sequence[Result], **options: Any) -> dict[str, Any]:
    # The caller gathers the results. The metric's own sync takes a collective for each image, and so hangs when ranks
    # have unequal shares.
    metric = MeanAveragePrecision(backend="faster_coco_eval", sync_on_compute=False, **_THRESHOLDS, **options)
    metric.update([each.found for each in results], [each.truth for each in results])
    return metric.compute()
