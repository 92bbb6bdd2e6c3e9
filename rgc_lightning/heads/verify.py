"""Check written heads against the loss that training will see.

A head's gain is the share of the loss that it removes, beside outputs that are the same for every sample. The gain
that the solve predicts, on the features of the pass, is compared with that of the step as training will run it.
"""

import itertools
import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rgc_lightning.capture.layers import Head
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import Change, pass_modes
from rgc_lightning.capture.trace import Key, Trace
from rgc_lightning.devices import send
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import LinearHead
from rgc_lightning.heads.feature_pass import FeaturePass, Stream, Training
from rgc_lightning.tasks.task import Options, Reading, Solution, Task

# Outputs are tried at these multiples of their distance from a centre, to tell their ranking from their sharpness.
_FACTORS = (1, 4, 1 / 4, 1 / 16, 1 / 64, 0)


class Gains(NamedTuple):
    by_factor: dict[float, float]
    loss: float
    noise: float  # by how much a gain may be off on this few samples

    @property
    def best(self) -> float:
        return max(0.0, *self.by_factor.values())


class Mismatch(NamedTuple):
    """How a head fails. If it is only too sharp, `factor` on its outputs' distance from `centre` mends that."""

    description: str
    factor: float = 0
    centre: Tensor | None = None


def verify(
    model: nn.Module,
    found: FeaturePass,
    solutions: dict[str, Solution],
    training: Training,
    options: Options,
    ranks: Ranks,
    is_chosen: bool,
) -> tuple[dict[str, Mismatch], list[str]]:
    """Write `solutions` for a while, and return the heads whose loss in training is far from the solve's, and notes."""
    heads = {name: found.tasks[name].head for name in solutions}
    solved, layers = {name: each.head for name, each in solutions.items()}, {name: h.layer for name, h in heads.items()}
    if not heads:
        return {}, []
    count = min(filter(None, ranks.gather(len(found.first))), default=0)  # steps may hold collectives
    batches, step = [(batch, index) for batch, index, _ in found.first[:count]], training.step
    real: list[Trace] = []

    def run_steps() -> None:
        for batch, index in batches:
            trace = Trace(step, step.prepared(batch, index), index, layers, not training.will_train, repeatable=True)
            if trace.loss is not None and trace.calls:
                trace.prefer_replay(list(trace.calls)[:1])
                real.append(trace)

    with Change({t: v for name, head in heads.items() for t, v in head.values(solved[name]).items()}).applied():
        outputs = ranks.own(lambda: [_written_outputs(heads, solved, reading) for *_, reading in found.first[:count]])
        predicted = [
            (reading.trace, each) for (*_, reading), each in zip(found.first, outputs, strict=False) if reading.trace
        ]
        with nullcontext() if training.will_train else pass_modes(model, options.norm_stats == "auto", dropout=False):
            if training.own is None:
                ranks.each(run_steps if predicted or training.has_loss else lambda: None)
            else:
                loader, step = training.own
                try:
                    stream = Stream(loader, None, False, ranks, training.same_on_all_ranks)
                    batches = ranks.own(lambda: list(itertools.islice(stream.peek(), count)))
                    ranks.each(run_steps)
                except Exception as error:  # it may be the reason why the user chose another
                    return {}, [
                        f"The head is unchecked, because `training_step` cannot run yet ({type(error).__name__})."
                    ]
            checks = {}
            for name, solution in solutions.items():
                # Scaling down would change what the user asked for or the head has learned. A cosine has no scale.
                check_sharpness = options.calibration == "auto" and solution.is_whole and not heads[name].row_norm
                limits = solution.skill, 0.5 if is_chosen else 0.25, check_sharpness
                checks[name] = _check_loss(found.tasks[name], predicted, real, *limits, ranks)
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
    task: Task,
    predicted: list[tuple[Trace, dict[Key, Tensor]]],
    real: list[Trace],
    skill: float,
    share_to_keep: float,
    check_sharpness: bool,
    ranks: Ranks,
) -> Mismatch | None:
    """Return how the `real` steps' loss falls short for `task`'s head, if it does. All ranks get the same answer.

    Args:
        task: The head's.
        predicted: Steps of the pass, each with the written heads' outputs for it.
        real: Steps as training will run them.
        skill: The gain that the solve found on held-out rows. The pass's own batches were fitted, and show more.
        share_to_keep: Of the predicted gain. Dropout takes some of it.
        check_sharpness: Whether a loss above that of constant outputs counts, or only how the outputs rank.
        ranks: Each has its own steps.
    """
    actual = [(trace, {key: call.outputs.detach() for key, call in trace.calls.items()}) for trace in real]
    mean = _mean_output(task.head, (outputs for _, outputs in predicted or actual), ranks)
    centres = (0 * mean, mean) if task.is_softmax else (mean, 0 * mean)
    expected, found = (_gains(task, steps, centres, ranks) for steps in (predicted, actual))
    if found is None:
        return None
    name = f"`{task.head.name}`"
    if not math.isfinite(found.loss):
        return Mismatch(f"With the solved {name}, the training loss is {found.loss}")
    if expected is not None:
        promised = min(expected.best, skill)
        if found.best < share_to_keep * promised and promised - found.best > found.noise:
            return Mismatch(
                f"With the solved {name}, the training loss is {found.loss:.3g}, not the predicted {expected.loss:.3g}"
            )
    if check_sharpness and found.by_factor[1] < -2 * found.noise:
        description = f"With the solved {name}, the training loss is {found.loss:.3g}, above that of constant outputs"
        return Mismatch(description, max(_FACTORS[2:], key=found.by_factor.__getitem__), centres[0])
    return None


def _mean_output(head: Head, steps: Iterable[dict[Key, Tensor]], ranks: Ranks) -> Tensor:
    """Return the mean [K] of `head`'s finite outputs on all ranks, on the CPU."""
    rows = [head.by_position(each) for outputs in steps for (name, _), each in outputs.items() if name == head.name]
    means = [each.float().nan_to_num(torch.nan, torch.nan, torch.nan).nanmean((0, 1)) for each in rows]
    own = torch.stack(means).cpu() if means else torch.zeros(0, head.num_outputs, device="cpu")
    return torch.cat(ranks.gather(own)).nanmean(0).nan_to_num()


@torch.no_grad()
def _gains(
    task: Task, steps: list[tuple[Trace, dict[Key, Tensor]]], centres: tuple[Tensor, Tensor], ranks: Ranks
) -> Gains | None:
    """Return the gains about the first of two constant outputs, `centres`, beside the better of the two."""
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
            losses.append(trace.loss_at(outputs | moved).float())
    shares = ranks.gather((torch.stack(losses).view(-1, len(_FACTORS) + 1).tolist() if losses else [], samples))
    if not (batches := [batch for share, _ in shares for batch in share]):
        return None
    *scaled, at_other = (sum(column) / len(batches) for column in zip(*batches, strict=True))
    constant = at_other if at_other < scaled[-1] else scaled[-1]
    gains = {factor: (constant - loss) / (abs(constant) or 1) for factor, loss in zip(_FACTORS, scaled, strict=True)}
    return Gains(gains, scaled[0], 0.05 + sum(samples for _, samples in shares) ** -0.5)
