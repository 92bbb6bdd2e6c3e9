"""Leave-one-out predictions for every row, against fitting again without each group."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from rgc_lightning.finetune.held_out import HELD_OUT
from rgc_lightning.gaussian import held_out


@pytest.mark.parametrize(("width", "group_size"), [(100, 1), (100, 3), (6, 1), (6, 12)])
def test_predictions_are_those_of_refitting_without_each_group(width, group_size):
    features, groups = torch.randn(40, width) + 3, torch.arange(40) // group_size
    targets = features[:, :2] + 0.3 * torch.randn(40, 2)
    centred = features - features.mean(0)
    rows = np.c_[centred / centred.square().sum(1).mean().sqrt(), np.ones(40)]
    mean, folds = targets.mean(0).numpy(), {"groups": groups, "cv": LeaveOneGroupOut()}
    refits = [
        cross_val_predict(Ridge(ridge, fit_intercept=False), rows, targets.numpy() - mean, **folds) + mean
        for ridge in held_out._RIDGES
    ]
    best = min(refits, key=lambda predicted: np.square(predicted - targets.numpy()).sum())
    np.testing.assert_allclose(held_out.leave_out_numbers(features, targets, groups), best, atol=2e-3)


@pytest.mark.parametrize(("width", "group_size"), [(100, 1), (100, 4), (6, 5)])
def test_logits_are_those_of_refitting_without_each_group(width, group_size, monkeypatch):
    monkeypatch.setattr(held_out, "_RIDGES", (1,))
    labels, groups = torch.arange(60) % 3, torch.arange(60) // group_size
    features = torch.randn(60, width) + torch.randn(3, width)[labels] / 2
    logits = held_out.leave_out_classes(features, labels, groups, torch.ones(60, dtype=torch.bool))
    rows = (features / features.var(0, correction=0).sum().sqrt()).double().numpy()
    for group in groups.unique():
        kept = (groups != group).numpy()
        lda = LinearDiscriminantAnalysis("lsqr").fit(rows[kept], labels[kept])
        weights = np.linalg.solve((kept.sum() * lda.covariance_ + np.eye(width)) / 60, lda.means_.T)
        expected = rows[~kept] @ weights - (weights * lda.means_.T).sum(0) / 2
        np.testing.assert_allclose(np.diff(logits[~kept]), np.diff(expected), rtol=0.01, atol=0.05)


def test_rows_beyond_the_widest_span_are_held_out_too(monkeypatch):
    monkeypatch.setattr(held_out, "_WIDEST", 100)
    signal, noise = torch.randn(300, 1), torch.randn(300, 1)
    features = torch.randn(300, 200) + signal
    predicted = held_out.leave_out_numbers(features, torch.cat([signal, noise], 1), torch.arange(300))
    assert np.corrcoef(predicted[:, 0], signal[:, 0])[0, 1] > 0.9
    assert abs(np.corrcoef(predicted[:, 1], noise[:, 0])[0, 1]) < 0.2


@pytest.mark.parametrize("wrong", [0, 60])
def test_the_probabilities_of_a_wrong_label_add_up_to_the_wrong_labels(wrong):
    labels = torch.arange(600) % 10
    features = torch.randn(600, 20) + 0.8 * torch.randn(10, 20)[labels]
    labels[:wrong] = (labels[:wrong] + torch.randint(1, 10, (wrong,))) % 10
    suspects = HELD_OUT["multiclass"](features, labels, torch.arange(600), list("abcdefghij")).suspects()
    assert sum(chance for *_, chance in suspects) == pytest.approx(wrong, rel=0.25, abs=5)
