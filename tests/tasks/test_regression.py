import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import PoissonRegressor, QuantileRegressor, Ridge, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rgc_lightning import HeadInitError, init_head
from tests.toys import Stepping, accuracy, blobs, snapshot, start

X, Y = blobs(200, 12)
TRUE = torch.randn(12, 3, generator=torch.Generator().manual_seed(1))
TARGETS = X @ TRUE + 2 * torch.randn(200, 3, generator=torch.Generator().manual_seed(2)) + 7


def assert_is_ridge(head, targets, ridge, tolerance=1e-4):
    oracle = Ridge(alpha=ridge * len(X)).fit(X.double(), targets.double())
    expected = oracle.predict(X.double()).reshape(len(X), -1)
    np.testing.assert_allclose(head(X).detach(), expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("unit", [1e-6, 1, 1e7])
@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        F.l1_loss,
        nn.HuberLoss(reduction="sum"),
        lambda outputs, targets: (outputs - targets).square().mean().sqrt(),
        lambda outputs, targets: torch.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets)).mean(),
    ],
)
def test_the_head_is_scikit_learns_ridge_under_any_loss_and_in_any_unit(loss, unit):
    module = Stepping(lambda m, x, y: loss(m.fc(x), y), fc=nn.Linear(12, 3))
    assert start(module, X, unit * TARGETS, ridge=0.5).task == "regression"
    assert_is_ridge(module.fc, unit * TARGETS, 0.5)


@pytest.mark.parametrize(
    ("link", "targets"),
    [
        (lambda z: 300 * z + 2000, TARGETS),
        (torch.exp, TARGETS / 9),
        (torch.sigmoid, TARGETS / 20),
        (F.relu, TARGETS + 40),
    ],
)
def test_what_the_step_does_to_the_outputs_is_undone(link, targets):
    module = Stepping(lambda m, x, y: F.mse_loss(link(m.fc(x)), y), fc=nn.Linear(12, 3))
    start(module, X, link(targets), ridge=0.5)
    assert_is_ridge(module.fc, targets, 0.5)


def test_counts_of_zero_do_not_throw_a_poisson_regression_off():
    counts = torch.poisson((X[:, :1] / 2).exp())
    assert (counts == 0).float().mean() > 0.2
    start(module := Stepping(lambda m, x, y: F.poisson_nll_loss(m.fc(x), y), fc=nn.Linear(12, 1)), X, counts)
    oracle = torch.tensor(PoissonRegressor(alpha=0.01).fit(X, counts[:, 0]).predict(X))[:, None]
    best, constant = (F.poisson_nll_loss(rate.log(), counts) for rate in (oracle, counts.mean()))
    assert F.poisson_nll_loss(module.fc(X), counts) < best + 0.25 * (constant - best)


@pytest.mark.parametrize("link", [torch.sigmoid, torch.tanh])
def test_targets_at_the_limits_of_a_link_are_fitted_too(link):
    targets = (3 * link(X[:, :2])).round() / 3
    assert (targets == 1).any()
    start(module := Stepping(lambda m, x, y: F.mse_loss(link(m.fc(x)), y), fc=nn.Linear(12, 2)), X, targets)
    assert r2_score(targets, link(module.fc(X)).detach()) > 0.8


@pytest.mark.parametrize(("loss", "power"), [(F.l1_loss, 0), (F.smooth_l1_loss, 0), (F.l1_loss, 1)])
def test_skewed_targets_under_a_robust_or_relative_loss_get_near_the_median_regression(loss, power):
    def error(outputs, targets):
        return (loss(outputs, targets, reduction="none") / targets**power).mean()

    inputs = torch.randn(1000, 12)
    targets = (1.5 * inputs[:, :1]).exp()
    report = start(module := Stepping(lambda m, x, y: error(m.fc(x), y), fc=nn.Linear(12, 1)), inputs, targets)
    oracle = QuantileRegressor(alpha=0).fit(inputs, targets[:, 0], targets[:, 0] ** -power)
    assert error(module.fc(inputs), targets) < 1.1 * error(
        torch.tensor(oracle.predict(inputs)).float()[:, None], targets
    )
    assert report.scores["r2"] == pytest.approx(r2_score(targets, module.fc(inputs).detach()), abs=0.03)


def test_wild_targets_do_not_throw_an_absolute_error_off():
    targets = (X @ TRUE).where(torch.rand(200, 3) > 0.02, 1e4)
    init_head(head := nn.Linear(12, 3), [(X, targets)], loss=F.l1_loss)
    assert r2_score(X @ TRUE, head(X).detach()) > 0.8


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (lambda outputs, targets: 1 - F.cosine_similarity(outputs, targets).mean(), "cosine_similarity"),
        (lambda outputs, targets: F.mse_loss(F.normalize(outputs), F.normalize(targets)), "normalize"),
    ],
)
def test_a_loss_on_the_outputs_direction_is_refused_by_name(loss, name):
    with pytest.raises(HeadInitError, match=name):
        start(Stepping(lambda m, x, y: loss(m.fc(x), y), fc=nn.Linear(12, 6)), X, X[:, :6])


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss])
def test_a_constant_column_is_fitted_beside_the_others(loss):
    targets = TARGETS * torch.tensor([1, 1, 0]) + 0.5
    start(module := Stepping(lambda m, x, y: loss(m.fc(x) + 0.5, y), fc=nn.Linear(12, 3)), X, targets, ridge=0.5)
    assert_is_ridge(module.fc, targets - 0.5, 0.5)


def test_one_output_of_whole_numbers_is_no_classifier():
    module = Stepping(lambda m, x, y: F.mse_loss(m.fc(x).squeeze(), y.float()), fc=nn.Linear(12, 1))
    start(module, X, Y, ridge=0.5)
    assert_is_ridge(module.fc, Y, 0.5)


@pytest.mark.parametrize("targets", [TARGETS, TARGETS[:, 0], Y.float(), Y])
def test_init_head_goes_by_the_targets(targets):
    init_head(head := nn.Linear(12, targets[0].numel()), [(X, targets)], ridge=0.5)
    assert_is_ridge(head, targets, 0.5)


def test_shares_are_soft_labels_unless_the_loss_says_otherwise():
    shares = (TARGETS / 9).softmax(1)
    assert init_head(nn.Linear(12, 3), [(X, shares)]).task == "classification"
    init_head(head := nn.Linear(12, 3), [(X, shares)], loss=F.mse_loss, ridge=0.5)
    assert_is_ridge(head, shares, 0.5)


@pytest.mark.parametrize("size", [1, 3, 40])
def test_the_score_is_that_of_leaving_each_group_out(size):
    rows = TensorDataset(X, TARGETS)
    rows.groups = np.arange(200) // size
    report = init_head(nn.Linear(12, 3), DataLoader(rows, 64), ridge=0.5)
    predicted = cross_val_predict(Ridge(alpha=100), X.double(), TARGETS, groups=rows.groups, cv=LeaveOneGroupOut())
    assert report.metrics()["rgc/held_out_r2"] == pytest.approx(r2_score(TARGETS, predicted), abs=1e-5)


@pytest.mark.parametrize(("rows", "noise"), [(60, 8), (300, 8), (300, 0.1)])
def test_the_chosen_ridge_does_as_well_as_ridge_cv(rows, noise):
    inputs = torch.randn(3000, 100) * torch.logspace(-1, 0.5, 100)
    targets = inputs @ torch.randn(100, 4) + noise * torch.randn(3000, 4)
    init_head(head := nn.Linear(100, 4), [(inputs[:rows], targets[:rows])])
    oracle = RidgeCV(np.logspace(-3, 5, 30)).fit(inputs[:rows], targets[:rows]).predict(inputs[rows:])
    assert F.mse_loss(head(inputs[rows:]), targets[rows:]) < 1.04 * F.mse_loss(torch.tensor(oracle), targets[rows:])


def test_the_ridge_is_chosen_for_the_squared_error_and_not_for_faint_noisy_outputs():
    inputs = torch.randn(3000, 100)
    targets = torch.cat([inputs @ torch.randn(100, 1) + torch.randn(3000, 1), 0.3 * torch.randn(3000, 7)], 1)
    init_head(head := nn.Linear(100, 8), [(inputs[:200], targets[:200])])
    oracle = RidgeCV(np.logspace(-3, 5, 30)).fit(inputs[:200], targets[:200]).predict(inputs[200:])
    assert F.mse_loss(head(inputs[200:]), targets[200:]) < 1.04 * F.mse_loss(torch.tensor(oracle), targets[200:])


def test_noise_in_a_large_unit_does_not_flatten_an_output_in_a_small_one():
    targets = torch.stack([1e4 * torch.randn(200), TARGETS[:, 0]], 1)
    init_head(head := nn.Linear(12, 2), [(X, targets)])
    assert r2_score(targets[:, 1], head(X)[:, 1].detach()) > 0.8


def test_missing_targets_are_left_out():
    def masked(outputs, targets):
        known = ~targets.isnan()
        return F.l1_loss(outputs[known], targets[known])

    inputs = torch.randn(4000, 12)
    targets = (inputs @ TRUE + 1000).where(torch.rand(4000, 3) > torch.tensor([0, 0.3, 0.6]), torch.nan)
    init_head(head := nn.Linear(12, 3), [(inputs, targets)], loss=masked)
    assert masked(head(inputs), targets) < 0.3


def test_a_nan_target_in_the_loss_is_named():
    targets = TARGETS.clone()
    targets[150, 1] = torch.nan
    with pytest.raises(HeadInitError, match="NaN"):
        start(Stepping(lambda m, x, y: F.mse_loss(m.fc(x), y), fc=nn.Linear(12, 3)), X, targets)


def test_a_class_and_a_number_are_each_solved_for_their_own_loss():
    def step(module, inputs, number, label):
        return F.cross_entropy(module.kind(inputs), label) + 0.01 * F.l1_loss(module.age(inputs)[:, 0], number)

    module = Stepping(step, kind=nn.Linear(12, 4), age=nn.Linear(12, 1))
    report = start(module, X, TARGETS[:, 0], Y, ridge=0.5)
    assert_is_ridge(module.age, TARGETS[:, 0], 0.5)
    assert accuracy(module.kind, X, Y) > 0.95
    assert {"rgc/held_out_accuracy", "rgc/age/held_out_r2"} <= report.metrics().keys()


@pytest.mark.parametrize(
    "extra", [lambda m, hidden, x: hidden.square().mean(), lambda m, hidden, x: F.mse_loss(hidden, x)]
)
def test_a_hidden_layer_with_a_loss_of_its_own_is_no_head(extra):
    def step(module, inputs, labels):
        hidden = module.body(inputs)
        return F.cross_entropy(module.fc(hidden), labels) + extra(module, hidden, inputs)

    module = Stepping(step, body=nn.Linear(12, 12), fc=nn.Linear(12, 4))
    before = snapshot(module.body)
    assert start(module, X, Y).heads == ("fc",)
    assert snapshot(module.body) == before


def test_a_hidden_layer_before_a_functional_head_is_refused():
    module = Stepping(lambda m, x, y: F.mse_loss(m.body(x) @ TRUE[:, 0], y), body=nn.Linear(12, 12))
    with pytest.raises(HeadInitError, match="matmul"):
        start(module, X, TARGETS[:, 0])
