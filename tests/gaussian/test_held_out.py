"""Leave-one-out predictions for every row, against scikit-learn's ridge fitted without each group."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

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
    np.testing.assert_allclose(held_out.held_out_predictions(features, targets, groups), best, atol=2e-3)


def test_rows_beyond_the_widest_span_are_held_out_too(monkeypatch):
    monkeypatch.setattr(held_out, "_WIDEST", 100)
    signal, noise = torch.randn(300, 1), torch.randn(300, 1)
    features = torch.randn(300, 200) + signal
    predicted = held_out.held_out_predictions(features, torch.cat([signal, noise], 1), torch.arange(300))
    assert np.corrcoef(predicted[:, 0], signal[:, 0])[0, 1] > 0.9
    assert abs(np.corrcoef(predicted[:, 1], noise[:, 0])[0, 1]) < 0.2
