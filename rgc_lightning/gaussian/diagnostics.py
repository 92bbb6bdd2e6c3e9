"""How well the features meet the Gaussian classifier's assumption of one covariance for all classes."""

import torch
from torch import Tensor

from rgc_lightning.gaussian.statistics import ClassStatistics


def correlation_matrix_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return eq. 18 for covariances [..., D, D]: 0 if they are equal up to scale, 1 if they share no direction."""
    overlap = (first * second).sum((-2, -1))
    return 1 - overlap / (torch.linalg.matrix_norm(first) * torch.linalg.matrix_norm(second))


def class_covariance_distances(features: Tensor, labels: Tensor, dimensions: int = 2) -> Tensor:
    """Return each class's distance from the classes' mean covariance, as in section 5.1 of the paper.

    `features` [N, D] are first reduced to the `dimensions` axes of most variance within classes, since a class has too
    few rows for more. The result is [largest label + 1], and NaN for a class whose rows do not vary.
    """
    statistics = ClassStatistics(features.shape[1], int(labels.max()) + 1).update(features, labels)
    labels = labels.to(statistics.device, torch.int64)
    axes = torch.linalg.eigh(statistics.covariance).eigenvectors[:, -dimensions:]
    reduced = (features.to(statistics.device).double() - statistics.means[labels]) @ axes
    products = reduced[:, :, None] * reduced[:, None, :]
    scatters = products.new_zeros(statistics.num_classes, *products.shape[1:]).index_add_(0, labels, products)
    covariances = scatters / statistics.counts[:, None, None]
    return correlation_matrix_distance(covariances, covariances[statistics.counts > 1].mean(0))
