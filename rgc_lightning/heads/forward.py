"""A step for a model that has none: call it, and apply the user's loss or the one that its targets suggest."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgc_lightning.capture.trace import Counts, Step, takes_two_arguments
from rgc_lightning.devices import send
from rgc_lightning.errors import HeadInitError
from rgc_lightning.heads.find import LABEL_KEYS, adapter_types, find_labels
from rgc_lightning.tasks.task import Options

Loss = Callable[[Tensor, Any], Tensor]

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs")
_GET_LABELS = "Pass get_labels=, a function from a batch to its targets."
_LOSS = "Give `init_head` the loss that you train with, as in loss=nn.BCEWithLogitsLoss() or loss=nn.MSELoss()."


def forward_step(
    model: nn.Module,
    options: Options,
    prepare: Callable[[Any], Any],
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext,
    loss: Loss | None = None,
) -> Step:
    """Return a step that applies `loss` to the model's outputs, or to `options.forward`'s, and the batch's targets."""
    faults: Counts = defaultdict(int)
    criterion = loss or _LossOfTargets(options.ignore_index, faults)
    adapters = adapter_types(model)
    takes_targets = "" in adapters or takes_two_arguments(model.forward)
    forward = options.forward or (_call_with_targets if adapters and takes_targets else _call)

    def run(batch: Any, index: int) -> Tensor:
        with precision():
            outputs = _outputs_in(forward(model, batch))
            if (targets := (options.get_labels or find_labels)(batch)) is None:
                form = f"with the keys {[*batch]}" if isinstance(batch, Mapping) else f"of type {type(batch).__name__}"
                raise HeadInitError(f"Cannot tell where the targets are in a batch {form}. {_GET_LABELS}")
            if loss and isinstance(targets, Tensor) and outputs.shape == (*targets.shape, 1):
                outputs = outputs[..., 0]  # which the loss would broadcast
            return criterion(outputs, targets)

    return Step(prepare, run, faults)


class _LossOfTargets:
    """Chooses a loss by the first batch's targets, and counts the later ones that do not suit it among the `faults`."""

    def __init__(self, ignore_index: int, faults: Counts) -> None:
        self._ignore_index, self._faults = ignore_index, faults
        self._loss: Loss | None = None

    def __call__(self, outputs: Tensor, given: Any) -> Tensor:
        try:
            targets = send(torch.as_tensor(given).detach(), outputs.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise HeadInitError(f"The labels are not numbers ({error}). {_GET_LABELS}") from error
        if targets.shape[:1] != outputs.shape[:1]:
            raise HeadInitError(
                f"The model gave {len(outputs)} rows of outputs for {targets.shape[:1].numel()} labels."
            )
        outputs = outputs.float()
        if outputs.ndim == 4 and targets.ndim >= 3 and outputs.shape[2:] != targets.shape[-2:]:
            outputs = F.interpolate(outputs, targets.shape[-2:], mode="bilinear")
        # From here on the classes are the last axis.
        if outputs.ndim == 4:
            outputs, targets = outputs.movedim(1, -1), targets.movedim(1, -1) if targets.ndim == 4 else targets
        outputs = outputs.reshape(-1, outputs.shape[-1] if outputs.ndim > 1 else 1)
        if targets.numel() not in (len(outputs), outputs.numel()):
            raise HeadInitError(f"Targets of shape {list(given.shape)} do not fit {outputs.shape[1]} outputs. {_LOSS}")
        targets = targets.reshape(len(outputs), -1)
        self._loss = self._loss or self._choose(outputs.shape[1], targets)
        return self._loss(outputs, targets)

    def _choose(self, width: int, targets: Tensor) -> Loss:
        known = targets[targets != self._ignore_index].float()
        is_whole, is_share = bool((known == known.round()).all()), bool(((known >= 0) & (known <= 1)).all())
        if targets.shape[1] < width or (width == 1 and is_whole and is_share):
            return self._on_indices
        if width > 1 and _is_distribution(targets).all():
            return self._on_distributions
        if is_whole and known.min() == -1 and known.max() == 1:
            raise HeadInitError(f"Targets of -1 may be negative labels, unknown ones, or numbers. {_LOSS}")
        if is_share and not is_whole:
            raise HeadInitError(f"Targets between 0 and 1 may be soft labels, or numbers for a regression. {_LOSS}")
        return self._on_labels if is_share else self._on_numbers

    def _on_indices(self, outputs: Tensor, targets: Tensor) -> Tensor:
        self._expect(targets == targets.long(), "labels are not class indices. A regression has one output for each.")
        logits = torch.cat([0 * outputs, outputs], 1) if outputs.shape[1] == 1 else outputs
        return F.cross_entropy(logits, targets[:, 0].long(), ignore_index=self._ignore_index)

    def _on_distributions(self, outputs: Tensor, targets: Tensor) -> Tensor:
        self._expect(_is_distribution(targets), f"rows of targets do not sum to 1, as the first batch's did. {_LOSS}")
        return F.cross_entropy(outputs, targets.float().argmax(1))

    def _on_labels(self, outputs: Tensor, targets: Tensor) -> Tensor:
        known = targets != self._ignore_index
        self._expect(
            ~known | ((targets >= 0) & (targets <= 1)), f"targets are not 0 or 1, as the first batch's were. {_LOSS}"
        )
        return F.binary_cross_entropy_with_logits(outputs, targets.float(), known.float())

    def _on_numbers(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs, targets.float())

    def _expect(self, condition: Tensor, message: str) -> None:
        self._faults[message] += (~condition).sum()


def _is_distribution(targets: Tensor) -> Tensor:
    return ((targets.float().sum(1) - 1).abs() < 0.02) & (targets >= 0).all(1)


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


def _outputs_in(result: Any) -> Tensor:
    if isinstance(result, Mapping):
        result = result.get("logits", result.get("out"))  # as transformers and torchvision's segmentation name them
    elif isinstance(result, tuple | list):
        result = result[0]
    if not isinstance(result, Tensor):
        raise HeadInitError("Found no logits in the model's output. Pass forward=, a function that returns them.")
    return result
