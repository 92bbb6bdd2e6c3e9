"""DETR, through transformers."""

import copy
import json
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, override

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.ops import box_convert

from rgc_lightning.detection.data.dataset import Boxes
from rgc_lightning.detection.networks.family import Family, State, keep_float32
from rgc_lightning.devices import send

DEFAULT_WEIGHTS = "facebook/detr-resnet-50"


@dataclass
class Detr(Family):
    class_layer = "class_labels_classifier"
    backbone_name = "model.backbone"
    # As DETR was trained (Carion et al., 2020).
    backbone_lr_multiplier = 0.1
    gradient_clip = 0.1

    def __post_init__(self) -> None:
        if not (find_spec("transformers") and find_spec("scipy")):
            raise ModuleNotFoundError("DETR needs an extra: pip install transformers scipy")
        if self.backbone:
            raise ValueError("DETR's backbone comes with its weights. Leave out `backbone`, and choose `weights`.")
        self.check_arguments(_settings())

    @override
    def create(self, num_classes: int, pretrained: bool, weights: str | None) -> nn.Module:
        from transformers import DetrConfig, DetrForObjectDetection

        source = weights or DEFAULT_WEIGHTS
        state: State | None = None
        saved: dict[str, Any] = {}
        if source.endswith(".ckpt"):
            state, saved = self.read_earlier_run(source)
        elif weights or pretrained:
            state, saved = self._read_pretrained(source)
        # A configuration may name an attention kernel on the hub, which is code that would be downloaded and run.
        fixed = {"num_labels": num_classes, "attn_implementation": "sdpa"}
        config = DetrConfig(**copy.deepcopy({**saved, **self.network_args, **fixed}))
        network = DetrForObjectDetection(config)
        if state is not None:
            self.transfer(network, state, source)
        keep_float32(network.bbox_predictor)
        return network

    @override
    def arguments_of(self, network: Any) -> dict[str, Any]:
        config = json.loads(network.config.to_json_string(use_diff=False))
        return {name: value for name, value in config.items() if name in _settings()}

    @override
    def loss(self, network: Any, images: list[Tensor], targets: list[Boxes]) -> Tensor:
        labels = [
            {"class_labels": each["labels"], "boxes": box_convert(each["boxes"] / _extent(image), "xyxy", "cxcywh")}
            for image, each in zip(images, targets, strict=True)
        ]
        return network(**_padded(images), labels=labels).loss

    @override
    def detect(self, network: Any, images: list[Tensor]) -> list[Boxes]:
        output = network(**_padded(images))
        scores, labels = output.logits.float().softmax(2)[:, :, :-1].max(2)  # the last class is "no object"
        scores, queries = scores.sort(descending=True)
        corners = box_convert(output.pred_boxes, "cxcywh", "xyxy").clamp(0, 1)
        return [
            {"boxes": corners[row, best] * _extent(image), "scores": scores[row], "labels": labels[row, best]}
            for row, (image, best) in enumerate(zip(images, queries, strict=True))
        ]

    def _read_pretrained(self, source: str) -> tuple[State, dict[str, Any]]:
        from transformers import DetrForObjectDetection

        load: Any = DetrForObjectDetection.from_pretrained
        network, outcome = load(str(Path(source).expanduser()), use_kernels=False, output_loading_info=True)
        if missing := sorted(outcome["missing_keys"]):
            raise ValueError(
                f"{source} does not hold DETR's weights: {len(missing)} are missing, such as {missing[0]}."
            )
        return network.state_dict(), self.arguments_of(network)


def _settings() -> set[str]:
    """Return the names in a `DetrConfig` that describe the network, without its classes."""
    from transformers import DetrConfig, PreTrainedConfig

    return {field.name for field in fields(DetrConfig)} - {field.name for field in fields(PreTrainedConfig)}


def _extent(image: Tensor) -> Tensor:
    return send(torch.tensor([image.shape[2], image.shape[1]] * 2), image.device)


def _padded(images: list[Tensor]) -> dict[str, Tensor]:
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    pixels = images[0].new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)  # channels last
    mask = pixels.new_zeros((len(images), height, width), dtype=torch.int64)
    # torchvision's `normalize` would wait for the device three times an image.
    mean, std = send(torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD]), pixels.device)[:, :, None, None]
    for row, image in enumerate(images):
        pixels[row, :, : image.shape[1], : image.shape[2]] = (image - mean) / std
        mask[row, : image.shape[1], : image.shape[2]] = 1
    return {"pixel_values": pixels, "pixel_mask": mask}
