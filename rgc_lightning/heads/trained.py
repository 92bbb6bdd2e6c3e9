"""Tell a trained head from a fresh one. A Trainer cannot: a loaded checkpoint looks like a new run."""

import torch
import torch.nn.functional as F

from rgc_lightning.gated_softmax.layer import GatedSoftmax
from rgc_lightning.gaussian import FeatureSummary
from rgc_lightning.heads.layers import Layer, read_head


@torch.no_grad()
def is_trained(layer: Layer, summary: FeatureSummary) -> bool:
    """Return whether `layer`'s loss is under that of the class frequencies by more than a lucky draw explains."""
    features, labels = (column.cpu() for column in summary.sample)
    counts, means = summary.statistics.counts.cpu().double(), summary.statistics.means.cpu()
    head = read_head(layer)
    logits = layer(features.to(layer.weight)).cpu() if isinstance(layer, GatedSoftmax) else head.logits(features)
    frequencies = (counts + 1) / (counts + 1).sum()
    relative_loss = float(F.cross_entropy(logits.double(), labels) / -frequencies.log()[labels].mean())

    # With few, well-separated classes a random head often gains a little. Its projection on the direction in which the
    # loss falls is then still a standard normal, while a trained head's is many times that.
    shares = counts / counts.sum()
    downhill = (shares[:, None] * (means - shares @ means)).flatten()
    freedom = ((len(counts) - 1) * means.shape[1]) ** 0.5
    projection = freedom * float(F.cosine_similarity(head.centred().weight.flatten(), downhill, dim=0))
    return relative_loss < 0.25 or (relative_loss < 0.9 and projection > min(3.0, freedom / 2))
