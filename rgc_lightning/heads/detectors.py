"""Run a step as far as its call of the detector, and hand that call to the detector's adapter."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rgc_lightning.capture.layers import Head, is_weight_average, is_within, named_modules
from rgc_lightning.capture.positions import grid_of
from rgc_lightning.capture.trace import Call, hooked
from rgc_lightning.errors import HeadInitError
from rgc_lightning.heads.job import Job
from rgc_lightning.tasks.detection.adapter import DetectorAdapter
from rgc_lightning.tasks.detection.boxes import BoxRegression, is_solvable
from rgc_lightning.tasks.detection.calls import Stopped, run_until
from rgc_lightning.tasks.detection.classes import Detection, Predictions
from rgc_lightning.tasks.task import Reading, Task


class DetectorReader:
    """Reads the classification layers, and any untrained box layers, of the model's detector `name`."""

    def __init__(self, job: Job, name: str, adapter: DetectorAdapter) -> None:
        self.name, self._job, self._adapter = name, job, adapter
        self.heads, self._box_layers = dict(map(self._named, _listed(adapter.head()))), dict[str, nn.Module]()
        self.tasks: dict[str, Task] = {}

    def is_called(self, batch: Any, index: int) -> bool | None:
        """Return whether the step calls the detector, or None if it skips this batch."""
        outcome = self._run(batch, index, lambda *args, **kwargs: None)
        return None if outcome is None else isinstance(outcome, Stopped)

    def start(self, norms: list[nn.Module]) -> None:
        """Set up `tasks`, and put the detector in eval mode but for the `norms` that use batch statistics."""
        options, trainable = self._job.options, self._job.trainable
        if options.get_labels is not None:
            raise HeadInitError("get_labels is for classifiers, and this model is a detector. Leave it out.")
        backbone_trains = bool(trainable.difference(*(layer.parameters() for layer in self.heads.values())))
        for name, layer in self.heads.items():
            (head := Head(name, layer)).check_writable(self._job.model)
            if head.bias is None or not isinstance(head.weight, nn.Parameter):
                raise HeadInitError(f"`{name}` needs a bias and no parametrization to be solved as a detector's head.")
            self.tasks[name] = Detection(head, options, self._adapter, backbone_trains)
        layers = _listed(self._adapter.box_layer())
        if all(is_solvable(layer) and trainable.issuperset(layer.parameters()) for layer in layers):
            self._box_layers = dict(map(self._named, layers))
        for name, layer in self._box_layers.items():
            if any(is_within(name, given) for given in options.head_names or [""]):
                self.tasks[name] = BoxRegression(Head(name, layer), options, self._adapter)
        for module in self._adapter.detector.modules():
            module.training = module in norms

    def read(self, batch: Any, index: int) -> Reading | None:
        outcome = self._run(batch, index, self._label)
        return outcome.result if isinstance(outcome, Stopped) else None

    @torch.no_grad()
    def _run(self, batch: Any, index: int, instead: Any) -> Any:
        batch = self._job.step.prepared(batch, index)
        return run_until(self._adapter.detector, "forward", lambda: self._job.step.run(batch, index), instead)

    def _named(self, layer: Any) -> tuple[str, nn.Module]:
        names = [name for name, each in named_modules(self._job.model).items() if each is layer]
        name = next((name for name in names if is_within(name, self.name)), None)
        if name is None or not isinstance(layer, nn.Linear | nn.Conv2d):
            raise HeadInitError(
                f"Expected {type(self._adapter).__name__} to name a Linear or Conv2d of the detector's, got "
                f"{type(layer).__name__}."
            )
        return name, layer

    @torch.no_grad()
    def _label(self, /, *args: Any, **kwargs: Any) -> Reading:
        calls: list[Call] = []

        def watch(name: str, layer: nn.Module, args: Any, kwargs: Any, outputs: Tensor) -> None:
            calls.append(Call(name, args, kwargs, outputs, is_pooled=False))

        with hooked(self.heads | self._box_layers, watch):
            given = list(self._adapter.labels(*args, **kwargs))
        source = f"{type(self._adapter).__name__}.labels"
        if unused := [name for name in self.tasks if all(name != call.name for call in calls)]:
            raise HeadInitError(f"`{unused[0]}` did not run during {source}, so its input cannot be captured.")
        matches = [each if isinstance(each, tuple) else (each, None) for each in given]
        for labels, boxes in matches:
            if not isinstance(labels, Tensor) or labels.ndim == 0 or labels.is_floating_point():
                raise HeadInitError(f"Expected {source} to give a tensor of integer labels for each image.")
            if self._box_layers and getattr(boxes, "shape", None) != (*labels.shape, 4):
                raise HeadInitError(
                    f"With a `box_layer`, expected {source} to give a pair for each image: labels [N] and boxes [N, 4]."
                )
        responses = {
            name: self._predictions(name, [call for call in calls if call.name in layers], matches)
            for layers in (self.heads, self._box_layers)
            for name in layers
            if name in self.tasks
        }
        return Reading(len(matches), responses, {call.name: call for call in calls})

    def _predictions(self, name: str, calls: list[Call], matches: list[Any]) -> Iterator[Predictions]:
        """Yield the layer `name`'s part of each image, given the `calls` of all layers of its kind."""
        anchors, source = self._adapter.anchors, f"{type(self._adapter).__name__}.labels"
        positions = [labels.numel() // anchors for labels, _ in matches]
        by_image: list[Any] = [(call.inputs, call.outputs) for call in calls]
        if len(calls) == 1 and calls[0].inputs.ndim == 2 and len(calls[0].inputs) == sum(positions):
            # The images' rows lie end to end, as a two-stage detector's proposals do.
            by_image = [tuple(part.split(positions) for part in by_image[0])]
        if any(len(inputs) != len(matches) for inputs, _ in by_image):
            raise HeadInitError(
                f"{source} labelled {len(matches)} images, with {sum(positions)} positions in all, but "
                f"`{calls[0].name}` was given a batch of {len(calls[0].inputs)}."
            )
        layers = self.heads | self._box_layers
        own = [place for place, call in enumerate(calls) if call.name == name]
        widths = [Head(call.name, layers[call.name]).num_outputs for call in calls]
        for image, (labels, boxes) in enumerate(matches):
            sizes = [outputs[image].numel() // widths[place] * anchors for place, (_, outputs) in enumerate(by_image)]
            if labels.numel() != sum(sizes):
                raise HeadInitError(
                    f"{source} gave {labels.numel()} labels for an image with {sum(sizes)} predictions of `{name}`, "
                    f"at anchors={anchors}."
                )
            grid = grid_of(layers[name], [by_image[place][0][image] for place in own])
            columns = [labels.flatten().long(), *([boxes.reshape(-1, 4)] if name in self._box_layers else [])]
            parts = (torch.cat([column.split(sizes)[place] for place in own]) for column in columns)
            yield Predictions(grid, *(part.to(grid.inputs.device) for part in parts))


def find_detector(job: Job, adapters: dict[str, type[DetectorAdapter]]) -> DetectorReader | None:
    """Return the reader for the detector that holds the named heads or, with none named, for the one that trains."""
    modules, names = named_modules(job.model), job.options.head_names
    passed_over = [name for name, module in modules.items() if name and is_weight_average(module)]
    found: dict[nn.Module, DetectorReader] = {}
    for name, adapter in adapters.items():
        if modules[name] not in found and not any(is_within(name, outer) for outer in passed_over):
            passed_over.append(name)
            # An unknown name stays with the detectors, so that the error can offer their heads.
            is_named = all(each not in modules or is_within(each, name) or is_within(name, each) for each in names)
            # A frozen detector is a teacher, or finds the crops for a classifier.
            if is_named and (names or _trains(modules[name]) or not _trains(job.model)):
                found[modules[name]] = DetectorReader(job, name, adapter(modules[name]))
    readers = list(found.values())
    for reader, name in itertools.product(readers, names):
        if not any(is_within(head, name) for head in reader.heads):
            raise HeadInitError(f'`{name}` is not a detector or its head. Try head="{next(iter(reader.heads))}".')
    if len(readers) > 1:
        raise HeadInitError(
            f"Found {len(readers)} detectors, {' and '.join(f'`{each.name}`' for each in readers)}. "
            f'Name one with head="{readers[0].name}".'
        )
    return readers[0] if readers else None


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _listed(layers: Any) -> list[Any]:
    return list(layers) if isinstance(layers, list | tuple | nn.ModuleList) else [layers]
