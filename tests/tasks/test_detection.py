import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import sigmoid_focal_loss

from rgc_lightning import ClassStatistics, DetectorAdapter, init_head
from rgc_lightning.capture.positions import grid_of, subsample
from rgc_lightning.gaussian import FeatureSummary
from rgc_lightning.heads import HeadInitError
from rgc_lightning.tasks.detection.torchvision import FCOSAdapter
from tests.detectors import HEADS, KINDS, UNSHORTENED, batches, collate_lists, detector, losses, pictures, solved_layers
from tests.toys import accuracy, blobs, loader, network, snapshot

each_kind = pytest.mark.parametrize("kind", KINDS)
BACKGROUND = {"faster_rcnn": 0, "fcos": 3, "retinanet": 3, "detr": 3}


@pytest.fixture
def rows(monkeypatch):
    """Collect the (features, cells, weights) of each image that a pass hands to the statistics."""
    seen, update = [], FeatureSummary.update
    monkeypatch.setattr(FeatureSummary, "update", lambda self, image: (seen.append(image[:3]), update(self, image)))
    monkeypatch.setattr(FCOSAdapter, "rows_per_image", 10**6)
    return seen


def own_loss(model, batch):
    found = losses(model, batch)
    return next(found[name] for name in ("loss_classifier", "classification", "loss_ce") if name in found)


def loss_from_rows(kind, head, rows):
    """Write out each detector's classification loss for these rows, with its own way to normalise."""
    if kind in ("faster_rcnn", "detr"):
        features, labels, weights = map(torch.cat, zip(*rows, strict=True))
        return weights @ F.cross_entropy(head(features), labels, reduction="none") / weights.sum()
    sums, objects = [], []
    for features, cells, weights in rows:
        logits = F.linear(features, head.weight.flatten(1), head.bias).view(len(cells), -1, 3)
        wanted = F.one_hot(cells % 4, 4)[:, :3].float()
        sums.append(weights @ sigmoid_focal_loss(logits[torch.arange(len(cells)), cells // 4], wanted).sum(1))
        objects.append(weights @ wanted.sum(1))
    sums, objects = torch.stack(sums), torch.stack(objects)
    return sums.sum() / objects.sum() if kind == "fcos" else (sums / objects.clamp(min=1)).mean()


@each_kind
def test_rows_and_labels_give_the_detectors_own_loss_and_gradient(kind, rows):
    model, batch = detector(kind), next(iter(batches(kind)))
    head = model.get_submodule(HEADS[kind])
    nn.init.normal_(head.weight, std=0.1)
    before = {name: value.clone() for name, value in head.state_dict().items()}
    init_head(model, [batch], head=HEADS[kind], overwrite=True)
    head.load_state_dict(before)

    expected, found = own_loss(model, batch), loss_from_rows(kind, head, rows)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(loss, list(head.parameters())) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
    assert len(rows) == 4
    assert any((weights == 0).any() for *_, weights in rows) == (kind == "retinanet")


@each_kind
def test_the_uncalibrated_head_is_the_weighted_closed_form(kind, rows):
    model = detector(kind)
    init_head(model, batches(kind), head=HEADS[kind], ridge=0.01, calibration="none")
    features, cells, weights = (torch.cat(column).double().numpy() for column in zip(*rows, strict=True))
    features, cells, weights = features[weights > 0], cells[weights > 0].astype(int), weights[weights > 0]
    means = {cell: np.average(features[cells == cell], 0, weights[cells == cell]) for cell in set(cells)}
    residuals = features - np.stack([means[cell] for cell in cells])
    covariance = (weights * residuals.T) @ residuals / weights.sum() + 0.01 * np.eye(features.shape[1])
    is_background, anchors = cells % 4 == BACKGROUND[kind], 3 if kind == "retinanet" else 1
    background = np.average(features[is_background], 0, weights[is_background])

    head = model.get_submodule(HEADS[kind])
    weight, bias = head.weight.detach().flatten(1), head.bias.detach()
    if kind in ("faster_rcnn", "detr"):
        weight, bias = weight - weight[BACKGROUND[kind]], bias - bias[BACKGROUND[kind]]
    for cell in set(cells[~is_background]):
        expected = np.linalg.solve(covariance, means[cell] - background)
        odds = weights[cells == cell].sum() / (weights[is_background].sum() / anchors)
        output = cell // 4 * 3 + cell % 4
        np.testing.assert_allclose(weight[output], expected, rtol=1e-3, atol=1e-4)
        np.testing.assert_allclose(bias[output], np.log(odds) - expected @ (means[cell] + background) / 2, atol=1e-3)


@each_kind
def test_the_head_lowers_the_loss_on_new_images_and_is_then_kept(kind):
    model, unseen = detector(kind), next(iter(batches(kind, pictures(seed=1))))
    before, weights = own_loss(model, unseen), {name: value.tolist() for name, value in model.named_parameters()}
    report = init_head(model, batches(kind, pictures(24)), calibration=UNSHORTENED[kind])
    assert (report.status, report.heads, report.images) == ("solved", solved_layers(kind), 24)
    assert report.held_out_accuracy > 0.6
    assert own_loss(model, unseen) < 0.5 * before
    changed = {name for name, value in model.named_parameters() if value.tolist() != weights[name]}
    assert changed == {f"{layer}.{part}" for layer in solved_layers(kind) for part in ("weight", "bias")}

    solved = snapshot(model)
    assert init_head(model, batches(kind)).status == "kept"
    assert snapshot(model) == solved
    assert init_head(model, batches(kind), overwrite=True).status == "solved"


@pytest.mark.parametrize("kind", ["mask_rcnn", "keypoint_rcnn"])
def test_other_rcnns(kind):
    pairs = pictures(4)
    for _, target in pairs:
        count = len(target["labels"])
        target |= {"masks": torch.ones(count, 32, 32, dtype=torch.uint8), "keypoints": torch.ones(count, 17, 3)}
    small = {kind.replace("rcnn", part): nn.Identity() for part in ("head", "predictor")}
    assert init_head(detector(kind, **small), batches(kind, pairs)).heads == solved_layers("faster_rcnn")


@each_kind
def test_a_class_with_no_match_is_reported_and_starts_at_low_odds(kind):
    model = detector(kind, classes=4)
    assert 3 in init_head(model, batches(kind)).absent_classes
    head, background = model.get_submodule(HEADS[kind]), {"faster_rcnn": 0, "detr": 4}.get(kind)
    logits = F.linear(torch.randn(5, head.weight[0].numel()), head.weight.flatten(1), head.bias)
    odds = (logits[:, 3] - (0 if background is None else logits[:, background])).exp()
    assert ((odds > 0.004) & (odds < 0.011)).all()


@each_kind
def test_one_image_with_a_box_among_empty_ones_gives_finite_weights(kind):
    model, pairs = detector(kind), pictures()
    report = init_head(model, batches(kind, [pairs[0], pairs[1], pairs[5]]))
    assert (report.status, report.images, report.held_out_accuracy) == ("solved", 3, None)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_single_sigmoid():
    pairs = [(image, target | {"labels": 0 * target["labels"]}) for image, target in pictures()]
    model, batch = detector("fcos", classes=1), collate_lists(pairs[:4])
    before = own_loss(model, batch)
    assert init_head(model, batches("fcos", pairs)).classes == 1
    assert own_loss(model, batch) < 0.5 * before


def test_the_scale_is_judged_on_other_images():
    """Each image has its own code for its object, so held-out rows of a seen image would all look easy."""

    class Coded(nn.Linear):
        pass

    class CodedAdapter(DetectorAdapter, detects=Coded):
        def head(self):
            return self.detector

        def labels(self, features, labels):
            self.detector(features)
            return labels

    features, labels = torch.randn(30, 40, 64), torch.full((30, 40), DetectorAdapter.BACKGROUND)
    features[:, :20], labels[:, :20] = torch.randn(30, 1, 64), (torch.arange(30) % 2)[:, None]
    report = init_head(Coded(64, 2), [(features, labels)], ridge=0.1)
    assert report.held_out_accuracy < 0.75
    assert report.scale < 0.3


def test_max_samples_counts_images():
    assert init_head(detector("fcos"), batches("fcos"), max_samples=6).images == 6
    assert init_head(detector("fcos"), iter(batches("fcos")), max_samples=6).images == 6


def relabelled(label):
    return [(image, target | {"labels": 0 * target["labels"] + label}) for image, target in pictures()]


@each_kind
@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        (relabelled(3), "labels? .*out of range"),
        (pictures()[1::4], "No prediction was matched to a box"),
        ([(image * torch.nan, target) for image, target in pictures()], "NaN|nan"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(kind, pairs, cause):
    model = detector(kind)
    before = snapshot(model)
    with pytest.raises(ValueError, match=cause):
        init_head(model, batches(kind, pairs))
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("kind", "change", "options", "cause"),
    [
        ("fcos", lambda batch: batch[:1], {}, "not given a list of targets"),
        ("fcos", lambda batch: (batch[0], batch[1][:2]), {}, "4 images but 2 targets"),
        ("fcos", lambda batch: (batch[0], [each | {"labels": [1]} for each in batch[1]]), {}, 'integer "labels"'),
        ("faster_rcnn", lambda batch: collate_lists(relabelled(0)), {}, "label 0 is the background's"),
        ("detr", lambda batch: {"pixel_values": batch["pixel_values"]}, {}, "not given labels="),
        ("fcos", tuple, {"solver": "logistic"}, "is for classifiers"),
        ("fcos", tuple, {"head": "cls_logits"}, 'Try head="head.classification_head.cls_logits"'),
    ],
)
def test_refusals_name_the_cause(kind, change, options, cause):
    with pytest.raises(HeadInitError, match=cause):
        init_head(detector(kind), [change(next(iter(batches(kind))))], **options)


def test_a_detector_with_no_adapter_is_told_of_adapters():
    with pytest.raises(HeadInitError, match="Define a DetectorAdapter"):
        init_head(network(), batches("fcos"))


def test_a_classifier_that_holds_a_detector_is_still_a_classifier():
    class Borrowing(nn.Module):
        def __init__(self):
            super().__init__()
            self.detector, self.classifier = detector("fcos"), network()

        def forward(self, inputs):
            return self.classifier(inputs)

    model = Borrowing()
    assert init_head(model, loader()).heads == ("classifier.1",)
    assert accuracy(model, *blobs()) > 0.9


@pytest.fixture
def example():
    page = (Path(__file__).parents[2] / "docs" / "detection.md").read_text()
    names = {"__name__": "example"}
    exec(re.findall("```python\n(.*?)```", page, re.DOTALL)[-1], names)
    return names


def test_the_documented_adapter(example):
    assert example["report"].heads == ("classify",)
    assert example["detector"](example["images"], example["targets"]) < 0.03  # the frequencies alone give 0.14


def test_an_adapter_that_mislabels_is_told_so(example):
    class Short(example["GridAdapter"], detects=example["GridDetector"]):
        def labels(self, images, targets):
            return super().labels(images, targets)[:, 1:]

    with pytest.raises(HeadInitError, match="gave 12 labels for an image with 16 predictions"):
        init_head(example["GridDetector"](2), [(example["images"], example["targets"])])


def test_a_head_for_each_level_is_solved_on_its_own_input():
    class Levels(nn.ModuleList):
        def forward(self, fine, coarse):
            return [layer(level) for layer, level in zip(self, (fine, coarse), strict=True)]

    class LevelsAdapter(DetectorAdapter, detects=Levels):
        def head(self):
            return list(self.detector)

        def labels(self, *levels):
            self.detector(*levels)
            return torch.cat([(level[:, 0] > 1).flatten(1).long() - 1 for level in levels], 1)

    model, levels = Levels([nn.Conv2d(3, 1, 1), nn.Conv2d(5, 1, 1)]), (torch.randn(9, 3, 8, 8), torch.randn(9, 5, 4, 4))
    assert init_head(model, [levels], overwrite=True).heads == ("0", "1")
    for logits, level in zip(model(*levels), levels, strict=True):
        assert ((logits[:, 0] > 0) == (level[:, 0] > 1)).float().mean() > 0.93


@pytest.mark.parametrize("settings", [{"padding": "same", "dilation": 2}, {"padding": (1, 0), "stride": 2}])
def test_patches_times_the_weight_are_the_convolution(settings):
    layer, levels = nn.Conv2d(2, 4, 3, **settings), (torch.randn(2, 7, 5), torch.randn(2, 3, 4))
    grid = grid_of(layer, levels)
    found = F.linear(grid.features(torch.arange(len(grid.patches))), layer.weight.flatten(1), layer.bias)
    torch.testing.assert_close(found, torch.cat([layer(level).flatten(1) for level in levels], 1).T)


def test_a_subsample_keeps_rare_cells_and_each_cells_total():
    cells = torch.repeat_interleave(torch.tensor([20_000, 3, 0, 500]))
    kept, weights = subsample(cells, 4, 64)
    assert len(kept.unique()) == 64
    assert (cells[kept] == 1).sum() == 3
    torch.testing.assert_close(cells[kept].bincount(weights), cells.bincount().float())


def test_a_weight_counts_as_that_many_rows():
    (features, labels), repeats = blobs(), torch.randint(1, 4, (120,))
    repeated = ClassStatistics(8, 4).update(features.repeat_interleave(repeats, 0), labels.repeat_interleave(repeats))
    first, second = (
        ClassStatistics(8, 4).update(features[part], labels[part], weights=repeats[part] / 1024)
        for part in (slice(50), slice(50, None))
    )
    weighted = first.merge(second)
    torch.testing.assert_close((weighted.means, weighted.covariance), (repeated.means, repeated.covariance))
    assert weighted.counts.tolist() == [30] * 4


@pytest.mark.parametrize("is_faint", [True, False])
def test_an_rcnn_head_on_faint_features_is_shortened_for_training(is_faint):
    model, heads = detector("faster_rcnn"), []
    for parameter in model.roi_heads.box_head.fc7.parameters():
        parameter.data *= 1 if is_faint else 1e4
    for calibration in ("auto", "predictive"):
        init_head(model, batches("faster_rcnn"), calibration=calibration, overwrite=True)
        heads.append(model.get_submodule(HEADS["faster_rcnn"]).weight.detach().clone())
    trained_from, calibrated = heads
    length = calibrated.square().sum(1).mean().sqrt()
    assert (length > 4) == is_faint
    torch.testing.assert_close(trained_from, calibrated * (0.5 / length if is_faint else 1))
