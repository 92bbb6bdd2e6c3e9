"""The one way through for the data: batches, statistics, ranks, solve, write, verify."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rgc_lightning.gaussian import LinearHead, Solution, fit_head
from rgc_lightning.heads.errors import HeadInitError
from rgc_lightning.heads.feature_pass import FeaturePass
from rgc_lightning.heads.layers import (
    check_model,
    classes_of,
    fit_outputs,
    is_auxiliary,
    layers_of,
    outputs_of,
    values_for,
)
from rgc_lightning.heads.loaders import private_batches
from rgc_lightning.heads.norms import RunningStatistics, set_eval, training_norms
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.ranks import Ranks
from rgc_lightning.heads.reference import reference_heads
from rgc_lightning.heads.report import HeadReport
from rgc_lightning.heads.sampling import row_limit
from rgc_lightning.heads.state import Change, device_of, isolated_randomness, preserved
from rgc_lightning.heads.trace import Runner
from rgc_lightning.heads.trained import is_trained

# Of the sum of a logit's terms' magnitudes: a few roundings in bfloat16.
_TOLERANCE = 0.02


def solve_heads(
    model: nn.Module,
    loader: Iterable[Any],
    runners: Sequence[Runner],
    options: Options,
    ranks: Ranks,
    *,
    training_rows: float = float("inf"),
    same_on_all_ranks: bool = False,
    progress: bool = True,
) -> tuple[HeadReport, Change]:
    """Return a report and the verified change that gives `model` its head. The model itself is left as it was."""
    started = time.perf_counter()
    check_model(model)
    norms = training_norms(model) if options.norm_stats == "auto" else []
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    # The rows are chosen before the head is known, and the last layer is nearly always the head.
    likely_classes = max(map(classes_of, list(layers_of(model).values())[-1:]), default=2)
    limit = row_limit(options.max_samples, likely_classes, training_rows)
    data = getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)

    with torch.inference_mode(False), isolated_randomness(device_of(model), *data), preserved(model):
        set_eval(model)
        running = RunningStatistics(model, norms)
        batches = ranks.own(lambda: private_batches(loader, limit, ranks, same_on_all_ranks))
        features = FeaturePass(model, batches, runners, options, ranks)
        heads = features.heads
        references: dict[str, LinearHead] = {}
        if options.calibration == "pretrained":
            references = ranks.first(lambda: reference_heads(model, heads, options.reference))
        elif options.calibration == "auto" and trainable <= {p for head in heads.values() for p in head.parameters()}:
            options = replace(options, calibration="predictive")

        features.run(running, progress and ranks.index == 0)
        report = _describe(model, features, uses_batch_statistics=bool(norms))
        summaries = features.summaries
        if not options.overwrite and ranks.first(lambda: any(is_trained(heads[n], summaries[n]) for n in heads)):
            note = "It is trained already, going by its loss. Pass overwrite=True to replace it."
            return replace(report, status="kept", notes=(note,), seconds=time.perf_counter() - started), Change({})

        def solve(name: str) -> Solution:
            solution = fit_head(summaries[name], options, references.get(name), bias=heads[name].bias is not None)
            if options.calibration in ("auto", "predictive"):
                solution = _suit_the_loss(solution, features, name)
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


def _describe(model: nn.Module, features: FeaturePass, uses_batch_statistics: bool) -> HeadReport:
    """Return what is known before the solve, or raise if the rows cannot give a right head."""
    name, head = next(iter(features.heads.items()))
    counts = features.summaries[name].statistics.counts
    notes = [features.runner.note] if features.runner.note else []
    notes += features.audit.conclude(counts, uses_batch_statistics)
    unsolved = [
        f"`{name}`"
        for name, layer in layers_of(model).items()
        if is_auxiliary(name) and outputs_of(layer) == outputs_of(head) and name not in features.heads
    ]
    if unsolved:
        notes.append(f"Auxiliary heads keep their weights: {', '.join(unsolved)}.")
    absent = tuple((counts == 0).nonzero().flatten().tolist())
    return HeadReport(
        status="solved",
        heads=tuple(features.heads),
        rows=int(counts.sum()),
        classes=len(counts),
        absent_classes=absent,
        notes=tuple(notes),
    )


def _suit_the_loss(solution: Solution, features: FeaturePass, name: str) -> Solution:
    """Allow for what lies between the head and the loss: a temperature, or sigmoids in place of the softmax."""
    head = solution.head
    if features.one_against_rest and features.heads[name].bias is not None:
        # Where the exponentials sum to 1, the sigmoids are near the softmax.
        head = head._replace(bias=head.bias - head.logits(features.summaries[name].sample.features).logsumexp(1).mean())
    return solution._replace(head=head.scaled(1 / features.gain), scale=solution.scale / features.gain)


def _verify(features: FeaturePass, values: dict[Tensor, Tensor], solutions: dict[str, Solution]) -> None:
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
