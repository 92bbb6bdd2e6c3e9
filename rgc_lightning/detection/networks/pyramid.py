"""A feature pyramid on any timm backbone."""

import math
from collections import OrderedDict
from typing import Any

import timm
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool, LastLevelP6P7

from rgc_lightning.images.preprocessing import Preprocessing
from rgc_lightning.training.network import meta_model

_PADDING = 32  # torchvision pads a batch to a multiple of this


class TimmPyramid(nn.Module):
    """Five levels, as torchvision's detectors expect: strides 4 to 64 for two stages, and 8 to 128 for one.

    A stride that the backbone lacks, as a ViT lacks all but one, is resampled from its nearest.
    """

    def __init__(self, backbone: str, pretrained: bool, channels: int, two_stage: bool, image_size: int) -> None:
        super().__init__()
        meta: Any = meta_model(backbone, {"features_only": True})
        reductions, widths = meta.feature_info.reduction(), meta.feature_info.channels()
        self._strides = (4, 8, 16, 32) if two_stage else (8, 16, 32)
        deepest_first = range(len(reductions) - 1, -1, -1)
        self._sources = [
            min(deepest_first, key=lambda index: abs(math.log(reductions[index] / stride))) for stride in self._strides
        ]
        self._reductions = reductions

        self.preprocessing = Preprocessing.from_timm(meta.pretrained_cfg, image_size)
        self._side: int | None = None
        arguments: dict[str, Any] = {}
        if meta.pretrained_cfg.get("fixed_input_size"):
            self._side = arguments["img_size"] = _rounded_up(_rounded_up(image_size, _PADDING), max(reductions))
        self.body = timm.create_model(backbone, pretrained=pretrained, features_only=True, **arguments)
        self._is_channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        coarser = LastLevelMaxPool() if two_stage else LastLevelP6P7(channels, channels)
        self.fpn = FeaturePyramidNetwork([widths[index] for index in self._sources], channels, coarser)
        self.out_channels = channels

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        height, width = images.shape[2:]
        maps = self.body(F.pad(images, (0, self._side - width, 0, self._side - height)) if self._side else images)
        levels = OrderedDict()
        for level, (stride, index) in enumerate(zip(self._strides, self._sources, strict=True)):
            features = maps[index].permute(0, 3, 1, 2) if self._is_channels_last else maps[index]
            if self._reductions[index] != stride:
                features = F.interpolate(features, scale_factor=self._reductions[index] / stride, mode="bilinear")
            levels[str(level)] = features[:, :, : height // stride, : width // stride]
        return self.fpn(levels)


def _rounded_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
