"""The interface through which `ObjectDetector` uses a detection library."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from rgc_lightning.detection.data.dataset import Boxes
from rgc_lightning.training.checkpoints import read_checkpoint

Architecture = Literal["faster_rcnn", "fcos", "retinanet", "detr"]
State = dict[str, Tensor]


@dataclass
class Family(ABC):
    """Builds a library's detectors, and calls them with images from 0 to 1, corners in pixels and labels from 0.

    The fields are `ObjectDetector`'s arguments, and decide all of a network's shape except for its classes.

    Attributes:
        class_layer: The dotted name of the last classification layer, which is all that a change of classes replaces.
        backbone_name: The dotted name of the backbone.
        backbone_lr_multiplier: The default ratio of the backbone's learning rate to the others'.
        gradient_clip: The default limit of the gradient's norm.
    """

    architecture: Architecture
    backbone: str | None
    fpn_channels: int
    network_args: dict[str, Any]
    image_size: int

    class_layer: str = field(init=False)
    backbone_name: ClassVar[str]
    backbone_lr_multiplier: ClassVar[float] = 1.0
    gradient_clip: ClassVar[float | None] = None

    @abstractmethod
    def create(self, num_classes: int, pretrained: bool, weights: str | None) -> nn.Module:
        """Return a network with a random class layer. The rest is from `weights`, or else `pretrained` or random."""

    def arguments_of(self, network: Any) -> dict[str, Any]:
        """Return the `network_args` that build `network` again with no download."""
        return self.network_args

    @abstractmethod
    def loss(self, network: Any, images: list[Tensor], targets: list[Boxes]) -> Tensor: ...

    @abstractmethod
    def detect(self, network: Any, images: list[Tensor]) -> list[Boxes]:
        """Return each image's "boxes" [N, 4], "scores" [N] and "labels" [N], the most confident first."""

    def check_arguments(self, known: Iterable[str]) -> None:
        """Raise on `network_args` beyond `known`. Both libraries would take a misspelt one in silence."""
        if unknown := sorted(self.network_args.keys() - set(known)):
            raise ValueError(f"{self.architecture} takes no {unknown[0]!r} among its `network_args`.")

    def read_earlier_run(self, weights: str) -> tuple[State, dict[str, Any]]:
        """Return the network's weights in an `ObjectDetector`'s checkpoint, and its `network_args`."""
        checkpoint = read_checkpoint(Path(weights).expanduser())
        saved = checkpoint.get("hyper_parameters", {})
        if "architecture" not in saved:
            raise ValueError(f"{weights} is not the checkpoint of an ObjectDetector.")
        for name in ("architecture", "backbone", "fpn_channels"):
            if saved[name] != getattr(self, name):
                raise ValueError(f"{weights} has {name}={saved[name]!r}. To start from it, pass that --model.{name}.")
        state = {name.removeprefix("network."): value for name, value in checkpoint["state_dict"].items()}
        return state, saved["network_args"]

    def transfer(self, network: nn.Module, state: State, source: str) -> None:
        """Load all of `state`, which may be for other classes, except for the class layer."""
        fresh = network.get_submodule(self.class_layer).state_dict(prefix=f"{self.class_layer}.")
        try:
            network.load_state_dict({**state, **fresh})
        except RuntimeError as error:
            first = str(error).splitlines()[1].strip()[:200]
            raise ValueError(f"{source} does not hold the weights of this {self.architecture}. {first}") from None


def keep_float32(*modules: nn.Module) -> None:
    """Cast the outputs of `modules` to float32 under autocast.

    Anchors and decoded boxes take the type of those outputs, and bfloat16 rounds a coordinate past 512 to four pixels.
    """
    for module in modules:
        module.register_forward_hook(_widen)


def _widen(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return apply_to_collection(outputs, Tensor, lambda each: each.to(torch.promote_types(each.dtype, torch.float32)))
