"""A task that a small untrained network's middle blocks can solve, and its last layer cannot."""

from pathlib import Path

import timm
import torch
from PIL import Image
from torch import nn

from rgc_lightning import MultiDepthClassifier


def textures(rows=96, classes=4, seed=0):
    """Return noisy gratings, whose class is their direction."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(rows) % classes
    angles, steps = (torch.pi * labels / classes)[:, None, None], torch.arange(32.0)
    phases = 7 * torch.rand(rows, 1, 1, generator=generator)
    waves = torch.sin(0.8 * (angles.cos() * steps + angles.sin() * steps[:, None]) + phases)
    return waves[:, None] + 0.7 * torch.randn(rows, 3, 32, 32, generator=generator), labels


def backbone(classes=0):
    torch.manual_seed(0)
    return timm.create_model(
        "test_resnet", num_classes=classes, zero_init_last=False, channels=(16, 16, 24, 24), stem_width=16
    ).eval()


def multi_depth(classes=4, dead_top=False):
    """With `dead_top`, the last stage gives every image the same output."""
    model = MultiDepthClassifier(backbone(), classes).eval()
    for parameter in model.backbone.layer4.parameters() if dead_top else ():
        nn.init.zeros_(parameter)
    return model


def gratings(root, names="abcd", each=12, seed=0):
    """Write class folders. The letter of a class gives the direction of its gratings."""
    images, labels = textures(8 * each, classes=8, seed=seed)
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        if (name := "aebfcgdh"[label]) in names:
            (Path(root) / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray((128 + 50 * image).clamp(0, 255).byte().permute(1, 2, 0).numpy()).save(
                f"{root}/{name}/{seed}-{index}.png"
            )
    return root
