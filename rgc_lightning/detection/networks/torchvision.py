"""torchvision's Faster R-CNN, FCOS and RetinaNet, with its COCO weights or on a timm backbone."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from torchvision.models import get_model, get_model_weights
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.ops.poolers import LevelMapper

from rgc_lightning.detection.data.dataset import Boxes
from rgc_lightning.detection.networks.family import Family, State, keep_float32
from rgc_lightning.detection.networks.pyramid import TimmPyramid
from rgc_lightning.training.checkpoints import read_tensors


class _Design(NamedTuple):
    detector: type[nn.Module]
    coco_model: str
    class_layer: str
    box_sources: tuple[str, ...]  # the modules whose outputs become coordinates


_ONE_STAGE = "head.classification_head.cls_logits", ("backbone", "head")
_DESIGNS = {
    "faster_rcnn": _Design(
        FasterRCNN,
        "fasterrcnn_resnet50_fpn_v2",
        "roi_heads.box_predictor.cls_score",
        ("backbone", "rpn.head", "roi_heads.box_predictor"),
    ),
    "fcos": _Design(FCOS, "fcos_resnet50_fpn", *_ONE_STAGE),
    "retinanet": _Design(RetinaNet, "retinanet_resnet50_fpn_v2", *_ONE_STAGE),
}
_BOX_LAYER = "roi_heads.box_predictor.bbox_pred"
_DECIDED_HERE = {"backbone", "num_classes", "kwargs"}


@dataclass
class Torchvision(Family):
    backbone_name = "backbone.body"

    def __post_init__(self) -> None:
        self._design = _DESIGNS[self.architecture]
        self.class_layer = self._design.class_layer
        self._is_two_stage = self._design.detector is FasterRCNN
        self._first_label = int(self._is_two_stage)  # its class 0 is the background
        self.check_arguments(inspect.signature(self._design.detector).parameters.keys() - _DECIDED_HERE)

    @override
    def create(self, num_classes: int, pretrained: bool, weights: str | None) -> nn.Module:
        state, source = None, weights or f"torchvision's {self._design.coco_model}"
        if weights and weights.endswith(".ckpt"):
            state, saved = self.read_earlier_run(weights)
            self.network_args = saved | self.network_args
        elif weights:
            if not isinstance(state := read_tensors(Path(weights).expanduser()), dict):
                raise ValueError(f"{weights} holds a {type(state).__name__}, not a state dict.")
        elif pretrained and not self.backbone:
            state = self._download()
        network = self._assemble(num_classes + self._first_label, pretrained and state is None)
        if state is not None:
            self.transfer(network, state | _class_agnostic_boxes(state, num_classes + 1), source)
        if self._is_two_stage:
            _fix_pooling_scales(network.get_submodule("roi_heads.box_roi_pool"))
        keep_float32(*map(network.get_submodule, self._design.box_sources))
        return network

    @override
    def loss(self, network: Any, images: list[Tensor], targets: list[Boxes]) -> Tensor:
        shifted = [{"boxes": each["boxes"], "labels": each["labels"] + self._first_label} for each in targets]
        return torch.stack(list(network(images, shifted).values())).sum()

    @override
    def detect(self, network: Any, images: list[Tensor]) -> list[Boxes]:
        return [found | {"labels": found["labels"] - self._first_label} for found in network(images)]

    def _download(self) -> State:
        try:
            return get_model_weights(self._design.coco_model).DEFAULT.get_state_dict(check_hash=True)
        except OSError as error:
            raise OSError(
                f"torchvision's COCO weights for {self._design.coco_model} could not be downloaded ({error}). Give a "
                "copy with --model.weights, or start from a timm backbone with --model.backbone."
            ) from error

    def _assemble(self, outputs: int, pretrained: bool) -> nn.Module:
        # With both limits alike, an image whose longer side is `image_size` passes unchanged.
        arguments = {"num_classes": outputs, "min_size": self.image_size, "max_size": self.image_size}
        if not self.backbone:
            # Weights given here would change the type of the norm layers, and a checkpoint would rebuild otherwise.
            return get_model(self._design.coco_model, weights_backbone=None, **arguments | self.network_args)
        pyramid = TimmPyramid(self.backbone, pretrained, self.fpn_channels, self._is_two_stage, self.image_size)
        wanted = pyramid.preprocessing
        normalisation = {"image_mean": list(wanted.mean), "image_std": list(wanted.std)}
        return self._design.detector(pyramid, **arguments | normalisation | self.network_args)


def _fix_pooling_scales(pool: Any) -> None:
    """Set RoIAlign's scales. torchvision infers them from the first batch, wrongly if that is wide and padded."""
    pool.scales, pool.map_levels = [1 / 4, 1 / 8, 1 / 16, 1 / 32], LevelMapper(2, 5)


def _class_agnostic_boxes(state: State, outputs: int) -> State:
    """Give each of `outputs` classes the mean of Faster R-CNN's foreground regressors (Cheng et al., section 5.3).

    The one-stage detectors share one regressor among all classes already.
    """
    return {
        name: torch.cat([state[name].unflatten(0, (-1, 4))[1:].mean(0)] * outputs)
        for name in (f"{_BOX_LAYER}.weight", f"{_BOX_LAYER}.bias")
        if name in state
    }
