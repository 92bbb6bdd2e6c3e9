"""Seeded look-alikes of six 28x28 sets of Larochelle, Erhan, Courville, Bergstra and Bengio (2007).

They follow the published recipes but are not the original files, so their error rates compare only with each other.
Every function draws from torch's global generator and returns images [N, 28, 28] in [0, 1].
"""

import math

import torch
from torch.nn import functional as F
from torchvision.io import decode_image

SIDE = 28
AXIS = torch.arange(SIDE, dtype=torch.float32)


def rotate(digits):
    """Turn each digit by an angle uniform over the circle."""
    angle = 2 * math.pi * torch.rand(len(digits))
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, [len(digits), 1, SIDE, SIDE], align_corners=False)
    return F.grid_sample(digits[:, None], grid, align_corners=False)[:, 0]


def on_noise(digits):
    """Put each digit on a background of uniform pixels."""
    return digits.maximum(torch.rand_like(digits))


def on_photos(digits, photos):
    """Put each digit on a patch of a photo."""
    return digits.maximum(patches(len(digits), photos))


def patches(count, photos, num_photos=100, min_std=0.05):
    """Cut grey patches from the JPEG files under the folder `photos`, dropping flat ones."""
    paths = sorted(photos.rglob("*.jpg"))
    if not paths:
        raise FileNotFoundError(f"Found no .jpg file under {photos}.")
    greys = [decode_image(paths[index], mode="GRAY")[0] / 255 for index in torch.randperm(len(paths))[:num_photos]]

    def draw():
        windows = [grey.unfold(0, SIDE, 1).unfold(1, SIDE, 1) for grey in greys]
        cut = torch.cat([w[torch.randint(w.shape[0], (100,)), torch.randint(w.shape[1], (100,))] for w in windows])
        return cut[cut.std(dim=(1, 2)) >= min_std]

    return _collect(draw, count)[torch.randperm(count)]


def photo_rectangles(count, photos):
    """Fill a rectangle and its surroundings from two patches. Returns the images and whether each is wide."""

    def draw():
        sizes = torch.randint(10, SIDE + 1, (count, 2))
        area = sizes.prod(dim=1) / SIDE**2
        return sizes[(area >= 0.25) & (area <= 0.75) & (sizes.diff()[:, 0].abs() >= 5)]

    sizes = _collect(draw, count)[..., None]
    starts = (torch.rand(count, 2, 1) * (SIDE + 1 - sizes)).floor()
    rows, columns = ((starts <= AXIS) & (starts + sizes > AXIS)).unbind(dim=1)
    inside, outside = patches(2 * count, photos).chunk(2)
    images = torch.where(rows[:, :, None] & columns[:, None, :], inside, outside)
    return images, (columns.sum(dim=1) > rows.sum(dim=1)).long()


def convex_shapes(count):
    """Draw convex regions and non-convex unions of two to four. Returns the images and whether each is convex."""

    def unions(size=2000):
        parts = _collect(lambda: _regions(0.07, min_pixels=10), 4 * size).view(size, 4, SIDE, SIDE)
        used = torch.arange(4) < torch.randint(2, 5, (size, 1))
        shapes = (parts & used[..., None, None]).any(dim=1)
        return shapes[~_holds_its_midpoints(shapes)]

    convex = _collect(lambda: _regions(0.195, min_pixels=19), count // 2)
    order = torch.randperm(count)
    return torch.cat([convex, _collect(unions, count - len(convex))])[order].float(), (order < len(convex)).long()


def _regions(stop_probability, min_pixels, candidates=4000):
    """Intersect a geometric number of random half-planes, and keep the regions that are large enough."""
    regions, finished = torch.ones(candidates, SIDE, SIDE, dtype=torch.bool), []
    while len(regions):
        row, column, turn = torch.rand(3, len(regions), 1, 1)
        angle = 2 * math.pi * turn
        regions &= (AXIS[:, None] - (SIDE - 1) * row) * angle.sin() > ((SIDE - 1) * column - AXIS) * angle.cos()
        regions = regions[regions.sum(dim=(1, 2), dtype=torch.int16) >= min_pixels]
        stops = torch.rand(len(regions)) < stop_probability
        finished.append(regions[stops])
        regions = regions[~stops]
    return torch.cat(finished)


def _holds_its_midpoints(shapes):
    """Test convexity: a shape convolved with itself is positive at 2p when p lies midway between two of its pixels."""
    sums = torch.fft.irfft2(torch.fft.rfft2(shapes.float(), s=(2 * SIDE, 2 * SIDE)).square())
    return (shapes | (sums[:, ::2, ::2] < 0.5)).all(dim=(1, 2))


def _collect(draw, count):
    """Call a rejection sampler until it has given `count` rows."""
    batches = []
    while sum(map(len, batches)) < count:
        batches.append(draw())
    return torch.cat(batches)[:count]
