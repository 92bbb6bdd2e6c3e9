"""Tell whether the heads' features or targets have changed since they were solved.

The loss itself would not do: a schedule may reweight it, or switch it off for a while, and the heads stay right.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rgc_lightning.capture.state import device_of, isolated_randomness, pass_modes, preserved, saved_randomness
from rgc_lightning.capture.trace import Trace
from rgc_lightning.heads.feature_pass import FeaturePass
from rgc_lightning.heads.job import Job
from rgc_lightning.tasks.task import Response

_TOLERANCE = 0.01  # relative; a GPU's rounding differs from call to call

_Observation = dict[tuple[str, Any], Tensor]  # each call's features, and each head's targets


def watch(job: Job, found: FeaturePass) -> Callable[[], bool] | None:
    """Run the pass's first batch, and return a function that says whether running it now gives something else.

    Every run draws the same random numbers, and leaves no trace.
    """
    has_loss = job.has_loss or found.images is None
    if not (has_loss and all(job.ranks.gather(bool(found.first)))):
        return None
    model, tasks, (batch, index, _), device = job.model, found.tasks, found.first[0], device_of(job.model)
    layers, rewind = {name: task.head.layer for name, task in tasks.items()}, saved_randomness(device)

    def observe() -> _Observation:
        modes = pass_modes(model, job.options.norm_stats == "auto", dropout=job.will_train)
        with torch.inference_mode(False), isolated_randomness(device), preserved(model), modes:
            rewind()
            trace = Trace(job.step, job.step.prepared(batch, index), index, layers, not job.will_train, True)
            seen: _Observation = {key: call.inputs.float() for key, call in trace.calls.items()}
            if found.images is None and trace.loss is not None and set(trace.counts.values()) == {1}:
                trace.prefer_replay(list(trace.calls))
                for name, task in ((name, tasks[name]) for name in trace.counts):
                    if trace.counts.keys() >= set(task.wiring.partners):
                        seen[name, "targets"] = task.targets(Response(trace, task.head, task.wiring))
        return seen

    def has_changed() -> bool:
        now = observe()
        # A step with a random generator of its own never repeats, so nothing can be told of it.
        return any(job.ranks.gather(_differ(before, now))) and not _differ(now, observe())

    before = observe()
    return has_changed


def _differ(first: _Observation, second: _Observation) -> bool:
    pairs = [(first[key], second[key]) for key in first.keys() & second.keys() if first[key].shape == second[key].shape]
    return any((one - other).nan_to_num().norm() > _TOLERANCE * _spread(one) for one, other in pairs)


def _spread(values: Tensor) -> Tensor:
    return (values - values.nanmean()).nan_to_num().norm()
