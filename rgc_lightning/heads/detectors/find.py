"""Which of a model's modules is the detector to solve."""

import itertools
from typing import NamedTuple

from torch import nn

from rgc_lightning.capture.errors import HeadInitError
from rgc_lightning.heads.detectors import detr, torchvision  # noqa: F401  (defining an adapter registers it)
from rgc_lightning.heads.detectors.adapter import DetectorAdapter, adapter_type
from rgc_lightning.heads.layers import is_weight_average, is_within, named_modules


class Detector(NamedTuple):
    name: str
    adapter: DetectorAdapter
    heads: dict[str, nn.Linear | nn.Conv2d]

    @property
    def classes(self) -> int:
        return len(next(iter(self.heads.values())).weight) // self.adapter.anchors


def find_detector(model: nn.Module, names: list[str]) -> Detector | None:
    """Return the detector that holds the heads `names`, or with no names the one that trains; None for a classifier."""
    modules = named_modules(model)
    kinds = _detectors_among(modules)
    if names:
        # An unknown name stays with the detectors, so that the error can offer their heads.
        kinds = {name: kind for name, kind in kinds.items() if all(_may_mean(each, name, modules) for each in names)}
    elif _trains(model):  # a frozen detector is a teacher, or finds the crops for a classifier
        kinds = {name: kind for name, kind in kinds.items() if _trains(modules[name])}
    found = [_with_heads(name, kind(modules[name]), modules) for name, kind in kinds.items()]
    for detector, name in itertools.product(found, names):
        if not any(is_within(head, name) for head in detector.heads):
            raise HeadInitError(f'`{name}` is not a detector or its head. Try head="{next(iter(detector.heads))}".')
    if len(found) > 1:
        raise HeadInitError(
            f"Found {len(found)} detectors, {' and '.join(f'`{each.name}`' for each in found)}. "
            f'Name one with head="{found[0].name}".'
        )
    return found[0] if found else None


def _detectors_among(modules: dict[str, nn.Module]) -> dict[str, type[DetectorAdapter]]:
    """Return the adapter for each outermost detector, by its first name. Weight averages follow their original."""
    kinds: dict[str, type[DetectorAdapter]] = {}
    averages = [name for name, module in modules.items() if name and is_weight_average(module)]
    for name, module in modules.items():
        is_new = all(module is not modules[other] for other in kinds)
        if (kind := adapter_type(module)) and is_new and not any(is_within(name, p) for p in (*averages, *kinds)):
            kinds[name] = kind
    return kinds


def _may_mean(given: str, detector: str, modules: dict[str, nn.Module]) -> bool:
    return given not in modules or is_within(given, detector) or is_within(detector, given)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _with_heads(name: str, adapter: DetectorAdapter, modules: dict[str, nn.Module]) -> Detector:
    given = adapter.head()
    heads: dict[str, nn.Linear | nn.Conv2d] = {}
    for layer in given if isinstance(given, list | tuple | nn.ModuleList) else [given]:
        layer_name = next((other for other in modules if modules[other] is layer and is_within(other, name)), None)
        if layer_name is None or not isinstance(layer, nn.Linear | nn.Conv2d):
            raise HeadInitError(
                f"Expected {type(adapter).__name__}.head to give a Linear or Conv2d of the detector's, got "
                f"{type(layer).__name__}."
            )
        heads[layer_name] = layer
    return Detector(name, adapter, heads)
