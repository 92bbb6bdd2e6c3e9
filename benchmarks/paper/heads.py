"""Heads from several classifiers on one set of features, for Table 1 and the appendix."""

import timm
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestCentroid
from sklearn.svm import LinearSVC

from benchmarks.features import PAPER, features_of, head_from
from benchmarks.measuring import race
from benchmarks.splits import images_of
from rgc_lightning.gaussian import LinearHead
from rgc_lightning.gaussian.discriminant import match_reference

DATASET, BACKBONE, SIZE = "flowers102", "resnet18", 96


def features(data):
    """Return the rows and labels of each split."""
    images = images_of(data, DATASET, SIZE, augment=False)
    return {split: features_of(BACKBONE, images.dataset(split)) for split in ("train", "val", "test")}


def fit_heads(rows, labels):
    """Return the seconds that each classifier takes, and its head matched to the pretrained one (eq. 11-16)."""
    x, y = rows.numpy(), labels.numpy()

    def linear(fitted):
        return LinearHead(torch.tensor(fitted.coef_).double(), torch.tensor(fitted.intercept_).double())

    def centroids():
        means = torch.tensor(NearestCentroid().fit(x, y).centroids_).double()
        return LinearHead(means, -0.5 * means.square().sum(1))

    seconds, heads = race(
        repeats=1,
        rgc=lambda: head_from([(rows, labels)], rows.shape[1], int(labels.max()) + 1, PAPER),
        lda=lambda: linear(LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(x, y)),
        svm=lambda: linear(GridSearchCV(LinearSVC(), {"C": [0.003, 0.03, 0.3]}, cv=3).fit(x, y).best_estimator_),
        logistic=lambda: linear(LogisticRegressionCV().fit(x, y)),
        centroid=centroids,
    )
    pretrained = timm.create_model(BACKBONE, pretrained=True).get_classifier()
    reference = LinearHead(pretrained.weight.detach().double(), pretrained.bias.detach().double())
    return seconds, {name: match_reference(head, reference)[0] for name, head in heads.items()}
