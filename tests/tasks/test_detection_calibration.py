"""A detector's classification layer on given features, against the best that its loss allows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import sigmoid_focal_loss

from rgc_lightning import DetectorAdapter, init_head


class Scorer(nn.Linear):
    settings = ()


class ScorerAdapter(DetectorAdapter, detects=Scorer):
    def __init__(self, detector):
        super().__init__(detector)
        vars(self).update(detector.settings)

    def head(self):
        return self.detector

    def labels(self, features, labels):
        self.detector(features)
        return labels


def scorer(outputs, **settings):
    layer = Scorer(32, outputs)
    layer.settings = settings
    return layer


def scenes(classes=3, distance=0.4, images=90):
    """Return the features [images, 400, 32] of predictions, and their classes. Nine in ten are background, or -1."""
    labels = torch.randint(10 * classes, (images, 400))
    labels = labels.where(labels < classes, DetectorAdapter.BACKGROUND)
    centres = distance * torch.randn(8, 32, generator=torch.Generator().manual_seed(1))
    return centres[labels] + torch.randn(images, 400, 32), labels


def test_no_other_scale_or_shift_lowers_the_focal_loss_although_the_background_is_subsampled():
    features, labels = scenes()
    init_head(head := scorer(3), [(features, labels)], calibration="predictive")
    logits, targets = head(features).detach(), F.one_hot(labels + 1)[..., 1:].float()
    least = sigmoid_focal_loss(logits, targets, reduction="sum")
    for scale, shift in ((1.15, 0), (0.85, 0), (1, 0.2), (1, -0.2)):
        assert sigmoid_focal_loss(scale * logits + shift, targets, reduction="sum") > least


def test_a_softmax_is_calibrated_and_centred():
    features, labels = scenes()
    init_head(head := scorer(4, background_class=3), [(features, labels)], calibration="predictive")
    chances = head(features).detach().softmax(2).flatten(0, 1)
    assert abs(chances.amax(1).mean() - (chances.argmax(1) == labels.flatten() % 4).float().mean()) < 0.01
    torch.testing.assert_close(head.weight.sum(0), torch.zeros(32))


def test_long_weight_vectors_are_shortened_towards_the_priors():
    batch, sharp, soft = scenes(), *(scorer(4, background_class=3, longest_row=1.0) for _ in range(2))
    wrapped = nn.ModuleDict({"backbone": nn.Linear(1, 1), "detector": soft})
    factor = init_head(wrapped, [batch], forward=lambda model, batch: model.detector(*batch)).scale
    factor /= init_head(sharp, [batch]).scale
    priors = (batch[1].flatten() % 4).bincount().log()
    assert soft.weight.square().sum(1).mean().sqrt().item() == pytest.approx(0.5)
    torch.testing.assert_close(soft.weight, factor * sharp.weight)
    torch.testing.assert_close(soft.bias, factor * sharp.bias + (1 - factor) * (priors - priors.mean()))


@pytest.mark.parametrize("background", [None, 0])
def test_a_class_that_is_added_to_a_trained_layer_is_solved_against_its_background(background):
    first = int(background is not None)
    features, labels = scenes(distance=1)
    labels = labels.where(labels < 0, labels + first)
    old, head = (scorer(first + count, background_class=background) for count in (2, 3))
    init_head(old, [(features, labels.where(labels < first + 2, DetectorAdapter.IGNORED))], calibration="predictive")
    head.weight.data[:-1], head.bias.data[:-1] = old.weight + first * torch.randn(32), old.bias + 9 * first
    before = head.weight[:-1].clone()
    assert "trained already" in str(init_head(head, [(features, labels)], calibration="predictive"))
    assert torch.equal(head.weight[:-1], before)
    logits = head(features)
    is_found = logits[..., -1] > (logits[..., :-1].amax(2) if first else -1)  # a focal loss leaves scores low
    assert is_found[labels == first + 2].float().mean() > 0.9
    assert is_found[labels < 0].float().mean() < 0.01
