import numpy as np
import torch
from sklearn.decomposition import PCA

from rgc_lightning.gaussian import class_covariance_distances, correlation_matrix_distance
from tests.toys import blobs


def test_the_distance_runs_from_proportional_to_disjoint():
    across, down = torch.diag(torch.tensor([1.0, 0])), torch.diag(torch.tensor([0, 1.0]))
    assert correlation_matrix_distance(across, torch.stack([5 * across, down])).tolist() == [0, 1]


def test_class_distances_follow_the_papers_five_steps():
    features, labels = blobs(400)
    features[labels == 0, 0] *= 4
    kept = (labels != 0) | (torch.arange(400) < 120)  # so that the classes differ in size
    features, labels = features[kept], labels[kept]
    residuals = [rows - rows.mean(0) for rows in (features[labels == k].double().numpy() for k in range(4))]
    reduction = PCA(2).fit(np.concatenate(residuals))
    covariances = [np.cov(reduction.transform(rows).T, bias=True) for rows in residuals]
    mean = np.mean(covariances, 0)
    expected = [1 - np.trace(each @ mean) / np.linalg.norm(each) / np.linalg.norm(mean) for each in covariances]
    np.testing.assert_allclose(class_covariance_distances(features, labels), expected, atol=1e-9)
