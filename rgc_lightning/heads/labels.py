"""Class labels, from a batch and from the gradient of a loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgc_lightning.capture.errors import HeadInitError

LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_REMEDY = "Pass get_labels=, a function from a batch to its class indices."


def find_labels(batch: Any) -> Any:
    """Return `batch[1]`, or the one entry of a mapping that is named like a label."""
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return find_labels(batch[1]) if isinstance(batch[1], Mapping) else batch[1]
    if not isinstance(batch, Mapping):
        raise HeadInitError(f"Found no labels in a batch of type {type(batch).__name__}. {_REMEDY}")
    keys = [key for key in LABEL_KEYS if key in batch]
    if len(keys) != 1:
        raise HeadInitError(f"Cannot tell which of the batch's keys {list(batch)} holds the labels. {_REMEDY}")
    return batch[keys[0]]


def class_indices(labels: Any) -> Tensor:
    """Return a fresh int64 tensor [N] for indices [N] or [N, 1], or for one-hot or soft rows [N, K]."""
    if isinstance(labels, list | tuple) and any(isinstance(each, Mapping) and "boxes" in each for each in labels):
        raise HeadInitError(
            "The targets hold boxes, but the model trains no detector that RGC knows: Faster R-CNN, FCOS, RetinaNet or "
            f"DETR. Define a DetectorAdapter for it. If it is a classifier: {_REMEDY}"
        )
    try:
        labels = torch.as_tensor(labels).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise HeadInitError(f"The labels are not numbers ({error}). {_REMEDY}") from error
    if labels.ndim == 2 and labels.shape[1] > 1:
        rows = labels.float()
        if ((rows.sum(1) - 1).abs().amax() < 0.02) & (rows.amin() >= 0):
            return rows.argmax(1)
    elif labels.ndim in (1, 2) and (not labels.is_floating_point() or (labels == labels.round()).all()):
        return labels.flatten().to(torch.int64, copy=True)
    raise HeadInitError(
        f"The {labels.dtype} labels of shape {list(labels.shape)} are neither class indices nor rows that sum to 1. "
        f"Multi-hot and regression targets have no class means. If the task has one class a row: {_REMEDY}"
    )


def check_range(labels: Tensor, num_classes: int, ignore_index: int) -> None:
    outside = labels[((labels < 0) | (labels >= num_classes)) & (labels != ignore_index)]
    if len(outside):
        raise HeadInitError(
            f"The label {int(outside[0])} is out of range: the head has {num_classes} classes, 0 to {num_classes - 1}."
        )


class Pull(NamedTuple):
    """What a loss wants of each row. All fields are [N]."""

    classes: Tensor  # the class that it pulls towards most
    breadth: Tensor  # how many classes it pulls towards: none for an ignored row, two under mixup
    strength: Tensor  # in proportion to the row's weight in the loss


def read_pull(gradient: Tensor) -> Pull:
    """Read a loss's `gradient` [N, K] at logits of zero, which for any loss is negative at the classes it asks for."""
    pull = torch.cat([gradient, -gradient], 1) if gradient.shape[1] == 1 else -gradient
    return Pull(pull.argmax(1), (pull > 0).sum(1), pull.clamp(min=0).sum(1))


def is_one_against_rest(gradient: Tensor) -> bool:
    """Return whether `gradient` [N, K] comes from K sigmoids. A softmax's rows sum to zero."""
    return gradient.shape[1] > 1 and bool(gradient.sum(1).abs().sum() > 0.1 * gradient.abs().sum())
