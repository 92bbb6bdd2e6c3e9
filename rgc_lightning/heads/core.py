"""The one way through for the data: batches, statistics, ranks, solve, write, verify."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rgc_lightning.capture.errors import HeadInitError, SkippedBatch
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.gaussian import LinearHead, Solution
from rgc_lightning.heads.classifier_pass import ClassifierPass
from rgc_lightning.heads.detectors.detector_pass import DetectorPass
from rgc_lightning.heads.detectors.find import Detector, find_detector
from rgc_lightning.heads.feature_pass import FeaturePass
from rgc_lightning.heads.layers import check_model, classes_of, fit_outputs, is_within, layers_of, values_for
from rgc_lightning.heads.loaders import Batches, private_batches
from rgc_lightning.heads.norms import RunningStatistics, set_eval, training_norms
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.reference import reference_heads
from rgc_lightning.heads.report import HeadReport
from rgc_lightning.heads.sampling import UNKNOWN_RUN, RunLength, image_limit, row_limit
from rgc_lightning.heads.state import Change, device_of, isolated_randomness, preserved
from rgc_lightning.heads.trace import Runner

# Of the sum of a logit's terms' magnitudes: a few roundings in bfloat16.
_TOLERANCE = 0.02


def solve_heads(
    model: nn.Module,
    loader: Iterable[Any],
    runners: Sequence[Runner],
    options: Options,
    ranks: Ranks,
    *,
    run: RunLength = UNKNOWN_RUN,
    same_on_all_ranks: bool = False,
    progress: bool = True,
) -> tuple[HeadReport, Change]:
    """Return a report and the verified change that gives `model` its head. The model itself is left as it was."""
    started = time.perf_counter()
    check_model(model)
    norms = training_norms(model) if options.norm_stats == "auto" else []
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    detector = find_detector(model, options.head_names)
    data = getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)

    with torch.inference_mode(False), isolated_randomness(device_of(model), *data), preserved(model):
        set_eval(model)
        running = RunningStatistics(model, norms)
        open_batches = partial(private_batches, loader, ranks=ranks, same_on_all_ranks=same_on_all_ranks)
        features = _start_pass(model, detector, open_batches, runners, options, ranks, run)
        heads = features.heads
        references: dict[str, LinearHead] = {}
        if options.calibration == "pretrained":
            references = ranks.first(lambda: reference_heads(model, heads, options.reference))
        elif options.calibration == "auto" and trainable <= {p for head in heads.values() for p in head.parameters()}:
            options = replace(options, calibration="predictive")

        features.run(running, progress and ranks.index == 0)
        report = features.describe(uses_batch_statistics=bool(norms))
        if not options.overwrite and ranks.first(lambda: any(map(features.is_trained, heads))):
            note = "It is trained already, going by its loss. Pass overwrite=True to replace it."
            return replace(report, status="kept", notes=(note,), seconds=time.perf_counter() - started), Change({})

        def solve(name: str) -> Solution:
            solution = features.solve(name, options, references.get(name))
            return solution._replace(head=LinearHead(*(part.cpu() for part in solution.head)))

        solutions = ranks.first(lambda: {name: solve(name) for name in heads})
        values = running.averages(ranks)
        for name, layer in heads.items():
            values |= values_for(name, layer, solutions[name].head)
        set_eval(model)
        ranks.each(lambda: _verify(features, values, solutions))

    _, ridge, scale, accuracy = next(iter(solutions.values()))
    seconds = time.perf_counter() - started
    return replace(report, ridge=ridge, scale=scale, held_out_accuracy=accuracy, seconds=seconds), Change(values)


def _start_pass(
    model: nn.Module,
    detector: Detector | None,
    open_batches: Callable[..., Batches],
    runners: Sequence[Runner],
    options: Options,
    ranks: Ranks,
    run: RunLength,
) -> FeaturePass[Any]:
    """Return the pass for `model`'s `detector` if the step uses it, or else for its classifier."""
    layers = layers_of(model)

    def classifier_pass() -> ClassifierPass:
        # The rows are chosen before the head is known, and the last layer is nearly always the head.
        limit = row_limit(options.max_samples, max(map(classes_of, list(layers.values())[-1:]), default=2), *run)
        return ClassifierPass(model, ranks.own(lambda: open_batches(limit)), runners, options, ranks)

    if detector is None:
        return classifier_pass()
    limit = image_limit(options.max_samples, detector.classes, *run)
    batches = ranks.own(lambda: open_batches(limit, by_class=False))
    try:
        return DetectorPass(model, detector, batches, runners, options, ranks)
    except (SkippedBatch, TypeError):
        # A classifier may borrow a part of a detector, such as its backbone. It takes no targets, and never calls it.
        if not all(is_within(name, detector.name) for name in layers):
            with suppress(Exception):
                return classifier_pass()
        raise


def _verify(features: FeaturePass[Any], values: dict[Tensor, Tensor], solutions: dict[str, Solution]) -> None:
    """Try `values` on one batch, and raise unless each head then gives its solution's logits."""
    trial = Change(values)
    try:
        trial.apply()
        trace = features.trace_first_batch()
    finally:
        trial.revert()
    if trace is None:
        return
    for name, layer in features.heads.items():
        head = fit_outputs(layer, solutions[name].head)
        rows, outputs = trace.features[name].cpu().double(), trace.outputs[name].cpu().double()
        allowed = _TOLERANCE * LinearHead(head.weight.abs(), head.bias.abs()).logits(rows.abs()) + 1e-3
        # A row that is not finite here was ignored in the pass, which would have refused it otherwise.
        if not ((outputs - head.logits(rows)).abs() <= allowed)[rows.isfinite().all(1)].all():
            raise HeadInitError(
                f"`{name}` does not compute weight @ features + bias, so the solved weights would give other logits. "
                "Use a plain Linear as the head."
            )
