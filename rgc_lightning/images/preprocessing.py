"""How a backbone wants its images."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from rgc_lightning.devices import send

# Backbones pretrained on larger images, such as DINOv2 at 518 px, fine-tune well at 224 in a fraction of the time.
_LARGEST_DEFAULT_SIZE = 384


@dataclass(frozen=True)
class Preprocessing:
    """Resize, centre crop and normalisation, in timm's terms."""

    size: int = 224
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD

    @classmethod
    def from_timm(cls, config: dict[str, Any], size: int | None) -> Self:
        """Read a timm model's `pretrained_cfg`, at `size` pixels if that is given."""
        native = config.get("input_size", (cls.size,))[-1]
        found = {name: config[name] for name in ("crop_pct", "crop_mode", "interpolation") if config.get(name)}
        found |= {name: tuple(config[name]) for name in ("mean", "std") if name in config}
        return cls(size=size or (native if native <= _LARGEST_DEFAULT_SIZE else cls.size), **found)

    def squashed(self) -> Self:
        """Return the preprocessing that resizes all of an image to the square, and crops nothing."""
        return replace(self, crop_mode="squash", crop_pct=1.0)

    def for_timm(self) -> dict[str, Any]:
        """Return the arguments of `timm.data.create_transform`."""
        settings = vars(self).copy()
        return {"input_size": (3, settings.pop("size"), self.size), **settings}

    def normalise(self, images: Tensor) -> Tensor:
        """Take `images` [B, 3, H, W] from 0-255 to the backbone's range, as channels-last float32."""
        constants = torch.tensor([self.mean, self.std], dtype=torch.float32) * 255
        mean, std = send(constants, images.device)[:, :, None, None]
        return images.to(torch.float32, memory_format=torch.channels_last, copy=True).sub_(mean).div_(std)
