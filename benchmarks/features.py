"""Frozen features, and heads fitted to them."""

import timm
import torch

from rgc_lightning.devices import default_device
from rgc_lightning.gaussian import FeatureSummary, FitOptions, LinearHead, fit_head

DEVICE = default_device()
PAPER = FitOptions(ridge=0.1, calibration="pretrained", priors="uniform")


def head_from(batches, width, classes, options, device="cpu"):
    summary = FeatureSummary(width, classes, options.sample_rows(width, classes), device)
    for features, labels in batches:
        summary.update(features, labels)
    summary.finish()
    return fit_head(summary, options, LinearHead(torch.randn(1000, width), torch.zeros(1000))).head


def accuracy_of(head, features, labels):
    return float((head.logits(features.double()).argmax(1) == labels).double().mean())


@torch.no_grad()
def features_of(backbone, dataset):
    network = timm.create_model(backbone, pretrained=True, num_classes=0).eval().to(DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        batches = [dataset.__getitems__(rows.tolist()) for rows in torch.arange(len(dataset)).split(64)]
        return torch.cat([network(images.to(DEVICE)).float().cpu() for images, _ in batches]), dataset.targets
