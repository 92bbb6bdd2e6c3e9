"""Random crops and flips of a whole batch, on its device, each image with its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.devices import send

_LOG_STRETCH = math.log(4 / 3)


def draw_crops(aspects: Tensor, min_area: float, flip: bool, is_uncropped: Tensor | None = None) -> Tensor:
    """Return affine maps [B, 2, 3] to random crops of images whose width over height was `aspects` [B].

    As in torchvision's RandomResizedCrop, a crop covers `min_area` to all of the image, at 3:4 to 4:3. Images
    that `is_uncropped` [B] marks are only mirrored.
    """
    area, stretch, across, down, mirror = torch.rand(5, len(aspects), dtype=torch.float32)
    area = min_area + (1 - min_area) * area
    shape = torch.exp((2 * stretch - 1) * _LOG_STRETCH) / aspects
    sides = torch.stack([area * shape, area / shape], 1).sqrt()
    sides /= sides.amax(1, keepdim=True).clamp(min=1)
    if is_uncropped is not None:
        sides[is_uncropped] = 1
    centres = (1 - sides) * (2 * torch.stack([across, down], 1) - 1)
    if flip:
        sides[:, 0] *= torch.where(mirror < 0.5, -1, 1)
    return torch.cat([torch.diag_embed(sides), centres[:, :, None]], 2)


def central_crops(aspects: Tensor, share: float) -> Tensor:
    """Return affine maps [B, 2, 3] to the central squares whose side is a `share` of each image's shorter one."""
    sides = share * torch.stack([1 / aspects, aspects], 1).clamp(max=1)
    return F.pad(torch.diag_embed(sides), (0, 1))


def apply_crops(images: Tensor, crops: Tensor, size: int) -> Tensor:
    """Resample `images` [B, 3, H, W] to float32 [B, 3, size, size] through `crops`."""
    steps = (2 * torch.arange(size, device=images.device, dtype=torch.float32) + 1) / size - 1
    crops = send(crops, images.device)
    # Not `affine_grid`: its matrix product is the slowest part on a CPU, and autocast would round it to whole pixels.
    across, down = (crops[:, axis, axis, None] * steps + crops[:, axis, 2, None] for axis in (0, 1))
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), -1)
    # This is the second resampling. Bilinear would leave half the fine detail of a crop taken from the file.
    return F.grid_sample(images.float(), grid, "bicubic", padding_mode="reflection", align_corners=False)
