"""A detector's box layer is solved while it is untrained, and otherwise left alone."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from torch import nn
from torch.nn.utils import parametrizations

from rgc_lightning import DetectorAdapter, HeadInitError, init_head
from rgc_lightning.gaussian import least_squares
from tests.detectors import BOX_LAYERS, HEADS, batches, detector, losses, pictures
from tests.toys import snapshot

each_kind = pytest.mark.parametrize("kind", BOX_LAYERS)


def box_loss(model, batch):
    torch.manual_seed(0)  # an R-CNN samples its proposals
    found = losses(model, batch)
    return next(found[name] for name in ("loss_box_reg", "bbox_regression") if name in found)


@each_kind
def test_the_detectors_own_box_loss_falls_on_new_images(kind):
    model, unseen = detector(kind), next(iter(batches(kind, pictures(seed=1))))
    before = box_loss(model, unseen)
    report = init_head(model, batches(kind, pictures(64)))
    assert box_loss(model, unseen) < 0.95 * before
    assert 0 < report.metrics()[f"rgc/{BOX_LAYERS[kind]}/held_out_r2"] < 1


def step(model, kind):
    box_loss(model, next(iter(batches(kind)))).backward()
    torch.optim.Adam(model.parameters(), 0.02).step()


@each_kind
@pytest.mark.parametrize(
    "change",
    [
        step,
        lambda model, kind: model.get_submodule(BOX_LAYERS[kind]).requires_grad_(False),
        lambda model, kind: parametrizations.weight_norm(model.get_submodule(BOX_LAYERS[kind])),
    ],
    ids=["trained for a step", "frozen", "parametrized"],
)
def test_a_layer_that_is_not_new_and_plain_is_left_alone_even_with_overwrite(kind, change):
    change(model := detector(kind, classes=30), kind)
    before = snapshot(model.get_submodule(BOX_LAYERS[kind]))
    assert init_head(model, batches(kind), overwrite=True).heads == (HEADS[kind],)
    assert snapshot(model.get_submodule(BOX_LAYERS[kind])) == before


@each_kind
def test_naming_the_class_layer_leaves_the_box_layer_alone(kind):
    model = detector(kind)
    before = snapshot(model.get_submodule(BOX_LAYERS[kind]))
    assert init_head(model, batches(kind), head=HEADS[kind]).heads == (HEADS[kind],)
    assert snapshot(model.get_submodule(BOX_LAYERS[kind])) == before


class Proposals(nn.Module):
    def __init__(self, box_outputs=12):
        super().__init__()
        self.classes, self.boxes = nn.Linear(10, 3), nn.Linear(10, box_outputs)

    def forward(self, features, targets):
        return self.classes(features), self.boxes(features)


class ProposalsAdapter(DetectorAdapter, detects=Proposals):
    background_class = 0

    def head(self):
        return self.detector.classes

    def box_layer(self):
        return self.detector.boxes

    def labels(self, features, targets):
        self.detector(features, targets)
        return targets


def proposals():
    """Return 20 images' features [20, 30, 10], labels and box targets, which are NaN where there is no object."""
    features, labels = torch.randn(20, 30, 10), torch.randint(-2, 3, (20, 30))
    boxes = features @ torch.randn(10, 4) + 3 * torch.randn(20, 1, 4) + 5
    return features, labels, boxes.where(labels[..., None] > 0, torch.nan)


def test_every_class_gets_scikit_learns_ridge_on_the_objects_and_whole_images_are_held_out(monkeypatch):
    monkeypatch.setattr(least_squares, "search_ridge", lambda attempt, unit: (0.5, attempt(0.5)[1]))
    (features, labels, boxes), model = proposals(), Proposals()
    report = init_head(model, [(features, list(zip(labels, boxes, strict=True)))])
    inputs, targets, images = features[labels > 0], boxes[labels > 0], (labels > 0).nonzero()[:, 0]
    oracle = Ridge(0.5 * len(inputs)).fit(inputs, targets)
    np.testing.assert_allclose(model.boxes(inputs).detach(), np.tile(oracle.predict(inputs), 3), atol=1e-4)
    held_out = cross_val_predict(oracle, inputs, targets, groups=images, cv=LeaveOneGroupOut())
    assert report.scores["boxes/r2"] == pytest.approx(r2_score(targets, held_out), abs=1e-4)


def test_an_adapter_that_does_not_fit_its_box_layer_is_told_so():
    features, labels, boxes = proposals()
    with pytest.raises(HeadInitError, match="a pair for each image"):
        init_head(Proposals(), [(features, labels)])
    with pytest.raises(HeadInitError, match="multiple of 4"):
        init_head(Proposals(5), [(features, list(zip(labels, boxes, strict=True)))])
    with pytest.raises(HeadInitError, match="not finite"):
        init_head(Proposals(), [(features, list(zip(labels, boxes / 0, strict=True)))])
