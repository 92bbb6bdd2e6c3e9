"""Exact leave-one-out logits of the Gaussian classifier, without refitting."""

import torch
from torch import Tensor


def leave_one_out_logits(lengths: Tensor, along_means: Tensor, means: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """Return each row's Gaussian logits [R, K] under the classifier fitted to all other rows, up to a shift per row.

    Removing a row moves its class mean and takes a rank-one term off the scatter, which Sherman-Morrison inverts. All
    vectors are whitened by the regularised covariance.

    Args:
        lengths: The squared length of u, a row minus its class mean [R].
        along_means: The product of u with each class mean [R, K].
        means: The class means [K, D].
        labels: The rows' classes [R]. Each needs at least two rows in `counts`.
        counts: Rows of each class in the whole fit [K].
    """
    total = counts.sum()
    own = labels[:, None]
    class_rows = counts[own].to(means.dtype)
    gain = class_rows / (class_rows - 1)

    length = lengths[:, None]
    along_gap = along_means.gather(1, own) - along_means  # u . (own mean - mean k)
    classes, row_class = labels.unique(return_inverse=True)
    gap = torch.cdist(means[classes], means).square()[row_class]

    slack = (total - gain * length).clamp(min=1e-9)
    distance = length + 2 * along_gap + gap + gain * (length + along_gap).square() / slack
    distance.scatter_(1, own, gain.square() * length * total / slack)
    return -0.5 * distance
