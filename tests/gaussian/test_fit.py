import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV

from rgc_lightning.capture.layers import Head
from rgc_lightning.gaussian import ClassStatistics, LinearHead, Rows
from rgc_lightning.gaussian.discriminant import held_out_logits
from rgc_lightning.gaussian.tuning import CrossEntropy, calibrate
from rgc_lightning.tasks.classification import Classification
from rgc_lightning.tasks.task import Conditions, Options, Wiring
from tests.toys import blobs, closed_form


def fit(features, labels, classes=None, reference=None, bias=True, groups=None, **given):
    layer, options = torch.nn.Linear(features.shape[1], classes or int(labels.max()) + 1, bias), Options(**given)
    task = Classification(Head("", layer), Wiring(("",)), options)
    groups = torch.arange(len(labels)) if groups is None else groups
    task.summaries[0].update(Rows(features, labels, torch.ones(len(labels)), groups))
    task.summaries[0].finish()
    if reference is not None and options.calibration == "pretrained":
        return task.solve(Conditions("pretrained", reference=LinearHead(*(part.double() for part in reference))))
    return task.solve(Conditions(options.calibration))


def accuracy(head, features, labels):
    return float((head.logits(features.double()).argmax(1) == labels).double().mean())


def test_the_solve_is_equations_8_and_10():
    features, labels = blobs()
    head = fit(features, labels, ridge=0.1, calibration="none", priors="uniform").head
    for ours, theirs in zip(head, closed_form(features, labels), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_without_a_ridge_it_is_scikit_learns_lda_priors_included():
    features, labels = blobs(distance=0.5)
    labels[:40] = 0
    oracle = LinearDiscriminantAnalysis(solver="lsqr").fit(features.double(), labels)
    head = fit(features, labels, ridge=0, calibration="none").head
    np.testing.assert_allclose(head.weight, oracle.coef_, atol=1e-9)
    np.testing.assert_allclose(head.bias, oracle.intercept_, atol=1e-9)


def test_the_papers_calibration_meets_equations_12_to_14_and_keeps_the_predictions():
    features, labels = blobs(distance=0.5)
    reference = LinearHead(0.03 * torch.randn(50, 8).double() + 1, torch.randn(50).double())
    head = fit(features, labels, reference=reference, ridge=0.1, calibration="pretrained").head
    torch.testing.assert_close(head.weight.mean(0), reference.weight.mean(0))
    torch.testing.assert_close(head.bias.mean(), reference.bias.mean())
    torch.testing.assert_close(head.weight.var(0, correction=0).sum(), reference.weight.var(0, correction=0).sum())
    plain = fit(features, labels, ridge=0.1, calibration="none").head
    assert accuracy(head, features, plain.logits(features.double()).argmax(1)) == 1


@pytest.mark.parametrize("width", [5, 40])
@pytest.mark.parametrize("size", [1, 6])  # six rows hold two of some classes, and one of others
def test_held_out_logits_match_refitting(width, size):
    features, labels = blobs(24, width)
    features, ridge, rows = features.double(), 0.3, len(labels)
    statistics = ClassStatistics(width, 4).update(features, labels)
    whitening = torch.linalg.cholesky((statistics.covariance + ridge * torch.eye(width).double()).inverse())
    residuals, means = (features - statistics.means[labels]) @ whitening, statistics.means @ whitening
    ours = held_out_logits(residuals.view(-1, size, width), labels.view(-1, size), means, statistics.counts)
    for row in range(rows):
        others = torch.arange(rows) // size != row // size
        # The same ridge on the scatter, which the refit divides by fewer rows.
        weight, bias = closed_form(features[others], labels[others], ridge * rows / (rows - size))
        refitted = (weight @ features[row].numpy() + bias) * rows / (rows - size)
        np.testing.assert_allclose(ours[row] - ours[row].mean(), refitted - refitted.mean(), atol=1e-6)


def test_copies_flatter_the_held_out_accuracy_unless_they_are_grouped():
    features, labels = torch.randn(60, 100).repeat(3, 1), (torch.arange(60) % 2).repeat(3)
    assert fit(features, labels).score > 0.95
    assert fit(features, labels, groups=torch.arange(60).repeat(3)).score < 0.7


@pytest.mark.parametrize("unit", [1e-3, 1.0, 1e5])
def test_the_scale_minimises_the_smoothed_loss(unit):
    labels = torch.arange(200) % 5
    logits, priors = (torch.randn(200, 5) + 2 * F.one_hot(labels)).double(), torch.randn(5).double()
    best = minimize_scalar(lambda scale: float(F.cross_entropy(scale * logits + priors, labels, label_smoothing=0.1)))
    assert unit * float(calibrate(unit * logits, CrossEntropy(labels, priors, smoothing=0.1)).scale) == pytest.approx(
        best.x, rel=1e-3
    )


def test_the_default_head_does_not_depend_on_the_features_units():
    features, labels = blobs(distance=0.5)
    moved = 300 * features.double() + 1e4
    expected = fit(features, labels).head.logits(features.double())
    torch.testing.assert_close(fit(moved, labels).head.logits(moved), expected, atol=1e-4, rtol=1e-4)


def test_a_search_within_the_span_of_few_rows_gives_the_scale_of_a_full_one():
    features, labels = blobs(40, 200, distance=0.2)
    searched = fit(features, labels)
    torch.testing.assert_close(fit(features, labels, ridge=searched.ridge).head, searched.head)


def test_a_wide_search_in_float32_gives_the_head_of_float64(monkeypatch):
    features, labels = blobs(600, 200, distance=0.1)
    features = (features * torch.logspace(-2, 0, 200) @ torch.randn(200, 200)).relu()
    exact = fit(features, labels)
    monkeypatch.setattr("rgc_lightning.gaussian.discriminant._WIDE", 200)
    rounded = fit(features, labels)
    assert rounded.scale != exact.scale
    torch.testing.assert_close(rounded.head, exact.head, rtol=0, atol=1e-5)


def test_the_chosen_ridge_follows_the_data_and_the_estimate_is_honest():
    (few, few_labels), unseen = blobs(80, 200, distance=0.2), blobs(4000, 200, distance=0.2, seed=1)
    scarce = fit(few, few_labels)
    assert scarce.ridge >= 1
    assert scarce.score == pytest.approx(accuracy(scarce.head, *unseen), abs=0.12)
    features, labels = blobs(4000, 20, distance=0.5)
    stretched = features @ torch.linalg.qr(torch.randn(20, 20)).Q * torch.logspace(-1.5, 1, 20)
    assert fit(stretched, labels).ridge < 0.01


def test_predictive_probabilities_are_calibrated_and_the_default_is_softer():
    rows, (unseen, labels) = blobs(2000, distance=0.5), blobs(8000, distance=0.5, seed=1)
    solution = fit(*rows, calibration="predictive")
    confidence = float(solution.head.logits(unseen.double()).softmax(1).amax(1).mean())
    assert confidence == pytest.approx(accuracy(solution.head, unseen, labels), abs=0.02)
    assert fit(*rows).scale < solution.scale / 2


def test_softening_changes_no_prediction_on_unequal_classes():
    features, labels = blobs(600, distance=0.5)
    labels[:400] = 0
    soft, sharp = (fit(features, labels, calibration=name).head for name in ("auto", "predictive"))
    assert accuracy(soft, features, sharp.logits(features.double()).argmax(1)) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_logistic_solver_matches_scikit_learn_where_the_gaussian_model_is_wrong():
    features = torch.randn(6000, 10).mul(1.2).exp()
    labels = (features @ torch.randn(10, 3)).argmax(1)
    rows, unseen = (features[:2000], labels[:2000]), (features[2000:], labels[2000:])
    oracle = LogisticRegressionCV(max_iter=500).fit(*rows).score(*unseen)
    assert accuracy(fit(*rows, solver="logistic").head, *unseen) > oracle - 0.015
    assert accuracy(fit(*rows).head, *unseen) < oracle - 0.05


@pytest.mark.parametrize("solver", ["gaussian", "logistic"])
@pytest.mark.parametrize("calibration", ["auto", "predictive", "none", "pretrained"])
@pytest.mark.parametrize(
    ("rows", "least_accuracy"),
    [
        pytest.param(blobs(4), 1, id="one row a class"),
        pytest.param(blobs(5), 1, id="one class with a second row"),
        pytest.param(blobs(12, 100), 1, id="fewer rows than features"),
        pytest.param(blobs(distance=1e3), 1, id="separable"),
        pytest.param((torch.eye(4).repeat(5, 1), torch.arange(20) % 4), 1, id="no variance within classes"),
        pytest.param(blobs(classes=2), 0.95, id="two classes"),
        pytest.param((torch.full((20, 8), 3.3), torch.arange(20) % 4), 0, id="constant"),
        pytest.param((torch.zeros(20, 8), torch.arange(20) % 4), 0, id="zero"),
    ],
)
def test_awkward_features_give_a_finite_head(rows, least_accuracy, calibration, solver):
    reference = LinearHead(torch.randn(9, rows[0].shape[1]), torch.zeros(9))
    head = fit(*rows, reference=reference, calibration=calibration, solver=solver).head
    assert head.weight.isfinite().all()
    assert accuracy(head, *rows) >= least_accuracy
    if calibration in ("auto", "predictive"):
        assert head.logits(rows[0].double()).abs().max() < 50


def test_an_absent_class_is_never_predicted_but_is_learned_quickly():
    features, labels = blobs()
    head = fit(features[labels != 2], labels[labels != 2], classes=4).head
    assert (head.logits(features.double()).argmax(1) != 2).all()
    optimizer = torch.optim.SGD([part.requires_grad_() for part in head], lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        F.cross_entropy(head.logits(features.double()), labels).backward()
        optimizer.step()
    assert accuracy(head, features[labels == 2], 2) > 0.9


def test_a_head_without_a_bias_loses_little():
    features, labels = blobs(1000, 64, distance=0.3)
    features += 2
    head = fit(features, labels, bias=False).head
    assert not head.bias.any()
    assert accuracy(head, features, labels) > accuracy(fit(features, labels).head, features, labels) - 0.02


@pytest.mark.parametrize("options", [{"ridge": -1}, {"ridge": "big"}, {"calibration": "paper"}, {"priors": None}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Options(**options)


def test_a_singular_covariance_asks_for_a_ridge():
    with pytest.raises(ValueError, match="singular"):
        fit(*blobs(8, 30), ridge=0)


@pytest.mark.parametrize("options", [{"max_samples": 0}, {"max_samples": 0.5}, {"reference": torch.nn.Linear(2, 2)}])
def test_options_that_cannot_apply_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Options(**options)


def test_a_class_that_lies_in_one_group_is_not_scored():
    features, labels = blobs(distance=5)
    assert fit(features, labels, groups=torch.arange(120).where(labels != 2, 500)).score == 1


def test_the_descent_is_the_gradient_from_zero_on_centred_features():
    features, labels = blobs()
    labels[:40], weight = 0, torch.zeros(4, 8, requires_grad=True)
    F.cross_entropy((features - features.mean(0)) @ weight.T, labels).backward()
    torch.testing.assert_close(fit(features, labels).descent.float(), -weight.grad)
