"""The feature pass of a detector: many rows an image, labelled by its adapter."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from rgc_lightning.capture.errors import HeadInitError, SkippedBatch
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.gaussian import LinearHead, Solution
from rgc_lightning.gaussian.detection import fit_detector_head
from rgc_lightning.gaussian.folds import ImageFolds
from rgc_lightning.gaussian.scoring import Scoring
from rgc_lightning.heads.detectors.calls import run_until
from rgc_lightning.heads.detectors.find import Detector
from rgc_lightning.heads.detectors.rows import subsample
from rgc_lightning.heads.detectors.trace import Predictions, trace_detector
from rgc_lightning.heads.feature_pass import FeaturePass
from rgc_lightning.heads.layers import check_writable, outputs_of
from rgc_lightning.heads.loaders import Batches
from rgc_lightning.heads.loss import Backward
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.report import HeadReport
from rgc_lightning.heads.trace import Runner, Trace
from rgc_lightning.heads.trained import is_trained_detector

_VERIFIED_ROWS = 256
_NO_LABELS = torch.zeros(0, dtype=torch.int64)


class DetectorPass(FeaturePass[ImageFolds]):
    """Runs each step as far as its call of the detector, and hands that call to the adapter."""

    def __init__(
        self,
        model: nn.Module,
        detector: Detector,
        batches: Batches,
        runners: Sequence[Runner],
        options: Options,
        ranks: Ranks,
    ) -> None:
        self._detector, self._adapter = detector, detector.adapter
        super().__init__(model, batches, runners, options, ranks)
        self.summaries = {
            name: ImageFolds(layer.weight[0].numel(), self._scoring(name), layer.weight.device, ranks.index, ranks.size)
            for name, layer in self.heads.items()
        }
        self._bad_label = torch.zeros((), dtype=torch.int64, device=next(iter(self.heads.values())).weight.device)

    @override
    def trace_first_batch(self) -> Trace | None:
        if self._first is None or (traced := self._trace(self.runner, self._first, self._first_position)) is None:
            return None
        trace = Trace()
        for name, (grid, _) in next(traced[1]).items():
            positions = torch.randperm(len(grid.patches), device=grid.patches.device)[:_VERIFIED_ROWS]
            trace.features[name], trace.outputs[name] = grid.rows(positions), grid.outputs.T[positions]
        return trace

    @override
    def describe(self, uses_batch_statistics: bool) -> HeadReport:
        scoring = next(iter(self.summaries.values())).scoring
        self._ranks.each(lambda: self._refuse_bad_label(scoring.classes))
        counts = torch.stack([summary.counts.sum(0) for summary in self.summaries.values()]).sum(0)
        images = sum(self._ranks.gather(self._samples_read))
        if counts[scoring.background] == counts.sum():
            hint = f" The label {scoring.background} is the background's." if scoring.is_softmax else ""
            raise HeadInitError(
                f"No prediction was matched to a box in {images} images, so there is no class to solve. Check that the "
                f"targets have boxes, in the detector's format and of sizes that it can match.{hint}"
            )
        if not counts[scoring.background]:
            raise HeadInitError("No prediction was left as background, which each class is solved against.")
        return HeadReport(
            status="solved",
            heads=tuple(self.heads),
            rows=int(counts.sum()),
            images=images,
            classes=scoring.classes,
            absent_classes=tuple((counts[: scoring.classes] == 0).nonzero().flatten().tolist()),
            notes=(self.runner.note,) if self.runner.loss == "probe" and self.runner.note else (),
        )

    @override
    def is_trained(self, name: str) -> bool:
        return is_trained_detector(self.heads[name], self.summaries[name])

    @override
    def solve(self, name: str, options: Options, reference: LinearHead | None) -> Solution:
        return fit_detector_head(self.summaries[name], options, self._adapter.longest_row)

    @override
    def _find_heads(self, runner: Runner, batch: Any, position: int) -> list[str]:
        traced = self._trace(runner, batch, position)
        if traced is None:
            raise SkippedBatch(
                f"The step never calls the detector `{self._detector.name}`. Pass forward=, a function of the model "
                "and a batch that calls it with images and targets, or name another head with head=."
            )
        self._check_options()
        for name, layer in self._detector.heads.items():
            check_writable(self._model, name, layer)
            if layer.bias is None or getattr(layer, "groups", 1) != 1:
                raise HeadInitError(f"`{name}` needs a bias and no groups to be solved as a detector's head.")
        return list(self._detector.heads)

    @override
    def _idle(self, batch: Any, position: int) -> None:
        self._trace(self.runner, batch, position)

    @override
    def _read(self, batch: Any, position: int, weights: Tensor | None) -> None:
        if (traced := self._trace(self.runner, batch, position)) is None:
            return
        count, images = traced
        for weight, image in zip(self._admit(weights, count).tolist(), images, strict=True):
            for name, predictions in image.items() if weight else ():
                self._add(self.summaries[name], predictions, weight)

    def _trace(self, runner: Runner, raw: Any, position: int) -> tuple[int, Iterator[dict[str, Predictions]]] | None:
        batch = self._prepared(runner, raw)

        def step() -> Any:
            return runner.reach_detector(batch) if runner.reach_detector else runner.step(batch, position, _NO_LABELS)

        with suppress(Backward), torch.no_grad():
            return run_until(self._adapter.detector, "forward", step, partial(trace_detector, self._detector))
        return None

    def _add(self, summary: ImageFolds, predictions: Predictions, image_weight: float) -> None:
        adapter, scoring, (grid, labels) = self._adapter, summary.scoring, predictions
        if not len(labels):
            return
        is_bad = (labels < adapter.IGNORED) | (labels >= scoring.classes)
        worst = labels.where(is_bad, 0)
        self._bad_label = worst.take(worst.abs().argmax()).where(is_bad.any(), self._bad_label)

        places = labels.where(labels != adapter.BACKGROUND, scoring.background)
        cells = places + scoring.cells * (torch.arange(len(labels), device=labels.device) % scoring.anchors)
        ignored = scoring.anchors * scoring.cells
        cells = cells.masked_fill(is_bad | (labels == adapter.IGNORED), ignored)
        kept, weights = subsample(cells, ignored + 1, adapter.rows_per_image)
        weights = weights * torch.where(places[kept] == scoring.background, adapter.background_weight, 1.0)
        weights = (image_weight * weights).masked_fill(cells[kept] == ignored, 0)
        summary.update(grid.rows(kept // scoring.anchors), cells[kept] % ignored, weights)

    def _scoring(self, name: str) -> Scoring:
        adapter, outputs = self._adapter, outputs_of(self.heads[name])
        classes = outputs // adapter.anchors
        if outputs % adapter.anchors or adapter.background_class not in (None, *range(classes)):
            raise HeadInitError(
                f"`{name}` has {outputs} outputs, which does not fit the detector's anchors={adapter.anchors} and "
                f"background_class={adapter.background_class}. Was it replaced without updating the detector?"
            )
        return Scoring(classes, adapter.anchors, adapter.background_class, adapter.focal_alpha, adapter.focal_gamma)

    def _check_options(self) -> None:
        options = self._options
        unsupported = {
            'calibration="pretrained"': options.calibration == "pretrained",
            'solver="logistic"': options.solver == "logistic",
            "get_labels": options.get_labels is not None,
        }
        if given := [option for option, is_given in unsupported.items() if is_given]:
            raise HeadInitError(f"{given[0]} is for classifiers, and this model is a detector. Leave it out.")

    def _refuse_bad_label(self, classes: int) -> None:
        if label := int(self._bad_label):
            raise HeadInitError(
                f"The label {label} is out of range: the head has {classes} classes, 0 to {classes - 1}."
            )
