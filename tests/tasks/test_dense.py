"""Heads on every pixel or token."""

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
import transformers
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import average_precision_score, jaccard_score
from torch import nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from rgc_lightning import HeadInitError, init_head
from tests.toys import EXACT, Stepping, assert_exact_head, blobs, start


def scenes(count=24, side=32, classes=3, noise=0.7):
    """Return pictures whose channels show each pixel's class, which is constant in 4 x 4 tiles of the picture."""
    masks = torch.randint(classes, (count, 4, 4)).repeat_interleave(side // 4, 1).repeat_interleave(side // 4, 2)
    return 2 * F.one_hot(masks, 3).movedim(3, 1) + noise * torch.randn(count, 3, side, side), masks


def dice(chances, wanted):
    return 1 - (2 * (chances * wanted).sum((0, 2, 3)) / (chances + wanted).sum((0, 2, 3))).mean()


def soft_dice(logits, masks):
    return dice(logits.softmax(1), F.one_hot(masks, 3).movedim(3, 1))


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_convolution_is_scikit_learns_lda_on_the_patches_that_are_not_void(kernel):
    images, masks = scenes(side=8)
    masks[:, :2] = 255
    module = Stepping(
        lambda m, x, y: F.cross_entropy(m.fc(x), y, ignore_index=255), fc=nn.Conv2d(3, 3, kernel, padding="same")
    )
    report = start(module, images, masks, batch_size=8, ridge=0, calibration="none")
    patches, labels = F.unfold(images, kernel, padding=kernel // 2).mT.flatten(0, 1), masks.flatten()
    oracle = LinearDiscriminantAnalysis(solver="lsqr").fit(patches[labels < 3].double(), labels[labels < 3])
    np.testing.assert_allclose(module.fc.weight.detach().flatten(1), oracle.coef_, atol=1e-4)
    np.testing.assert_allclose(module.fc.bias.detach(), oracle.intercept_, atol=1e-4)
    assert (report.task, report.rows) == ("dense classification", 24 * 48)


@pytest.mark.parametrize("loss", [F.cross_entropy, soft_dice, lambda z, y: F.cross_entropy(z, y) + soft_dice(z, y)])
@pytest.mark.parametrize("stride", [1, 4])
def test_upsampling_and_dice_are_seen_through_and_the_score_is_the_miou(loss, stride):
    def segment(module, images):
        return F.interpolate(module.fc(F.avg_pool2d(images, stride)), scale_factor=stride, mode="bilinear")

    module = Stepping(lambda m, x, y: loss(segment(m, x), y), fc=nn.Conv2d(3, 3, 1))
    report = start(module, *scenes(), batch_size=8)
    images, masks = scenes()
    predicted = segment(module, images).argmax(1)
    miou = np.mean(
        [((predicted == k) & (masks == k)).sum() / ((predicted == k) | (masks == k)).sum() for k in range(3)]
    )
    assert miou > 0.9
    assert report.metrics()["rgc/held_out_miou"] == pytest.approx(miou, abs=0.04)


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize(("bce", "overlap"), [(1, 0), (1, 1), (0, 1)])
def test_binary_masks(labels, bce, overlap):
    def step(module, images, wanted):
        logits = module.fc(images)
        return bce * F.binary_cross_entropy_with_logits(logits, wanted) + overlap * dice(logits.sigmoid(), wanted)

    images, masks = scenes(noise=0.5)
    wanted = F.one_hot(masks).movedim(3, 1)[:, :labels].float()
    start(module := Stepping(step, fc=nn.Conv2d(3, labels, 1)), images, wanted, batch_size=8)
    assert ((module.fc(images) > 0) == wanted).float().mean() > 0.97


def rare_objects():
    masks = (torch.rand(48, 1, 32, 32) < 0.03).float()
    return torch.cat([masks + 0.7 * torch.randn_like(masks), torch.randn_like(masks)], 1), masks


@pytest.mark.parametrize(
    "loss", [lambda z, y: dice(z.sigmoid(), y), nn.BCEWithLogitsLoss(pos_weight=torch.tensor(20.0))]
)
def test_the_miou_counts_every_pixel_alike_whatever_the_loss_favours(loss):
    images, masks = rare_objects()
    report = start(module := Stepping(lambda m, x, y: loss(m.fc(x), y), fc=nn.Conv2d(2, 1, 1)), images, masks)
    miou = jaccard_score(masks.flatten(), module.fc(images).flatten() > 0, average="macro")
    assert report.scores["miou"] == pytest.approx(miou, abs=0.03)


def test_the_map_of_masks_is_that_of_all_pixels_though_rare_ones_are_oversampled():
    images, masks = (torch.cat(pair, 1) for pair in zip(rare_objects(), rare_objects(), strict=True))
    report = init_head(head := nn.Conv2d(4, 2, 1), [(images, masks)], loss=F.binary_cross_entropy_with_logits)
    wanted, logits = (each.detach().movedim(1, -1).flatten(0, 2) for each in (masks, head(images)))
    assert report.scores["map"] == pytest.approx(average_precision_score(wanted, logits), abs=0.05)


def test_a_rare_class_is_kept_and_gets_its_true_prior():
    masks = torch.zeros(12, 64, 64, dtype=torch.int64)
    masks[:, 0, :2], masks[:, 32:] = 2, 1
    report = init_head(head := nn.Conv2d(1, 3, 1), [(torch.zeros(12, 1, 64, 64), masks)])
    assert (report.absent_classes, report.rows) == ((), 12 * 64)
    torch.testing.assert_close(head.bias.softmax(0), masks.flatten().bincount() / masks.numel(), rtol=1e-3, atol=0)


def test_whole_images_are_held_out():
    """Each image has its own code, so held-out pixels of a seen image would all look easy."""
    images, masks = (
        torch.randn(30, 64, 1, 1).expand(-1, -1, 4, 4),
        (torch.arange(30) % 2).view(30, 1, 1).expand(-1, 4, 4),
    )
    assert init_head(nn.Conv2d(64, 2, 1), [(images + 0.01 * torch.randn(30, 64, 4, 4), masks)]).scores["miou"] < 0.6


def test_torchvisions_segmentation_model_with_its_two_classifiers():
    model, (images, masks) = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3), scenes(16, 64, noise=0.1)
    before = F.cross_entropy(model(images)["out"], masks)
    report = init_head(model, [(images, masks)])
    assert set(report.heads) == {"classifier.low_classifier", "classifier.high_classifier"}
    assert F.cross_entropy(model(images)["out"], masks) < 0.85 * before


def test_a_u_net_under_its_librarys_dice_loss():
    model, (images, masks) = smp.Unet("tu-test_resnet", encoder_weights=None, classes=3), scenes(16, noise=0.1)
    loss = smp.losses.DiceLoss("multiclass")
    before = loss(model(images), masks)
    assert start(Stepping(lambda m, x, y: loss(m.net(x), y), net=model), images, masks).task == "dense classification"
    assert loss(model(images), masks) < 0.95 * before


def test_regression_on_every_pixel_is_refused_by_name():
    images, _ = scenes()
    with pytest.raises(HeadInitError, match="On every token or position, only classification"):
        start(Stepping(lambda m, x, y: F.l1_loss(m.fc(x), y), fc=nn.Conv2d(3, 1, 1)), images, images[:, :1] + 5)


def test_padded_tokens_give_the_head_of_the_labelled_ones():
    inputs, labels = blobs(240)
    is_padding = torch.rand(240) < 0.3
    module = Stepping(lambda m, x, y: F.cross_entropy(m.fc(x).mT, y), fc=nn.Linear(8, 4))
    start(module, inputs.view(24, 10, 8), labels.masked_fill(is_padding, -100).view(24, 10), batch_size=8, **EXACT)
    assert_exact_head(nn.Identity(), module.fc, inputs[~is_padding], labels[~is_padding])


def test_a_mean_over_positions_after_the_head_is_a_head_on_their_mean():
    inputs, labels = blobs()
    tokens = inputs[:, None] + torch.randn(120, 5, 8)
    module = Stepping(lambda m, x, y: F.cross_entropy(m.fc(x).mean(1), y), fc=nn.Linear(8, 4))
    assert start(module, tokens, labels, **EXACT).task == "classification"
    assert_exact_head(nn.Identity(), module.fc, tokens.mean(1), labels)


@pytest.mark.parametrize("kind", ["GPT2ForSequenceClassification", "GPT2ForTokenClassification"])
def test_hugging_face_decoders(kind):
    config = transformers.GPT2Config(
        vocab_size=8, n_embd=32, n_layer=1, n_head=2, n_positions=8, num_labels=3, pad_token_id=0
    )
    lengths = torch.randint(2, 9, (90, 1))
    tokens = torch.randint(1, 7, (90, 8)) * (torch.arange(8) < lengths)
    labels = (tokens % 3).masked_fill(tokens == 0, -100) if "Token" in kind else tokens.gather(1, lengths - 1)[:, 0] % 3
    module = Stepping(lambda m, x, y: m.net(x.long(), labels=y).loss, net=getattr(transformers, kind)(config).train())
    start(module, tokens, labels, batch_size=30)
    assert (module.net.eval()(tokens).logits.argmax(-1) == labels)[labels >= 0].float().mean() > 0.95
