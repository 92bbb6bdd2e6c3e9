"""Run one batch through a detector's adapter while watching its classification layers."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rgc_lightning.capture.errors import HeadInitError
from rgc_lightning.heads.detectors.find import Detector
from rgc_lightning.heads.detectors.rows import Grid, grid_of
from rgc_lightning.heads.trace import hooked


class Predictions(NamedTuple):
    """One layer's predictions for one image."""

    grid: Grid
    labels: Tensor  # [P * anchors]


class _LayerCall(NamedTuple):
    name: str
    inputs: Any  # indexed by image
    outputs: Any


@torch.no_grad()
def trace_detector(detector: Detector, /, *args: Any, **kwargs: Any) -> tuple[int, Iterator[dict[str, Predictions]]]:
    """Return the number of images in a call of the detector, and for each in turn what every head saw of it."""
    calls: list[_LayerCall] = []

    def watch(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        calls.append(_LayerCall(name, (*args, *kwargs.values())[0], output.clone()))

    with hooked(detector.heads, watch):
        labels = list(detector.adapter.labels(*args, **kwargs))
    source = f"{type(detector.adapter).__name__}.labels"
    if unused := [name for name in detector.heads if all(name != each.name for each in calls)]:
        raise HeadInitError(f"`{unused[0]}` did not run during {source}, so its input cannot be captured.")
    if any(not isinstance(each, Tensor) or each.ndim == 0 or each.is_floating_point() for each in labels):
        raise HeadInitError(f"Expected {source} to give a tensor of integer labels for each image.")

    positions = [each.numel() // detector.adapter.anchors for each in labels]
    if len(calls) == 1 and calls[0].inputs.ndim == 2 and len(calls[0].inputs) == sum(positions):
        # The images' rows lie end to end, as a two-stage detector's proposals do.
        calls = [_LayerCall(calls[0].name, calls[0].inputs.split(positions), calls[0].outputs.split(positions))]
    if any(len(each.inputs) != len(labels) for each in calls):
        raise HeadInitError(
            f"{source} labelled {len(labels)} images, with {sum(positions)} positions in all, but `{calls[0].name}` "
            f"was given a batch of {len(calls[0].inputs)}."
        )
    return len(labels), map(partial(_predictions, detector, calls), range(len(labels)), labels)


def _predictions(detector: Detector, calls: list[_LayerCall], image: int, labels: Tensor) -> dict[str, Predictions]:
    anchors = detector.adapter.anchors
    sizes = [each.outputs[image].numel() // len(detector.heads[each.name].weight) * anchors for each in calls]
    if labels.numel() != sum(sizes):
        raise HeadInitError(
            f"{type(detector.adapter).__name__}.labels gave {labels.numel()} labels for an image with {sum(sizes)} "
            f"predictions, at anchors={anchors}."
        )
    labels_of_call = labels.flatten().long().split(sizes)
    found = {}
    for name, layer in detector.heads.items():
        own = [index for index, each in enumerate(calls) if each.name == name]
        grid = grid_of(layer, [(calls[index].inputs[image], calls[index].outputs[image]) for index in own])
        found[name] = Predictions(grid, torch.cat([labels_of_call[index] for index in own]).to(grid.inputs.device))
    return found
