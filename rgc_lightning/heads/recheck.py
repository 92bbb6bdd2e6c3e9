"""Tell whether a model has changed since its heads were solved, in any way that its loss can see."""

import math
from collections.abc import Callable

import torch

from rgc_lightning.capture.state import device_of, isolated_randomness, pass_modes, preserved, saved_randomness
from rgc_lightning.capture.trace import Trace
from rgc_lightning.heads.feature_pass import FeaturePass
from rgc_lightning.heads.job import Job


def first_batch_loss(job: Job, found: FeaturePass) -> Callable[[], float] | None:
    """Return a function that gives the model's present loss on the pass's first batch, and leaves no trace.

    It always draws the same random numbers, so the loss only moves if the model or its preprocessing has changed.
    """
    has_loss = job.has_loss or found.images is None
    if not (has_loss and all(job.ranks.gather(bool(found.first)))):
        return None
    model, (batch, index, _), device = job.model, found.first[0], device_of(job.model)
    layers, rewind = {name: task.head.layer for name, task in found.tasks.items()}, saved_randomness(device)

    def measure() -> float:
        modes = pass_modes(model, job.options.norm_stats == "auto", dropout=job.will_train)
        with torch.inference_mode(False), isolated_randomness(device), preserved(model), modes:
            rewind()
            loss = Trace(job.step, job.step.prepared(batch, index), index, layers, not job.will_train).loss
        return math.inf if loss is None else float(loss.detach().sum().nan_to_num(math.inf))

    return measure
