"""Frozen features, and heads fitted to them."""

import timm
import torch

from rgc_lightning import init_head
from rgc_lightning.devices import default_device
from rgc_lightning.gaussian import LinearHead

DEVICE = default_device()
PAPER = {"ridge": 0.1, "calibration": "pretrained", "priors": "uniform"}


def head_from(batches, width, classes, options, device="cpu"):
    layer = torch.nn.Linear(width, classes, device=device)
    reference = {"reference": torch.nn.Linear(width, 1000)} if options.get("calibration") == "pretrained" else {}
    init_head(layer, batches, max_samples=None, overwrite=True, verbose=False, **options, **reference)
    return LinearHead(layer.weight.detach().double(), layer.bias.detach().double())


def accuracy_of(head, features, labels):
    return float((head.logits(features.double()).argmax(1) == labels).double().mean())


@torch.no_grad()
def features_of(backbone, dataset):
    network = timm.create_model(backbone, pretrained=True, num_classes=0).eval().to(DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        batches = [dataset.__getitems__(rows.tolist()) for rows in torch.arange(len(dataset)).split(64)]
        return torch.cat([network(images.to(DEVICE)).float().cpu() for images, _ in batches]), dataset.targets
