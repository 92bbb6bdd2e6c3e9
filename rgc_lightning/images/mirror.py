"""Tell whether mirroring turns one class into another, as it does with left and right arrows.

A Gaussian classifier is solved on a small sample, and scores each held-out image and its mirror image. Its features
are edge directions: a backbone that was trained on mirrored images has learned to ignore the very thing in question.
"""

import math
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.gaussian import ClassStatistics

SIDE = 32
_SAMPLE_SIZE, _FEWEST_EACH, _MOST_EACH = 1024, 16, 128
_DIRECTIONS, _FOLDS = 12, 4
_LEAST_EVIDENCE = 3.3  # standard deviations by which the swapped images must outnumber the others


def choose_sample(labels: Sequence[str]) -> list[int]:
    """Return indices that are spread evenly over each class of `labels`."""
    counts, seen = Counter(labels), Counter[str]()
    each = min(max(_SAMPLE_SIZE // max(len(counts), 1), _FEWEST_EACH), _MOST_EACH)
    chosen = []
    for index, label in enumerate(labels):
        if seen[label] * each % counts[label] < each:
            chosen.append(index)
        seen[label] += 1
    return chosen


def shrink(image: Tensor) -> Tensor:
    """Take uint8 [3, H, W] to uint8 [3, SIDE, SIDE]."""
    return F.interpolate(image[None], SIDE, mode="bilinear", antialias=True)[0]


def swapped_classes(images: Tensor, labels: Sequence[str]) -> tuple[str, str] | None:
    """Return two classes that mirroring `images` [N, 3, SIDE, SIDE] turns into each other, if there are any."""
    names = sorted(set(labels))
    indices = {name: index for index, name in enumerate(names)}
    targets, count = torch.tensor([indices[label] for label in labels]), len(names)
    plain, mirrored = _held_out_predictions(_features(images), _features(images.flip(3)), targets, count)

    def pairs(rows: Tensor, other: Tensor) -> Tensor:
        return torch.bincount(targets[rows] * count + other[rows], minlength=count**2).view(count, count).float()

    # For each class and each other one: images that become the other, that do the reverse, and that stay right.
    swapped, reverse = pairs(plain == targets, mirrored), pairs(mirrored == targets, plain)
    against = reverse + swapped.diagonal()[:, None]
    margin, total = (swapped - against).fill_diagonal_(0), swapped + against
    evidence = ((margin + margin.T) / (total + total.T).sqrt()).where((margin > 0) & (margin.T > 0), 0)
    first, second = divmod(int(evidence.argmax()), count)
    return (names[first], names[second]) if evidence[first, second] >= _LEAST_EVIDENCE else None


def _features(images: Tensor) -> Tensor:
    """Return histograms of edge directions over the whole image and its parts, with its coarse colours."""
    return torch.cat([_histograms(batch.float() / 255) for batch in images.split(256)])


def _histograms(colours: Tensor) -> Tensor:
    down, across = torch.gradient(colours.mean(1), dim=(1, 2))
    bins = (torch.atan2(down, across) * (_DIRECTIONS / math.tau)).round().long() % _DIRECTIONS
    edges = torch.zeros(len(colours), _DIRECTIONS, SIDE, SIDE, dtype=colours.dtype)
    cells = F.avg_pool2d(edges.scatter_(1, bins[:, None], torch.hypot(down, across)[:, None]), SIDE // 4)
    levels = [F.normalize(F.avg_pool2d(cells, size).flatten(1).sqrt()) for size in (4, 2, 1)]
    layout = F.avg_pool2d(colours, SIDE // 4)
    return torch.cat([*levels, (layout - layout.mean((2, 3), keepdim=True)).flatten(1) / 4], 1).double()


def _held_out_predictions(plain: Tensor, mirrored: Tensor, targets: Tensor, count: int) -> Tensor:
    """Return the classes [2, N] of the `plain` and the `mirrored` features, by classifiers that saw neither."""
    folds = targets.argsort(stable=True).argsort() % _FOLDS
    predictions = torch.empty(2, len(targets), dtype=torch.int64)
    for fold in range(_FOLDS):
        is_held = folds == fold
        statistics = ClassStatistics(plain.shape[1], count).update(plain[~is_held], targets[~is_held])
        means, covariance = statistics.means, statistics.covariance
        covariance.diagonal().add_(covariance.diagonal().mean() + 1e-9)
        weight = torch.linalg.solve(covariance, means.T)
        logits = torch.stack([plain[is_held], mirrored[is_held]]) @ weight - (means.T * weight).sum(0) / 2
        predictions[:, is_held] = logits.argmax(2)
    return predictions
