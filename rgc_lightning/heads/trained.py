"""Tell a trained head from a fresh one. A Trainer cannot: a loaded checkpoint looks like a new run."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.gaussian import FeatureSummary
from rgc_lightning.gaussian.folds import ImageFolds
from rgc_lightning.heads.layers import Layer, linear_part, read_head
from rgc_lightning.layers.gated_softmax import GatedSoftmax


@torch.no_grad()
def is_trained(layer: Layer, summary: FeatureSummary) -> bool:
    """Return whether `layer`'s loss is under that of the class frequencies by more than a lucky draw explains."""
    features, labels = (column.cpu() for column in summary.sample)
    counts, means = summary.statistics.counts.cpu().double(), summary.statistics.means.cpu()
    head = read_head(layer)
    logits = layer(features.to(layer.weight)).cpu() if isinstance(layer, GatedSoftmax) else head.logits(features)
    frequencies = (counts + 1) / (counts + 1).sum()
    relative_loss = float(F.cross_entropy(logits.double(), labels) / -frequencies.log()[labels].mean())
    shares = counts / counts.sum()
    downhill = shares[:, None] * (means - shares @ means)
    return _beats_luck(relative_loss, 0.25, head.centred().weight, downhill, len(counts) - 1)


@torch.no_grad()
def is_trained_detector(layer: Layer, summary: ImageFolds) -> bool:
    """Return the same for a detector's classification layer, under the detector's kind of loss."""
    scoring, statistics, head = summary.scoring, summary.statistics(), linear_part(layer)
    features, cells, weights, _ = (column.cpu() for column in summary.sample)
    if (cells % scoring.cells == scoring.background).all():
        return False
    mass = statistics.mass.cpu().view(scoring.anchors, scoring.cells)
    means = statistics.means.cpu().view(*mass.shape, -1)
    shares = (mass + 1e-9) / (mass + 1e-9).sum(1, keepdim=True)
    constants = scoring.best_constants(shares)[cells // scoring.cells]
    loss, constant_loss = (
        scoring.loss(each, cells, weights) for each in (scoring.logits(*head, features, cells), constants)
    )

    downhill = shares[..., None] * (means - shares[:, None] @ means)
    # Even a good detector is unsure at its objects' edges, so its loss stays further from zero than a classifier's.
    return _beats_luck(float(loss / constant_loss), 0.75, head.weight, downhill[:, : scoring.classes], len(head.bias))


def _beats_luck(relative_loss: float, beyond_luck: float, weight: Tensor, downhill: Tensor, free_rows: int) -> bool:
    # With few, well-separated classes a random head often gains a little. Its projection on the direction in which the
    # loss falls is then still a standard normal, while a trained head's is many times that.
    freedom = (free_rows * weight.shape[1]) ** 0.5
    projection = freedom * float(F.cosine_similarity(weight.flatten(), downhill.flatten(), dim=0))
    return relative_loss < beyond_luck or (relative_loss < 0.9 and projection > min(3.0, freedom / 2))
