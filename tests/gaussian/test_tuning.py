"""The calibration, the ridge search and the iterative solvers, each against autograd, SciPy or scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from sklearn.metrics import brier_score_loss
from torchvision.ops import sigmoid_focal_loss

from rgc_lightning.gaussian import LinearHead, Rows
from rgc_lightning.gaussian.discriminant import absorb_bias
from rgc_lightning.gaussian.logistic import _descend
from rgc_lightning.gaussian.robust import _least_absolute_line
from rgc_lightning.gaussian.tuning import BinaryCrossEntropy, CrossEntropy, brier_scores, calibrate, search_ridge
from tests.toys import blobs


def derivatives(loss, point):
    """Return them in the order of an `Expansion`."""
    (by_s, by_b), ((by_ss, by_sb), (_, by_bb)) = torch.func.grad(loss)(point), torch.func.hessian(loss)(point)
    return torch.stack([loss(point), by_s, by_ss, by_b, by_bb, by_sb])


def test_a_weighted_softmax_losses_expansion_is_autograds():
    logits, labels, weights = torch.randn(30, 4).double(), torch.arange(30) % 4, torch.rand(30).double()
    offsets, point = torch.randn(4).double(), torch.tensor([0.7, 0]).double()

    def loss(point):
        return weights @ F.cross_entropy(point[0] * logits + offsets, labels, reduction="none") / weights.sum()

    found = CrossEntropy(labels, offsets, weights, smoothing=0).expand(logits, *point)
    expected = derivatives(loss, point)[:3]
    expected[0] += weights @ offsets[labels] / weights.sum()  # a constant, which the value leaves out
    torch.testing.assert_close(torch.stack(found[:3]), expected)


@pytest.mark.parametrize("gamma", [0, 1.5, 3])
def test_a_focal_losses_expansion_is_autograds(gamma):
    logits, targets = torch.rand(30, 2).double() - 0.5, torch.rand(30, 2).round().double()  # where it is convex
    point = torch.tensor([0.7, 0.2]).double()
    found = BinaryCrossEntropy(0.25 * targets, 0.75 * (1 - targets), gamma, shared=True).expand(logits, *point)
    expected = derivatives(lambda at: sigmoid_focal_loss(at[0] * logits + at[1], targets, 0.25, gamma, "sum"), point)
    torch.testing.assert_close(torch.stack(found), expected)


@pytest.mark.parametrize("gamma", [0, 2])
def test_a_few_newton_steps_calibrate_a_rare_label_far_from_zero(gamma, monkeypatch):
    monkeypatch.setattr("rgc_lightning.gaussian.tuning._NEWTON_STEPS", 9)
    signal = torch.randn(3000, 1).double()
    targets, logits = torch.bernoulli((2.5 * signal - 6).sigmoid()), 30 * signal + 500
    best = minimize(lambda at: float(sigmoid_focal_loss(at[0] * signal + at[1], targets, -1, gamma, "sum")), [1, 0]).x
    scale, shift, _ = calibrate(logits, BinaryCrossEntropy(targets, 1 - targets, gamma))
    torch.testing.assert_close(scale * logits + shift, best[0] * signal + best[1], rtol=0, atol=1e-3)


def test_smoothed_targets_are_platts_whatever_the_weights():
    targets, weights = (torch.arange(20) < 5).double()[:, None], 1 + torch.rand(20, 1).double()
    loss = BinaryCrossEntropy(weights * targets, weights * (1 - targets)).smoothed()
    torch.testing.assert_close(loss.positives / weights, torch.where(targets > 0, 6 / 7, 1 / 17).double())


def test_the_brier_score_is_scikit_learns_with_priors_and_weights():
    labels, weights, offsets = torch.arange(200) % 3, torch.rand(200).double(), torch.tensor([1, 0, -1]).double()
    logits = torch.randn(200, 3).double() + 2 * F.one_hot(labels)
    chances = (calibrate(logits, CrossEntropy(labels, offsets, weights)).scale * logits + offsets).softmax(1)
    found = brier_scores(logits, labels, offsets, weights).sum() / weights.sum() + 1
    assert found == pytest.approx(brier_score_loss(labels, chances, sample_weight=weights, scale_by_half=False))


@pytest.mark.parametrize(("gain", "best", "tried"), [(0.3, 0.1, [1, 0.1, 0.01]), (0.1, 1, [1, 0.1, 10])])
def test_a_smaller_ridge_has_to_gain_two_standard_errors_and_the_search_stops_in_the_valley(gain, best, tried):
    noise, asked = torch.tensor([1.0, -1] * 50), []  # a standard error of 0.1

    def attempt(ridge):
        asked.append(ridge)
        return {1: 0 * noise, 0.1: noise - gain}.get(ridge, 0 * noise + 5), ridge

    assert search_ridge(attempt, 1, (0.001, 0.01, 0.1, 1, 10, 100), standard_errors=2) == (best, best)
    assert asked == tried


def test_the_logistic_descent_reaches_scikit_learns_optimum_in_few_steps_on_stretched_features():
    features, labels = blobs(300, distance=0.5)
    features = (features - features.mean(0)) * torch.logspace(-1, 1.5, 8)
    variances, axes = torch.linalg.eigh(features.T.cov())
    rows, start = Rows(features @ axes, labels, torch.ones(300), labels), LinearHead(torch.zeros(4, 8), torch.zeros(4))
    head = _descend(start, rows, torch.zeros(4), 5.0, variances, 25)
    oracle = LogisticRegression(alpha=5, tol=1e-9, max_iter=2000).fit(rows.features.double(), labels)
    np.testing.assert_allclose(head.logits(rows.features).softmax(1), oracle.predict_proba(rows.features), atol=5e-3)
    torch.testing.assert_close(_descend(head, rows, torch.zeros(4), 5.0, variances, 1), head, rtol=0, atol=0.01)


def test_the_least_absolute_line_is_scikit_learns_median_regression():
    inputs, weights = 5 + torch.randn(300, 1).double(), 0.5 + torch.rand(300, 1).double()
    targets = 3 * inputs + 7 + (1.5 * torch.randn(300, 1)).exp()
    oracle = QuantileRegressor(alpha=0).fit(inputs, targets[:, 0], sample_weight=weights[:, 0])
    scale, shift = _least_absolute_line(inputs, targets, weights)
    lines = scale * inputs + shift, torch.from_numpy(oracle.predict(inputs))[:, None]
    found, least = ((weights * (line - targets).abs()).sum() for line in lines)
    assert found < 1.002 * least


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_bias_is_absorbed_as_by_least_squares(unit):
    features = unit * (torch.randn(200, 6).double() * torch.linspace(0.5, 2, 6) + 1)
    head = LinearHead(torch.randn(3, 6).double() / unit, torch.randn(3).double())
    found = absorb_bias(head, features.mean(0), features.T.cov(correction=0))
    expected = features @ torch.linalg.lstsq(features, head.logits(features)).solution
    torch.testing.assert_close(found.logits(features), expected, rtol=0, atol=0.01)
