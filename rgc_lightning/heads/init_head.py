"""`init_head`, for any module and with no Trainer."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rgc_lightning.capture.errors import HeadInitError
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.heads.core import solve_heads
from rgc_lightning.heads.labels import LABEL_KEYS
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.report import HeadReport
from rgc_lightning.heads.trace import Runner

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs")


def init_head(
    model: nn.Module, dataloader: Iterable[Any], *, distributed: bool = True, verbose: bool = True, **options: Any
) -> HeadReport:
    """Solve the head of `model` from the batches of `dataloader`, in place.

    The model runs on the device it is on. Put it in the mode in which it will train: norm layers in training mode use
    batch statistics, and get new running statistics to match.

    Args:
        model: Any module whose output is, or starts with, logits; or a detector, or a module that passes its
            arguments on to one.
        dataloader: A DataLoader, which is copied and left untouched, or any iterable of batches.
        distributed: If a process group exists, share the work; every rank must then make this call.
        verbose: Show a progress bar and print the report.
        **options: Those of `RGCHeadInit`, but for `dataloader` and `disable_head_lr_multiplier`.
    """
    settings, ranks = Options(**options), Ranks(distributed)
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        model = model.module
    like = next(model.parameters(), torch.empty(0))

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() and tensor.ndim > 1 else None)

    runner = forward_runner(model, settings, lambda batch: apply_to_collection(batch, Tensor, move))
    report, change = solve_heads(model, dataloader, [runner], settings, ranks, progress=verbose)
    if verbose and ranks.index == 0:
        print(report)
    change.apply()
    return report


def forward_runner(
    model: nn.Module,
    options: Options,
    prepare: Callable[[Any], Any],
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext,
    note: str | None = None,
) -> Runner:
    """Return a runner that calls the model, and rewards the logit of each row's label."""

    def reach_detector(batch: Any) -> None:
        with precision():
            (options.forward or _call_with_targets)(model, batch)

    def step(batch: Any, position: int, labels: Tensor) -> Tensor:
        with precision():
            return reward(batch, labels)

    def reward(batch: Any, labels: Tensor) -> Tensor:
        logits = _logits_in((options.forward or _call)(model, batch))
        logits = logits.reshape(len(logits), -1)
        if len(logits) != len(labels):
            raise HeadInitError(f"The model gave {len(logits)} rows of logits for {len(labels)} labels.")
        if logits.shape[1] == 1:
            logits = torch.cat([0 * logits, logits], 1)
        # Compared rather than indexed, so that a label out of range is left for the statistics to name.
        wanted = labels[:, None].to(logits.device) == torch.arange(logits.shape[1], device=logits.device)
        return F.cross_entropy(logits.float(), wanted.float())

    return Runner(prepare, step, "probe", note, reach_detector)


def _call_with_targets(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch[:2]) if isinstance(batch, tuple | list) else model(batch)


def _call(model: nn.Module, batch: Any) -> Any:
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(inputs, Mapping):
        return model(inputs)
    inputs = {key: value for key, value in inputs.items() if key not in LABEL_KEYS}
    images = [key for key in inputs if key in _IMAGE_KEYS] or list(inputs)
    return model(inputs[images[0]]) if len(images) == 1 else model(**inputs)


def _logits_in(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise HeadInitError("Found no logits in the model's output. Pass forward=, a function that returns them.")
    return output
