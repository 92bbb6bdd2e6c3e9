"""Check written heads against the loss that training will see.

A head's gain is the share of the loss that it removes, beside outputs that are the same for every sample. The gain
that the solve predicts, on the features of the pass, is compared with that of the step as training will run it.
"""

import itertools
import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgc_lightning.capture.layers import Head, change_with_copies
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import Change, pass_modes
from rgc_lightning.capture.trace import Key, Step, Trace
from rgc_lightning.devices import send
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import LinearHead
from rgc_lightning.heads.feature_pass import FeaturePass, Stream
from rgc_lightning.heads.job import Job
from rgc_lightning.tasks.task import Reading, Solution, Task

# Outputs are tried at these multiples of their distance from a centre, to tell their ranking from their sharpness.
_FACTORS = (1, 4, 1 / 4, 1 / 16, 1 / 64, 0)

_Steps = list[tuple[Trace, dict[Key, Tensor]]]  # each with the heads' outputs for it


class Gains(NamedTuple):
    by_factor: dict[float, float]
    loss: float
    noise: float  # by how much a gain may be off on this few samples

    @property
    def best(self) -> float:
        return max(0.0, *self.by_factor.values())


class Mismatch(NamedTuple):
    description: str
    mended: Solution | None = None  # if the head is only too sharp


def verify(
    job: Job, found: FeaturePass, solutions: dict[str, Solution], is_chosen: bool
) -> tuple[dict[str, Mismatch], list[str]]:
    """Write `solutions` for a while, and return the heads whose loss in training is far from the solve's, and notes.

    `is_chosen` says that the user has asked for a pass that differs from training.
    """
    if not solutions:
        return {}, []
    model, ranks = job.model, job.ranks
    heads, solved = {name: found.tasks[name].head for name in solutions}, {n: s.head for n, s in solutions.items()}
    first = found.first[: min(filter(None, ranks.gather(len(found.first))), default=0)]  # steps may hold collectives
    values = {tensor: value for name, head in heads.items() for tensor, value in head.values(solved[name]).items()}
    modes = nullcontext() if job.will_train else pass_modes(model, job.options.norm_stats == "auto", dropout=False)

    def run(step: Step, batches: Iterable[tuple[Any, int]]) -> list[Trace]:
        layers = {name: head.layer for name, head in heads.items()}
        traces = [Trace(step, step.prepared(*each), each[1], layers, not job.will_train, True) for each in batches]
        traces = [trace for trace in traces if trace.loss is not None and trace.calls]
        # A replay would keep a penalty on the weights constant.
        for trace in () if any(task.wiring.is_penalised for task in found.tasks.values()) else traces:
            trace.prefer_replay(list(trace.calls)[:1])
        return traces

    # The copies too, because one of them may be the teacher in the loss.
    with change_with_copies(model, job.holders, values, found.in_loss).applied(), modes:
        outputs = ranks.own(lambda: [_written_outputs(heads, solved, reading) for *_, reading in first])
        predicted = [(each.trace, given) for (*_, each), given in zip(first, outputs, strict=True) if each.trace]
        if job.own is None:
            batches = [(batch, index) for batch, index, _ in first if predicted or job.has_loss]
            real = ranks.own(lambda: run(job.step, batches))
        else:
            loader, step = job.own
            try:
                stream = Stream(job, loader, limit=None, by_class=False)
                real = ranks.own(lambda: run(step, itertools.islice(stream.peek(), len(first))))
            except Exception as error:  # it may be the reason why the user chose another
                return {}, [f"The head is unchecked, because `training_step` cannot run yet ({type(error).__name__})."]
        share = 0.5 if is_chosen else 0.25
        checks = {name: _check_loss(job, found.tasks[name], solutions[name], predicted, real, share) for name in heads}
    return {name: mismatch for name, mismatch in checks.items() if mismatch}, []


@torch.no_grad()
def _written_outputs(heads: dict[str, Head], solved: dict[str, LinearHead], reading: Reading) -> dict[Key, Tensor]:
    """Return what the written `heads` give a batch of the pass, or raise if that is not what was `solved`."""
    outputs = {}
    for name in heads.keys() & reading.calls.keys():
        head, call = heads[name], reading.calls[name]
        is_mixed = call.outputs.dtype != head.weight.dtype
        with torch.autocast(head.device.type, call.outputs.dtype) if is_mixed else torch.no_grad():
            outputs[name, 0] = head.layer(*call.args, **call.kwargs).to(call.outputs.dtype)
        if head.disagreement(solved[name], call.inputs, outputs[name, 0]).any():
            raise HeadInitError(
                f"`{name}` computes neither weight @ features + bias nor a scaled cosine, so the solved weights would "
                "give other outputs. Use a plain Linear as the head."
            )
    return outputs


def _check_loss(
    job: Job, task: Task, solution: Solution, predicted: _Steps, real: list[Trace], share_to_keep: float
) -> Mismatch | None:
    """Return how the loss falls short for `task`'s head, if it does. All ranks get the same answer.

    The `real` steps run as in training, and must have a `share_to_keep` of the gain on the `predicted` steps of the
    pass, since dropout takes some. Those were fitted, so the solution's gain on held-out rows caps theirs.
    """
    actual = [(trace, {key: call.outputs.detach() for key, call in trace.calls.items()}) for trace in real]
    mean = _mean_output(task.head, (outputs for _, outputs in predicted or actual), job.ranks)
    centres = (0 * mean, mean) if task.is_softmax else (mean, 0 * mean)
    is_penalised = task.wiring.is_penalised and not task.head.row_norm
    # The prediction knows nothing of a penalty on the weights, so they are zero while it is compared with.
    with Change(task.head.values(solution.head.scaled(0)) if is_penalised else {}).applied():
        expected, found = (_gains(job, task, steps, centres) for steps in (predicted, actual))
    if found is None:
        return None
    name = f"`{task.head.name}`"
    if not math.isfinite(found.loss):
        return Mismatch(f"With the solved {name}, the training loss is {found.loss}")
    if expected is not None:
        promised = min(expected.best, solution.skill)
        if found.best < share_to_keep * promised and promised - found.best > found.noise:
            return Mismatch(
                f"With the solved {name}, the training loss is {found.loss:.3g}, not the predicted {expected.loss:.3g}"
            )
    # Scaling would change a sharpness that the user chose, or what a head has learned. A cosine head has no scale.
    may_scale = job.options.calibration == "auto" and solution.is_whole and not task.head.row_norm
    if is_penalised:
        found = _gains(job, task, actual, centres, solution.head) or found
    if not (may_scale and found.by_factor[1] < -found.noise):
        return None
    description = f"With the solved {name}, the training loss is {found.loss:.3g}, above that of constant outputs"
    factor = max(_FACTORS[2:-1], key=found.by_factor.__getitem__)
    # A penalty may outweigh every gain. A faint head then costs next to nothing, and still ranks well.
    if found.by_factor[factor] <= (-found.noise if is_penalised else 0):
        return Mismatch(description) if found.by_factor[1] < -2 * found.noise else None
    head = solution.head.scaled(factor, 0.0 if task.head.bias is None else (1 - factor) * centres[0])
    notes, score = (*solution.notes, f"{description}, so it was scaled by {factor:g}."), solution.score
    scaled = replace(solution, head=head, scale=factor * solution.scale, notes=notes)
    return Mismatch(description, replace(scaled, score=score if task.is_softmax else None))


def _mean_output(head: Head, steps: Iterable[dict[Key, Tensor]], ranks: Ranks) -> Tensor:
    """Return the mean [K] of `head`'s finite outputs on all ranks, on the CPU."""
    rows = [head.by_position(each) for outputs in steps for (name, _), each in outputs.items() if name == head.name]
    means = [each.float().nan_to_num(torch.nan, torch.nan, torch.nan).nanmean((0, 1)) for each in rows]
    own = torch.stack(means).cpu() if means else torch.zeros(0, head.num_outputs, device="cpu")
    return torch.cat(ranks.gather(own)).nanmean(0).nan_to_num()


@torch.no_grad()
def _gains(
    job: Job, task: Task, steps: _Steps, centres: tuple[Tensor, Tensor], weights: LinearHead | None = None
) -> Gains | None:
    """Return the gains about the first of two constant outputs, `centres`, beside the better of the two.

    The head's `weights`, if given, are scaled along with its outputs, for a loss that penalises them.
    """
    head, losses, samples = task.head, [], 0
    for trace, outputs in steps:
        own = {key: each for key, each in outputs.items() if key[0] in task.wiring.partners}
        if trace.loss is None or not own:
            continue
        samples += max(len(each) * min(4, head.by_position(each).shape[1]) for each in own.values())
        centre, other = (send(each, head.device) for each in centres)
        for factor, origin in [*((factor, centre) for factor in _FACTORS), (0, other)]:
            moved = {
                key: head.like(each, origin + factor * (head.by_position(each).nan_to_num() - origin))
                for key, each in own.items()
            }
            with Change(head.values(weights.scaled(factor)) if weights else {}).applied():
                loss = trace.loss_at(outputs | moved, smoothing=job.will_train)  # no smoothing if it only predicts
            losses.append(loss.float().nan_to_num(math.inf, math.inf))
    shares = job.ranks.gather((torch.stack(losses).view(-1, len(_FACTORS) + 1).tolist() if losses else [], samples))
    if not (batches := [batch for share, _ in shares for batch in share]):
        return None
    *scaled, at_other = (sum(column) / len(batches) for column in zip(*batches, strict=True))
    constant = at_other if at_other < scaled[-1] else scaled[-1]
    gains = {factor: (constant - loss) / (abs(constant) or 1) for factor, loss in zip(_FACTORS, scaled, strict=True)}
    return Gains(gains, scaled[0], 0.05 + sum(samples for _, samples in shares) ** -0.5)
