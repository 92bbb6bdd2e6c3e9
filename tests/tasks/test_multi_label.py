import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import average_precision_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from torch import nn
from torchvision.ops import sigmoid_focal_loss

from rgc_lightning import HeadInitError, init_head
from rgc_lightning.tasks.multi_label import MultiLabel
from tests.toys import Stepping, start

BCE = F.binary_cross_entropy_with_logits
_random = torch.Generator().manual_seed(0)
X = torch.randn(6000, 10, generator=_random)
CHANCES = (X @ torch.randn(10, 4, generator=_random) / 1.5 + torch.tensor([1, 0, -2, -4])).sigmoid()
LABELS = torch.bernoulli(CHANCES, generator=_random)


def solved(loss, targets=LABELS, rows=2000, **options):
    module = Stepping(lambda m, x, y: loss(m.fc(x), y), fc=nn.Linear(10, 4))
    report = start(module, X[:rows], targets[:rows], batch_size=250, **{"calibration": "predictive", **options})
    assert report.task == "multi-label classification"
    return module.fc(X).detach(), report


def test_each_label_is_scikit_learns_ridge_with_platt_scaling():
    logits, report = solved(BCE, rows=150, ridge=0.1)
    inputs, labels = X[:150].double().numpy(), LABELS[:150].numpy()
    splits = list(LeaveOneOut().split(inputs))
    for label in (0, 2):
        oracle = CalibratedClassifierCV(RidgeClassifier(15), cv=splits, ensemble=False).fit(inputs, labels[:, label])
        np.testing.assert_allclose(logits[:, label].sigmoid(), oracle.predict_proba(X.double())[:, 1], atol=1e-3)
    held_out = cross_val_predict(Ridge(15), inputs, labels, cv=splits)
    assert report.metrics()["rgc/held_out_map"] == pytest.approx(average_precision_score(labels, held_out), abs=1e-4)


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (BCE, LABELS),
        (BCE, CHANCES),
        (lambda logits, labels: BCE(5 * logits, labels), LABELS),
        (lambda logits, labels: F.binary_cross_entropy(logits.sigmoid(), labels), LABELS),
        (F.multilabel_soft_margin_loss, LABELS),
    ],
)
def test_the_loss_on_new_rows_is_near_the_least_possible(loss, targets):
    logits, _ = solved(loss, targets)
    assert loss(logits[2000:], LABELS[2000:]) < 1.03 * BCE(CHANCES[2000:].logit(), LABELS[2000:])


def test_pos_weight_moves_each_label_as_class_weights_move_logistic_regression():
    weights = torch.tensor([0.5, 1, 4, 20])
    logits, _ = solved(nn.BCEWithLogitsLoss(pos_weight=weights))
    for label, weight in enumerate(weights.tolist()):
        oracle = LogisticRegression(class_weight={0: 1, 1: weight}).fit(X[:2000], LABELS[:2000, label])
        assert np.abs(logits[:, label].sigmoid().numpy() - oracle.predict_proba(X)[:, 1]).mean() < 0.04


def test_a_focal_loss_falls_below_that_of_any_constant():
    def loss(logits, labels):
        return sigmoid_focal_loss(logits, labels, reduction="mean")

    logits, _ = solved(loss, calibration="auto")
    assert loss(logits, LABELS) < min(loss(0 * logits + constant / 4, LABELS) for constant in range(-8, 8))


def test_rare_and_absent_labels_start_at_their_frequency():
    labels = LABELS.clone()
    labels[:, 2:], labels[7, 2] = 0, 1
    logits, report = solved(BCE, labels)
    assert report.absent_classes == (3,)
    assert (logits[:, 2:].sigmoid().mean(0) < 0.003).all()
    assert logits.abs().max() < 20


def test_labels_that_the_loss_masks_are_not_taken_for_negatives():
    labels = LABELS.where(torch.rand(6000, 4) < 0.5, -1)
    logits, _ = solved(lambda logits, labels: BCE(logits, labels, (labels >= 0).float()), labels)
    torch.testing.assert_close(logits.sigmoid().mean(0), LABELS.mean(0), atol=0.03, rtol=0)


def test_init_head_goes_by_the_targets_and_asks_when_they_are_ambiguous():
    head = nn.Linear(10, 4)
    init_head(head, [(X[:2000], LABELS[:2000].bool())])
    torch.testing.assert_close(head(X), solved(BCE)[0], atol=1e-3, rtol=1e-3)
    with pytest.raises(HeadInitError, match="loss="):
        init_head(nn.Linear(10, 4), [(X, CHANCES)])


def test_uniform_priors_take_each_labels_log_odds_out():
    shift = solved(BCE)[0] - solved(BCE, priors="uniform")[0]
    torch.testing.assert_close(shift[0], LABELS[:2000].mean(0).logit(), rtol=0, atol=0.02)


def test_the_gain_that_is_checked_for_is_the_share_of_the_loss_removed_on_new_rows(monkeypatch):
    solutions, solve = [], MultiLabel.solve
    monkeypatch.setattr(MultiLabel, "solve", lambda *args: solutions.append(solve(*args)) or solutions[-1])
    constant = LABELS.mean(0).logit().expand_as(LABELS)
    gain = 1 - BCE(solved(BCE)[0], LABELS) / BCE(constant, LABELS)
    assert solutions[0].skill == pytest.approx(gain.item(), abs=0.03)
