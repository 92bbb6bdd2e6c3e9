"""The interface through which `ObjectDetector` uses a detection library."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from rgc_lightning.detection.data.dataset import Boxes

Architecture = Literal["faster_rcnn", "fcos", "retinanet", "detr"]
State = dict[str, Tensor]


@dataclass(frozen=True)
class Blueprint:
    """All that decides a network's shape, except for its classes. The fields are `ObjectDetector`'s arguments."""

    architecture: Architecture
    backbone: str | None
    fpn_channels: int
    network_args: dict[str, Any]
    image_size: int


class Family(ABC):
    """Builds a library's detectors, and calls them with images from 0 to 1, corners in pixels and labels from 0.

    Attributes:
        class_layer: The dotted name of the last classification layer, which is all that a change of classes replaces.
        backbone: The dotted name of the backbone.
        backbone_lr_multiplier: The default ratio of the backbone's learning rate to the others'.
        gradient_clip: The default limit of the gradient's norm.
    """

    class_layer: str
    backbone: str
    backbone_lr_multiplier = 1.0
    gradient_clip: float | None = None

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint

    @abstractmethod
    def create(self, num_classes: int, pretrained: bool, weights: str | None) -> nn.Module:
        """Return a network with a random class layer. The rest is from `weights`, or else `pretrained` or random."""

    @abstractmethod
    def arguments_of(self, network: Any) -> dict[str, Any]:
        """Return the `network_args` that build `network` again with no download."""

    @abstractmethod
    def loss(self, network: Any, images: list[Tensor], targets: list[Boxes]) -> Tensor: ...

    @abstractmethod
    def detect(self, network: Any, images: list[Tensor]) -> list[Boxes]:
        """Return each image's "boxes" [N, 4], "scores" [N] and "labels" [N], the most confident first."""

    def check_arguments(self, known: Iterable[str]) -> None:
        """Raise on `network_args` beyond `known`. Both libraries would take a misspelt one in silence."""
        if unknown := sorted(self.blueprint.network_args.keys() - set(known)):
            raise ValueError(f"{self.blueprint.architecture} takes no {unknown[0]!r} among its `network_args`.")

    def transfer(self, network: nn.Module, state: State, source: str) -> None:
        """Load all of `state`, which may be for other classes, except for the class layer."""
        fresh = network.get_submodule(self.class_layer).state_dict(prefix=f"{self.class_layer}.")
        try:
            network.load_state_dict({**state, **fresh})
        except RuntimeError as error:
            first = str(error).splitlines()[1].strip()[:200]
            raise ValueError(
                f"{source} does not hold the weights of this {self.blueprint.architecture}. {first}"
            ) from None


def keep_float32(*modules: nn.Module) -> None:
    """Cast the outputs of `modules` to float32 under autocast.

    Anchors and decoded boxes take the type of those outputs, and bfloat16 rounds a coordinate past 512 to four pixels.
    """
    for module in modules:
        module.register_forward_hook(_widen)


def _widen(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return apply_to_collection(outputs, Tensor, lambda each: each.to(torch.promote_types(each.dtype, torch.float32)))
